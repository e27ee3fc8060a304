//! The explicit pool.

mod all_shards;
mod blocks;
mod buffer;
mod fill;
#[cfg(all(feature = "std", unix))]
pub(crate) mod fork;
mod lease;
mod options;
#[cfg(feature = "std")]
pub(crate) mod policy;
#[cfg(feature = "std")]
mod reclaim_thread;
mod request;
mod shard;
pub(crate) mod shared;
mod stats;
mod store;
pub(crate) mod weak;

use alloc::alloc::Global;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::alloc::Allocator;
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

pub use lease::Lease;
pub use options::PoolOptions;
pub use stats::{Advice, PoolStats, Refusals};

use crate::error::unwrap_or_panic;
use crate::shape::element_count;
use crate::sync::get_thread_shard;
use crate::{Element, Error};
use buffer::Buffer;
use request::{Contents, Request};
use store::Store;

/// A pool of whole buffers, bucketed by size class. A clone is another handle to the same pool.
///
/// ```
/// use pool_core::TensorPool;
///
/// let pool = TensorPool::new();
/// let mut batch = pool.rent::<f32>(128 * 784);
/// batch.fill(0.5);
/// drop(batch);
///
/// let labels = pool.rent_zeroed::<u32>(100_000); // The same size class, so a hit.
/// assert_eq!((labels[0], pool.stats().hits), (0, 1));
/// ```
///
/// Each method that rents panics where its `try_` variant returns an error. Buffers come from the
/// upstream allocator `A`, and the pool's metadata from the global allocator. The pool is itself an
/// [`Allocator`].
pub struct TensorPool<A: Allocator = Global> {
    handle: Arc<Handle<A>>,
}

/// Closes the store when the last `TensorPool` is dropped. The store counts leases itself.
struct Handle<A: Allocator>(Arc<Store<A>>);

impl<A: Allocator> Drop for Handle<A> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl TensorPool {
    /// Creates a pool with the default options.
    pub fn new() -> Self {
        Self::with_options(PoolOptions::default())
    }

    /// Creates a pool with `options`.
    pub fn with_options(options: PoolOptions) -> Self {
        Self::with_options_in(options, Global).register_for_reclaim()
    }

    /// Returns an empty vector with at least this `capacity`. The pool no longer counts its buffer.
    #[track_caller]
    pub fn vec_with_capacity<T: Element>(&self, capacity: usize) -> Vec<T> {
        unwrap_or_panic(self.try_vec_with_capacity(capacity))
    }

    /// [`vec_with_capacity`](Self::vec_with_capacity) without the panic.
    pub fn try_vec_with_capacity<T: Element>(&self, capacity: usize) -> Result<Vec<T>, Error> {
        let mut vector = self.try_rent(capacity)?.into_vec();
        vector.clear();
        Ok(vector)
    }

    /// Caches any vector's buffer, or frees it if the options exclude it.
    pub fn recycle<T: Element>(&self, mut vector: Vec<T>) {
        if size_of::<T>() == 0 || vector.capacity() == 0 {
            return;
        }
        let request = Request::for_lease::<T>(get_thread_shard(), vector.capacity());
        if self.get_store().is_cacheable(request) {
            vector.resize(vector.capacity(), T::zeroed());
        }
        // SAFETY: the buffer came from the global allocator with the layout of `request`, and its
        // spare capacity was initialised above if it is cacheable.
        unsafe { self.get_store().insert_buffer(request, Buffer::from_vec(vector)) };
    }
}

impl<A: Allocator> TensorPool<A> {
    /// Creates a pool whose buffers come from `allocator`, such as a [`RegionPool`](crate::RegionPool).
    ///
    /// The allocator may be borrowed, and need not be thread-safe. With
    /// [`use_weak_references`](PoolOptions::use_weak_references), see
    /// [`register_for_reclaim`](Self::register_for_reclaim).
    pub fn with_options_in(options: PoolOptions, allocator: A) -> Self {
        Self::from_store(Store::new(options, allocator))
    }

    /// Lets any thread free this pool's cached buffers under memory pressure.
    ///
    /// It affects only a pool from [`with_options_in`](Self::with_options_in) that has
    /// [`use_weak_references`](PoolOptions::use_weak_references). Unregistered, such a pool frees
    /// them itself, at its next miss or call to [`stats`](Self::stats).
    #[must_use]
    pub fn register_for_reclaim(self) -> Self
    where
        A: Send + Sync + 'static,
    {
        if self.options().use_weak_references && !self.get_store().is_registered.swap(true, Relaxed)
        {
            #[cfg(all(feature = "std", unix))]
            fork::register_handlers();
            #[cfg(feature = "std")]
            policy::load_environment_if_unset();
            weak::register_pool(Arc::<Store<A>>::downgrade(&self.handle.0));
        }
        self
    }

