//! The process-wide pool behind every [`GlobalPool`].
//!
//! The functions here may be called from any thread. Where no `GlobalPool` is in use, or under
//! `TENSOR_POOL=off`, they report zeros.

mod allocator;
mod allocator_api;
mod collapser;
mod config;
#[cfg(unix)]
mod fork;
mod init;
mod purge_thread;
mod report_thread;
mod report_writer;
mod reporting;
mod rss_limit;
mod small_objects;
mod tensors;
mod thread_cache;
mod uncounted;

pub use allocator::GlobalPool;
#[cfg(feature = "metrics")]
pub use reporting::publish_metrics;

pub use crate::observe::{devices, register_device};
pub use reporting::step;

use crate::heap::Heap;
use crate::observe::Report;
use crate::sys::pages::{PLATFORM_PAGES, PlatformPages};
use crate::{GlobalStats, Settings, pool};

/// Blocks of this many bytes or more are tensor-sized: pooled, counted and 64-byte aligned.
// A multiple of 16, so that rounding a size down to whole elements never crosses the threshold.
pub const MIN_TENSOR_BYTES: usize = crate::heap::MIN_BLOCK_BYTES;

static HEAP: Heap<PlatformPages> = Heap::new(PLATFORM_PAGES);

/// Returns the pool's statistics. They are exact when no other thread is allocating.
pub fn stats() -> GlobalStats {
    HEAP.get_stats()
}

/// Returns the cached memory to the operating system, and returns its size in bytes.
///
/// It also empties [`TensorPool::shared`](crate::TensorPool::shared) and this thread's cache of
/// small blocks.
pub fn trim() -> usize {
    let shared_bytes = pool::shared::reclaim();
    thread_cache::flush();
    let released_bytes = HEAP.trim() + shared_bytes;
    if init::is_enabled() {
        crate::sys::trim_system_allocator();
    }
    crate::observe::record_sample(HEAP.get_free_bytes());
    released_bytes
}

/// Resets [`peak_busy_bytes`](GlobalStats::peak_busy_bytes) to the current busy bytes.
pub fn reset_peak() {
    HEAP.usage.reset_peak();
}

/// Returns the [budget](Settings::budget_bytes) less the busy bytes, or `None` without a budget.
///
/// Past the budget, an allocation inside a framework's operation aborts the process. A server
/// compares this with the peak that a request needs, and rejects the request in advance.
pub fn headroom() -> Option<usize> {
    settings().budget_bytes.map(|budget| budget.saturating_sub(stats().busy_bytes))
}

/// Returns the report so far. Its sizes, spans and timeline need the `watch` or `report` setting.
pub fn report() -> Report {
    reporting::build_report(init::is_enabled(), devices())
}

/// Applies `settings`. The keys in `TENSOR_POOL` override them.
pub fn configure(settings: Settings) {
    init::is_enabled();
    config::lock_config().apply(settings);
}

/// Returns the current settings.
pub fn settings() -> Settings {
    init::is_enabled();
    config::lock_config().settings.clone()
}

/// Makes a [`GlobalPool`] the program's global allocator. Write it once, in the binary.
///
/// ```
/// pool_core::install!();
/// # fn main() {}
/// ```
///
/// A program that has an allocator of its own keeps it for small objects. `over` takes the name
/// of a unit struct, or a type and a constant value:
///
/// ```
/// # use std::alloc::System as MiMalloc;
/// pool_core::install!(over = MiMalloc);
/// # fn main() {}
/// ```
///
/// ```
/// # struct Arenas;
/// # impl Arenas { const fn new() -> Self { Self } }
/// # use std::alloc::{GlobalAlloc, Layout, System};
/// # unsafe impl GlobalAlloc for Arenas {
/// #     unsafe fn alloc(&self, layout: Layout) -> *mut u8 { unsafe { System.alloc(layout) } }
/// #     unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) { unsafe { System.dealloc(ptr, layout) } }
/// # }
/// pool_core::install!(over: Arenas = Arenas::new());
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! install {
    () => {
        #[global_allocator]
        static TENSOR_POOL: $crate::GlobalPool = $crate::GlobalPool::new();
    };
    (over = $inner:path $(,)?) => {
        $crate::install!(over: $inner = $inner);
    };
    (over: $inner_type:ty = $inner:expr $(,)?) => {
        #[global_allocator]
        static TENSOR_POOL: $crate::GlobalPool<$inner_type> = $crate::GlobalPool::over($inner);
    };
}
