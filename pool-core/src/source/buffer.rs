//! A buffer whose type does not depend on its source.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::alloc::Allocator;
use core::any::{Any, TypeId};
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;
use core::{fmt, slice};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

use super::error::BufferError;
use crate::shape::element_count;
use crate::{Element, Error, Lease};

/// An element type of a [`TensorBuffer`]: every [`Element`], and types with invalid bit patterns,
/// such as `bool`.
pub trait TensorElement:
    CheckedBitPattern<Bits: Element> + NoUninit + Zeroable + Send + Sync
{
}

impl<T: CheckedBitPattern<Bits: Element> + NoUninit + Zeroable + Send + Sync> TensorElement for T {}

/// Returns whether stale bytes are valid values of `T`.
#[inline]
pub(super) fn allows_any_bits<T: TensorElement>() -> bool {
    TypeId::of::<T>() == TypeId::of::<T::Bits>()
}

/// The elements of one tensor. It derefs to `[T]`, and returns to its source when dropped.
pub struct TensorBuffer<T: TensorElement> {
    /// Valid values of `T`, in memory that `owner` keeps alive and does not access.
    elements: NonNull<[T]>,
    pub(super) owner: Owner<T::Bits>,
}

pub(super) enum Owner<B: Element> {
    /// A lease of [`TensorPool::shared`](crate::TensorPool::shared).
    SharedLease(Lease<B>),
    /// A lease of another pool over the global allocator.
    Lease(Lease<B>),
    Vec(Vec<B>),
    Erased(Box<dyn ErasedOwner>),
}

/// The owner of a buffer from any other source.
pub(super) trait ErasedOwner: Send + Sync {
    /// Rents a buffer for `shape`, with elements of `element_size` bytes, from the same source.
    /// The size of `shape` in bytes is at most `isize::MAX`.
    fn rent_sibling(
        &self,
        shape: &[usize],
        element_size: usize,
    ) -> Result<ErasedBuffer, BufferError>;
}

pub(super) struct ErasedBuffer {
    /// Initialised, writable memory that `owner` keeps alive and does not access.
    bytes: NonNull<[u8]>,
    owner: Box<dyn ErasedOwner>,
}

// SAFETY: the buffer exclusively owns its elements, and both they and every owner are `Send`.
unsafe impl<T: TensorElement> Send for TensorBuffer<T> {}
// SAFETY: a shared buffer exposes only `&[T]` and its owner, which are `Sync`.
unsafe impl<T: TensorElement> Sync for TensorBuffer<T> {}
impl<T: TensorElement> UnwindSafe for TensorBuffer<T> {}
impl<T: TensorElement> RefUnwindSafe for TensorBuffer<T> {}

impl<T: TensorElement> TensorBuffer<T> {
    /// Returns a pointer to the first element. Unlike the slice method, it creates no reference.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.elements.as_ptr().cast()
    }

    /// Returns the same buffer with an element type that allows any bit pattern.
    #[inline]
    pub fn into_bits(self) -> TensorBuffer<T::Bits> {
        let elements = NonNull::slice_from_raw_parts(self.elements.cast(), self.elements.len());
        TensorBuffer { elements, owner: self.owner }
    }

    /// Converts the buffer to a vector. Only memory of the global allocator can become one, so a
    /// buffer of a `Vec` or of a `TensorPool<Global>` moves, and any other buffer is copied.
    pub fn into_vec(self) -> Vec<T> {
        let mut bits = ManuallyDrop::new(match self.owner {
            Owner::SharedLease(lease) | Owner::Lease(lease) => lease.into_vec(),
            Owner::Vec(vector) => vector,
            Owner::Erased(_) => return self.to_vec(),
        });
        // SAFETY: `CheckedBitPattern` gives `T` the layout of `T::Bits`, the vector holds this
        // buffer's valid values of `T`, and it is not dropped.
        unsafe { Vec::from_raw_parts(bits.as_mut_ptr().cast(), bits.len(), bits.capacity()) }
    }

    /// # Safety
    ///
    /// The elements of `lease` are valid values of `T`.
    #[inline]
    pub(super) unsafe fn from_bits(
        mut lease: Lease<T::Bits>,
        create_owner: impl FnOnce(Lease<T::Bits>) -> Owner<T::Bits>,
    ) -> Self {
        let len = lease.len();
        Self {
            elements: create_pointer(lease.as_mut_ptr().cast(), len),
            owner: create_owner(lease),
        }
    }

    /// # Safety
    ///
    /// The elements of `lease` are valid values of `T`.
    #[inline]
    pub(super) unsafe fn from_bits_in<A: Allocator + Send + Sync + 'static>(
        lease: Lease<T::Bits, A>,
    ) -> Self {
        // The downcast is resolved at compile time, and saves the box for the global allocator.
        let mut slot = Some(lease);
        if let Some(lease) = (&mut slot as &mut dyn Any).downcast_mut().and_then(Option::take) {
            // SAFETY: the elements are valid values of `T`, as this function requires.
            return unsafe { Self::from_bits(lease, Owner::Lease) };
        }
        let mut lease = slot.expect("a failed downcast leaves the lease in the slot");
        let len = lease.len();
        let elements = create_pointer(lease.as_mut_ptr().cast(), len);
        Self { elements, owner: Owner::Erased(Box::new(lease)) }
    }

    /// Rents bytes for `shape` through `rent`, which receives the element size.
    pub(super) fn from_erased(
        shape: &[usize],
        is_zeroed: bool,
        rent: impl FnOnce(usize) -> Result<ErasedBuffer, BufferError>,
    ) -> Result<Self, BufferError> {
        let add_shape = |cause| BufferError::new(shape, cause);
        let count = element_count::<T>(shape).map_err(add_shape)?;
        let size = count * size_of::<T>();
        let ErasedBuffer { bytes, owner } = rent(size_of::<T>())?;
        let first = if size == 0 { NonNull::dangling() } else { bytes.cast::<T>() };
        if bytes.len() < size {
            let len = bytes.len() / size_of::<T>();
            return Err(add_shape(Error::OutOfRange { offset: 0, count, len }));
        }
        if !first.is_aligned() {
            let (address, element) = (first.addr().get(), core::any::type_name::<T>());
            return Err(add_shape(Error::Misaligned { address, bytes: size, element }));
        }
        if is_zeroed || !allows_any_bits::<T>() {
            // SAFETY: `bytes` is writable, and its size and alignment were checked above.
            unsafe { first.write_bytes(0, count) };
        }
        let elements = NonNull::slice_from_raw_parts(first, count);
        Ok(Self { elements, owner: Owner::Erased(owner) })
    }
}

