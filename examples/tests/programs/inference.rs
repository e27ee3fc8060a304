use std::fs;

use candle_core::{DType, Device};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{bert, llama};
use serde_json::{Value, json};
use tempfile::TempDir;

/// One small configuration that both architectures accept.
fn create_config() -> Value {
    json!({
        "vocab_size": 4, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1,
        "num_attention_heads": 2, "max_position_embeddings": 16, "rms_norm_eps": 1e-5,
        "hidden_act": "gelu", "hidden_dropout_prob": 0.0, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0,
    })
}

/// Creates a directory with the weights of both models.
pub fn create_model_directory() -> TempDir {
    let vars = VarMap::new();
    let weights = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    bert::BertModel::load(weights.clone(), &serde_json::from_value(create_config()).unwrap())
        .unwrap();
    let llama_config: llama::LlamaConfig = serde_json::from_value(create_config()).unwrap();
    llama::Llama::load(weights, &llama_config.into_config(false)).unwrap();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 0, "a": 1, "b": 2, "c": 3 } },
    });

    let directory = TempDir::new().unwrap();
    vars.save(directory.path().join("model.safetensors")).unwrap();
    fs::write(directory.path().join("config.json"), create_config().to_string()).unwrap();
    fs::write(directory.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    directory
}

fn run_inference(directory: &TempDir, args: &[&str]) -> Result<String, String> {
    crate::run_program(
        env!("CARGO_BIN_EXE_infer-candle"),
        &[args, &["--model", directory.path().to_str().unwrap()]].concat(),
    )
}

#[test]
fn bert_gives_the_same_embeddings_with_and_without_the_pool() {
    let output = run_inference(
        &create_model_directory(),
        &["bert", "a b", "c c c", "a b", "--steps", "2", "--compare"],
    )
    .unwrap();
    assert!(
        output.contains("Embeddings identical: yes") && output.contains("3 (cosine 1.000)"),
        "{output}"
    );
}

#[test]
fn json_files_may_start_with_a_byte_order_mark() {
    let directory = create_model_directory();
    for file_name in ["config.json", "tokenizer.json"] {
        let path = directory.path().join(file_name);
        fs::write(&path, format!("\u{feff}{}\r\n", fs::read_to_string(&path).unwrap())).unwrap();
    }
    let output = run_inference(&directory, &["bert", "a b", "a b", "--steps", "1"]).unwrap();
    assert!(output.contains("2 (cosine 1.000)"), "{output}");
}

#[test]
fn llama_gives_the_same_logits_with_and_without_the_pool() {
    let output =
        run_inference(&create_model_directory(), &["llama", "a b", "--tokens", "5", "--compare"])
            .unwrap();
    assert!(output.contains("Logits identical: yes"), "{output}");
}

#[test]
fn token_count_above_the_model_limit_is_rejected() {
    let message =
        run_inference(&create_model_directory(), &["llama", "a b", "--tokens", "15"]).unwrap_err();
    assert!(message.contains("limit of 16"), "{message}");
}

#[test]
fn truncated_weights_error_names_the_file() {
    let directory = create_model_directory();
    let path = directory.path().join("model.safetensors");
    fs::write(&path, &fs::read(&path).unwrap()[..10_000]).unwrap();
    assert!(run_inference(&directory, &["bert"]).unwrap_err().contains("model.safetensors"));
}
