//! The sources of the adapters' buffers, and the constructor logic that the adapters share.
//!
//! A [`TensorPool`](crate::TensorPool) over any upstream allocator is a [`TensorSource`], and so
//! is a [`TensorAllocator`](crate::TensorAllocator) inside a [`SharedAllocator`]. Each rents out
//! [`TensorBuffer`]s, which an adapter wraps in its framework's tensor type.

mod allocator;
mod rent;
mod storage;
mod with_pool;

mod buffer;
mod error;

pub use allocator::{HostAllocator, SharedAllocator};
pub use buffer::{TensorBuffer, TensorElement};
pub use error::{BufferError, check_element_count};
pub use rent::{SharedPool, TensorSource};
pub use storage::{read_storage, share_storage};