    /// Rents exactly `len` elements, which may hold stale values.
    #[inline]
    #[track_caller]
    pub fn rent<T: Element>(&self, len: usize) -> Lease<T, A> {
        unwrap_or_panic(self.try_rent(len))
    }

    /// Rents exactly `len` zeroed elements.
    #[inline]
    #[track_caller]
    pub fn rent_zeroed<T: Element>(&self, len: usize) -> Lease<T, A> {
        unwrap_or_panic(self.try_rent_zeroed(len))
    }

    /// Rents the elements for `shape`, which may hold stale values.
    #[inline]
    #[track_caller]
    pub fn rent_shape<T: Element>(&self, shape: &[usize]) -> Lease<T, A> {
        unwrap_or_panic(self.try_rent_shape(shape))
    }

    /// Rents zeroed elements for `shape`.
    #[inline]
    #[track_caller]
    pub fn rent_shape_zeroed<T: Element>(&self, shape: &[usize]) -> Lease<T, A> {
        unwrap_or_panic(self.try_rent_shape_zeroed(shape))
    }

    /// [`rent`](Self::rent) without the panic.
    #[inline]
    pub fn try_rent<T: Element>(&self, len: usize) -> Result<Lease<T, A>, Error> {
        // SAFETY: the contents are initialised.
        unsafe { self.create_lease(len, Contents::Initialized) }
    }

    /// [`rent_zeroed`](Self::rent_zeroed) without the panic.
    #[inline]
    pub fn try_rent_zeroed<T: Element>(&self, len: usize) -> Result<Lease<T, A>, Error> {
        // SAFETY: the contents are zeroed, and so initialised.
        unsafe { self.create_lease(len, Contents::Zeroed) }
    }

    /// [`rent_shape`](Self::rent_shape) without the panic.
    #[inline]
    pub fn try_rent_shape<T: Element>(&self, shape: &[usize]) -> Result<Lease<T, A>, Error> {
        self.try_rent(element_count::<T>(shape)?)
    }

    /// [`rent_shape_zeroed`](Self::rent_shape_zeroed) without the panic.
    #[inline]
    pub fn try_rent_shape_zeroed<T: Element>(&self, shape: &[usize]) -> Result<Lease<T, A>, Error> {
        self.try_rent_zeroed(element_count::<T>(shape)?)
    }

    /// Caches one buffer with resident pages for each of `lens`, within the limits of the options.
    /// Repeat a length to cache several.
    pub fn warm_up<T: Element>(&self, lens: &[usize]) -> Result<(), Error> {
        let mut leases: Vec<_> =
            lens.iter().map(|&len| self.try_rent::<T>(len)).collect::<Result<_, _>>()?;
        leases.iter_mut().for_each(|lease| core::hint::black_box(lease).fill(T::zeroed()));
        Ok(())
    }

    /// Frees the cached buffers, and returns their total size in bytes.
    pub fn clear(&self) -> usize {
        self.get_store().clear()
    }

    /// Returns the pool's statistics.
    pub fn stats(&self) -> PoolStats {
        self.get_store().get_stats()
    }

    /// Returns the options that the pool was created with.
    pub fn options(&self) -> &PoolOptions {
        &self.get_store().options
    }

    fn from_store(store: Store<A>) -> Self {
        Self { handle: Arc::new(Handle(Arc::new(store))) }
    }

    #[inline(always)]
    fn get_store(&self) -> &Store<A> {
        &self.handle.0
    }

    /// # Safety
    ///
    /// With `Contents::Uninitialized`, the caller writes every element before any is read.
    #[inline(always)]
    unsafe fn create_lease<T: Element>(
        &self,
        len: usize,
        contents: Contents,
    ) -> Result<Lease<T, A>, Error> {
        // SAFETY: an `Arc`'s pointer is non-null, and `self` is a live handle. This function has
        // the same requirement on `contents` as `Lease::new`.
        unsafe {
            let store = NonNull::new_unchecked(Arc::as_ptr(&self.handle.0).cast_mut());
            Lease::new(store, get_thread_shard(), len, contents)
        }
    }
}

impl Default for TensorPool {
    fn default() -> Self {
        Self::new()
    }
}

impl<A: Allocator> Clone for TensorPool<A> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone() }
    }
}

impl<A: Allocator> fmt::Debug for TensorPool<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TensorPool");
        fields.field("options", self.options()).field("stats", &self.stats()).finish()
    }
}

// No user code runs under the pool's locks, so a panic never leaves a partial update.
impl<A: Allocator> UnwindSafe for TensorPool<A> {}
impl<A: Allocator> RefUnwindSafe for TensorPool<A> {}
impl<T: Element, A: Allocator> UnwindSafe for Lease<T, A> {}
impl<T: Element, A: Allocator> RefUnwindSafe for Lease<T, A> {}
