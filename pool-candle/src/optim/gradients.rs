//! Accumulation and clipping of gradients, in place on the CPU.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var, WithDType, bail};
use pool_core::adamw::{Float, Wide};

use crate::kernel::{
    Real, get_storage_address, has_cpu_kernel, parallel, read_operands, reduce_sum, vectorize,
    write_in_place,
};
use crate::ops::operation::{check_device, widen};

/// The element count of one task.
const CHUNK_LEN: usize = 1 << 16;

/// Sums the gradients of several micro-batches in one buffer per variable.
///
/// `GradStore::extend` also keeps the gradients of constants, and the graphs that gradients refer
/// to. This keeps neither. The [module's example](super) shows a step.
#[derive(Debug)]
pub struct GradientAccumulator {
    /// Each sum is contiguous, and no other tensor shares its storage.
    sums: Vec<(Var, Option<Tensor>)>,
    batch_count: usize,
}

impl GradientAccumulator {
    /// Accumulates the gradients of `vars`, and discards all others.
    pub fn new(vars: Vec<Var>) -> Self {
        let sums = list_unique(&vars).map(|var| (var.clone(), None)).collect();
        Self { sums, batch_count: 0 }
    }

    /// Differentiates `loss`, and adds the gradients without copying them.
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        // Each gradient from `backward` is the newly allocated result of an addition.
        self.add_with(&loss.backward()?, Tensor::contiguous)
    }

    /// Adds `gradients`. After an error in their shapes or dtypes, the sums are unchanged.
    pub fn add(&mut self, gradients: &GradStore) -> Result<()> {
        self.add_with(gradients, Tensor::force_contiguous)
    }

    fn add_with(
        &mut self,
        gradients: &GradStore,
        create_sum: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        for (var, _) in &self.sums {
            let check = |gradient| check_gradient("GradientAccumulator", var, gradient);
            gradients.get(var).map_or(Ok(()), check)?;
        }
        for (var, sum) in &mut self.sums {
            let Some(gradient) = gradients.get(var).map(Tensor::detach) else { continue };
            match sum {
                None => *sum = Some(create_sum(&gradient)?),
                Some(sum) if has_cpu_kernel(sum) => {
                    call_with_element_type!(sum.dtype(), add_on_cpu(sum, &gradient.contiguous()?))?;
                }
                Some(sum) => *sum = (&*sum + gradient)?,
            }
        }
        self.batch_count += 1;
        Ok(())
    }

    /// The number of micro-batches added since the last reset.
    pub fn batch_count(&self) -> usize {
        self.batch_count
    }

    /// Returns the sums, and resets the accumulator.
    pub fn take_sum(&mut self) -> GradStore {
        let mut gradients = GradStore::default();
        for (var, sum) in &mut self.sums {
            if let Some(sum) = sum.take() {
                gradients.insert(var, sum);
            }
        }
        self.batch_count = 0;
        gradients
    }

    /// Returns the sums divided by [`batch_count`](Self::batch_count), and resets the accumulator.
    pub fn take_mean(&mut self) -> Result<GradStore> {
        if self.batch_count > 1 {
            for sum in self.sums.iter_mut().filter_map(|(_, sum)| sum.as_mut()) {
                *sum = scale_in_place(sum, 1.0 / self.batch_count as f64)?;
            }
        }
        Ok(self.take_sum())
    }
}

