//! AdamW in one fused pass.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, WithDType};
use candle_nn::{Optimizer, ParamsAdamW};
use pool_core::adamw::{Float, Update};

use super::gradients::check_gradient;
use crate::kernel::{get_compute_dtype, get_storage_address, has_cpu_kernel, write_in_place};

/// A drop-in for [`candle_nn::AdamW`] that updates each parameter in one pass, with no temporaries.
///
/// It is vectorised, and threaded on large parameters. For `f16` and `bf16` it computes and keeps
/// the moments in `f32`, so it rounds less than candle's. On other devices the update is composed
/// from candle's operations. Unlike candle's, its state can be [saved](Self::save_state).
#[derive(Debug)]
pub struct AdamW {
    pub(super) parameters: Vec<Parameter>,
    pub(super) params: ParamsAdamW,
    pub(super) step_count: usize,
}

pub(super) struct Parameter {
    pub var: Var,
    /// The first and second moments: contiguous, unshared, and in the compute dtype. They are
    /// allocated at the first gradient, so an unused variable has none.
    pub moments: Option<[Tensor; 2]>,
}

impl std::fmt::Debug for Parameter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.var.fmt(formatter)
    }
}

impl AdamW {
    /// Uses the default hyperparameters, except for `learning_rate`.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// The current hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Sets the hyperparameters of later steps.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// The number of steps taken, including those of a loaded state.
    pub fn step_count(&self) -> usize {
        self.step_count
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let floats = vars.into_iter().filter(|var| var.dtype().is_float());
        let parameters = floats.map(|var| Parameter { var, moments: None }).collect();
        Ok(Self { parameters, params, step_count: 0 })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        // A mismatched gradient must not leave the model partly updated.
        for Parameter { var, .. } in &self.parameters {
            grads.get(var).map_or(Ok(()), |gradient| check_gradient("AdamW", var, gradient))?;
        }
        self.step_count += 1;
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let update = Update { lr, beta1, beta2, eps, weight_decay, time: self.step_count };
        for Parameter { var, moments } in &mut self.parameters {
            let Some(gradient) = grads.get(var).map(Tensor::detach) else { continue };
            let create_moment =
                || Tensor::zeros(var.shape(), get_compute_dtype(var.dtype()), var.device());
            let moments = match moments {
                Some(moments) => moments,
                None => moments.insert([create_moment()?, create_moment()?]),
            };
            if has_cpu_kernel(var) {
                call_with_element_type!(
                    var.dtype(),
                    update_on_cpu(&update, var, &gradient, moments)
                )?;
            } else {
                update_composed(&update, var, &gradient, moments)?;
            }
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

fn update_on_cpu<E: WithDType + Float<Wide: WithDType>>(
    update: &Update,
    var: &Var,
    gradient: &Tensor,
    [first, second]: &[Tensor; 2],
) -> Result<()> {
    // `backward` returns contiguous gradients with their own storage, so this rarely copies.
    let gradient = match get_storage_address(gradient) == get_storage_address(var) {
        true => gradient.force_contiguous()?,
        false => gradient.contiguous()?,
    };
    write_in_place::<E::Wide>(first, None, |first, _| {
        write_in_place::<E::Wide>(second, None, |second, _| {
            write_in_place::<E>(var, Some(&gradient), |values, gradient| {
                update.apply(values, gradient, first, second);
                Ok(())
            })
        })
    })
}

fn update_composed(
    update: &Update,
    var: &Var,
    gradient: &Tensor,
    [first, second]: &mut [Tensor; 2],
) -> Result<()> {
    let Update { lr, beta1, beta2, eps, weight_decay, .. } = *update;
    let [correction1, correction2] = update.compute_bias_corrections();
    let gradient = gradient.to_dtype(first.dtype())?;
    *first = ((&*first * beta1)? + (&gradient * (1.0 - beta1))?)?;
    *second = ((&*second * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
    let step = ((&*first * (lr * correction1))? / ((&*second * correction2)?.sqrt()? + eps)?)?;
    let decayed = (var.detach().to_dtype(first.dtype())? * (1.0 - lr * weight_decay))?;
    var.set(&(decayed - step)?.to_dtype(var.dtype())?)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn composed_update_matches_the_kernel() -> Result<()> {
        let create_state = || -> Result<_> {
            let var = Var::new(&[0.5, -2.0, 3.0], &Device::Cpu)?;
            Ok(([var.zeros_like()?, var.zeros_like()?], var))
        };
        let ((fused_moments, fused), (mut moments, composed)) = (create_state()?, create_state()?);
        for time in 1..5 {
            let update =
                Update { lr: 0.1, beta1: 0.9, beta2: 0.99, eps: 1e-8, weight_decay: 0.1, time };
            let gradient = fused.detach().sin()?;
            update_on_cpu::<f64>(&update, &fused, &gradient, &fused_moments)?;
            update_composed(&update, &composed, &gradient, &mut moments)?;
        }
        assert!(fused.sub(&composed)?.abs()?.max_all()?.to_scalar::<f64>()? < 1e-14);
        Ok(())
    }
}
