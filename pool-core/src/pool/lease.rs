//! A rented buffer.

use alloc::alloc::Global;
use alloc::vec::Vec;
use core::alloc::{Allocator, Layout};
use core::marker::PhantomData;
use core::mem::{self, ManuallyDrop};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, slice};

use super::buffer::Buffer;
use super::request::{Contents, Request};
use super::store::Store;
use crate::error::unwrap_or_panic;
use crate::{Element, Error};

/// A buffer rented from a [`TensorPool`](crate::TensorPool). It derefs to `[T]`, and is returned
/// when dropped: on any thread, and even after the pool was dropped.
///
/// It cannot be used after its return, or returned twice:
///
/// ```compile_fail,E0382
/// let lease = pool_core::TensorPool::new().rent::<f32>(8);
/// drop(lease);
/// let _ = lease[0];
/// ```
///
/// ```compile_fail,E0382
/// let lease = pool_core::TensorPool::new().rent::<f32>(8);
/// drop(lease);
/// drop(lease);
/// ```
pub struct Lease<T: Element, A: Allocator = Global> {
    buffer: Buffer,
    len: usize,
    /// The store and the index of the shard that count this lease. `None` if it is zero-sized.
    origin: Option<(NonNull<Store<A>>, usize)>,
    elements: PhantomData<T>,
}

// SAFETY: a lease owns its elements, which are `Send`. Its store is synchronised by locks, and
// calls or drops `A` on any thread, which `A: Send + Sync` allows.
unsafe impl<T: Element, A: Allocator + Send + Sync> Send for Lease<T, A> {}
// SAFETY: a shared lease exposes only `&[T]` and the synchronised store, and `T` and `A` are `Sync`.
unsafe impl<T: Element, A: Allocator + Send + Sync> Sync for Lease<T, A> {}

impl<T: Element, A: Allocator> Lease<T, A> {
    /// # Safety
    ///
    /// `store` came from `Arc::as_ptr`, and has a live handle or a live lease in `shard_index`.
    /// With `Contents::Uninitialized`, the caller writes every element before any is read.
    #[inline(always)]
    pub(super) unsafe fn new(
        store: NonNull<Store<A>>,
        shard_index: usize,
        len: usize,
        contents: Contents,
    ) -> Result<Self, Error> {
        let layout =
            Layout::array::<T>(len).map_err(|_| Error::Overflow { shape: [len].into() })?;
        if layout.size() == 0 {
            return Ok(Self::zero_sized(len));
        }
        let request = Request::for_lease::<T>(shard_index, len);
        // SAFETY: the handle or the lease that this function requires keeps the store alive.
        let buffer = unsafe { store.as_ref() }.acquire_buffer(request, contents)?;
        Ok(Self { buffer, len, origin: Some((store, shard_index)), elements: PhantomData })
    }

    /// Rents `len` elements, which may hold stale values, from the pool that this lease came from.
    ///
    /// An empty lease has no pool, so it returns an error for any `len` of non-zero size.
    pub fn rent_sibling(&self, len: usize) -> Result<Self, Error> {
        match self.origin {
            // SAFETY: `self` is a live lease of `store` in that shard.
            Some((store, shard_index)) => unsafe {
                Self::new(store, shard_index, len, Contents::Initialized)
            },
            None if len == 0 || size_of::<T>() == 0 => Ok(Self::zero_sized(len)),
            None => Err(Error::OutOfRange { offset: 0, count: len, len: 0 }),
        }
    }

    /// Returns a copy, rented from the same pool.
    pub fn try_clone(&self) -> Result<Self, Error> {
        let mut copy = self.rent_sibling(self.len)?;
        copy.copy_from_slice(self);
        Ok(copy)
    }

    /// Returns a pointer to the first element. Unlike the slice method, it creates no reference.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.buffer.as_ptr().cast()
    }

    /// `len` is 0, or `T` is zero-sized.
    const fn zero_sized(len: usize) -> Self {
        Self { buffer: Buffer::empty::<T>(), len, origin: None, elements: PhantomData }
    }

    /// Ends the lease. `buffer` is `None` if the caller keeps the allocation.
    #[inline]
    fn return_buffer(&mut self, buffer: Option<Buffer>) {
        if let Some((store, shard_index)) = self.origin.take() {
            let request = Request::for_lease::<T>(shard_index, self.len);
            // SAFETY: `new` acquired the buffer for this request, and `take` prevents a second return.
            unsafe { Store::return_lease(store, request, buffer) };
        }
    }
}

impl<T: Element> Lease<T> {
    /// Removes the buffer from the pool without a copy. [`recycle`](crate::TensorPool::recycle) returns it.
    ///
    /// A copy may be necessary only if the element size is not a power of two.
    pub fn into_vec(self) -> Vec<T> {
        if self.origin.is_none() || !self.buffer.get_size().is_multiple_of(size_of::<T>()) {
            return self.to_vec();
        }
        let mut lease = ManuallyDrop::new(self);
        lease.return_buffer(None);
        // SAFETY: the buffer came from the global allocator with the alignment of `T`, and holds
        // `len` initialised elements. Its size was checked above, and the lease is not dropped.
        unsafe { mem::replace(&mut lease.buffer, Buffer::empty::<T>()).into_vec(lease.len) }
    }
}

impl<T: Element, A: Allocator> Drop for Lease<T, A> {
    #[inline]
    fn drop(&mut self) {
        let buffer = mem::replace(&mut self.buffer, Buffer::empty::<T>());
        self.return_buffer(Some(buffer));
    }
}

impl<T: Element, A: Allocator> Deref for Lease<T, A> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the buffer is aligned for `T`, and holds `len` initialised elements.
        unsafe { slice::from_raw_parts(self.buffer.as_ptr().cast(), self.len) }
    }
}

impl<T: Element, A: Allocator> DerefMut for Lease<T, A> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the buffer is aligned for `T`, and exclusively holds `len` initialised elements.
        // An `Element` has no padding, so a write leaves every byte initialised.
        unsafe { slice::from_raw_parts_mut(self.buffer.as_ptr().cast(), self.len) }
    }
}

impl<T: Element, A: Allocator> AsRef<[T]> for Lease<T, A> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element, A: Allocator> AsMut<[T]> for Lease<T, A> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

/// An empty lease that has no pool.
impl<T: Element> Default for Lease<T> {
    fn default() -> Self {
        Self::zero_sized(0)
    }
}

/// Panics where [`Lease::try_clone`] returns an error.
impl<T: Element, A: Allocator> Clone for Lease<T, A> {
    #[track_caller]
    fn clone(&self) -> Self {
        unwrap_or_panic(self.try_clone())
    }
}

impl<T: Element> From<Lease<T>> for Vec<T> {
    fn from(lease: Lease<T>) -> Self {
        lease.into_vec()
    }
}

impl<T: Element + fmt::Debug, A: Allocator> fmt::Debug for Lease<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
