//! Shared storage, and tensors that alias it.

mod array;
mod caching;
mod shared;
mod traits;

pub use caching::{CachedTensor, CachingAllocator};
pub use shared::SharedData;
pub use traits::{Disposal, TensorAllocator, TensorStorage};
