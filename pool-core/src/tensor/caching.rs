//! Tensors that alias pooled buffers.

#![forbid(unsafe_code)]

use alloc::sync::Arc;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::{fmt, mem};

use spin::RwLock;
use tinyvec::TinyVec;

use super::shared::{SharedData, check_range};
use super::traits::{Disposal, TensorAllocator};
use crate::shape::element_count;
use crate::stats::ByteCount;
use crate::{Element, Error, TensorPool};

/// A [`TensorAllocator`] over a [`TensorPool`], for an engine that reshapes and aliases tensors.
///
/// ```
/// use pool_core::{CachingAllocator, TensorAllocator};
///
/// let mut allocator = CachingAllocator::<f32>::new();
/// let image = allocator.allocate(&[28, 28])?;
/// let flat = allocator.alias(&[784], &image)?;
/// image.write(|pixels| pixels.fill(0.5))?;
/// assert_eq!((flat.data()?[783], allocator.busy_bytes()), (0.5, 784 * 4));
///
/// drop((image, flat));
/// assert!(allocator.busy_bytes() == 0 && allocator.free_bytes() >= 784 * 4);
/// # Ok::<(), pool_core::Error>(())
/// ```
#[derive(Debug)]
pub struct CachingAllocator<T> {
    accounting: Arc<Accounting>,
    elements: core::marker::PhantomData<T>,
}

/// Accounts for the buffers allocated since the last reset.
#[derive(Debug)]
struct Accounting {
    pool: TensorPool,
    /// It guards no data, so Relaxed suffices.
    busy_bytes: AtomicUsize,
}

/// A shape and a buffer of a [`CachingAllocator`]. It is released when dropped.
pub struct CachedTensor<T: Element> {
    shape: TinyVec<[usize; 4]>,
    len: usize,
    /// Only try-locked, so that a closure that accesses an alias gets an error instead of a deadlock.
    buffer: Arc<RwLock<SharedBuffer<T>>>,
}

/// The buffer that a tensor and its aliases share.
struct SharedBuffer<T: Element> {
    data: SharedData<T>,
    /// The length of the longest tensor that has used the buffer.
    required_len: usize,
    /// `None` once ownership is waived.
    accounting: Option<Arc<Accounting>>,
}

impl<T: Element> SharedBuffer<T> {
    fn new(
        data: SharedData<T>,
        required_len: usize,
        accounting: Option<Arc<Accounting>>,
    ) -> Result<Self, Error> {
        check_range(0, required_len, data.len())?;
        if let Some(accounting) = &accounting {
            accounting.busy_bytes.fetch_add(size_of_val(&*data), Relaxed);
        }
        Ok(Self { data, required_len, accounting })
    }

    fn stop_accounting(&mut self) -> Option<Arc<Accounting>> {
        let accounting = self.accounting.take()?;
        accounting.busy_bytes.fetch_sub(size_of_val(&*self.data), Relaxed);
        Some(accounting)
    }
}

impl<T: Element> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        if let Some(accounting) = self.stop_accounting() {
            cache_buffer(&accounting.pool, mem::take(&mut self.data));
        }
    }
}

/// Caches the buffer, unless another reference to it exists.
fn cache_buffer<T: Element>(pool: &TensorPool, data: SharedData<T>) {
    if !data.is_leased()
        && let Ok(vector) = data.try_into_vec()
    {
        pool.recycle(vector);
    }
}

impl<T: Element> CachedTensor<T> {
    /// Returns the dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns a copy-on-write snapshot of the elements. Later writes do not change it.
    pub fn data(&self) -> Result<SharedData<T>, Error> {
        self.buffer.try_read().ok_or(Error::InUse)?.data.slice(0, self.len)
    }

    /// Calls `change` with the mutable elements. Aliases observe the writes.
    ///
    /// Meanwhile every other use of the buffer, from any thread, gets [`Error::InUse`].
    pub fn write<R>(&self, change: impl FnOnce(&mut [T]) -> R) -> Result<R, Error> {
        Ok(change(&mut self.try_lock_buffer()?.data.try_make_mut()?[..self.len]))
    }

    fn try_lock_buffer(&self) -> Result<spin::RwLockWriteGuard<'_, SharedBuffer<T>>, Error> {
        self.buffer.try_write().ok_or(Error::InUse)
    }
}

