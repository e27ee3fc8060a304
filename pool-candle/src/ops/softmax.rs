//! Softmax. Its backward pass reads only the output.

use candle_core::{CpuStorage, D, Result, Shape, Tensor};

use super::operation::{Backward, Gradients, Operation, apply, get_last_dim, widen};
use crate::kernel::{Block, Operand, Real, RowMap, compute_max, exponentiate, reduce_sum};

/// Softmax over the last dimension. As in candle, a row of only negative infinities gives NaN.
pub fn softmax_last_dim(input: &Tensor) -> Result<Tensor> {
    get_last_dim(Softmax::NAME, input)?;
    apply(Softmax, &[input])
}

struct Softmax;

impl Operation for Softmax {
    const NAME: &'static str = "softmax_last_dim";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let input = widen(inputs[0])?;
        let powers = input.broadcast_sub(&input.detach().max_keepdim(D::Minus1)?)?.exp()?;
        powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let (_, width) = inputs[0].get_row_shape();
        let output = RowMap::over_rows([inputs[0]]).run::<T>(
            #[inline(always)]
            |Block { inputs: [input], output, .. }| {
                output.copy_from_slice(input);
                for row in output.chunks_exact_mut(width) {
                    let scale = exponentiate(row, compute_max(row)).recip();
                    for value in row {
                        *value *= scale;
                    }
                }
            },
        );
        Ok((output, inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let (_, width) = arguments.output.get_row_shape();
        let gradient = RowMap::over_rows([arguments.output, arguments.gradient]).run::<T>(
            #[inline(always)]
            |Block { inputs: [probabilities, gradient], output, .. }| {
                let rows = probabilities.chunks_exact(width).zip(gradient.chunks_exact(width));
                for (output, (probabilities, gradient)) in output.chunks_exact_mut(width).zip(rows)
                {
                    let mean = reduce_sum(probabilities, gradient, |left, right| left * right);
                    for index in 0..width {
                        output[index] = probabilities[index] * (gradient[index] - mean);
                    }
                }
            },
        );
        Ok([Some(gradient), None, None])
    }
}
