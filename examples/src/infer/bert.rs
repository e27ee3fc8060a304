//! Sentence embeddings.

use std::num::NonZeroUsize;

use anyhow::{Error, Result};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::{EncodeOptions, Encoding, PaddingParams, TruncationParams};

use super::{Loader, PretrainedModel};
use crate::device::DeviceKind;
use crate::report::{ReportArgs, StepRecorder, Summary};

/// The default model.
pub const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";

const SENTENCES: [&str; 4] = [
    "The allocator hands large buffers back to the kernel.",
    "Bread needs a long, slow rise before it goes in the oven.",
    "Freed memory is returned to the operating system.",
    "Let the dough rest overnight, then bake the loaf.",
];

/// The flags of `infer-candle bert`.
#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face model ID, or a directory with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = MINILM)]
    model: String,
    /// The device that runs the model
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    device: DeviceKind,
    /// How to read the weights
    #[arg(long, value_enum, ignore_case = true, default_value = "lean")]
    loader: Loader,
    /// How many times to embed the batch
    #[arg(long, default_value = "20")]
    steps: NonZeroUsize,
    /// The batch; each sentence is truncated to the model's maximum length
    #[arg(default_values = SENTENCES)]
    sentences: Vec<String>,
    /// The output format.
    #[command(flatten)]
    pub report: ReportArgs,
}

/// Embeds the sentences, and reports each one's nearest neighbour.
pub fn run_embedding(args: &Args) -> Result<Summary> {
    let bert = Embedder::load(&args.model, args.loader, &args.device.open_device()?)?;
    let mut recorder = StepRecorder::default();
    let mut run_step =
        || recorder.time_step(|| bert.embed_batch(&bert.encode_batch(&args.sentences)?));
    let embeddings = (1..args.steps.get()).try_fold(run_step()?, |_, _| run_step())?;
    embeddings
        .flatten_all()?
        .to_vec1()?
        .into_iter()
        .for_each(|value| recorder.record_output(value));

    let mut summary = recorder.into_summary()?;
    summary.results.push(bert.0.format_load_time());
    let cosines: Vec<Vec<f32>> = embeddings.matmul(&embeddings.t()?)?.to_vec2()?;
    for (index, row) in cosines.iter().enumerate() {
        let others = (0..row.len()).filter(|&other| other != index);
        if let Some(nearest) = others.max_by(|&a, &b| row[a].total_cmp(&row[b])) {
            let name = format!("Nearest to sentence {}", index + 1);
            summary.results.push((name, format!("{} (cosine {:.3})", nearest + 1, row[nearest])));
        }
    }
    Ok(summary)
}

/// A BERT model with its tokenizer.
pub struct Embedder(PretrainedModel<Config, BertModel>);

impl Embedder {
    /// `source` is a directory or a Hugging Face model ID.
    pub fn load(source: &str, loader: Loader, device: &Device) -> Result<Self> {
        PretrainedModel::load(source, loader, device, BertModel::load).map(Self)
    }

    /// The model's hyperparameters.
    pub fn get_config(&self) -> &Config {
        &self.0.config
    }

    /// Tokenizes each sentence, truncated to the model's maximum length and padded to the longest.
    pub fn encode_batch(&self, sentences: &[String]) -> Result<Vec<Encoding>> {
        self.encode_with_padding(sentences, PaddingParams::batch_longest())
    }

    pub(crate) fn encode_with_padding(
        &self,
        sentences: &[String],
        padding: PaddingParams,
    ) -> Result<Vec<Encoding>> {
        let truncation = TruncationParams::new(self.0.config.max_position_embeddings);
        let options = EncodeOptions::default().with_padding(padding).with_truncation(truncation);
        self.0.tokenizer.encode(sentences.to_vec(), &options).wait().map_err(Error::from_boxed)
    }

    /// Sums each sentence's token vectors, and normalizes the sum to unit length.
    pub fn embed_batch(&self, encodings: &[Encoding]) -> Result<Tensor> {
        let device = &self.0.model.device;
        let get_mask = |encoding: &Encoding| {
            encoding.attention_mask().map_or_else(|| vec![1; encoding.len()], <[u8]>::to_vec)
        };
        let ids = Tensor::new(Vec::from_iter(encodings.iter().map(Encoding::ids)), device)?;
        let mask = Tensor::new(Vec::from_iter(encodings.iter().map(get_mask)), device)?;
        let tokens = self.0.model.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        let sums = tokens.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
        let embeddings = sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?;
        // The copy waits for an asynchronous device, so a timed step includes its kernels.
        Ok(embeddings.to_device(&Device::Cpu)?)
    }
}
