//! Collects the pool's statistics for a step, a report or a scrape.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::string::String;
use std::vec::Vec;

use super::uncounted::run_uncounted;
use super::{HEAP, MIN_TENSOR_BYTES};
use crate::DeviceStats;
use crate::observe::{self, Report, Snapshot, StepStats};
use crate::sys::address_space;

/// The address space that building and serialising a report needs, without loading symbols.
pub(super) const REPORT_BYTES: usize = 4 << 20;

/// Marks the end of a step, and returns its statistics. The first step began with the process.
///
/// Steps show in the report, and let the leak detector report its rate per step.
///
/// ```
/// pool_core::install!();
///
/// fn main() {
///     pool_core::step();
///     let kept = vec![0.5_f32; 1 << 18];
///     drop(kept.clone());
///     let step = pool_core::step();
///     assert_eq!((step.allocated_bytes, step.kept_bytes), (2 << 20, 1 << 20));
/// }
/// ```
pub fn step() -> StepStats {
    // They guard no data, so Relaxed suffices.
    static STEP_COUNT: AtomicU64 = AtomicU64::new(0);
    static LAST_ALLOCATED_BYTES: AtomicU64 = AtomicU64::new(0);
    static LAST_BUSY_BYTES: AtomicU64 = AtomicU64::new(0);

    let stats = super::stats();
    let (allocated, busy) = (stats.allocated_bytes, stats.busy_bytes as u64);
    let step = StepStats {
        number: STEP_COUNT.fetch_add(1, Relaxed) + 1,
        peak_busy_bytes: HEAP.usage.take_step_peak(),
        allocated_bytes: allocated
            .saturating_sub(LAST_ALLOCATED_BYTES.fetch_max(allocated, Relaxed)),
        kept_bytes: busy.wrapping_sub(LAST_BUSY_BYTES.swap(busy, Relaxed)) as i64,
        busy_bytes: stats.busy_bytes,
    };
    if observe::record_step(step.number, stats.free_bytes) {
        print_leak_warning();
    }
    #[cfg(feature = "metrics")]
    observe::metrics::publish_stats(&stats);
    step
}

/// It loads symbols, so the allocator must not call it.
pub(super) fn print_leak_warning() {
    run_uncounted(|| observe::print_leak_warning(address_space::is_available(REPORT_BYTES)));
}

pub(super) fn capture_snapshot(is_enabled: bool, devices: Vec<(String, DeviceStats)>) -> Snapshot {
    Snapshot::capture(super::stats(), devices, MIN_TENSOR_BYTES, is_enabled)
}

pub(super) fn build_report(is_enabled: bool, devices: Vec<(String, DeviceStats)>) -> Report {
    run_uncounted(|| {
        let snapshot = capture_snapshot(is_enabled, devices);
        snapshot.load_symbols();
        snapshot.build_report()
    })
}

/// Sets the pool's gauges and counters in the `metrics` facade. [`step`] does so too.
///
/// Call it before each scrape. Every name starts with `tensor_pool_` and has a `device` label.
#[cfg(feature = "metrics")]
pub fn publish_metrics() {
    observe::metrics::publish_stats(&super::stats());
}
