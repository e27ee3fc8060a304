//! Cross-entropy losses that retain no probabilities.
//!
//! As in candle, a target equal to the maximum of its integer type, such as `u32::MAX`, is ignored:
//! its row adds zero to the sum, and still counts in the mean's denominator.

#![forbid(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use candle_core::{CpuStorage, D, DType, Result, Shape, Tensor, WithDType, bail};

use crate::checkpoint::checkpoint_many;
use crate::kernel::{
    Block, Dense, Matrix, Operand, Product, Real, RowMap, compute_max, exponentiate,
    narrow_storage, parallel, vectorize,
};
use crate::ops::linear::{Affine, add_row_sum, collect_inputs};
use crate::ops::operation::{
    Backward, Gradients, Operation, apply, get_composed_chunk_len, select_chunk_rows, widen,
};

const IGNORED_TARGET: u32 = u32::MAX;
/// The rows in a chunk of logits on the CPU, and the fewest elsewhere. With fewer, packing the
/// weight for each chunk slows the matrix products.
const CHUNK_ROWS: usize = 256;
/// The fewest logits that are worth waking a thread for.
const MIN_TASK_LEN: usize = 1 << 15;

/// The mean negative log-likelihood of `targets` under the softmax of `logits`.
///
/// `logits` is `(rows, classes)`, and `targets` holds one class index per row.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let name = CrossEntropy::NAME;
    let &[row_count, class_count] = logits.dims() else {
        bail!("{name}: expected logits of shape (rows, classes), got {:?}", logits.shape())
    };
    apply(CrossEntropy(read_targets(name, targets, &[row_count], class_count)?), &[logits])
}

/// `cross_entropy(head.forward(hidden), targets)`, with only a chunk of the logits alive at a time.
///
/// `hidden` is `(.., width)`, and `targets` has its leading dimensions, or is flat. On the CPU the
/// gradients of tracked inputs are computed with the loss, so that no product is repeated: to
/// evaluate only, pass detached tensors.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # let vars = candle_nn::VarMap::new();
/// # let weights = candle_nn::VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
/// let head = candle_nn::linear_no_bias(16, 1000, weights)?;
/// let hidden = Tensor::zeros((2, 3, 16), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[[5_u32, 0, 999], [7, 7, 1]], &Device::Cpu)?;
/// let loss = pool_candle::loss::linear_cross_entropy(&hidden, &head, &targets)?;
/// assert!((loss.to_scalar::<f32>()? - 1000_f32.ln()).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy(
    hidden: &Tensor,
    head: &candle_nn::Linear,
    targets: &Tensor,
) -> Result<Tensor> {
    let name = LinearCrossEntropy::NAME;
    let inputs = collect_inputs(name, hidden, head)?;
    let operation = LinearCrossEntropy {
        targets: read_targets(
            name,
            targets,
            &hidden.dims()[..hidden.rank() - 1],
            inputs[1].dim(0)?,
        )?,
        is_tracked: [0, 1, 2].map(|index| inputs.get(index).is_some_and(|input| input.track_op())),
        gradients: Mutex::new(None),
    };
    apply(operation, &inputs)
}

/// Validates `targets`, and copies them to the host.
fn read_targets(
    name: &str,
    targets: &Tensor,
    row_dims: &[usize],
    class_count: usize,
) -> Result<Vec<u32>> {
    fn read_as<I: WithDType + Into<i64>>(targets: &Tensor, ignored: I) -> Result<Vec<Option<i64>>> {
        let values = targets.flatten_all()?.to_vec1::<I>()?.into_iter();
        Ok(values.map(|value| (value != ignored).then(|| value.into())).collect())
    }
    if targets.dims() != row_dims && targets.dims() != [row_dims.iter().product::<usize>()] {
        bail!("{name}: expected targets of shape {row_dims:?}, got {:?}", targets.shape());
    }
    if !(1..=IGNORED_TARGET as usize).contains(&class_count) {
        bail!("{name}: the class count must be in 1..={IGNORED_TARGET}, got {class_count}");
    }
    let values = match targets.dtype() {
        DType::U8 => read_as(targets, u8::MAX),
        DType::U32 => read_as(targets, u32::MAX),
        DType::I16 => read_as(targets, i16::MAX),
        DType::I32 => read_as(targets, i32::MAX),
        DType::I64 => read_as(targets, i64::MAX),
        dtype => bail!("{name}: expected integer targets, got {dtype:?}"),
    }?;
    let check_range = |(index, target)| match target {
        None => Ok(IGNORED_TARGET),
        Some(target) if (0..class_count as i64).contains(&target) => Ok(target as u32),
        Some(target) => {
            bail!("{name}: target {target} at index {index} is not in 0..{class_count}")
        }
    };
    values.into_iter().enumerate().map(check_range).collect()
}

