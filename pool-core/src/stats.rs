//! Statistics as plain data.

use core::fmt;

/// The statistics of the process-wide pool. They count tensor-sized blocks only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct GlobalStats {
    /// The requested bytes of the live blocks.
    pub busy_bytes: usize,
    /// The maximum of `busy_bytes` since the process started or `reset_peak` was called.
    pub peak_busy_bytes: usize,
    /// Bytes that are cached for reuse.
    pub free_bytes: usize,
    /// Always 0: tensor-sized buffers returned to `TensorPool::shared()` count in `free_bytes`.
    pub shared_free_bytes: usize,
    /// Mapped address space. The part that is neither busy nor free is not resident.
    pub mapped_bytes: usize,
    /// The number of live blocks.
    pub busy_blocks: usize,
    /// Allocations served wholly from cached memory.
    pub hits: u64,
    /// Allocations that needed new pages.
    pub misses: u64,
    /// The total size of all allocations so far. A reallocation counts with its new size.
    pub allocated_bytes: u64,
    /// Bytes moved to another address by the kernel, without a copy or a page fault.
    pub moved_bytes: u64,
}

#[cfg(feature = "std")]
std::thread_local! {
    static THREAD_MISS_COUNT: core::cell::Cell<u64> = const { core::cell::Cell::new(0) };
}

/// The heap calls this for each miss, on the allocating thread.
#[cfg(feature = "std")]
pub(crate) fn count_thread_miss() {
    THREAD_MISS_COUNT.set(THREAD_MISS_COUNT.get() + 1);
}

/// Returns this thread's heap misses. A pool that delegates caching to the heap compares it before
/// and after an allocation, since the allocator interface does not report a miss.
pub(crate) fn get_thread_miss_count() -> u64 {
    #[cfg(feature = "std")]
    return THREAD_MISS_COUNT.get();
    #[cfg(not(feature = "std"))]
    0
}

/// The statistics of an accelerator's own memory pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct DeviceStats {
    /// Bytes in live blocks.
    pub busy_bytes: u64,
    /// The maximum of `busy_bytes` so far, if the device records it.
    pub peak_busy_bytes: Option<u64>,
    /// Bytes that are cached for reuse.
    pub free_bytes: u64,
}

/// Presents the host's statistics as those of a device.
impl From<GlobalStats> for DeviceStats {
    fn from(host: GlobalStats) -> Self {
        Self {
            busy_bytes: host.busy_bytes as u64,
            peak_busy_bytes: Some(host.peak_busy_bytes as u64),
            free_bytes: host.free_bytes as u64,
        }
    }
}

impl fmt::Display for DeviceStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} busy", ByteCount(self.busy_bytes))?;
        if let Some(peak) = self.peak_busy_bytes {
            write!(f, " (peak {})", ByteCount(peak))?;
        }
        write!(f, ", {} free", ByteCount(self.free_bytes))
    }
}

impl fmt::Display for GlobalStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} busy in {} blocks (peak {}), {} free, {} hits, {} misses",
            ByteCount(self.busy_bytes),
            self.busy_blocks,
            ByteCount(self.peak_busy_bytes),
            ByteCount(self.free_bytes),
            self.hits,
            self.misses,
        )
    }
}

/// Displays a `usize` or `u64` byte count in binary units, without allocating.
pub(crate) struct ByteCount<N>(pub(crate) N);

impl<N: Copy + TryInto<u64>> fmt::Display for ByteCount<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0.try_into().unwrap_or(u64::MAX)).display().iec().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::string::ToString;

    #[test]
    fn statistics_display_on_one_line_in_binary_units() {
        let stats = GlobalStats {
            busy_bytes: 3 << 19,
            peak_busy_bytes: 1 << 30,
            free_bytes: 1023,
            busy_blocks: 2,
            hits: 9,
            misses: 1,
            ..GlobalStats::default()
        };
        assert_eq!(
            stats.to_string(),
            "1.5 MiB busy in 2 blocks (peak 1.0 GiB), 1023 B free, 9 hits, 1 misses"
        );
    }
}
