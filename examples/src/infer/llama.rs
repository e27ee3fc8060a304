//! Greedy text generation.

use std::num::NonZeroUsize;

use anyhow::{Error, Result, ensure};
use candle_core::{DType, Tensor};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig, LlamaEosToks};
use tokenizers::{DecodeOptions, EncodeOptions};

use super::{Loader, PretrainedModel};
use crate::device::DeviceKind;
use crate::report::{ReportArgs, StepRecorder, Summary};

/// The flags of `infer-candle llama`.
#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face model ID, or a directory with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The device that runs the model
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    device: DeviceKind,
    /// How to read the weights
    #[arg(long, value_enum, ignore_case = true, default_value = "lean")]
    loader: Loader,
    /// The maximum number of tokens to generate; each is a step
    #[arg(long, default_value = "48")]
    tokens: NonZeroUsize,
    /// The text to continue
    #[arg(default_value = "A page fault happens when")]
    prompt: String,
    /// The output format.
    #[command(flatten)]
    pub report: ReportArgs,
}

/// Continues the prompt, and prints the text on standard error.
pub fn run_generation(args: &Args) -> Result<Summary> {
    let device = &args.device.open_device()?;
    let llama = PretrainedModel::load(
        &args.model,
        args.loader,
        device,
        |weights, config: &LlamaConfig| Llama::load(weights, &config.clone().into_config(false)),
    )?;
    let config = llama.config.clone().into_config(false);
    let encodings = llama.tokenizer.encode(&args.prompt, &EncodeOptions::default()).wait();
    let mut tokens = encodings.map_err(Error::from_boxed)?[0].ids().to_vec();
    let (prompt_len, max_len) = (tokens.len(), config.max_position_embeddings);
    ensure!(prompt_len > 0, "the prompt is empty");
    ensure!(
        args.tokens.get() <= max_len.saturating_sub(prompt_len),
        "the prompt's {prompt_len} tokens and {} more exceed the model's limit of {max_len}",
        args.tokens,
    );
    let is_eos = |token| match &config.eos_token_id {
        Some(LlamaEosToks::Single(eos)) => *eos == token,
        Some(LlamaEosToks::Multiple(eos_tokens)) => eos_tokens.contains(&token),
        None => false,
    };

    let mut cache = Cache::new(true, DType::F32, &config, device)?;
    let mut recorder = StepRecorder::default();
    let mut cached_len = 0;
    for _ in 0..args.tokens.get() {
        let new_tokens = Tensor::new(&tokens[cached_len..], device)?.unsqueeze(0)?;
        let logits = recorder.time_step(|| {
            let logits = llama.model.forward(&new_tokens, cached_len, &mut cache)?.squeeze(0)?;
            device.synchronize()?;
            Ok(logits)
        })?;
        recorder.record_output(logits.max(0)?.to_scalar()?);
        let token = logits.argmax(0)?.to_scalar()?;
        if is_eos(token) {
            break;
        }
        cached_len = tokens.len();
        tokens.push(token);
    }

    let mut summary = recorder.into_summary()?;
    let text = llama.tokenizer.decode(&tokens, &DecodeOptions::default());
    eprintln!("{}", text.map_err(Error::from_boxed)?);
    summary.results.push(llama.format_load_time());
    summary.results.push(("Tokens generated".into(), (tokens.len() - prompt_len).to_string()));
    Ok(summary)
}
