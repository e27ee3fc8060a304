//! A tensor memory pool for ndarray.
//!
//! [`install!`] pools the result of every operation, with no change to the model. The constructors
//! here create a [`PooledArray`], whose buffer returns to a [`TensorPool`] on drop, and whose
//! operators rent their results. They need neither `install!` nor `std`.
//!
//! ```
//! let weights = pool_ndarray::full((784, 10), 0.5_f32)?;
//! let bias = ndarray::Array1::from_elem(10, 4.0);
//! for _ in 0..3 {
//!     let batch = pool_ndarray::from_shape_fn((32, 784), |(_, column)| (column % 2) as f32)?;
//!     let logits = batch.dot(&weights) + &bias;
//!     assert_eq!(logits[[0, 0]], 200.0);
//! }
//! assert_eq!(pool_ndarray::stats().hits, 4);
//! # Ok::<(), pool_ndarray::ArrayError>(())
//! ```
//!
//! [`with_pool`] and [`with_allocator`] give the same constructors on another source.

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;

mod construct;
mod operators;
mod traits;

mod dot;
mod elementwise;

mod array;
mod error;

pub use array::PooledArray;
pub use construct::*;
pub use error::ArrayError;
#[cfg(feature = "std")]
pub use pool_core::{
    BadSetting, GlobalPool, ReportTo, Settings, global, install, observe, span, step,
};

pool_core::reexport_pool_types!();
