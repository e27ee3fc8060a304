//! The registry of weak pools: those whose cached buffers are freed under memory pressure.

#![forbid(unsafe_code)]

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sync::TrackedLock;

/// A pool with its upstream allocator type erased.
pub(super) trait WeakPool: Send + Sync {
    /// Frees the cached buffers, and returns their total size. An allocator may call this.
    fn reclaim(&self) -> usize;

    #[cfg(feature = "std")]
    fn get_stats(&self) -> super::stats::PoolStats;

    /// Whether unused buffers are freed after the `idle` delay.
    #[cfg(feature = "std")]
    fn has_expiry(&self) -> bool;

    /// Frees the buffers that have been cached since the previous call.
    #[cfg(feature = "std")]
    fn free_expired(&self);
}

pub(super) type Registry = Vec<Weak<dyn WeakPool>>;

pub(super) static REGISTRY: TrackedLock<Registry> = TrackedLock::new(Vec::new());

/// The number of calls to [`reclaim`]. It guards no data, so Relaxed suffices.
static RECLAIM_EPOCH: AtomicUsize = AtomicUsize::new(0);

pub(super) fn get_reclaim_epoch() -> usize {
    RECLAIM_EPOCH.load(Relaxed)
}

pub(super) fn register_pool(pool: Weak<dyn WeakPool>) {
    let mut registry = REGISTRY.lock();
    if registry.len() == registry.capacity() {
        registry.retain(|pool| pool.strong_count() > 0);
    }
    registry.push(pool);
}

/// Yields each live pool at least once, without allocating or holding the registry lock.
pub(super) fn iter_pools() -> impl Iterator<Item = Arc<dyn WeakPool>> {
    // Reverse order skips no pool if a concurrent registration compacts the list.
    let pool_count = REGISTRY.lock_unless_reentrant().map_or(0, |registry| registry.len());
    let get_pool = |index| REGISTRY.lock_unless_reentrant()?.get(index).and_then(Weak::upgrade);
    (0..pool_count).rev().filter_map(get_pool)
}

/// Frees the cached buffers of every pool that has
/// [`use_weak_references`](crate::PoolOptions::use_weak_references), and returns their total size.
///
/// A pool with a custom upstream allocator frees them later, unless it is
/// [registered](crate::TensorPool::register_for_reclaim).
pub fn reclaim() -> usize {
    RECLAIM_EPOCH.fetch_add(1, Relaxed);
    iter_pools().map(|pool| pool.reclaim()).sum()
}
