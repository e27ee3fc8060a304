//! Every difference between the model on plain candle and on pool-candle.

use std::sync::Arc;

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Linear, RmsNorm};

/// A layer that a checkpoint can keep, and run again.
pub type SharedLayer = Arc<dyn Module + Send + Sync>;

/// The implementation of a model's operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    /// candle's differentiable operations and optimizer
    Candle,
    /// pool-candle's operations and optimizer
    Fused,
    /// The same with each half block in a checkpoint: less memory, and a second forward pass
    Checkpointed,
}

impl Backend {
    /// Wraps a dense layer.
    pub fn wrap_linear(self, layer: Linear) -> SharedLayer {
        match self {
            Self::Candle => Arc::new(layer),
            _ => Arc::new(pool_candle::Linear::from(layer)),
        }
    }

    /// Wraps an RMS normalisation. candle's own `forward` has no backward pass.
    pub fn wrap_rms_norm(self, layer: RmsNorm) -> SharedLayer {
        match self {
            Self::Candle => Arc::new(move |input: &Tensor| layer.forward_diff(input)),
            _ => Arc::new(pool_candle::RmsNorm::from(layer)),
        }
    }

    /// Builds `input + branch(norm(input))`, the half block that a checkpoint covers.
    pub fn wrap_residual(
        self,
        norm: SharedLayer,
        branch: impl Module + Send + Sync + 'static,
    ) -> SharedLayer {
        let layer: SharedLayer =
            Arc::new(move |input: &Tensor| input + branch.forward(&norm.forward(input)?)?);
        if self != Self::Checkpointed {
            return layer;
        }
        Arc::new(move |input: &Tensor| {
            let layer = layer.clone();
            pool_candle::checkpoint(input, move |input| layer.forward(input))
        })
    }

    /// Applies the rotary position embedding.
    pub fn apply_rope(self, input: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        match self {
            Self::Candle => candle_nn::rotary_emb::rope_slow(input, cos, sin),
            _ => pool_candle::ops::rope(input, cos, sin),
        }
    }

    /// Computes `silu(gate) * up`.
    pub fn apply_swiglu(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        match self {
            Self::Candle => gate.silu()? * up,
            _ => pool_candle::ops::swiglu_split(gate, up),
        }
    }

    /// Computes causal attention over tensors of shape `(batch, heads, sequence, head_dim)`.
    pub fn apply_attention(self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let (batch_size, head_count, sequence_len, head_dim) = query.dims4()?;
        let scale = (head_dim as f32).powf(-0.5);
        if self != Self::Candle {
            return pool_candle::ops::sdpa(query, key, value, None, true, scale, 1.0);
        }
        let repeat_heads = |tensor: &Tensor| match head_count / tensor.dim(1)? {
            1 => tensor.contiguous(),
            count => Tensor::cat(&vec![tensor; count], 2)?.reshape((
                batch_size,
                head_count,
                (),
                head_dim,
            )),
        };
        let mask = Tensor::tril2(sequence_len, query.dtype(), query.device())?.log()?;
        let scores = (query.contiguous()?.matmul(&repeat_heads(key)?.t()?)? * f64::from(scale))?;
        candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?
            .matmul(&repeat_heads(value)?)
    }

    /// Computes the mean cross-entropy of `targets` under the logits `head(hidden)`.
    pub fn compute_loss(self, hidden: &Tensor, head: &Linear, targets: &Tensor) -> Result<Tensor> {
        if self != Self::Candle {
            return pool_candle::loss::linear_cross_entropy(hidden, head, targets);
        }
        let logits = head.forward(&hidden.flatten_to(D::Minus2)?)?;
        candle_nn::loss::cross_entropy(&logits, &targets.flatten_all()?)
    }
}
