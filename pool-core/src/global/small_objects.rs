//! An approximate count of the bytes in small blocks, so that the heap's cache yields to them.

use core::cell::Cell;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::alloc::System;
use std::vec::Vec;

use super::{HEAP, purge_thread};

/// A thread reports its count when that has changed by this much. It is under glibc's lowest
/// threshold for `mmap`.
const BATCH_BYTES: usize = 120 << 10;

/// What an allocator typically adds to a block.
const OVERHEAD_BYTES: isize = 16;

std::thread_local!(static PENDING_BYTES: Cell<isize> = const { Cell::new(0) });

/// `is_from_system` says whether the block comes from [`System`].
#[inline]
pub(super) fn record_allocation(size: usize, is_from_system: bool) {
    if add_pending_bytes(size as isize + OVERHEAD_BYTES) && is_from_system {
        // glibc extends a thread's arena by one `mprotect` for each page, unless a large block has
        // extended it before. Without the pool, tensors do that.
        cycle_glibc_block(BATCH_BYTES);
    }
}

#[inline]
pub(super) fn record_free(size: usize) {
    add_pending_bytes(-(size as isize) - OVERHEAD_BYTES);
}

/// Returns whether that completed a batch.
#[inline]
fn add_pending_bytes(bytes: isize) -> bool {
    PENDING_BYTES.set(PENDING_BYTES.get() + bytes);
    let is_batch_complete = PENDING_BYTES.get().unsigned_abs() >= BATCH_BYTES;
    if is_batch_complete {
        flush_pending_bytes();
    }
    is_batch_complete
}

#[cold]
pub(super) fn flush_pending_bytes() {
    HEAP.record_small_objects(PENDING_BYTES.take());
    purge_thread::submit_deferred_work();
    if HEAP.has_freed_small_objects() {
        // A cached block may keep the system allocator from shrinking, so it is trimmed later.
        purge_thread::start_if_needed(usize::MAX);
    }
}

/// Lets glibc keep as much free heap as it would without the pool, up to 8 MiB.
///
/// It keeps twice the largest mapped block that it has freed. It sees no tensor, so it would trim
/// a large graph's small objects, and fault them in again, at every step.
pub(super) fn raise_trim_threshold() {
    // It guards no data, so Relaxed is enough.
    static LAST_SIZE: AtomicUsize = AtomicUsize::new(0);
    let size = HEAP.get_max_recurring_size().min(4 << 20);
    if LAST_SIZE.fetch_max(size, Relaxed) < size {
        cycle_glibc_block(size);
    }
}

/// Allocates and frees a block without writing it, for the effect on glibc's `malloc`.
#[cold]
fn cycle_glibc_block(size: usize) {
    if cfg!(all(target_os = "linux", target_env = "gnu")) {
        let mut unwritten = Vec::<u8, _>::new_in(System);
        let _ = unwritten.try_reserve_exact(size);
        drop(core::hint::black_box(unwritten));
    }
}
