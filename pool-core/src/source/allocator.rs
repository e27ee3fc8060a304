//! A `TensorAllocator` as a source.

use alloc::sync::Arc;
use core::fmt::{self, Display};
use core::marker::PhantomData;
use core::ptr::NonNull;
#[cfg(feature = "std")]
use std::sync::Mutex;

#[cfg(not(feature = "std"))]
use spin::mutex::SpinMutex as Mutex;

use self::sealed::HostTensor;
use super::buffer::{
    ErasedBuffer, ErasedOwner, TensorBuffer, TensorElement, convert_element_count,
};
use super::error::BufferError;
use super::rent::TensorSource;
use crate::{CachedTensor, CachingAllocator, Element, TensorAllocator};

/// A [`TensorAllocator`] whose tensors the host can write: [`CachingAllocator`], and every
/// thread-safe allocator whose `Tensor` implements `AsMut<[T]>`. It is implemented automatically.
pub trait HostAllocator<T>:
    TensorAllocator<T, Tensor: HostTensor<T, Self>, Error: Display> + Send + Sized + 'static
{
}

impl<T, A> HostAllocator<T> for A where
    A: TensorAllocator<T, Tensor: HostTensor<T, A>, Error: Display> + Send + 'static
{
}

mod sealed {
    /// A tensor type of the allocator `A`.
    pub trait HostTensor<T, A>: Send + Sync {
        /// For a tensor that came from `A::allocate` and has not been used since, the pointer is
        /// exclusive and valid until the tensor is next moved or accessed.
        fn get_elements(&mut self) -> core::ptr::NonNull<[T]>;
    }
}

impl<T, A, Tensor: AsMut<[T]> + Send + Sync> HostTensor<T, A> for Tensor {
    fn get_elements(&mut self) -> NonNull<[T]> {
        self.as_mut().into()
    }
}

// `CachingAllocator` keeps no alias of a tensor that it returns. Another allocator could.
impl<T: Element> HostTensor<T, CachingAllocator<T>> for CachedTensor<T> {
    fn get_elements(&mut self) -> NonNull<[T]> {
        self.write(|elements| elements.into()).expect("a new tensor has no alias")
    }
}

/// A handle to a [`TensorAllocator`] of elements `T`, for the adapters' `with_allocator`. A clone
/// is another handle to the same allocator.
///
/// Each buffer comes from `allocate`, and is passed to `release` when it is dropped, on any
/// thread. For elements of another size than `T`, `allocate` receives a flat shape.
///
/// ```
/// use pool_core::source::{SharedAllocator, TensorSource};
/// use pool_core::{CachingAllocator, TensorAllocator};
///
/// let allocator = SharedAllocator::new(CachingAllocator::<f32>::new());
/// let buffer = allocator.rent_full(&[28, 28], 0.5_f32)?;
/// assert_eq!(allocator.with_lock(|inner| inner.busy_bytes()), size_of_val(&*buffer));
/// # Ok::<(), pool_core::source::BufferError>(())
/// ```
pub struct SharedAllocator<A, T> {
    allocator: Arc<Mutex<A>>,
    elements: PhantomData<T>,
}

impl<A: HostAllocator<T>, T: Element> SharedAllocator<A, T> {
    /// Wraps `allocator`, which lives until the last handle and the last buffer are dropped.
    pub fn new(allocator: A) -> Self {
        Self { allocator: Arc::new(Mutex::new(allocator)), elements: PhantomData }
    }

    /// Calls `access` with the allocator, under a mutex that is not re-entrant: `access` must not
    /// create or drop a buffer of this handle.
    pub fn with_lock<R>(&self, access: impl FnOnce(&mut A) -> R) -> R {
        #[cfg(feature = "std")]
        let mut guard = self.allocator.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        #[cfg(not(feature = "std"))]
        let mut guard = self.allocator.lock();
        access(&mut guard)
    }

    fn allocate_bytes(
        &self,
        shape: &[usize],
        element_size: usize,
    ) -> Result<ErasedBuffer, BufferError> {
        let flat_shape = [convert_element_count::<T>(shape, element_size)];
        let requested_shape = if element_size == size_of::<T>() { shape } else { &flat_shape };
        let tensor = self
            .with_lock(|allocator| allocator.allocate(requested_shape))
            .map_err(|error| BufferError::from_external(shape, error))?;
        let mut tensor = Arc::new(tensor);
        let elements =
            HostTensor::<T, A>::get_elements(Arc::get_mut(&mut tensor).expect("the Arc is new"));
        let owner = TensorOwner { allocator: self.clone(), tensor: Some(tensor) };
        // SAFETY: the tensor is new, so `elements` is exclusive. It stays at its address in the
        // `Arc`, and `owner` does not access it before the drop.
        Ok(unsafe { ErasedBuffer::new(elements, owner) })
    }
}

impl<A: HostAllocator<U>, U: Element> TensorSource for SharedAllocator<A, U> {
    fn rent_buffer<T: TensorElement>(
        &self,
        shape: &[usize],
        is_zeroed: bool,
    ) -> Result<TensorBuffer<T>, BufferError> {
        TensorBuffer::from_erased(shape, is_zeroed, |size| self.allocate_bytes(shape, size))
    }
}

impl<A, T> Clone for SharedAllocator<A, T> {
    fn clone(&self) -> Self {
        Self { allocator: self.allocator.clone(), elements: PhantomData }
    }
}

impl<A: fmt::Debug, T> fmt::Debug for SharedAllocator<A, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedAllocator").field(&self.allocator).finish()
    }
}

struct TensorOwner<A: HostAllocator<T>, T: Element> {
    allocator: SharedAllocator<A, T>,
    /// Never cloned. Moving a `Box` would invalidate pointers to elements that are stored inline.
    tensor: Option<Arc<A::Tensor>>,
}

impl<A: HostAllocator<T>, T: Element> ErasedOwner for TensorOwner<A, T> {
    fn rent_sibling(
        &self,
        shape: &[usize],
        element_size: usize,
    ) -> Result<ErasedBuffer, BufferError> {
        self.allocator.allocate_bytes(shape, element_size)
    }
}

impl<A: HostAllocator<T>, T: Element> Drop for TensorOwner<A, T> {
    fn drop(&mut self) {
        if let Some(tensor) = self.tensor.take().and_then(Arc::into_inner) {
            self.allocator.with_lock(|allocator| allocator.release(tensor));
        }
    }
}
