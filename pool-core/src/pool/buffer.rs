//! An untyped allocation, and the key of the bucket that caches it.

use alloc::vec::Vec;
use core::alloc::{Allocator, Layout};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use crate::Element;
use crate::size_class::SizeClasses;

/// Eight classes per doubling waste at most 12.5%.
type Classes = SizeClasses<3>;

/// Identifies a bucket: the buffers of one alignment whose sizes round up to one size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BucketKey {
    align_bits: u16,
    class: u16,
}

impl BucketKey {
    /// `size` must not be 0.
    #[inline]
    pub(super) fn new(size: usize, align: usize) -> Self {
        Self { align_bits: align.trailing_zeros() as u16, class: Classes::ceil(size) as u16 }
    }

    /// Returns the size that satisfies every request for this bucket.
    #[inline]
    pub(super) fn get_class_size(self) -> usize {
        Classes::size(self.class.into())
    }

    #[inline]
    pub(super) fn get_align(self) -> usize {
        1 << self.align_bits
    }

    /// Returns the indices into a table by alignment and then by size class.
    #[inline]
    pub(super) fn to_indices(self) -> [usize; 2] {
        [self.align_bits.into(), self.class.into()]
    }

    pub(super) fn from_indices([align_bits, class]: [usize; 2]) -> Self {
        Self { align_bits: align_bits as u16, class: class as u16 }
    }
}

/// Owns an allocation. It is two words, so that it is passed in registers: its holder tracks the
/// alignment, the allocator and whether the bytes are initialised, and frees it explicitly.
#[must_use]
pub(super) struct Buffer {
    pointer: NonNull<u8>,
    size: usize,
}

// SAFETY: a buffer is the unique owner of plain bytes, like a `Box<[MaybeUninit<u8>]>`.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference to a buffer does not access its bytes.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Returns a zero-sized buffer that is aligned for `T`. It must not be freed.
    pub(super) const fn empty<T>() -> Self {
        Self { pointer: NonNull::<T>::dangling().cast(), size: 0 }
    }

    pub(super) fn allocate(
        layout: Layout,
        is_zeroed: bool,
        allocator: &impl Allocator,
    ) -> Option<Self> {
        let block =
            if is_zeroed { allocator.allocate_zeroed(layout) } else { allocator.allocate(layout) };
        Some(Self { pointer: block.ok()?.cast(), size: layout.size() })
    }

    /// # Safety
    ///
    /// The caller owns the `size` bytes at `pointer`, and transfers them to the buffer.
    #[inline]
    pub(super) unsafe fn from_raw_parts(pointer: NonNull<u8>, size: usize) -> Self {
        Self { pointer, size }
    }

    /// Takes the whole capacity of `vector`.
    pub(super) fn from_vec<T: Element>(vector: Vec<T>) -> Self {
        let mut vector = ManuallyDrop::new(vector);
        let size = vector.capacity() * size_of::<T>();
        // SAFETY: a vector's pointer is never null.
        Self { pointer: unsafe { NonNull::new_unchecked(vector.as_mut_ptr().cast()) }, size }
    }

    /// # Safety
    ///
    /// The buffer came from the global allocator with the alignment of `T`. Its size is a non-zero
    /// multiple of the size of `T`, and its first `len` elements are initialised.
    pub(super) unsafe fn into_vec<T: Element>(self, len: usize) -> Vec<T> {
        // SAFETY: by this function's contract, the capacity gives the layout of the allocation.
        // Any initialised bytes are a valid `Element`.
        unsafe { Vec::from_raw_parts(self.as_ptr().cast(), len, self.size / size_of::<T>()) }
    }

    /// # Safety
    ///
    /// The buffer came from `allocator` with the alignment of `key`, and is not empty.
    pub(super) unsafe fn free(self, key: BucketKey, allocator: &impl Allocator) {
        // SAFETY: this size and alignment are the layout that `allocator` allocated it with.
        unsafe {
            let layout = Layout::from_size_align_unchecked(self.size, key.get_align());
            allocator.deallocate(self.pointer, layout);
        }
    }

    #[inline]
    pub(super) fn get_size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.pointer.as_ptr()
    }

    /// Sets the first `byte_count` bytes, or all if there are fewer, to `value`.
    #[inline]
    pub(super) fn fill_bytes(&mut self, byte_count: usize, value: u8) {
        // SAFETY: the buffer owns `size` bytes, and no more are written.
        unsafe { self.pointer.write_bytes(value, byte_count.min(self.size)) };
    }
}