impl<T: Element> CachingAllocator<T> {
    /// Creates an allocator with its own pool, which has the default options.
    pub fn new() -> Self {
        Self::with_pool(TensorPool::new())
    }

    /// Creates an allocator that caches in `pool`.
    pub fn with_pool(pool: TensorPool) -> Self {
        let accounting = Arc::new(Accounting { pool, busy_bytes: AtomicUsize::new(0) });
        Self { accounting, elements: core::marker::PhantomData }
    }

    /// Returns the pool that caches its buffers.
    pub fn pool(&self) -> &TensorPool {
        &self.accounting.pool
    }
}

impl<T: Element> TensorAllocator<T> for CachingAllocator<T> {
    type Tensor = CachedTensor<T>;
    type Storage = SharedData<T>;
    type Error = Error;

    fn allocate(&mut self, shape: &[usize]) -> Result<CachedTensor<T>, Error> {
        self.allocate_on(shape, self.pool().try_rent_shape(shape)?.freeze())
    }

    fn allocate_on(
        &mut self,
        shape: &[usize],
        storage: SharedData<T>,
    ) -> Result<CachedTensor<T>, Error> {
        let len = element_count::<T>(shape)?;
        let buffer = SharedBuffer::new(storage, len, Some(self.accounting.clone()))?;
        Ok(CachedTensor { shape: shape.into(), len, buffer: Arc::new(RwLock::new(buffer)) })
    }

    fn alias(
        &mut self,
        shape: &[usize],
        tensor: &CachedTensor<T>,
    ) -> Result<CachedTensor<T>, Error> {
        let len = element_count::<T>(shape)?;
        let mut buffer = tensor.try_lock_buffer()?;
        check_range(0, len, buffer.data.len())?;
        buffer.required_len = buffer.required_len.max(len);
        Ok(CachedTensor { shape: shape.into(), len, buffer: tensor.buffer.clone() })
    }

    fn release(&mut self, tensor: CachedTensor<T>) {
        drop(tensor);
    }

    fn repin(
        &mut self,
        tensor: &mut CachedTensor<T>,
        storage: SharedData<T>,
        old: Disposal,
    ) -> Result<(), Error> {
        let repinned = self.allocate_on(&tensor.shape, storage)?;
        let last = Arc::into_inner(mem::replace(tensor, repinned).buffer).map(RwLock::into_inner);
        if let (Some(mut buffer), Disposal::Free) = (last, old) {
            buffer.stop_accounting();
            drop(mem::take(&mut buffer.data).try_into_vec());
        }
        Ok(())
    }

    fn cast(&mut self, tensor: &CachedTensor<T>, storage: SharedData<T>) -> Result<(), Error> {
        let mut buffer = tensor.try_lock_buffer()?;
        *buffer = SharedBuffer::new(storage, buffer.required_len, Some(self.accounting.clone()))?;
        Ok(())
    }

    fn waive_ownership(&mut self, tensor: &CachedTensor<T>) -> Result<SharedData<T>, Error> {
        let mut buffer = tensor.try_lock_buffer()?;
        if buffer.data.is_leased() {
            // A lease would return to the pool when dropped, so it is converted to a vector.
            buffer.data = mem::take(&mut buffer.data)
                .try_into_vec()
                .unwrap_or_else(|data| data.to_vec())
                .into();
        }
        buffer.stop_accounting();
        Ok(buffer.data.clone())
    }

    fn adopt(&mut self, storage: SharedData<T>) {
        if let Ok(vector) = storage.try_into_vec() {
            self.pool().recycle(vector);
        }
    }

    fn reset(&mut self, keep_cached_memory: bool) {
        *self = Self::with_pool(self.pool().clone());
        if !keep_cached_memory {
            self.pool().clear();
        }
    }

    fn busy_bytes(&self) -> usize {
        self.accounting.busy_bytes.load(Relaxed)
    }

    fn free_bytes(&self) -> usize {
        self.pool().stats().free_bytes
    }
}

impl<T: Element> Default for CachingAllocator<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Element> fmt::Display for CachingAllocator<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (busy, free) = (self.busy_bytes(), self.free_bytes());
        write!(
            f,
            "{} busy, {} free, {} in all",
            ByteCount(busy),
            ByteCount(free),
            ByteCount(busy + free)
        )
    }
}

impl<T: Element> fmt::Debug for CachedTensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachedTensor").field("shape", &self.shape).finish_non_exhaustive()
    }
}
