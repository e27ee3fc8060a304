//! `finetune-candle` as a subprocess, and its model beside candle-transformers' Llama.

#![cfg(all(feature = "infer", feature = "pool"))]

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use examples::finetune::backend::Backend;
use examples::finetune::compare::compute_loss_difference;
use examples::finetune::model::{LanguageModel, initialize_vars};
use examples::finetune::pretrained::PretrainedFiles;
use examples::report::Summary;
use serde_json::json;
use tempfile::TempDir;

const CPU: &Device = &Device::Cpu;
const TINY_RUN: &str = "text.txt --model . --sequence-len 6 --batch-size 2 --learning-rate 0.02";

/// Creates a directory with a tiny Llama and `text.txt`.
fn create_model_directory(is_tied: bool) -> Result<TempDir> {
    let config = json!({
        "vocab_size": 4, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16,
        "rms_norm_eps": 1e-5, "rope_theta": 50.0, "tie_word_embeddings": is_tied,
    });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 0, "a": 1, "b": 2, "c": 3 } },
    });
    let (directory, vars) = (TempDir::new()?, VarMap::new());
    let llama_config = serde_json::from_value::<LlamaConfig>(config.clone())?.into_config(false);
    Llama::load(VarBuilder::from_varmap(&vars, DType::F32, CPU), &llama_config)?;
    initialize_vars(&vars, 1)?;
    vars.save(directory.path().join("model.safetensors"))?;
    fs::write(directory.path().join("config.json"), config.to_string())?;
    fs::write(directory.path().join("tokenizer.json"), tokenizer.to_string())?;
    fs::write(directory.path().join("text.txt"), "a b c\n".repeat(30))?;
    Ok(directory)
}

/// Returns standard output if the program succeeded, and otherwise standard error.
fn run_program(directory: &TempDir, args: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_finetune-candle"));
    let output = command.args(args.split(' ')).current_dir(directory).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|x| String::from_utf8(x).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stderr) }
}

fn train_tiny_model(directory: &TempDir, args: &str) -> Summary {
    let output = run_program(directory, &format!("{TINY_RUN} --json {args}")).unwrap();
    serde_json::from_str(&output).unwrap()
}

fn get_result(summary: &Summary, label: &str) -> f64 {
    summary.results.iter().find(|(name, _)| name == label).unwrap().1.parse().unwrap()
}

/// The largest difference between the last position's logits and those of candle-transformers.
fn compute_logit_error(source: &str, text: &str, backend: Backend) -> Result<f32> {
    let files = PretrainedFiles::fetch(source)?;
    let tokens = Tensor::new(files.encode_text(text)?, CPU)?.unsqueeze(0)?;
    let (weights, len) =
        (pool_candle::var_builder(&[&files.weights], DType::F32, CPU)?, tokens.dim(1)?);
    let model = LanguageModel::build_llama(&files.read_config()?, len, backend, &weights, None)?;
    let actual = model.head.forward(&model.compute_hidden(&tokens)?.i((.., len - 1))?)?;

    let config =
        serde_json::from_slice::<LlamaConfig>(&fs::read(&files.config)?)?.into_config(false);
    let mut cache = Cache::new(false, DType::F32, &config, CPU)?;
    let expected = Llama::load(weights, &config)?.forward(&tokens, 0, &mut cache)?;
    Ok((actual - expected)?.abs()?.max_all()?.to_scalar()?)
}

