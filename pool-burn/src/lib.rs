//! A tensor memory pool for burn.
//!
//! [`install!`] pools the result of every operation, with no change to the model. The constructors
//! here create tensors whose bytes return to a [`TensorPool`] on drop. They need neither
//! `install!` nor `std`, and [`with_pool`] and [`with_allocator`] give them on another source.
//!
//! As in burn's constructors, the last argument is `&device` for the device's default dtype, or
//! `(&device, dtype)`. Values are converted as they are written, and an integer that is out of
//! range for the dtype panics, as it does in `Tensor::from_data`.
//!
//! ```
//! use burn::tensor::Device;
//!
//! let device = Device::flex();
//! let rows = [[0.5_f32; 784]; 32];
//! for _ in 0..3 {
//!     let batch = pool_burn::stack([32, 28, 28], &rows, &device)?;
//!     assert_eq!(batch.mean().into_scalar::<f32>(), 0.5);
//! }
//! assert_eq!(pool_burn::stats().hits, 2);
//! # Ok::<(), pool_burn::TensorError>(())
//! ```

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

pub mod device;
#[cfg(feature = "optim")]
pub mod optim;
#[cfg(feature = "train")]
pub mod train;

mod construct;
mod target;

mod buffer;
mod defaults;
mod error;
mod storable;

pub use construct::*;
pub use error::TensorError;
#[cfg(feature = "std")]
pub use pool_core::{
    BadSetting, GlobalPool, ReportTo, Settings, global, install, observe, span, step,
};
pub use storable::Storable;

pool_core::reexport_pool_types!();