impl ErasedBuffer {
    /// # Safety
    ///
    /// `elements` is initialised and writable until `owner` is dropped, and nothing else accesses it.
    pub(super) unsafe fn new<T: Element>(
        elements: NonNull<[T]>,
        owner: impl ErasedOwner + 'static,
    ) -> Self {
        let bytes = NonNull::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>());
        Self { bytes, owner: Box::new(owner) }
    }
}

/// Returns how many `T` hold `shape` with elements of `element_size` bytes.
pub(super) fn convert_element_count<T>(shape: &[usize], element_size: usize) -> usize {
    let size = shape.iter().fold(element_size, |size, &len| size.saturating_mul(len));
    size.div_ceil(size_of::<T>().max(1))
}

impl<T: Element, A: Allocator + Send + Sync + 'static> ErasedOwner for Lease<T, A> {
    fn rent_sibling(
        &self,
        shape: &[usize],
        element_size: usize,
    ) -> Result<ErasedBuffer, BufferError> {
        let len = convert_element_count::<T>(shape, element_size);
        let mut lease = self.rent_sibling(len).map_err(|cause| BufferError::new(shape, cause))?;
        // SAFETY: a lease exclusively owns `len` initialised elements, which do not move with it.
        Ok(unsafe { ErasedBuffer::new(create_pointer(lease.as_mut_ptr(), len), lease) })
    }
}

#[inline]
fn create_pointer<T>(first: *mut T, len: usize) -> NonNull<[T]> {
    NonNull::slice_from_raw_parts(NonNull::new(first).expect("a buffer is not null"), len)
}

impl<T: Element, A: Allocator + Send + Sync + 'static> From<Lease<T, A>> for TensorBuffer<T> {
    #[inline]
    fn from(lease: Lease<T, A>) -> Self {
        // SAFETY: an `Element` is its own `Bits` type, and any bits are a valid value of it.
        unsafe { Self::from_bits_in(lease) }
    }
}

/// Takes the vector's buffer without a copy. It is freed, not cached, on drop.
impl<T: TensorElement> From<Vec<T>> for TensorBuffer<T> {
    fn from(vector: Vec<T>) -> Self {
        let mut bits: Vec<T::Bits> = bytemuck::cast_vec(vector);
        let elements = create_pointer(bits.as_mut_ptr().cast(), bits.len());
        Self { elements, owner: Owner::Vec(bits) }
    }
}

impl<T: TensorElement> Deref for TensorBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `elements` holds valid values of `T`, and `owner` keeps them alive.
        unsafe { self.elements.as_ref() }
    }
}

impl<T: TensorElement> DerefMut for TensorBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: only this buffer accesses `elements`, which holds valid values of `T`. `NoUninit`
        // guarantees that a write leaves every byte initialised, as the source requires.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), self.elements.len()) }
    }
}

impl<T: TensorElement + fmt::Debug> fmt::Debug for TensorBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
