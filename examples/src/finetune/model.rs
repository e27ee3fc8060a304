//! A Llama decoder with optional LoRA adapters, under Hugging Face's tensor names.

use std::num::NonZeroUsize;
use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap, linear_no_bias};

use super::backend::{Backend, SharedLayer};

/// `lora_alpha / rank`, which scales an adapter's output.
const LORA_SCALE: f64 = 2.0;

/// The architecture, under the keys of `config.json`.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: Option<f32>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

/// Low-rank adapters on the query and value projections.
#[derive(Clone)]
pub struct Lora<'a> {
    /// The inner dimension of each adapter.
    pub rank: NonZeroUsize,
    /// The source of the adapters' weights.
    pub weights: VarBuilder<'a>,
}

/// Maps tokens to the logits of the next tokens.
pub struct LanguageModel {
    /// The implementation of the loss.
    pub backend: Backend,
    /// Maps `(batch, sequence)` tokens to `(batch, sequence, hidden_size)`.
    pub layers: Vec<SharedLayer>,
    /// Maps the last hidden state to logits.
    pub head: Linear,
}

impl LanguageModel {
    /// Builds a Llama for sequences of up to `sequence_len` tokens.
    pub fn build_llama(
        config: &Config,
        sequence_len: usize,
        backend: Backend,
        weights: &VarBuilder,
        lora: Option<&Lora>,
    ) -> Result<Self> {
        let Config { vocab_size, hidden_size, intermediate_size, .. } = *config;
        let head_count = config.num_attention_heads;
        let Some(head_dim @ 1..) = hidden_size.checked_div(head_count) else {
            bail!("hidden_size {hidden_size} cannot be split into {head_count} attention heads")
        };
        let kv_size = head_dim * config.num_key_value_heads.unwrap_or(head_count);
        let theta = config.rope_theta.unwrap_or(10_000.0);
        let rope_tables = create_rope_tables(theta, sequence_len, head_dim, weights.device())?;

        let build_linear = |name: &str, input_size, output_size| -> Result<_> {
            Ok(backend.wrap_linear(linear_no_bias(input_size, output_size, weights.pp(name))?))
        };
        let build_adapted = |name: &str, output_size| -> Result<SharedLayer> {
            let base = build_linear(name, hidden_size, output_size)?;
            let Some(Lora { rank, weights }) = lora else { return Ok(base) };
            let down = linear_no_bias(hidden_size, rank.get(), weights.pp(name).pp("lora_A"))?;
            let up = linear_no_bias(rank.get(), output_size, weights.pp(name).pp("lora_B"))?;
            let (down, up) = (backend.wrap_linear(down), backend.wrap_linear(up));
            Ok(Arc::new(move |input: &Tensor| {
                base.forward(input)? + up.forward(&(down.forward(input)? * LORA_SCALE)?)?
            }))
        };
        let build_norm = |name: &str| -> Result<_> {
            let norm = candle_nn::rms_norm(hidden_size, config.rms_norm_eps, weights.pp(name))?;
            Ok(backend.wrap_rms_norm(norm))
        };

        let embedding: Embedding =
            candle_nn::embedding(vocab_size, hidden_size, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(hidden_size, vocab_size, weights.pp("lm_head"))?,
        };
        let mut layers: Vec<SharedLayer> = vec![Arc::new(embedding)];
        for index in 0..config.num_hidden_layers {
            let get_name = |suffix| format!("model.layers.{index}.{suffix}");
            let attention = Attention {
                backend,
                query: build_adapted(&get_name("self_attn.q_proj"), hidden_size)?,
                key: build_linear(&get_name("self_attn.k_proj"), hidden_size, kv_size)?,
                value: build_adapted(&get_name("self_attn.v_proj"), kv_size)?,
                output: build_linear(&get_name("self_attn.o_proj"), hidden_size, hidden_size)?,
                head_dim,
                rope_tables: Some(rope_tables.clone()),
            };
            layers
                .push(backend.wrap_residual(build_norm(&get_name("input_layernorm"))?, attention));

            let gate = build_linear(&get_name("mlp.gate_proj"), hidden_size, intermediate_size)?;
            let up = build_linear(&get_name("mlp.up_proj"), hidden_size, intermediate_size)?;
            let down = build_linear(&get_name("mlp.down_proj"), intermediate_size, hidden_size)?;
            let mlp = move |input: &Tensor| {
                down.forward(&backend.apply_swiglu(&gate.forward(input)?, &up.forward(input)?)?)
            };
            layers.push(
                backend.wrap_residual(build_norm(&get_name("post_attention_layernorm"))?, mlp),
            );
        }
        layers.push(build_norm("model.norm")?);
        Ok(Self { backend, layers, head })
    }

