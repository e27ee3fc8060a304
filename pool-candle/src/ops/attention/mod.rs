//! Scaled dot-product attention: its arguments and its graph node.

mod composed;
mod scoring;
mod tiles;

use std::sync::OnceLock;

use candle_core::{CpuStorage, Result, Shape, Tensor, bail};

use super::operation::{Backward, Gradients, Operation, apply, check_device};
use crate::kernel::{Operand, Real, get_compute_dtype, has_cpu_kernel, read_operands};
use scoring::Scoring;
use tiles::Tiles;

/// `softmax(query * key^T * scale + mask) * value`, in memory linear in the sequence lengths.
///
/// | Argument | Shape |
/// |---|---|
/// | `query` | `(batch, heads, queries, head_dim)` |
/// | `key` | `(batch, kv_heads, keys, head_dim)`, where `kv_heads` divides `heads` |
/// | `value` | `(batch, kv_heads, keys, value_dim)` |
/// | `mask` | floats to add, which broadcast to `(batch, heads, queries, keys)` |
/// | the result | `(batch, heads, queries, value_dim)` |
///
/// With `do_causal`, query `i` attends to keys up to `i + keys - queries`, so the last query sees
/// every key. Unless `softcapping` is 1, scores become `softcapping * tanh(score / softcapping)`
/// before the mask is added. A query that can attend to no key gives zeros, and zero gradients.
///
/// On the CPU the result is a view of `(batch, queries, heads, value_dim)`, so the usual
/// `.transpose(1, 2)?.reshape(..)` that follows copies nothing.
///
/// A mask that needs a gradient, such as a learned position bias, gets it from the composed form,
/// which stores all scores.
pub fn sdpa(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let score_dims = match (query.dims(), key.dims(), value.dims()) {
        (
            &[batch_size, head_count, query_count, head_dim],
            &[_, kv_head_count, key_count, _],
            &[_, _, _, _],
        ) if key.dims() == [batch_size, kv_head_count, key_count, head_dim]
            && value.dims()[..3] == key.dims()[..3]
            && head_count.is_multiple_of(kv_head_count) =>
        {
            [batch_size, head_count, query_count, key_count]
        }
        _ => bail!(
            "sdpa: expected query (batch, heads, queries, dim), key (batch, kv_heads, keys, dim) and \
             value (batch, kv_heads, keys, _) with kv_heads dividing heads, got {:?}, {:?} and {:?}",
            query.shape(),
            key.shape(),
            value.shape()
        ),
    };
    if !(softcapping > 0.0 && softcapping.is_finite()) {
        bail!("sdpa: softcapping must be positive and finite (1 disables it), got {softcapping}");
    }
    let scoring = Scoring {
        mask: mask.map(|mask| prepare_mask(mask, query, score_dims)).transpose()?,
        is_causal: do_causal,
        scale: scale.into(),
        softcap: (softcapping != 1.0).then_some(softcapping.into()),
    };
    if scoring.mask.as_ref().is_some_and(Tensor::track_op) {
        return composed::attend(&scoring, query, key, value);
    }
    apply(Attention { scoring, row_statistics: OnceLock::new() }, &[query, key, value])
}

/// Broadcasts `mask` to `score_dims`, in a dtype that the kernel for `query` reads.
fn prepare_mask(mask: &Tensor, query: &Tensor, score_dims: [usize; 4]) -> Result<Tensor> {
    check_device(Attention::NAME, query, mask)?;
    if !mask.dtype().is_float() {
        bail!("sdpa: the mask is added to the scores and must be float, got {:?}", mask.dtype());
    }
    let dtype = get_compute_dtype(query.dtype());
    let is_readable = has_cpu_kernel(mask) && get_compute_dtype(mask.dtype()) == dtype;
    let mask = if is_readable { mask.clone() } else { mask.to_dtype(dtype)? };
    mask.broadcast_as(&score_dims).or_else(|_| {
        bail!("sdpa: mask shape {:?} does not broadcast to {score_dims:?}", mask.shape())
    })
}

/// The inputs are the query, the key and the value.
struct Attention {
    scoring: Scoring,
    /// From the forward pass, for each query: the maximum score, and the reciprocal of the softmax
    /// denominator. Their log-sum-exp would lose the denominator under a mask such as `-1e9`.
    row_statistics: OnceLock<CpuStorage>,
}

impl Attention {
    fn run_tiles<T: Real, R>(
        &self,
        inputs: &[Operand],
        function: impl FnOnce(Tiles<T>) -> R,
    ) -> Result<R> {
        // An empty tensor on another device is computed here, and reads no mask.
        let mask = self.scoring.mask.as_ref().filter(|mask| mask.device().is_cpu());
        read_operands(mask.as_slice(), |mask| {
            function(Tiles::new(&self.scoring, inputs, mask.first().copied()))
        })
    }
}

impl Operation for Attention {
    const NAME: &'static str = "sdpa";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        composed::attend_in_chunks(&self.scoring, inputs)
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let (output, statistics) = self.run_tiles::<T, _>(inputs, |tiles| tiles.run_forward())?;
        self.row_statistics.get_or_init(|| T::to_cpu_storage_owned(statistics));
        let (batch_size, head_count, query_count, _) = inputs[0].layout.shape().dims4()?;
        Ok((output, (batch_size, query_count, head_count, inputs[2].dims()[3]).into()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let statistics = self.row_statistics.get().expect("set by the forward pass").as_slice()?;
        let Backward { inputs, output, gradient, .. } = arguments;
        let layouts = [output.layout.transpose(1, 2)?, gradient.layout.transpose(1, 2)?];
        let output = Operand { layout: &layouts[0], ..output };
        let gradient = Operand { layout: &layouts[1], ..gradient };
        self.run_tiles::<T, _>(inputs, |tiles| tiles.run_backward(output, gradient, statistics))
    }

    fn view_cpu_output(output: Tensor) -> Result<Tensor> {
        output.transpose(1, 2)
    }
}
