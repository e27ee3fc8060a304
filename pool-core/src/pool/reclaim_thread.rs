//! The thread that frees the buffers of weak pools under memory pressure, and those of the shared
//! pool when they expire. It runs only while they cache at least [`MIN_CACHED_BYTES`].

#![forbid(unsafe_code)]

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::{policy, weak};
use crate::sys;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MIN_CACHED_BYTES: usize = 1 << 20;

/// Relaxed suffices. The thread clears the flag and then locks each shard, and an insertion reads
/// the flag after it held that lock, so one of them observes the other. A failed spawn leaves it set.
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Held while the thread accesses pools, so that `fork` never inherits a pool that it has locked.
static POLL_LOCK: Mutex<()> = Mutex::new(());

pub(super) fn lock_polling() -> MutexGuard<'static, ()> {
    POLL_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(unix)]
pub(super) fn reset_after_fork() {
    IS_RUNNING.store(false, Relaxed);
}

/// The caller must hold no pool lock.
#[inline]
pub(super) fn start_if_needed(cached_bytes: usize) {
    if cached_bytes >= MIN_CACHED_BYTES
        && !IS_RUNNING.load(Relaxed)
        && policy::load().has_reclaim_thread
    {
        start_thread();
    }
}

#[cold]
fn start_thread() {
    if !IS_RUNNING.swap(true, Relaxed) {
        sys::spawn_thread(poll_pools);
    }
}

/// Returns the cached bytes and the allocation count of all registered pools.
fn sum_usage() -> (usize, u64) {
    let _polling = lock_polling();
    let stats = weak::iter_pools().map(|pool| pool.get_stats());
    stats.fold((0, 0), |(cached_bytes, allocation_count), stats| {
        (cached_bytes + stats.free_bytes, allocation_count + stats.hits + stats.misses)
    })
}

fn poll_pools() {
    let (mut cached_bytes, mut allocation_count) = sum_usage();
    let (mut active_at, mut swept_at) = (Instant::now(), Instant::now());
    loop {
        let cpu_time_before = sys::get_cpu_time();
        std::thread::sleep(POLL_INTERVAL);
        let policy = policy::load();
        if cached_bytes < MIN_CACHED_BYTES || !policy.has_reclaim_thread {
            break;
        }
        // A long computation allocates nothing, so idleness also requires under 10% of one core.
        let is_computing = sys::get_cpu_time().saturating_sub(cpu_time_before) > POLL_INTERVAL / 10;
        let allocation_count_before = allocation_count;
        (cached_bytes, allocation_count) = sum_usage();
        let is_active = is_computing || allocation_count != allocation_count_before;
        if is_active {
            active_at = Instant::now();
        }

        let is_under_pressure = sys::is_under_memory_pressure();
        let _polling = lock_polling();
        let expiring_pools = weak::iter_pools().filter(|pool| pool.has_expiry());
        if is_under_pressure {
            weak::reclaim();
        } else if !is_active && active_at.elapsed() >= policy.idle_delay {
            expiring_pools.for_each(|pool| _ = pool.reclaim());
        } else if swept_at.elapsed() >= (3 * policy.idle_delay).max(10 * POLL_INTERVAL) {
            swept_at = Instant::now();
            expiring_pools.for_each(|pool| pool.free_expired());
        }
    }
    IS_RUNNING.store(false, Relaxed);
    start_if_needed(sum_usage().0);
}