/// Returns the loss of one row, and replaces its `logits` with their gradient times `scale`.
#[inline(always)]
fn differentiate_row<T: Real>(logits: &mut [T], target: u32, scale: T) -> T {
    if target == IGNORED_TARGET {
        logits.fill(T::zero());
        return T::zero();
    }
    let (max, target_logit) = (compute_max(logits), logits[target as usize]);
    let sum = exponentiate(logits, max);
    let factor = scale / sum;
    for value in &mut *logits {
        *value *= factor;
    }
    logits[target as usize] -= scale;
    sum.ln() - (target_logit - max)
}

/// The mean of `losses` as a scalar of `dtype`.
fn compute_mean<T: Real>(losses: &[T], dtype: DType) -> (CpuStorage, Shape) {
    let sum: f64 = losses.iter().map(|&loss| WithDType::to_f64(loss)).sum();
    (narrow_storage(vec![T::round_from(sum / losses.len() as f64)], dtype), Shape::from(()))
}

/// The sum of the rows' losses divided by `row_count`, in the compute dtype.
fn compose_loss(logits: &Tensor, targets: &Tensor, row_count: usize) -> Result<Tensor> {
    let logits = widen(logits)?;
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
    let losses = (shifted.exp()?.sum_keepdim(D::Minus1)?.log()? - shifted.gather(targets, 1)?)?;
    let losses = targets.eq(IGNORED_TARGET)?.where_cond(&losses.zeros_like()?, &losses)?;
    losses.sum_all()? / row_count as f64
}

/// Holds the targets. The input is the logits.
struct CrossEntropy(Vec<u32>);

impl Operation for CrossEntropy {
    const NAME: &'static str = "cross_entropy";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let targets = Tensor::from_slice(&self.0, (self.0.len(), 1), inputs[0].device())?;
        compose_loss(&inputs[0].contiguous()?, &targets, self.0.len())?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let (_, class_count) = inputs[0].get_row_shape();
        let map =
            RowMap { output_width: 1, output_dtype: T::DTYPE, ..RowMap::over_rows([inputs[0]]) };
        let losses = map.run::<T>(
            #[inline(always)]
            |Block { first_row, inputs: [logits], output, .. }| {
                let mut logits = logits.to_vec();
                let rows = logits.chunks_exact_mut(class_count).zip(&self.0[first_row..]);
                for (loss, (logits, &target)) in output.iter_mut().zip(rows) {
                    *loss = differentiate_row(logits, target, T::one());
                }
            },
        );
        Ok(compute_mean::<T>(losses.as_slice()?, inputs[0].dtype()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let (row_count, class_count) = arguments.inputs[0].get_row_shape();
        let scale = arguments.gradient.read::<T>(0..1, &mut Vec::new())[0]
            / T::round_from(row_count as f64);
        let gradient = RowMap::over_rows([arguments.inputs[0]]).run::<T>(
            #[inline(always)]
            |Block { first_row, inputs: [logits], output, .. }| {
                output.copy_from_slice(logits);
                for (row, &target) in output.chunks_exact_mut(class_count).zip(&self.0[first_row..])
                {
                    differentiate_row(row, target, scale);
                }
            },
        );
        Ok([Some(gradient), None, None])
    }
}

/// The inputs are those of [`Affine`].
struct LinearCrossEntropy {
    targets: Vec<u32>,
    is_tracked: [bool; 3],
    /// The gradients of the loss in the compute dtype, until the first backward pass takes them.
    gradients: Mutex<Option<[CpuStorage; 3]>>,
}

impl LinearCrossEntropy {
    /// Returns each row's loss and the gradients. Those of untracked inputs are empty.
    fn run_chunks<T: Real>(&self, inputs: &[Operand]) -> (Vec<T>, [CpuStorage; 3]) {
        let ((row_count, width), class_count) = (inputs[0].get_row_shape(), inputs[1].dims()[0]);
        let (hidden, weight) = (Dense::<T>::with_merged_rows(inputs[0]), Dense::new(inputs[1]));
        let (hidden, weight) = (hidden.get_matrix(&[]), weight.get_matrix(&[]));
        let mut bias_scratch = Vec::new();
        let bias = inputs.get(2).map(|bias| bias.read(0..class_count, &mut bias_scratch));
        let lens = [row_count * width, class_count * width, class_count];
        let mut gradients = [0, 1, 2]
            .map(|index| vec![T::zero(); if self.is_tracked[index] { lens[index] } else { 0 }]);
        let (mut losses, mut logits) = (vec![T::zero(); row_count], Vec::new());

        let chunk_rows = select_chunk_rows(row_count, CHUNK_ROWS);
        for start in (0..row_count).step_by(chunk_rows) {
            let rows = start..row_count.min(start + chunk_rows);
            let hidden = hidden.slice_rows(rows.clone());
            Product::new(hidden, weight.transpose()).write_to(&mut logits, bias);
            self.differentiate_chunk(&mut logits, start, &mut losses[rows.clone()]);
            let gradient = Matrix::from_rows(&logits, rows.len(), class_count);
            if self.is_tracked[0] {
                Product::new(gradient, weight)
                    .add_to(&mut gradients[0][start * width..rows.end * width]);
            }
            if self.is_tracked[1] {
                Product::new(gradient.transpose(), hidden).add_to(&mut gradients[1]);
            }
            if self.is_tracked[2] {
                add_row_sum(gradient, rows.len(), &mut gradients[2]);
            }
        }
        (losses, gradients.map(T::to_cpu_storage_owned))
    }

