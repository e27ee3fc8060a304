//! Layer and RMS normalisation. The backward pass recomputes each row's statistics from the input.

use candle_core::{CpuStorage, D, Result, Shape, Tensor, bail};

use super::operation::{Backward, Gradients, Operation, apply, get_last_dim, widen};
use crate::kernel::{
    Block, Operand, Real, RowMap, compute_sum, map_pairs, narrow_storage, reduce_sum,
};

/// Normalises the last dimension to mean 0 and variance 1, then scales by `alpha` and adds `beta`.
pub fn layer_norm(input: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { eps: eps.into(), removes_mean: true }.apply(input, alpha, Some(beta))
}

/// Divides the last dimension by its root mean square, then scales by `alpha`.
pub fn rms_norm(input: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { eps: eps.into(), removes_mean: false }.apply(input, alpha, None)
}

/// The inputs are the tensor to normalise, the weight and an optional bias.
pub(crate) struct Norm {
    pub eps: f64,
    pub removes_mean: bool,
}

impl Norm {
    pub fn apply(self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let name = if self.removes_mean { "layer_norm" } else { "rms_norm" };
        let width = get_last_dim(name, input)?;
        for (role, parameter) in [("weight", Some(weight)), ("bias", bias)] {
            if let Some(shape) = parameter.map(Tensor::shape).filter(|x| x.dims() != [width]) {
                let input_shape = input.shape();
                bail!(
                    "{name}: input shape {input_shape:?} needs a {role} of [{width}], got {shape:?}"
                );
            }
        }
        match bias {
            Some(bias) => apply(self, &[input, weight, bias]),
            None => apply(self, &[input, weight]),
        }
    }

    /// The mean of `row`, or zero for RMS normalisation.
    #[inline(always)]
    fn compute_center<T: Real>(&self, row: &[T]) -> T {
        if self.removes_mean {
            compute_sum(row) / T::round_from(row.len() as f64)
        } else {
            T::zero()
        }
    }

    /// The reciprocal of the root mean square deviation of `row` from `center`.
    #[inline(always)]
    fn compute_scale<T: Real>(&self, row: &[T], center: T) -> T {
        let square_sum = reduce_sum(row, row, |value, _| (value - center) * (value - center));
        let width = row.len() as f64;
        (T::round_from(width) / (square_sum + T::round_from(self.eps * width))).sqrt()
    }
}

impl Operation for Norm {
    const NAME: &'static str = "norm";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let mut values = widen(inputs[0])?;
        if self.removes_mean {
            values = values.broadcast_sub(&values.mean_keepdim(D::Minus1)?)?;
        }
        let deviation = (values.sqr()?.mean_keepdim(D::Minus1)? + self.eps)?.sqrt()?;
        values = values.broadcast_div(&deviation)?.broadcast_mul(&widen(inputs[1])?)?;
        if let Some(bias) = inputs.get(2) {
            values = values.broadcast_add(&widen(bias)?)?;
        }
        values.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let (_, width) = inputs[0].get_row_shape();
        let (mut weight_scratch, mut bias_scratch) = (Vec::new(), Vec::new());
        let weight: &[T] = inputs[1].read(0..width, &mut weight_scratch);
        let bias = inputs.get(2).map_or(&[][..], |bias| bias.read(0..width, &mut bias_scratch));
        let output = RowMap::over_rows([inputs[0]]).run::<T>(
            #[inline(always)]
            |Block { inputs: [input], output, .. }| {
                for (output, row) in output.chunks_exact_mut(width).zip(input.chunks_exact(width)) {
                    let center = self.compute_center(row);
                    let scale = self.compute_scale(row, center);
                    map_pairs(output, row, weight, |value, weight| {
                        (value - center) * scale * weight
                    });
                    for (output, &bias) in output.iter_mut().zip(bias) {
                        *output += bias;
                    }
                }
            },
        );
        Ok((output, inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let Backward { inputs, gradient, .. } = arguments;
        let (_, width) = gradient.get_row_shape();
        let mut weight_scratch = Vec::new();
        let weight: &[T] = inputs[1].read(0..width, &mut weight_scratch);
        let map = RowMap { sum_count: 2 * width, ..RowMap::over_rows([inputs[0], gradient]) };
        let (input_gradient, mut weight_gradient) = map.run_with_sums::<T>(
            #[inline(always)]
            |Block { inputs: [input, gradient], output, sums, .. }| {
                let (weight_sums, bias_sums) = sums.split_at_mut(width);
                let (weight, bias_sums) = (&weight[..width], &mut bias_sums[..width]);
                let rows = input.chunks_exact(width).zip(gradient.chunks_exact(width));
                for (output, (row, gradient)) in output.chunks_exact_mut(width).zip(rows) {
                    let center = self.compute_center(row);
                    let scale = self.compute_scale(row, center);
                    for index in 0..width {
                        weight_sums[index] += gradient[index] * ((row[index] - center) * scale);
                        bias_sums[index] += gradient[index];
                        output[index] = gradient[index] * weight[index];
                    }
                    // Removes the components along the constant row and along the normalised row.
                    let offset = self.compute_center(output);
                    let projection = reduce_sum(output, row, |left, right| left * (right - center));
                    let slope = projection * scale * scale / T::round_from(width as f64);
                    for (output, &value) in output.iter_mut().zip(row) {
                        *output = (*output - offset - (value - center) * slope) * scale;
                    }
                }
            },
        );
        let bias_gradient = weight_gradient.split_off(width);
        let narrow = |values| Some(narrow_storage(values, gradient.dtype()));
        Ok([Some(input_gradient), narrow(weight_gradient), narrow(bias_gradient)])
    }
}
