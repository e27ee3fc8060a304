//! A pretrained Llama's files, from a directory or from the Hugging Face hub.

use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Value, json};
use tokenizers::EncodeOptions;

use super::corpus::read_text;
use super::model::Config;
use crate::infer::resolve_path;

/// The local paths of a model's files.
#[allow(missing_docs)]
pub struct PretrainedFiles {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl PretrainedFiles {
    /// `source` is a directory or, if none exists, a Hugging Face model ID.
    pub fn fetch(source: &str) -> Result<Self> {
        Ok(Self {
            config: resolve_path(source, "config.json")?,
            tokenizer: resolve_path(source, "tokenizer.json")?,
            weights: resolve_path(source, "model.safetensors")?,
        })
    }

    /// Parses `config.json`.
    pub fn read_config(&self) -> Result<Config> {
        parse_config(&read_text(&self.config)?)
            .with_context(|| format!("cannot use {}", self.config.display()))
    }

    /// Tokenizes `text`.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = tokenizers::from_str(&read_text(&self.tokenizer)?)
            .map_err(Error::from_boxed)
            .with_context(|| format!("cannot parse {}", self.tokenizer.display()))?;
        let encodings = tokenizer.encode(text, &EncodeOptions::default()).wait();
        Ok(encodings.map_err(Error::from_boxed)?[0].ids().to_vec())
    }
}

/// Rejects the settings that the model does not implement, which would give wrong logits.
fn parse_config(text: &str) -> Result<Config> {
    let mut config: Value = serde_json::from_str(text)?;
    for (pointer, supported) in [
        ("/model_type", json!("llama")),
        ("/hidden_act", json!("silu")),
        ("/attention_bias", json!(false)),
        ("/mlp_bias", json!(false)),
        ("/rope_scaling", Value::Null),
        ("/rope_parameters/rope_type", json!("default")),
    ] {
        let actual = config.pointer(pointer).unwrap_or(&supported);
        ensure!(
            *actual == supported,
            "{} is {actual}, and only {supported} is supported",
            &pointer[1..]
        );
    }
    // transformers 5 writes the key there.
    if let Some(theta) = config.pointer("/rope_parameters/rope_theta").cloned() {
        config["rope_theta"] = theta;
    }
    Ok(serde_json::from_value(config)?)
}