    /// Writes the `losses` of the rows from `first_row`, and replaces `logits` with their gradient.
    fn differentiate_chunk<T: Real>(&self, logits: &mut [T], first_row: usize, losses: &mut [T]) {
        let class_count = logits.len() / losses.len();
        let scale = T::round_from(1.0 / self.targets.len() as f64);
        let task_rows = MIN_TASK_LEN.div_ceil(class_count);
        let tasks = (logits.chunks_mut(task_rows * class_count).zip(losses.chunks_mut(task_rows)))
            .zip(self.targets[first_row..].chunks(task_rows));
        parallel::for_each(tasks, |((logits, losses), targets)| {
            vectorize(
                #[inline(always)]
                || {
                    let rows = logits.chunks_exact_mut(class_count).zip(targets);
                    for (loss, (logits, &target)) in losses.iter_mut().zip(rows) {
                        *loss = differentiate_row(logits, target, scale);
                    }
                },
            );
        });
    }
}

impl Operation for LinearCrossEntropy {
    const NAME: &'static str = "linear_cross_entropy";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (row_count, (class_count, width)) = (self.targets.len(), inputs[1].dims2()?);
        let hidden = inputs[0].reshape((row_count, width))?;
        let max_rows = (get_composed_chunk_len() / class_count).max(CHUNK_ROWS);
        let chunk_rows = select_chunk_rows(row_count, max_rows);
        let mut losses = Vec::new();
        for (index, targets) in self.targets.chunks(chunk_rows).enumerate() {
            let chunk = hidden.narrow(0, index * chunk_rows, targets.len())?;
            let targets = Tensor::from_slice(targets, (targets.len(), 1), hidden.device())?;
            let compute_loss = move |inputs: &[Tensor]| {
                compose_loss(&Affine.compose(&Vec::from_iter(inputs))?, &targets, row_count)
            };
            let inputs = [&[&chunk], &inputs[1..]].concat();
            losses.push(match chunk_rows == row_count {
                true => compute_loss(&Vec::from_iter(inputs.into_iter().cloned()))?,
                false => checkpoint_many(&inputs, compute_loss)?,
            });
        }
        Tensor::stack(&losses, 0)?.sum_all()?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let (losses, gradients) = self.run_chunks::<T>(inputs);
        *self.gradients.lock().unwrap_or_else(PoisonError::into_inner) = Some(gradients);
        Ok(compute_mean(&losses, inputs[0].dtype()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let stored = self.gradients.lock().unwrap_or_else(PoisonError::into_inner).take();
        let gradients = stored.unwrap_or_else(|| self.run_chunks::<T>(arguments.inputs).1);
        let scale = arguments.gradient.read::<T>(0..1, &mut Vec::new())[0];
        Ok(gradients.map(|storage| {
            let mut values = T::cpu_storage_data(storage).expect("`run_chunks` stores `T`");
            if scale != T::one() {
                values.iter_mut().for_each(|value| *value *= scale);
            }
            Some(narrow_storage(values, arguments.output.dtype()))
        }))
    }
}
