//! Pretrained models, from the Hugging Face hub or from a directory.

pub mod bert;
pub mod llama;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;
use tracing_subscriber::prelude::*;

/// The implementation that reads the weights.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Loader {
    /// A chunk at a time, with pool-candle's `var_builder`
    Lean,
    /// From a mapped file, with candle's own loader
    Own,
}

/// Labels allocations with the models' `tracing` spans, if `watch` or `report` is set.
pub fn install_tracing_layer() {
    let settings = pool_candle::global::settings();
    if settings.watch || settings.report.is_some() {
        tracing_subscriber::registry().with(pool_candle::observe::TracingLayer).init();
    }
}

/// A model with its tokenizer and its configuration `C`.
struct PretrainedModel<C, M> {
    config: C,
    tokenizer: Tokenizer,
    model: M,
    load_time: Duration,
}

impl<C: DeserializeOwned, M> PretrainedModel<C, M> {
    /// `source` is a directory or, if none exists, a Hugging Face model ID.
    fn load(
        source: &str,
        loader: Loader,
        device: &Device,
        build_model: impl FnOnce(VarBuilder, &C) -> candle_core::Result<M>,
    ) -> Result<Self> {
        let config = parse_file(source, "config.json", |path| {
            Ok(serde_json::from_str(&read_json_text(path)?)?)
        })?;
        let tokenizer = parse_file(source, "tokenizer.json", |path| {
            tokenizers::from_str(&read_json_text(path)?).map_err(anyhow::Error::from_boxed)
        })?;
        let (model, load_time) = parse_file(source, "model.safetensors", |path| {
            let start = Instant::now();
            let weights = match loader {
                Loader::Lean => pool_candle::var_builder(&[path], DType::F32, device)?,
                // SAFETY: the file must not change while it is mapped. The mapping ends with this
                // closure, and this program never writes the file.
                Loader::Own => unsafe {
                    VarBuilder::from_mmaped_safetensors(&[path], DType::F32, device)?
                },
            };
            Ok((build_model(weights, &config)?, start.elapsed()))
        })?;
        Ok(Self { config, tokenizer, model, load_time })
    }

    /// The load time as a row of `Summary::results`.
    fn format_load_time(&self) -> (String, String) {
        ("Loading the weights (ms)".into(), self.load_time.as_millis().to_string())
    }
}

/// Strips the byte order mark that some editors write, which JSON parsers reject.
fn read_json_text(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path)?.trim_start_matches('\u{feff}').to_owned())
}

fn parse_file<T>(
    source: &str,
    file_name: &str,
    parse: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    let path = resolve_path(source, file_name)?;
    parse(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the path of a model's file, which it downloads unless `source` is a directory.
pub(crate) fn resolve_path(source: &str, file_name: &str) -> Result<PathBuf> {
    let directory = Path::new(source);
    if directory.is_dir() {
        return Ok(directory.join(file_name));
    }
    ensure!(!directory.has_root() && !source.starts_with('.'), "{source} is not a directory");
    let (owner, model) = hf_hub::split_id(source);
    let download =
        hf_hub::HFClientSync::new()?.model(owner, model).download_file().filename(file_name).send();
    download.with_context(|| {
        format!("{source} is not a directory, and downloading its {file_name} from the hub failed")
    })
}
