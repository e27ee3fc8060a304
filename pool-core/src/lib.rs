//! A memory pool for tensors.
//!
//! Tensor libraries allocate a new buffer for nearly every operation. The system allocator unmaps
//! large buffers when they are freed, so every step page-faults the same memory in again.
//! [`install!`] makes [`GlobalPool`] the global allocator, which caches that memory for the next
//! operation and accounts for it.
//!
//! ```
//! pool_core::install!();
//!
//! fn main() {
//!     let activations = vec![0.5_f32; 1 << 20];
//!     assert_eq!(pool_core::global::stats().busy_bytes, 4 << 20);
//!
//!     drop(activations);
//!     assert!(pool_core::global::trim() >= 4 << 20);
//! }
//! ```

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

// A module imports only from those listed after it.
#[cfg(feature = "adamw")]
pub mod adamw;
#[cfg(feature = "std")]
pub mod global;
#[cfg(feature = "std")]
pub mod observe;

pub mod source;

mod tensor;

mod pool;
mod region;

#[cfg(feature = "std")]
mod heap;

#[cfg(feature = "std")]
mod arena;
#[cfg(feature = "std")]
mod sys;

#[cfg(feature = "std")]
mod settings;

#[cfg(feature = "adamw")]
#[doc(hidden)]
pub mod parallel;
pub mod shape;

mod allocator_bridge;
mod element;
mod error;
mod size_class;
mod stats;
mod sync;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use arena::model::run as run_arena_program;

/// The trait that the three pools implement, and that [`TensorPool::with_options_in`] takes.
pub use core::alloc::{AllocError, Allocator};
pub use element::Element;
pub use error::Error;
#[cfg(feature = "std")]
pub use global::{GlobalPool, step};
#[cfg(feature = "std")]
pub use observe::span;
pub use pool::weak::reclaim;
pub use pool::{Advice, Lease, PoolOptions, PoolStats, Refusals, TensorPool};
pub use region::{RegionPool, RegionStats};
#[cfg(feature = "std")]
pub use settings::{BadSetting, ReportTo, Settings};
pub use stats::{DeviceStats, GlobalStats};
pub use tensor::{
    CachedTensor, CachingAllocator, Disposal, SharedData, TensorAllocator, TensorStorage,
};
