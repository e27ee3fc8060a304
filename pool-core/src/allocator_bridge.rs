//! Implements `Allocator` on top of `GlobalAlloc`, which has no zero-sized blocks and cannot change
//! a block's alignment.

use core::alloc::{AllocError, GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

/// The slice has exactly the requested size, so only the original layout fits the block.
pub(crate) type BlockResult = Result<NonNull<[u8]>, AllocError>;

#[inline]
fn to_result(block: *mut u8, layout: Layout) -> BlockResult {
    NonNull::new(ptr::slice_from_raw_parts_mut(block, layout.size())).ok_or(AllocError)
}

#[inline]
pub(crate) fn allocate(source: &impl GlobalAlloc, layout: Layout, is_zeroed: bool) -> BlockResult {
    let block = match layout.size() {
        0 => ptr::without_provenance_mut(layout.align()),
        // SAFETY: the size is non-zero, as `alloc_zeroed` requires.
        _ if is_zeroed => unsafe { source.alloc_zeroed(layout) },
        // SAFETY: the size is non-zero, as `alloc` requires.
        _ => unsafe { source.alloc(layout) },
    };
    to_result(block, layout)
}

/// # Safety
///
/// `block` is live, and this module returned it for `source` and `layout`.
#[inline]
pub(crate) unsafe fn deallocate(source: &impl GlobalAlloc, block: NonNull<u8>, layout: Layout) {
    if layout.size() > 0 {
        // SAFETY: a block of non-zero size came from `source` with `layout`, and is live.
        unsafe { source.dealloc(block.as_ptr(), layout) };
    }
}

/// Grows or shrinks `block`. With `is_zeroed`, the added bytes are zero.
///
/// # Safety
///
/// `block` is live, and this module returned it for `source` and `old_layout`.
#[inline]
pub(crate) unsafe fn resize(
    source: &impl GlobalAlloc,
    block: NonNull<u8>,
    old_layout: Layout,
    new_layout: Layout,
    is_zeroed: bool,
) -> BlockResult {
    let kept_size = old_layout.size().min(new_layout.size());
    let clear_size = if is_zeroed { new_layout.size() - kept_size } else { 0 };
    // If there is more to clear than to copy, a zeroed allocation touches fewer pages.
    if kept_size > 0 && clear_size <= kept_size && old_layout.align() == new_layout.align() {
        // SAFETY: `block` is live with `old_layout`, and the new size is non-zero and valid for
        // the same alignment, because `new_layout` is a `Layout`.
        let resized = unsafe { source.realloc(block.as_ptr(), old_layout, new_layout.size()) };
        let resized = to_result(resized, new_layout)?;
        // SAFETY: `kept_size + clear_size` is at most the size of `resized`.
        unsafe { resized.cast::<u8>().add(kept_size).write_bytes(0, clear_size) };
        return Ok(resized);
    }
    let moved = allocate(source, new_layout, is_zeroed)?;
    // SAFETY: the two blocks are live and distinct, and each has at least `kept_size` bytes.
    // `block` came from this module with `old_layout`, as `deallocate` requires.
    unsafe {
        moved.cast::<u8>().copy_from_nonoverlapping(block, kept_size);
        deallocate(source, block, old_layout);
    }
    Ok(moved)
}

/// Expands to every method of `Allocator`. `$source` maps `&self` to a `&impl GlobalAlloc`.
macro_rules! forward_to_global_alloc {
    ($source:expr) => {
        #[inline]
        fn allocate(&self, layout: Layout) -> $crate::allocator_bridge::BlockResult {
            $crate::allocator_bridge::allocate($source(self), layout, false)
        }

        #[inline]
        fn allocate_zeroed(&self, layout: Layout) -> $crate::allocator_bridge::BlockResult {
            $crate::allocator_bridge::allocate($source(self), layout, true)
        }

        #[inline]
        unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
            let source = $source(self);
            // SAFETY: `deallocate` requires a live block of this allocator that `layout` fits.
            unsafe { $crate::allocator_bridge::deallocate(source, block, layout) }
        }

        $crate::allocator_bridge::forward_to_global_alloc!(@resize $source, grow, false);
        $crate::allocator_bridge::forward_to_global_alloc!(@resize $source, grow_zeroed, true);
        $crate::allocator_bridge::forward_to_global_alloc!(@resize $source, shrink, false);
    };
    (@resize $source:expr, $method:ident, $is_zeroed:literal) => {
        #[inline]
        unsafe fn $method(
            &self,
            block: NonNull<u8>,
            old_layout: Layout,
            new_layout: Layout,
        ) -> $crate::allocator_bridge::BlockResult {
            let source = $source(self);
            // SAFETY: the method requires a live block of this allocator that `old_layout` fits.
            unsafe {
                $crate::allocator_bridge::resize(source, block, old_layout, new_layout, $is_zeroed)
            }
        }
    };
}

pub(crate) use forward_to_global_alloc;