    /// Runs every layer before the head.
    pub fn compute_hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        self.layers.iter().try_fold(tokens.clone(), |hidden, layer| layer.forward(&hidden))
    }

    /// The mean loss of predicting each token of a `(batch, sequence + 1)` batch from those before it.
    pub fn compute_loss(&self, batch: &Tensor) -> Result<Tensor> {
        let sequence_len = batch.dim(1)? - 1;
        let hidden = self.compute_hidden(&batch.narrow(1, 0, sequence_len)?)?;
        self.backend.compute_loss(&hidden, &self.head, &batch.narrow(1, 1, sequence_len)?)
    }
}

/// Causal self-attention with its four projections.
#[allow(missing_docs)]
pub struct Attention {
    pub backend: Backend,
    pub query: SharedLayer,
    pub key: SharedLayer,
    pub value: SharedLayer,
    pub output: SharedLayer,
    pub head_dim: usize,
    /// The cosines and sines of the rotary embedding.
    pub rope_tables: Option<[Tensor; 2]>,
}

impl Module for Attention {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (batch_size, sequence_len, _) = input.dims3()?;
        let project = |layer: &SharedLayer| {
            layer
                .forward(input)?
                .reshape((batch_size, sequence_len, (), self.head_dim))?
                .transpose(1, 2)
        };
        let (mut query, mut key) = (project(&self.query)?, project(&self.key)?);
        if let Some([cos, sin]) = &self.rope_tables {
            query = self.backend.apply_rope(&query, cos, sin)?;
            key = self.backend.apply_rope(&key, cos, sin)?;
        }
        let heads = self.backend.apply_attention(&query, &key, &project(&self.value)?)?;
        self.output.forward(&heads.transpose(1, 2)?.reshape(input.shape())?)
    }
}

fn create_rope_tables(
    theta: f32,
    position_count: usize,
    head_dim: usize,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let half = head_dim / 2;
    let get_angle = |index: usize| {
        (index / half) as f32 * theta.powf((index % half) as f32 / half as f32).recip()
    };
    let angles = pool_candle::from_fn((position_count, half), get_angle, device)?;
    Ok([angles.cos()?, angles.sin()?])
}

/// Initialises new variables from `seed`, since candle's CPU generator takes none.
///
/// Matrices are uniform within `1 / sqrt(columns)`. Biases and LoRA's second factors are zero.
pub fn initialize_vars(vars: &VarMap, seed: u64) -> Result<()> {
    let vars = vars.data().lock().expect("no thread panics with the VarMap locked");
    let mut rng = fastrand::Rng::with_seed(seed);
    for (name, var) in std::collections::BTreeMap::from_iter(&*vars) {
        if name.ends_with("bias") || name.ends_with("lora_B.weight") {
            var.set(&var.zeros_like()?)?;
        } else if let &[_, column_count] = var.dims() {
            let generate = |_| (2.0 * rng.f32() - 1.0) / (column_count as f32).sqrt();
            var.set(&pool_candle::from_fn(var.shape(), generate, var.device())?)?;
        }
    }
    Ok(())
}
