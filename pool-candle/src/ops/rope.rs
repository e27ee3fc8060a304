//! Rotary position embedding. Its backward pass is the inverse rotation.

use candle_core::{CpuStorage, D, Result, Shape, Tensor, bail};

use super::operation::{Backward, Gradients, Operation, apply, widen};
use crate::kernel::{Block, Operand, Real, RowMap};

/// Rotates element `i` of each head with element `i + head_dim / 2`, as `candle_nn::rotary_emb::rope`.
///
/// `input` is `(batch, heads, sequence, head_dim)`. `cos` and `sin` are
/// `(positions, head_dim / 2)` or `(batch, positions, head_dim / 2)`, with `positions >= sequence`.
pub fn rope(input: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch_size, _, sequence_len, head_dim) = input.dims4()?;
    let is_valid = match *cos.dims() {
        [ref leading @ .., position_count, half] => {
            (leading.is_empty() || leading == [batch_size])
                && position_count >= sequence_len
                && 2 * half == head_dim
        }
        _ => false,
    };
    if !is_valid || cos.shape() != sin.shape() {
        bail!(
            "rope: input shape {:?} needs cos and sin of one shape, ([{batch_size},] at least \
             {sequence_len}, {head_dim} / 2), got {:?} and {:?}",
            input.shape(),
            cos.shape(),
            sin.shape()
        );
    }
    let (cos, sin) =
        (cos.narrow(D::Minus2, 0, sequence_len)?, sin.narrow(D::Minus2, 0, sequence_len)?);
    // The kernel does not differentiate the tables.
    if cos.track_op() || sin.track_op() {
        return Rope.compose(&[input, &cos, &sin]);
    }
    apply(Rope, &[input, &cos, &sin])
}

/// The inputs are the tensor to rotate, and tables of exactly its sequence length.
struct Rope;

impl Operation for Rope {
    const NAME: &'static str = "rope";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let add_head_axis = |table: &Tensor| widen(table)?.unsqueeze(table.rank() - 2);
        let (cos, sin) = (add_head_axis(inputs[1])?, add_head_axis(inputs[2])?);
        let halves = widen(inputs[0])?.chunk(2, D::Minus1)?;
        let low = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
        let high = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
        Tensor::cat(&[low, high], D::Minus1)?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        Ok((rotate(inputs[0], inputs[1], inputs[2], T::one()), inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let Backward { inputs, gradient, .. } = arguments;
        Ok([Some(rotate(gradient, inputs[1], inputs[2], -T::one())), None, None])
    }
}

fn rotate<T: Real>(input: Operand, cos: Operand, sin: Operand, direction: T) -> CpuStorage {
    let (head_count, sequence_len, half) = (input.dims()[1], input.dims()[2], input.dims()[3] / 2);
    let batch_stride = if cos.dims().len() == 3 { sequence_len } else { 0 };
    let (mut cos_scratch, mut sin_scratch) = (Vec::new(), Vec::new());
    let cos: &[T] = cos.read(0..cos.get_element_count(), &mut cos_scratch);
    let sin: &[T] = sin.read(0..sin.get_element_count(), &mut sin_scratch);
    RowMap::over_rows([input]).run::<T>(
        #[inline(always)]
        |Block { first_row, inputs: [input], output, .. }| {
            let rows = output.chunks_exact_mut(2 * half).zip(input.chunks_exact(2 * half));
            for (row, (output, input)) in (first_row..).zip(rows) {
                let position =
                    row / (head_count * sequence_len) * batch_stride + row % sequence_len;
                let (cos, sin) = (&cos[position * half..][..half], &sin[position * half..][..half]);
                let (low, high) = input.split_at(half);
                let (low_output, high_output) = output.split_at_mut(half);
                let (high, high_output) = (&high[..half], &mut high_output[..half]);
                for index in 0..half {
                    let sin = sin[index] * direction;
                    low_output[index] = low[index] * cos[index] - high[index] * sin;
                    high_output[index] = high[index] * cos[index] + low[index] * sin;
                }
            }
        },
    )
}
