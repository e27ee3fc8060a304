//! One optimizer step with accumulation and clipping, and the saved state of a run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use pool_candle::optim::{AdamW, GradientAccumulator, clip_grad_norm};

use super::backend::Backend;
use super::model::LanguageModel;

const WEIGHTS_FILE: &str = "model.safetensors";
const OPTIMIZER_FILE: &str = "optimizer.safetensors";

enum AnyAdamW {
    Candle(candle_nn::AdamW),
    Fused(AdamW),
}

/// Trains the variables of a model.
pub struct Trainer {
    model: LanguageModel,
    vars: VarMap,
    optimizer: AnyAdamW,
    max_grad_norm: Option<f64>,
}

impl Trainer {
    /// Uses the AdamW of the model's backend. Without `max_grad_norm`, gradients are not clipped.
    pub fn new(
        model: LanguageModel,
        vars: VarMap,
        learning_rate: f64,
        max_grad_norm: Option<f64>,
    ) -> Result<Self> {
        let optimizer = match model.backend {
            Backend::Candle => {
                AnyAdamW::Candle(candle_nn::AdamW::new_lr(vars.all_vars(), learning_rate)?)
            }
            _ => AnyAdamW::Fused(AdamW::new_lr(vars.all_vars(), learning_rate)?),
        };
        Ok(Self { model, vars, optimizer, max_grad_norm })
    }

    /// Takes one step on the mean gradient of `micro_batches`, and returns their mean loss.
    pub fn run_step(&mut self, micro_batches: &[Tensor]) -> Result<f32> {
        let (vars, batch_count) = (self.vars.all_vars(), micro_batches.len());
        let mut mean_loss = 0.0;
        let mut compute_loss = |batch| -> Result<Tensor> {
            let loss = (self.model.compute_loss(batch)? / batch_count as f64)?;
            let value = loss.to_scalar::<f32>()?;
            ensure!(value.is_finite(), "the loss is {value}; lower the learning rate");
            mean_loss += value;
            Ok(loss)
        };
        match &mut self.optimizer {
            AnyAdamW::Fused(optimizer) => {
                let mut accumulator = GradientAccumulator::new(vars.clone());
                for batch in micro_batches {
                    accumulator.backward(&compute_loss(batch)?)?;
                }
                let mut gradients = accumulator.take_sum();
                if let Some(max_norm) = self.max_grad_norm {
                    let norm = clip_grad_norm(&mut gradients, &vars, max_norm)?;
                    ensure!(
                        norm.is_finite(),
                        "the gradient norm is {norm}; lower the learning rate"
                    );
                }
                optimizer.step(&gradients)?;
            }
            AnyAdamW::Candle(optimizer) => {
                let mut gradients = GradStore::default();
                for batch in micro_batches {
                    gradients.extend(compute_loss(batch)?.backward()?)?;
                }
                if let Some(max_norm) = self.max_grad_norm {
                    clip_with_candle(&mut gradients, &vars, max_norm)?;
                }
                optimizer.step(&gradients)?;
            }
        }
        Ok(mean_loss)
    }

    /// Writes the trained variables, the optimizer's state and a copy of each of `metadata_paths`
    /// to the new `directory`.
    pub fn save(&self, directory: &Path, metadata_paths: &[PathBuf]) -> Result<()> {
        let AnyAdamW::Fused(optimizer) = &self.optimizer else {
            bail!("candle's AdamW cannot be saved")
        };
        // The rename publishes all files at once, so that they are always from the same step.
        let partial = directory.with_extension("partial");
        fs::create_dir_all(&partial)?;
        self.vars.save(partial.join(WEIGHTS_FILE))?;
        File::options().write(true).open(partial.join(WEIGHTS_FILE))?.sync_all()?;
        optimizer.save_state(&self.vars, partial.join(OPTIMIZER_FILE))?;
        for path in metadata_paths {
            fs::copy(path, partial.join(path.file_name().context("expected a file path")?))?;
        }
        Ok(fs::rename(partial, directory)?)
    }

    /// Restores what [`save`](Self::save) wrote, and returns its step count. `learning_rate`
    /// overrides the saved one.
    pub fn load(&mut self, directory: &Path, learning_rate: Option<f64>) -> Result<usize> {
        let AnyAdamW::Fused(optimizer) = &mut self.optimizer else {
            bail!("candle's AdamW cannot be resumed")
        };
        optimizer.load_state(&self.vars, directory.join(OPTIMIZER_FILE))?;
        optimizer.set_learning_rate(learning_rate.unwrap_or(optimizer.learning_rate()));
        let weights = pool_candle::var_builder(
            &[directory.join(WEIGHTS_FILE)],
            candle_core::DType::F32,
            &Device::Cpu,
        )?;
        for (name, var) in self.vars.data().lock().ok().context("the VarMap is poisoned")?.iter() {
            var.set(&weights.get(var.shape(), name)?.to_device(var.device())?)?;
        }
        Ok(optimizer.step_count())
    }
}

fn clip_with_candle(gradients: &mut GradStore, vars: &[Var], max_norm: f64) -> Result<()> {
    let mut square_sum = 0.0;
    for gradient in vars.iter().filter_map(|var| gradients.get(var)) {
        square_sum += f64::from(gradient.sqr()?.sum_all()?.to_scalar::<f32>()?);
    }
    let factor = max_norm / square_sum.sqrt();
    for var in vars.iter().filter(|_| factor < 1.0) {
        if let Some(gradient) = gradients.remove(var) {
            gradients.insert(var, (gradient.detach() * factor)?);
        }
    }
    Ok(())
}