/// Scales the gradients of `vars` so that their joint L2 norm is at most `max_norm`, and returns
/// the norm before scaling.
///
/// On the CPU it scales in place, so clones of the gradients change too. If the norm is NaN or
/// infinite, nothing changes: test the result, and skip that step.
pub fn clip_grad_norm(gradients: &mut GradStore, vars: &[Var], max_norm: f64) -> Result<f64> {
    if max_norm.is_nan() || max_norm <= 0.0 {
        bail!("clip_grad_norm: max_norm must be positive, got {max_norm}");
    }
    let entries = Vec::from_iter(
        list_unique(vars).filter_map(|var| Some((var, gradients.get(var)?.detach()))),
    );
    let (mut square_sums, mut device_sums) = (Vec::new(), Vec::new());
    for (_, gradient) in entries.iter().filter(|(_, gradient)| gradient.elem_count() > 0) {
        match gradient.dtype() {
            _ if !has_cpu_kernel(gradient) => device_sums.push(widen(gradient)?.sqr()?.sum_all()?),
            DType::F64 => square_sums.push(sum_squares_on_cpu::<f64>(gradient)?),
            _ => square_sums.push(sum_squares_on_cpu::<f32>(gradient)?),
        }
    }
    // All reductions are queued before the first transfer waits for the device.
    for sum in device_sums {
        square_sums.push(sum.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_scalar()?);
    }
    // `VarMap::all_vars` has a different order in each process, and the norm must not depend on it.
    square_sums.sort_by(f64::total_cmp);
    let norm = square_sums.iter().fold(0.0, |total, sum| total + sum).sqrt();
    if !norm.is_finite() || norm <= max_norm {
        return Ok(norm);
    }

    let mut storage_counts = HashMap::<usize, usize>::new();
    let stored = gradients.get_ids().filter_map(|&id| gradients.get_id(id));
    for tensor in stored.chain(vars.iter().map(Var::as_tensor)) {
        *storage_counts.entry(get_storage_address(tensor)).or_default() += 1;
    }
    for (var, gradient) in entries {
        // Writing to storage that a variable or another gradient shares would change that too.
        let gradient = match storage_counts[&get_storage_address(&gradient)] {
            1 => gradient.contiguous()?,
            _ => gradient.force_contiguous()?,
        };
        gradients.insert(var, scale_in_place(&gradient, max_norm / norm)?);
    }
    Ok(norm)
}

pub(super) fn check_gradient(name: &'static str, var: &Var, gradient: &Tensor) -> Result<()> {
    let [expected, actual] =
        [var, gradient].map(|tensor: &Tensor| (tensor.shape(), tensor.dtype()));
    if actual != expected {
        bail!("{name}: the gradient has shape and dtype {actual:?}, but its variable {expected:?}");
    }
    check_device(name, var, gradient)
}

/// The first occurrence of each variable, so that tied weights count once.
fn list_unique(vars: &[Var]) -> impl Iterator<Item = &Var> {
    let mut ids = HashSet::new();
    vars.iter().filter(move |var| ids.insert(var.id()))
}

fn sum_squares_on_cpu<T: Real>(tensor: &Tensor) -> Result<f64> {
    let len = tensor.elem_count();
    let mut sums = vec![0.0; len.div_ceil(CHUNK_LEN)];
    read_operands(&[tensor], |operands| {
        parallel::for_each(sums.iter_mut().enumerate(), |(index, sum)| {
            let mut scratch = Vec::new();
            let range = index * CHUNK_LEN..len.min((index + 1) * CHUNK_LEN);
            let values: &[T] = operands[0].read(range, &mut scratch);
            *sum = WithDType::to_f64(vectorize(
                #[inline(always)]
                || reduce_sum(values, values, |value, _| value * value),
            ));
            // The squares of finite `f32` values can overflow.
            if sum.is_infinite() {
                *sum = values.iter().map(|&value| WithDType::to_f64(value).powi(2)).sum();
            }
        });
    })?;
    Ok(sums.iter().sum())
}

fn add_on_cpu<E: WithDType + Float>(sum: &Tensor, addend: &Tensor) -> Result<()> {
    write_in_place::<E>(sum, Some(addend), |sum, addend| {
        parallel::for_each(
            sum.chunks_mut(CHUNK_LEN).zip(addend.chunks(CHUNK_LEN)),
            |(sum, addend)| {
                vectorize(
                    #[inline(always)]
                    || {
                        for (sum, addend) in sum.iter_mut().zip(addend) {
                            *sum = E::narrow(sum.widen() + addend.widen());
                        }
                    },
                );
            },
        );
        Ok(())
    })
}

/// Returns `tensor * factor`, in the storage of the contiguous `tensor` if it is on the CPU.
fn scale_in_place(tensor: &Tensor, factor: f64) -> Result<Tensor> {
    fn scale_on_cpu<E: WithDType + Float>(tensor: &Tensor, factor: f64) -> Result<()> {
        let factor = <E::Wide as Wide>::from_f64(factor);
        write_in_place::<E>(tensor, None, |values, _| {
            parallel::for_each(values.chunks_mut(CHUNK_LEN), |values| {
                values.iter_mut().for_each(|value| *value = E::narrow(value.widen() * factor));
            });
            Ok(())
        })
    }
    if !has_cpu_kernel(tensor) {
        return (widen(tensor)? * factor)?.to_dtype(tensor.dtype());
    }
    call_with_element_type!(tensor.dtype(), scale_on_cpu(tensor, factor))?;
    Ok(tensor.clone())
}
