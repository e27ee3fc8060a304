//! A fused AdamW with saved state, gradient accumulation and gradient clipping.
//!
//! ```
//! use candle_core::{Device, Var};
//! use candle_nn::Optimizer;
//! use pool_candle::optim::{AdamW, GradientAccumulator, clip_grad_norm};
//!
//! let vars = vec![Var::new(&[3_f32, 4.0], &Device::Cpu)?];
//! let mut optimizer = AdamW::new_lr(vars.clone(), 1e-3)?;
//! let mut accumulator = GradientAccumulator::new(vars.clone());
//! for _micro_batch in 0..4 {
//!     accumulator.backward(&vars[0].sqr()?.sum_all()?)?;
//! }
//! let mut gradients = accumulator.take_mean()?;
//! assert_eq!(clip_grad_norm(&mut gradients, &vars, 1.0)?, 10.0);
//! optimizer.step(&gradients)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

#![forbid(unsafe_code)]

/// Calls `function::<E>(..)` with the element type of `dtype`, which must have a CPU kernel.
macro_rules! call_with_element_type {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            candle_core::DType::F16 => $function::<half::f16>($($argument),*),
            candle_core::DType::BF16 => $function::<half::bf16>($($argument),*),
            candle_core::DType::F32 => $function::<f32>($($argument),*),
            _ => $function::<f64>($($argument),*),
        }
    };
}

mod adamw;
mod gradients;
mod state;

pub use adamw::AdamW;
pub use candle_nn::ParamsAdamW;
pub use gradients::{GradientAccumulator, clip_grad_norm};
