//! A cache of small blocks for each thread, in front of [`System`], within one budget for all.
//!
//! Shapes, strides and graph nodes are allocated about a thousand times in a step. Every block here
//! is an ordinary `System` block of its class's size, so any thread may cache or free it.

mod class;
#[cfg(test)]
mod tests;

use core::alloc::GlobalAlloc;
use core::cell::Cell;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::alloc::System;

pub(super) use class::Class;

use super::small_objects;
use crate::sync::Lock;
use crate::sys;
use class::CLASS_COUNT;

/// A cache starts with the first capacity, and doubles up to the second.
const MIN_CAPACITY: usize = 16 << 10;
const MAX_CAPACITY: usize = 2 << 20;

/// What all caches together may still add to [`MIN_CAPACITY`]. It guards no data, so Relaxed is enough.
static AVAILABLE_BYTES: AtomicUsize = AtomicUsize::new(6 << 20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The thread has not allocated yet.
    Unregistered,
    Open,
    /// It was flushed, and stays empty until the next miss. A thread that is freeing a large
    /// structure therefore keeps no block that would pin the system allocator's heap.
    Overflowed,
    /// The thread is exiting.
    Closed,
}

struct Cache {
    /// For each class, a list linked through the first word of each block.
    lists: [Cell<*mut u8>; CLASS_COUNT],
    /// The bytes that may still be cached. It is 0 unless the cache is open.
    remaining_bytes: Cell<usize>,
    capacity: Cell<usize>,
    state: Cell<State>,
}

// SAFETY: the listed blocks belong to the cache, and any thread may use or free them.
unsafe impl Send for Cache {}

/// Open caches of exited threads, which new threads adopt. Otherwise a program of short-lived
/// threads faults its small blocks in repeatedly. An `Unregistered` one is a vacant slot.
///
/// These locks are never waited for, so a `fork` cannot cause a deadlock on them.
static ABANDONED_CACHES: [Lock<Cache>; 8] = [const { Lock::new(Cache::new()) }; _];

// It has no destructor, so the fast path need not check whether it has been dropped.
std::thread_local!(static CACHE: Cache = const { Cache::new() });

impl Cache {
    const fn new() -> Self {
        Self {
            lists: [const { Cell::new(ptr::null_mut()) }; _],
            remaining_bytes: Cell::new(0),
            capacity: Cell::new(0),
            state: Cell::new(State::Unregistered),
        }
    }

    /// Swaps with an abandoned cache that is in `state`. Returns false if there is none.
    fn swap_with_abandoned(&self, state: State) -> bool {
        let mut slots = ABANDONED_CACHES.iter().filter_map(Lock::try_lock);
        let Some(other) = slots.find(|slot| slot.state.get() == state) else { return false };
        self.lists.iter().zip(&other.lists).for_each(|(own, other)| own.swap(other));
        self.remaining_bytes.swap(&other.remaining_bytes);
        self.capacity.swap(&other.capacity);
        self.state.swap(&other.state);
        true
    }

    #[inline]
    fn pop(&self, class: Class) -> Option<*mut u8> {
        let list = &self.lists[class.get_index()];
        let block = list.get();
        if block.is_null() {
            return None;
        }
        // SAFETY: the cache owns a listed block, and `push` wrote its link.
        list.set(unsafe { block.cast::<*mut u8>().read() });
        self.remaining_bytes.set(self.remaining_bytes.get() + class.get_layout().size());
        Some(block)
    }

    /// Frees every block, and caches nothing more while in `state`.
    #[cold]
    fn flush(&self, state: State) {
        self.state.set(state);
        for class in Class::iter_all() {
            while let Some(block) = self.pop(class) {
                // SAFETY: the block came from `System` for this class, and is off its list.
                unsafe { free_uncached(block, class) };
            }
        }
        self.remaining_bytes.set(0);
    }

    /// As [`Self::flush`], and returns the capacity to the budget.
    fn reset(&self, state: State) {
        self.flush(state);
        AVAILABLE_BYTES.fetch_add(self.capacity.take().saturating_sub(MIN_CAPACITY), Relaxed);
    }

