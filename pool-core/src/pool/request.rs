//! The parameters of one allocation from a pool. They are passed again when it is returned.

use core::alloc::Layout;

use super::buffer::BucketKey;

/// The interface that a buffer is used through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// A `Lease`. Every byte of its buffer is initialised when the buffer enters the cache.
    Lease,
    /// A block of the `Allocator` trait. It may be returned with uninitialised bytes.
    Block,
}

/// What the requested bytes must contain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    Zeroed,
    /// Any initialised values.
    Initialized,
    /// The caller writes the bytes before it reads them.
    Uninitialized,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) shard_index: usize,
    /// Non-zero, and at most `isize::MAX`.
    pub(super) size: usize,
    pub(super) element_size: usize,
    pub(super) element_count: usize,
    /// The bucket of `size`, and of the buffer that satisfies the request.
    pub(super) key: BucketKey,
    pub(super) owner: Owner,
}

impl Request {
    /// The size of `element_count` elements must be non-zero and at most `isize::MAX`.
    #[inline(always)]
    pub(super) fn for_lease<T>(shard_index: usize, element_count: usize) -> Self {
        let (element_size, size) = (size_of::<T>(), element_count * size_of::<T>());
        let key = BucketKey::new(size, align_of::<T>());
        Self { shard_index, size, element_size, element_count, key, owner: Owner::Lease }
    }

    /// `layout` must have a non-zero size. Its alignment is taken as the element size, which is
    /// exact for integers and floats.
    #[inline(always)]
    pub(super) fn for_block(shard_index: usize, layout: Layout) -> Self {
        let (size, element_size) = (layout.size(), layout.align());
        let (element_count, key) =
            (size.div_ceil(element_size), BucketKey::new(size, element_size));
        Self { shard_index, size, element_size, element_count, key, owner: Owner::Block }
    }

    #[inline]
    pub(super) fn get_layout(self) -> Layout {
        Layout::from_size_align(self.size, self.key.get_align())
            .expect("a request is created from a valid layout")
    }
}
