//! Tensor-sized blocks that a report allocates for itself.
//!
//! They come from `System`, so that they change no statistic and no budget applies to them. Any
//! thread may free one, so a table identifies them by address.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::{Cell, LazyCell};
use core::ptr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::alloc::System;
use std::vec::Vec;

use crate::arena::GRANULE;
use crate::sync::Lock;

/// The address and layout of each live block, sorted by address.
pub(super) type BlockTable = LazyCell<Vec<(usize, Layout), System>>;

pub(super) static BLOCKS: Lock<BlockTable> = Lock::new(LazyCell::new(|| Vec::new_in(System)));

/// Written under the lock. A block's allocation happens before its free, so Relaxed suffices.
static HAS_BLOCKS: AtomicBool = AtomicBool::new(false);

std::thread_local!(static IS_ACTIVE: Cell<bool> = const { Cell::new(false) });

/// Runs `function`, and does not count the blocks that this thread allocates meanwhile.
pub(super) fn run_uncounted<R>(function: impl FnOnce() -> R) -> R {
    struct RestoreGuard(bool);

    impl Drop for RestoreGuard {
        fn drop(&mut self) {
            IS_ACTIVE.set(self.0);
        }
    }

    let _guard = RestoreGuard(IS_ACTIVE.replace(true));
    function()
}

/// Whether this thread is inside [`run_uncounted`].
#[inline]
pub(super) fn is_active() -> bool {
    IS_ACTIVE.get()
}

/// Returns null on failure, and for a size of zero.
#[cold]
pub(super) fn allocate(layout: Layout, is_zeroed: bool) -> *mut u8 {
    let Some(layout) = layout.align_to(GRANULE).ok().filter(|layout| layout.size() > 0) else {
        return ptr::null_mut();
    };
    // SAFETY: the size is non-zero.
    let block =
        unsafe { if is_zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) } };
    if block.is_null() || insert_block(block, layout) {
        return block;
    }
    // SAFETY: `System` just returned `block` for `layout`.
    unsafe { System.dealloc(block, layout) };
    ptr::null_mut()
}

/// Returns the size of the live `block`, if it came from [`allocate`].
#[inline]
pub(super) fn find_size(block: *mut u8) -> Option<usize> {
    let blocks = HAS_BLOCKS.load(Relaxed).then(|| BLOCKS.lock())?;
    find_index(&blocks, block).ok().map(|index| blocks[index].1.size())
}

/// Frees `block` and returns true, if it came from [`allocate`].
///
/// # Safety
///
/// `block` is live, and is not used again.
#[inline]
pub(super) unsafe fn try_free(block: *mut u8) -> bool {
    let layout = HAS_BLOCKS.load(Relaxed).then(|| remove_block(block)).flatten();
    // SAFETY: the table held `block`, so it came from `System` with this layout.
    layout.map(|layout| unsafe { System.dealloc(block, layout) }).is_some()
}

fn find_index(blocks: &BlockTable, block: *mut u8) -> Result<usize, usize> {
    blocks.binary_search_by_key(&block.addr(), |&(address, _)| address)
}

/// Returns false if the table cannot grow.
fn insert_block(block: *mut u8, layout: Layout) -> bool {
    let mut blocks = BLOCKS.lock();
    if blocks.try_reserve(1).is_err() {
        return false;
    }
    let (Ok(index) | Err(index)) = find_index(&blocks, block);
    blocks.insert(index, (block.addr(), layout));
    HAS_BLOCKS.store(true, Relaxed);
    true
}

#[cold]
fn remove_block(block: *mut u8) -> Option<Layout> {
    let mut blocks = BLOCKS.lock();
    let index = find_index(&blocks, block).ok()?;
    HAS_BLOCKS.store(blocks.len() > 1, Relaxed);
    Some(blocks.remove(index).1)
}