    #[cold]
    fn open(&self) {
        if self.state.get() == State::Unregistered {
            if !sys::set_thread_exit_handler(abandon_cache) {
                return self.state.set(State::Closed);
            }
            if self.swap_with_abandoned(State::Open) {
                return;
            }
        }
        // A miss after an overflow shows that a larger cache would have served it.
        let capacity = self.capacity.get();
        if capacity == MAX_CAPACITY {
            small_objects::raise_trim_threshold();
        }
        let is_granted = (MIN_CAPACITY..MAX_CAPACITY).contains(&capacity)
            && AVAILABLE_BYTES
                .try_update(Relaxed, Relaxed, |bytes| bytes.checked_sub(capacity))
                .is_ok();
        self.capacity.set(if is_granted { 2 * capacity } else { capacity.max(MIN_CAPACITY) });
        self.remaining_bytes.set(self.capacity.get());
        self.state.set(State::Open);
    }
}

fn abandon_cache() {
    CACHE.with(|cache| {
        if cache.state.get() == State::Overflowed {
            cache.open();
        }
        if cache.state.get() == State::Open && cache.capacity.get() > MIN_CAPACITY {
            cache.swap_with_abandoned(State::Unregistered);
        }
        cache.reset(State::Closed);
    });
    small_objects::flush_pending_bytes();
}

#[inline]
pub(super) fn pop(class: Class) -> Option<*mut u8> {
    CACHE.with(|cache| cache.pop(class))
}

/// Caches the block and returns true, unless the cache is full or not open.
///
/// # Safety
///
/// If the cache is open, `block` came from [`allocate_from_system`], on any thread, for `class` or a
/// larger one. If it is cached, it is not used again.
#[inline]
pub(super) unsafe fn push(block: *mut u8, class: Class) -> bool {
    CACHE.with(|cache| {
        let remaining_bytes = cache.remaining_bytes.get().checked_sub(class.get_layout().size());
        let Some(remaining_bytes) = remaining_bytes else { return false };
        cache.remaining_bytes.set(remaining_bytes);
        // SAFETY: the cache now owns the block, which is large and aligned enough for a pointer.
        unsafe { block.cast::<*mut u8>().write(cache.lists[class.get_index()].replace(block)) };
        true
    })
}

/// Serves a miss. Returns null if the system is out of memory.
#[inline]
pub(super) fn allocate_from_system(class: Class, is_zeroed: bool) -> *mut u8 {
    CACHE.with(|cache| {
        if matches!(cache.state.get(), State::Unregistered | State::Overflowed) {
            cache.open();
        }
    });
    let layout = class.get_layout();
    small_objects::record_allocation(layout.size(), true);
    // SAFETY: no class has a size of 0.
    unsafe { if is_zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) } }
}

/// Frees a block that [`push`] did not accept, and flushes the cache if it was full.
///
/// # Safety
///
/// `block` came from [`allocate_from_system`] for `class` or a larger one, and is not used again.
#[inline]
pub(super) unsafe fn free_to_system(block: *mut u8, class: Class) {
    CACHE.with(|cache| {
        if cache.state.get() == State::Open {
            cache.flush(State::Overflowed);
        }
    });
    // SAFETY: the precondition is this function's own.
    unsafe { free_uncached(block, class) };
}

/// # Safety
///
/// As for [`free_to_system`].
#[inline]
unsafe fn free_uncached(block: *mut u8, class: Class) {
    // SAFETY: `allocate_from_system` took the block from `System`, and it is not used again.
    unsafe { System.dealloc(block, class.get_layout()) };
    small_objects::record_free(class.get_layout().size());
}

/// Returns the blocks of this thread, and of exited ones, to [`System`].
pub(super) fn flush() {
    CACHE.with(|cache| {
        if matches!(cache.state.get(), State::Open | State::Overflowed) {
            cache.reset(State::Overflowed);
        }
    });
    let slots = ABANDONED_CACHES.iter().filter_map(Lock::try_lock);
    slots.for_each(|cache| cache.reset(State::Unregistered));
}
