//! The limits of a pool.

/// The limits on what a [`TensorPool`](crate::TensorPool) caches.
///
/// ```
/// use pool_core::{PoolOptions, TensorPool};
///
/// let options = PoolOptions::default().with_max_pool_size_mib(64).with_max_items_per_bucket(32);
/// assert_eq!(TensorPool::with_options(options).options().max_pool_size_bytes, 64 << 20);
/// ```
///
/// With the `serde` feature a missing key takes its default, and an unknown one is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct PoolOptions {
    /// When false, every rent allocates and every return frees. True by default.
    pub enabled: bool,
    /// The maximum total size of the cached buffers. 256 MiB by default.
    pub max_pool_size_bytes: usize,
    /// The maximum number of cached buffers of one size class and alignment. 10 by default.
    pub max_items_per_bucket: usize,
    /// Buffers with more elements are never cached. 10,000,000 by default.
    pub max_elements_to_pool: usize,
    /// Frees the cached buffers under memory pressure: a failed allocation, a call to
    /// [`reclaim`](crate::reclaim), or a machine or container near its limit. False by default.
    pub use_weak_references: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            enabled: true,
            max_pool_size_bytes: 256 << 20,
            max_items_per_bucket: 10,
            max_elements_to_pool: 10_000_000,
            use_weak_references: false,
        }
    }
}

impl PoolOptions {
    /// Sets [`enabled`](Self::enabled).
    #[must_use]
    pub const fn with_enabled(self, enabled: bool) -> Self {
        Self { enabled, ..self }
    }

    /// Sets [`max_pool_size_bytes`](Self::max_pool_size_bytes).
    #[must_use]
    pub const fn with_max_pool_size_bytes(self, max_pool_size_bytes: usize) -> Self {
        Self { max_pool_size_bytes, ..self }
    }

    /// Sets [`max_pool_size_bytes`](Self::max_pool_size_bytes) in MiB, saturating at `usize::MAX` bytes.
    #[must_use]
    pub const fn with_max_pool_size_mib(self, mib: usize) -> Self {
        self.with_max_pool_size_bytes(mib.saturating_mul(1 << 20))
    }

    /// Sets [`max_items_per_bucket`](Self::max_items_per_bucket).
    #[must_use]
    pub const fn with_max_items_per_bucket(self, max_items_per_bucket: usize) -> Self {
        Self { max_items_per_bucket, ..self }
    }

    /// Sets [`max_elements_to_pool`](Self::max_elements_to_pool).
    #[must_use]
    pub const fn with_max_elements_to_pool(self, max_elements_to_pool: usize) -> Self {
        Self { max_elements_to_pool, ..self }
    }

    /// Sets [`use_weak_references`](Self::use_weak_references).
    #[must_use]
    pub const fn with_weak_references(self, use_weak_references: bool) -> Self {
        Self { use_weak_references, ..self }
    }

    /// [`max_pool_size_bytes`](Self::max_pool_size_bytes) in whole MiB.
    pub const fn max_pool_size_mib(&self) -> usize {
        self.max_pool_size_bytes >> 20
    }
}