#[test]
fn logits_match_candle_transformers() -> Result<()> {
    for is_tied in [false, true] {
        let directory = create_model_directory(is_tied)?;
        for backend in [Backend::Candle, Backend::Fused, Backend::Checkpointed] {
            let source = directory.path().to_str().unwrap();
            let error = compute_logit_error(source, "a c c b ? a b", backend)?;
            assert!(error < 1e-5, "{backend:?}: the logits differ by {error}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "downloads SmolLM2, and is slow without --release"]
fn smollm2_logits_match_candle_transformers() -> Result<()> {
    let text = "A page fault happens when a program touches a page that is not mapped. ".repeat(6);
    let error = compute_logit_error("HuggingFaceTB/SmolLM2-135M-Instruct", &text, Backend::Fused)?;
    println!("The logits differ by at most {error:e}");
    assert!(error < 1e-3);
    Ok(())
}

#[test]
fn every_backend_gives_the_same_falling_losses() -> Result<()> {
    let directory = create_model_directory(true)?;
    for mode in ["--max-grad-norm 0.1", "--lora-rank 2"] {
        let [expected, runs @ ..] = ["candle", "fused", "checkpointed"].map(|backend| {
            let args = format!("--steps 5 --micro-batches 2 --backend {backend} {mode}");
            train_tiny_model(&directory, &args)
        });
        for run in runs {
            let difference = compute_loss_difference(&expected, &run);
            assert!(difference < 1e-5, "{mode}: the losses differ by {difference}");
            let [before, after] =
                ["before", "after"].map(|x| get_result(&run, &format!("Validation loss {x}")));
            assert!(after < 0.9 * before, "{mode}: the loss went from {before} to {after}");
        }
    }
    Ok(())
}

#[test]
fn resumed_run_continues_exactly() -> Result<()> {
    for (mode, parameter_count) in [("--seed 3", 3_984.0), ("--lora-rank 2", 224.0)] {
        let directory = create_model_directory(true)?;
        let args = format!("{mode} --steps 4 --output-directory");
        let whole = train_tiny_model(&directory, &format!("{args} whole --save-every 2"));
        let resumed =
            train_tiny_model(&directory, &format!("{args} resumed --resume whole/step-2"));
        assert_eq!(resumed.output_bits, whole.output_bits[2..]);
        assert_eq!(get_result(&whole, "Trained parameters"), parameter_count);
        let read_weights =
            |run| fs::read(directory.path().join(run).join("step-4/model.safetensors")).unwrap();
        assert!(read_weights(Path::new("whole")) == read_weights(Path::new("resumed")));

        let message = run_program(&directory, &format!("{TINY_RUN} {args} whole")).unwrap_err();
        assert!(message.contains("exists; --resume it"), "{message}");
    }
    Ok(())
}

#[test]
fn fully_trained_model_loads_from_its_output_directory() -> Result<()> {
    let directory = create_model_directory(false)?;
    let first = train_tiny_model(&directory, "--steps 2 --output-directory output");
    let second = train_tiny_model(&directory, "--steps 1 --model output/step-2");
    let expected = get_result(&first, "Validation loss after");
    assert_eq!(get_result(&second, "Validation loss before"), expected);
    Ok(())
}

#[test]
fn default_model_needs_no_file_and_is_compared_with_plain_candle() -> Result<()> {
    let directory = TempDir::new()?;
    let output =
        run_program(&directory, "--steps 2 --batch-size 1 --sequence-len 1 --compare").unwrap();
    assert!(output.contains("Plain candle") && output.contains("Speed-up"), "{output}");
    let difference: f32 = output.trim_end().rsplit(' ').next().unwrap().parse()?;
    assert!(difference < 1e-4, "{output}");
    let expected = format!("finetune-candle {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(run_program(&directory, "--version"), Ok(expected));
    Ok(())
}

#[test]
fn byte_order_marks_and_carriage_returns_do_not_change_the_losses() -> Result<()> {
    let directory = create_model_directory(true)?;
    let expected = train_tiny_model(&directory, "--steps 2").output_bits;
    for file_name in ["config.json", "tokenizer.json", "text.txt"] {
        let path = directory.path().join(file_name);
        fs::write(
            &path,
            format!("\u{feff}{}\n", fs::read_to_string(&path)?).replace('\n', "\r\n"),
        )?;
    }
    assert_eq!(train_tiny_model(&directory, "--steps 2").output_bits, expected);
    Ok(())
}

#[test]
fn invalid_input_is_an_error_that_names_its_cause() -> Result<()> {
    let directory = create_model_directory(true)?;
    let assert_error = |args: &str, expected: &str| {
        let message = run_program(&directory, args).unwrap_err();
        assert!(message.contains(expected), "{args}: {message}");
    };
    assert_error(&format!("{TINY_RUN} --sequence-len 17"), "limit of 16");
    assert_error(&format!("{TINY_RUN} --resume absent"), "optimizer.safetensors");
    assert_error("text.txt --sequence-len 100", "179 tokens");
    assert_error("--lora-rank 2", "--model");
    assert_error("--learning-rate NaN", "positive");
    if !candle_core::utils::cuda_is_available() {
        assert_error("--device cuda", "--features candle-nn/cuda");
    }
    fs::write(directory.path().join("utf16.txt"), b"\xff\xfea\0b\0")?;
    assert_error("utf16.txt", "UTF-8");
    fs::write(directory.path().join("config.json"), r#"{"model_type": "gpt2"}"#)?;
    assert_error(TINY_RUN, r#"model_type is "gpt2""#);
    Ok(())
}
