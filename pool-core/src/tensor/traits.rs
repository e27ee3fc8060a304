//! The interfaces of tensor storage and tensor allocators, for the host and for devices.

use alloc::vec::Vec;
use core::fmt::Display;

/// The memory of a tensor, on the host or on a device. Its `Display` is one line.
///
/// [`SharedData`](crate::SharedData) is the host implementation.
pub trait TensorStorage<T>: Display {
    /// The error type of the fallible methods.
    type Error;
    /// A pending download. Await it, or poll it with [`Waker::noop`](core::task::Waker::noop).
    type Download: Future<Output = Result<Vec<T>, Self::Error>>;

    /// Returns the capacity in elements.
    fn capacity(&self) -> usize;

    /// Grows the capacity to at least `count` elements, and preserves the contents.
    fn reserve(&mut self, count: usize) -> Result<(), Self::Error>;

    /// Writes `count` elements, from `offset` in `source`, to index 0. It grows if necessary.
    fn upload(&mut self, source: &[T], offset: usize, count: usize) -> Result<(), Self::Error>;

    /// Returns a copy of the first `count` elements. It blocks until the device is done.
    fn download(&self, count: usize) -> Result<Vec<T>, Self::Error>;

    /// Starts an asynchronous [`download`](Self::download).
    fn start_download(&self, count: usize) -> Self::Download;

    /// Returns the backing array and this storage's offset in it, or `None` if the host cannot read it.
    fn shared_access(&self) -> Option<(&[T], usize)>;

    /// Whether anything else uses the memory: another owner, or pending work on a device.
    fn is_in_use(&self) -> bool;

    /// Whether the memory is on a device.
    fn is_device_memory(&self) -> bool;
}

/// What happens to a buffer when its last tensor is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    /// It is cached for reuse.
    Cache,
    /// It is freed.
    Free,
}

/// Allocates tensors, and accounts for their buffers. Several tensors may alias one buffer.
///
/// [`CachingAllocator`](crate::CachingAllocator) is the host implementation.
pub trait TensorAllocator<T>: Display {
    /// A shape and a reference to a buffer.
    type Tensor;
    /// A buffer.
    type Storage: TensorStorage<T>;
    /// The error type of the fallible methods.
    type Error;

    /// Allocates a tensor with its own buffer, which may hold stale values.
    fn allocate(&mut self, shape: &[usize]) -> Result<Self::Tensor, Self::Error>;

    /// Creates a tensor on `storage`, which then counts as busy and must be large enough for `shape`.
    fn allocate_on(
        &mut self,
        shape: &[usize],
        storage: Self::Storage,
    ) -> Result<Self::Tensor, Self::Error>;

    /// Creates a reshape or alias that shares the buffer of `tensor`.
    fn alias(
        &mut self,
        shape: &[usize],
        tensor: &Self::Tensor,
    ) -> Result<Self::Tensor, Self::Error>;

    /// Releases a tensor. Its buffer is cached if no other tensor uses it.
    fn release(&mut self, tensor: Self::Tensor);

    /// Moves only this tensor to `storage`. `old` applies if no other tensor uses its old buffer.
    fn repin(
        &mut self,
        tensor: &mut Self::Tensor,
        storage: Self::Storage,
        old: Disposal,
    ) -> Result<(), Self::Error>;

    /// Replaces the buffer of this tensor and its aliases with `storage`, and caches the old one.
    fn cast(&mut self, tensor: &Self::Tensor, storage: Self::Storage) -> Result<(), Self::Error>;

    /// Returns a tensor's buffer, and stops counting and caching it. Its tensors stay readable.
    fn waive_ownership(&mut self, tensor: &Self::Tensor) -> Result<Self::Storage, Self::Error>;

    /// Adds an unused buffer to the cache.
    fn adopt(&mut self, storage: Self::Storage);

    /// Stops counting every tensor, and clears the cache unless `keep_cached_memory` is true. A live
    /// tensor keeps its own data.
    fn reset(&mut self, keep_cached_memory: bool);

    /// Returns the bytes in the buffers of counted tensors. A shared buffer counts once.
    fn busy_bytes(&self) -> usize;

    /// Returns the cached bytes.
    fn free_bytes(&self) -> usize;

    /// Returns the sum of the busy and the free bytes.
    fn total_bytes(&self) -> usize {
        self.busy_bytes() + self.free_bytes()
    }
}
