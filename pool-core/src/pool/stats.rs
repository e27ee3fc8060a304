//! A pool's statistics, and the advice on its options.

use core::fmt;

use crate::stats::ByteCount;

/// The statistics of one [`TensorPool`](crate::TensorPool), as one consistent snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PoolStats {
    /// The requested bytes of the live leases and `Allocator` blocks.
    pub busy_bytes: usize,
    /// The maximum of `busy_bytes` so far.
    pub peak_busy_bytes: usize,
    /// Bytes in cached buffers.
    pub free_bytes: usize,
    /// The limit on `free_bytes`.
    pub max_pool_size_bytes: usize,
    /// The number of cached buffers.
    pub pooled_tensor_count: usize,
    /// The number of buckets that hold a cached buffer.
    pub tensor_buckets: usize,
    /// Requests served from cached memory.
    pub hits: u64,
    /// Requests that needed new memory.
    pub misses: u64,
    /// Cached buffers that were evicted because the pool was full.
    pub evictions: u64,
    /// Returned buffers that exceeded a limit.
    pub refusals: Refusals,
    /// The options that would have avoided those evictions and refusals.
    pub advice: Advice,
}

/// The number of returns that freed a buffer, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Refusals {
    /// The pool is not enabled.
    pub disabled: u64,
    /// The buffer was longer than `max_elements_to_pool`.
    pub too_many_elements: u64,
    /// The buffer alone was larger than `max_pool_size_bytes`.
    pub larger_than_pool: u64,
    /// The bucket held `max_items_per_bucket`. Its least recently used buffer was freed.
    pub bucket_full: u64,
}

/// A suggested value for each limit in [`PoolOptions`](crate::PoolOptions) that caused a buffer to be freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Advice {
    /// Covers the buffers that were evicted and then requested again, or were too large to cache.
    pub max_pool_size_bytes: Option<usize>,
    /// Covers the largest burst of returns to one bucket.
    pub max_items_per_bucket: Option<usize>,
    /// The largest element count that was refused.
    pub max_elements_to_pool: Option<usize>,
}

impl PoolStats {
    /// `free_bytes` as a percentage of `max_pool_size_bytes`, or 0 if that is 0.
    pub fn utilization_percent(&self) -> f64 {
        100.0 * self.free_bytes as f64 / self.max_pool_size_bytes.max(1) as f64
    }
}

impl fmt::Display for PoolStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} busy (peak {}), {} free in {} buffers ({:.0}% of {}), {} hits, {} misses, {} evictions",
            ByteCount(self.busy_bytes),
            ByteCount(self.peak_busy_bytes),
            ByteCount(self.free_bytes),
            self.pooled_tensor_count,
            self.utilization_percent(),
            ByteCount(self.max_pool_size_bytes),
            self.hits,
            self.misses,
            self.evictions,
        )?;
        if self.advice != Advice::default() {
            write!(f, "; {}", self.advice)?;
        }
        Ok(())
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut prefix = "raise";
        for (option, value) in [
            ("max_pool_size_bytes", self.max_pool_size_bytes),
            ("max_items_per_bucket", self.max_items_per_bucket),
            ("max_elements_to_pool", self.max_elements_to_pool),
        ] {
            if let Some(value) = value {
                write!(f, "{} {option} to {value}", core::mem::replace(&mut prefix, ","))?;
            }
        }
        Ok(())
    }
}
