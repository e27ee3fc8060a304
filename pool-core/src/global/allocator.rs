//! The `GlobalAlloc` that routes each block by its layout.

use core::alloc::{GlobalAlloc, Layout};
use std::alloc::System;

use super::tensors::retry_after_release;
use super::thread_cache::{self, Class};
use super::{MIN_TENSOR_BYTES, init, small_objects, tensors};

/// A global allocator that keeps tensor-sized blocks for reuse.
///
/// Blocks of [`MIN_TENSOR_BYTES`] or more come from the process-wide pool, which all `GlobalPool`
/// values share. Smaller ones come from `A`. With `TENSOR_POOL=off` in the environment at the
/// first allocation, everything comes from `A`.
///
/// [`install!`](crate::install) is short for this:
///
/// ```
/// use pool_core::GlobalPool;
///
/// #[global_allocator]
/// static POOL: GlobalPool = GlobalPool::new();
///
/// fn main() {
///     drop(vec![1_u8; 1 << 20]);
///     let _reused = vec![2_u8; 1 << 20];
///     assert_eq!(pool_core::global::stats().misses, 1);
/// }
/// ```
#[derive(Debug)]
pub struct GlobalPool<A = System> {
    inner: A,
    /// Set only over `System`. All pools share the thread cache, and a block of one inner
    /// allocator must never reach another.
    caches_small_blocks: bool,
}

impl GlobalPool {
    /// A pool with the system allocator, behind a cache for each thread, for small blocks.
    pub const fn new() -> Self {
        Self { inner: System, caches_small_blocks: true }
    }
}

impl Default for GlobalPool {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Cache(Class),
    Heap,
    Inner,
    Off,
}

impl<A> GlobalPool<A> {
    /// A pool that leaves small blocks to `inner`.
    pub const fn over(inner: A) -> Self {
        Self { inner, caches_small_blocks: false }
    }

    /// The fast path. The cache is empty while the pool is disabled, so a hit skips that check.
    #[inline]
    fn get_class(&self, layout: Layout) -> Option<Class> {
        Class::from_layout(layout).filter(|_| self.caches_small_blocks)
    }

    #[inline]
    fn get_route(&self, layout: Layout) -> Route {
        if !init::is_enabled() {
            Route::Off
        } else if layout.size() >= MIN_TENSOR_BYTES {
            Route::Heap
        } else {
            self.get_class(layout).map_or(Route::Inner, Route::Cache)
        }
    }
}

// These stay out of line, so that a hit in the thread cache saves no registers.
impl<A: GlobalAlloc> GlobalPool<A> {
    #[inline(never)]
    unsafe fn allocate_uncached<const ZEROED: bool>(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc::alloc` requires of the caller.
        let inner = || unsafe {
            if ZEROED { self.inner.alloc_zeroed(layout) } else { self.inner.alloc(layout) }
        };
        match self.get_route(layout) {
            Route::Cache(class) => retry_after_release(layout.size(), || {
                thread_cache::allocate_from_system(class, ZEROED)
            }),
            Route::Heap => tensors::allocate(layout, ZEROED),
            Route::Inner => {
                small_objects::record_allocation(layout.size(), self.caches_small_blocks);
                retry_after_release(layout.size(), inner)
            }
            Route::Off => inner(),
        }
    }

    #[inline(never)]
    unsafe fn free_uncached(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live, and its layout leads to the source that made it.
        unsafe {
            match self.get_route(layout) {
                Route::Cache(class) => thread_cache::free_to_system(block, class),
                Route::Heap => tensors::free(block),
                Route::Inner => {
                    small_objects::record_free(layout.size());
                    self.inner.dealloc(block, layout);
                }
                Route::Off => self.inner.dealloc(block, layout),
            }
        }
    }
}

// SAFETY: each of the three sources hands out exclusive blocks that fit the layout. The route
// depends only on the layout, an immutable field and a flag that is set once, so a block goes
// back to the source that made it. None of them allocates through the global allocator.
unsafe impl<A: GlobalAlloc> GlobalAlloc for GlobalPool<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.get_class(layout).and_then(thread_cache::pop) {
            Some(block) => block,
            // SAFETY: `layout` has a non-zero size, as `alloc` requires.
            None => unsafe { self.allocate_uncached::<false>(layout) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a cached block holds at least `layout.size()` bytes, and that size is non-zero,
        // as `alloc_zeroed` requires.
        unsafe {
            match self.get_class(layout).and_then(thread_cache::pop) {
                Some(block) => {
                    block.write_bytes(0, layout.size());
                    block
                }
                None => self.allocate_uncached::<true>(layout),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live. The cache has room only when the pool is on, and then a layout
        // with a class is that of a block which the cache made.
        unsafe {
            if !self.get_class(layout).is_some_and(|class| thread_cache::push(block, class)) {
                self.free_uncached(block, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: `realloc` requires that the new layout is valid, and that the block is live
        // with the old one, which leads to the source that made it.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_size, layout.align());
            match self.get_route(layout) {
                route if route != self.get_route(new_layout) => {
                    let moved = self.alloc(new_layout);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
                Route::Cache(_) => block,
                Route::Heap => tensors::reallocate(block, new_layout),
                Route::Inner => {
                    small_objects::record_free(layout.size());
                    small_objects::record_allocation(new_size, false);
                    retry_after_release(new_size, || self.inner.realloc(block, layout, new_size))
                }
                Route::Off => self.inner.realloc(block, layout, new_size),
            }
        }
    }
}
