//! The path of a tensor-sized block: the heap, the recorder, and one retry after a failure.
//!
//! It is out of line, to keep the path of small blocks short.

use core::alloc::Layout;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{HEAP, config, purge_thread, report_thread, uncounted};
use crate::heap::{FreedBlock, HeapError};
use crate::observe::FailureCause;
use crate::stats::ByteCount;
use crate::{observe, pool, sys};

#[inline(never)]
pub(super) fn allocate(layout: Layout, is_zeroed: bool) -> *mut u8 {
    if uncounted::is_active() {
        return retry_after_release(layout.size(), || uncounted::allocate(layout, is_zeroed));
    }
    let Some(block) = allocate_with_retry(layout.size(), || HEAP.allocate(layout, is_zeroed))
    else {
        return ptr::null_mut();
    };
    // SAFETY: the block is live, and is not shared until it is returned.
    unsafe { finish_allocation(block, layout.size()) }
}

/// # Safety
///
/// `block` is a live tensor-sized block, and is not used again.
#[inline(never)]
pub(super) unsafe fn free(block: *mut u8) {
    // SAFETY: `block` is live and therefore non-null, and is not used again, as `free` requires.
    // Unless it is uncounted, it belongs to the heap.
    unsafe {
        if !uncounted::try_free(block) {
            finish_free(HEAP.free(NonNull::new_unchecked(block)));
        }
    }
}

/// # Safety
///
/// `block` is a live tensor-sized block with the alignment of `layout`, owned by the caller.
#[inline(never)]
pub(super) unsafe fn reallocate(block: *mut u8, layout: Layout) -> *mut u8 {
    if let Some(size) = uncounted::find_size(block) {
        let moved = allocate(layout, false);
        if !moved.is_null() {
            // SAFETY: both blocks are live and distinct, and hold at least the copied bytes.
            unsafe {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                free(block);
            }
        }
        return moved;
    }
    // SAFETY: `block` is live and owned by the caller. A failure leaves it unchanged for the retry.
    unsafe {
        let attempt = || HEAP.reallocate(NonNull::new_unchecked(block), layout);
        let Some((resized, freed)) = allocate_with_retry(layout.size(), attempt) else {
            return ptr::null_mut();
        };
        finish_free(freed);
        finish_allocation(resized, layout.size())
    }
}

/// # Safety
///
/// `block` is a live block of the heap, owned by the caller.
#[inline]
unsafe fn finish_allocation(block: NonNull<u8>, size: usize) -> *mut u8 {
    if observe::is_recording() {
        let (label, has_leak_warning) = observe::record_allocation(size, || HEAP.get_free_bytes());
        // SAFETY: the caller owns the live `block`.
        unsafe { HEAP.set_label(block, label) };
        report_thread::start_if_needed();
        if has_leak_warning {
            report_thread::submit_leak_warning();
        }
    }
    purge_thread::submit_deferred_work();
    block.as_ptr()
}

#[inline]
fn finish_free(freed: FreedBlock) {
    observe::record_free(freed.size, freed.label);
    purge_thread::start_if_needed(freed.shard_free_bytes);
}

/// Runs `attempt`, which allocates `size` bytes outside the heap. If memory has run out, releases
/// what the pool keeps and runs it once more.
#[inline]
pub(super) fn retry_after_release(size: usize, attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let mut block = attempt();
    if block.is_null() {
        release_caches();
        block = attempt();
        if block.is_null() {
            report_thread::report_failure(size, FailureCause::OutOfMemory);
        }
    }
    block
}

/// Releases every cache, after an allocation has failed.
#[cold]
fn release_caches() {
    if uncounted::is_active() {
        sys::address_space::release_reserve();
    }
    pool::weak::reclaim();
    super::trim();
}

#[inline]
fn allocate_with_retry<T>(size: usize, attempt: impl Fn() -> Result<T, HeapError>) -> Option<T> {
    attempt().map_or_else(|error| retry_allocation(size, error, &attempt), Some)
}

#[cold]
fn retry_allocation<T>(
    size: usize,
    error: HeapError,
    attempt: &dyn Fn() -> Result<T, HeapError>,
) -> Option<T> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    match error {
        // Printing a backtrace allocates while std holds its backtrace lock, which the allocation
        // error handler acquires too: a failure here would deadlock.
        HeapError::OverBudget if std::thread::panicking() => {
            return config::with_budget_suspended(attempt).ok();
        }
        HeapError::OverBudget => drop(pool::weak::reclaim()),
        HeapError::OutOfMemory => release_caches(),
    }
    let result = attempt();
    if matches!(result, Err(HeapError::OverBudget)) && !HAS_WARNED.swap(true, Relaxed) {
        sys::print_warning(format_args!(
            "over budget: {} asked, {} busy, {} cached, {} allowed",
            ByteCount(size),
            ByteCount(HEAP.usage.get_current()),
            ByteCount(HEAP.get_free_bytes()),
            ByteCount(HEAP.usage.get_budget().unwrap_or(usize::MAX)),
        ));
    }
    let get_cause = |error| match error {
        HeapError::OverBudget => FailureCause::OverBudget,
        HeapError::OutOfMemory => FailureCause::OutOfMemory,
    };
    result.map_err(|error| report_thread::report_failure(size, get_cause(error))).ok()
}
