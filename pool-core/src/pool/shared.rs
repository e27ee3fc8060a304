//! The process-wide `TensorPool`.

#![forbid(unsafe_code)]

use alloc::alloc::Global;

use super::options::PoolOptions;
use super::store::Store;
use super::{TensorPool, weak};

pub(super) static SHARED: spin::Once<TensorPool> = spin::Once::new();

/// Only the total size is limited, and memory pressure empties the pool.
const OPTIONS: PoolOptions = PoolOptions {
    enabled: true,
    max_pool_size_bytes: 1 << 30,
    max_items_per_bucket: 1024,
    max_elements_to_pool: usize::MAX,
    use_weak_references: true,
};

impl TensorPool {
    /// Returns the process-wide pool, which the adapters use unless they are given another.
    ///
    /// It caches buffers of any length, up to 1 GiB in total, and memory pressure empties it. With
    /// `std`, so do `global::trim` and the `idle` delay, and it follows `off` and `poison`.
    ///
    /// If `GlobalPool` is the global allocator, that alone caches the tensor-sized buffers. They
    /// still count in this pool's busy bytes, hits and misses, but not in its free bytes.
    #[inline]
    pub fn shared() -> &'static Self {
        SHARED.get().unwrap_or_else(initialize_pool)
    }
}

/// Publishes the pool under the registry lock, which `fork` acquires, so that a child process
/// never inherits `SHARED` in its running state. A thread that loses the race drops its pool.
#[cold]
fn initialize_pool() -> &'static TensorPool {
    let pool = TensorPool::from_store(create_store()).register_for_reclaim();
    let _registry = weak::REGISTRY.lock();
    SHARED.call_once(|| pool.clone())
}

#[cfg(not(feature = "std"))]
fn create_store() -> Store<Global> {
    Store::new(OPTIONS, Global)
}

#[cfg(feature = "std")]
use hosted::create_store;
#[cfg(feature = "std")]
pub(crate) use hosted::{delegate_from_size, reclaim};

#[cfg(feature = "std")]
mod hosted {
    use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::weak::WeakPool;
    use super::{Global, OPTIONS, SHARED, Store};
    use crate::pool::policy;

    /// It guards no data, so Relaxed suffices.
    static MAX_CACHED_SIZE: AtomicUsize = AtomicUsize::new(usize::MAX);

    /// Declares that the global allocator caches blocks of `min_size` bytes or more.
    pub(crate) fn delegate_from_size(min_size: usize) {
        MAX_CACHED_SIZE.store(min_size - 1, Relaxed);
    }

    pub(super) fn create_store() -> Store<Global> {
        // `GlobalPool` sets the policy and `MAX_CACHED_SIZE` during the first allocation.
        drop(core::hint::black_box(alloc::boxed::Box::new(0_u8)));
        policy::load_environment_if_unset();
        let mut store = Store::new(OPTIONS.with_enabled(policy::load().is_enabled), Global);
        store.max_cached_size = MAX_CACHED_SIZE.load(Relaxed);
        store.has_expiry = true;
        store
    }

    /// Frees the shared pool's cached buffers, if it exists. An allocator may call this.
    pub(crate) fn reclaim() -> usize {
        SHARED.get().map_or(0, |pool| pool.get_store().reclaim())
    }
}
