//! A tensor memory pool for candle, and training operations that lower its peak memory.
//!
//! [`install!`] pools the result of every operation, with no change to the model. The rest is
//! opt-in, and removes memory that no allocator can:
//!
//! - [`ops`], [`loss`], [`Linear`], [`LayerNorm`] and [`RmsNorm`] replace their candle-nn namesakes
//!   with single graph nodes that have a fused backward pass.
//! - [`checkpoint()`] recomputes a function's activations instead of retaining them.
//! - [`optim`] has a fused AdamW, gradient accumulation and gradient clipping.
//! - [`var_builder`] and [`trainable_var_builder`] load weights without a second copy.
//!
//! ```
//! use candle_core::{Device, Var};
//! use candle_nn::Optimizer;
//!
//! pool_candle::install!();
//!
//! fn main() -> candle_core::Result<()> {
//!     let weights = Var::from_tensor(&pool_candle::full((784, 10), 0.5_f32, &Device::Cpu)?)?;
//!     let mut optimizer = pool_candle::optim::AdamW::new_lr(vec![weights.clone()], 1e-3)?;
//!     for _ in 0..3 {
//!         let batch = pool_candle::from_fn((32, 784), |index| (index % 2) as f32, &Device::Cpu)?;
//!         optimizer.backward_step(&batch.matmul(&weights)?.sqr()?.mean_all()?)?;
//!     }
//!     assert!(pool_candle::stats().hits > 0);
//!     Ok(())
//! }
//! ```
//!
//! candle cannot return a tensor's buffer safely, so the constructors recycle only through
//! [`GlobalPool`], and without it they allocate as candle does. [`WithPool`] says when the
//! constructors on another source copy.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod loss;
pub mod ops;
pub mod optim;

mod checkpoint;
mod construct;
mod kernel;
mod layers;
mod random;
mod sources;
mod weights;

pub use checkpoint::{checkpoint, checkpoint_many, is_recomputing};
pub use construct::{fill_with, from_fn, from_iter, from_slice, full, stack, zeros};
pub use layers::{LayerNorm, Linear, RmsNorm};
pub use pool_core::global::stats;
pub use pool_core::{
    BadSetting, GlobalPool, ReportTo, Settings, global, install, observe, span, step,
};
pub use sources::{WithPool, from_lease, from_storage, with_allocator, with_pool};
pub use weights::{detached_var_builder, trainable_var_builder, var_builder};

pool_core::reexport_pool_types!();
