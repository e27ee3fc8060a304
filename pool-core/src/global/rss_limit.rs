//! Purges the cache when memory that the heap cannot see, such as a C library's, raises the RSS.

#![forbid(unsafe_code)]

use core::time::Duration;

use super::HEAP;
use crate::sys;

/// Less growth than this, as from a new stack, is not worth splitting a huge page.
const TOLERANCE_BYTES: usize = 1 << 20;

/// The RSS that the process may reach with its cache intact: its earlier peak.
#[derive(Default)]
pub(super) struct RssLimit {
    /// `None` while the heap is small, and where the RSS cannot be read.
    limit_bytes: Option<usize>,
}

impl RssLimit {
    /// Purges the excess over the limit.
    pub(super) fn enforce(&mut self) {
        let growth_bytes = HEAP.take_net_growth_bytes();
        let rss = is_heap_large().then(sys::read_anonymous_bytes).flatten();
        self.limit_bytes = rss.map(|rss| {
            // The heap has already purged as much as it should for its own growth.
            let limit =
                self.limit_bytes.map_or(rss, |limit| limit.max(limit.min(rss) + growth_bytes));
            if rss <= limit + TOLERANCE_BYTES {
                return limit;
            }
            limit.max(rss.saturating_sub(HEAP.offset_foreign_growth(rss - limit)))
        });
    }

    /// Returns when to call [`Self::enforce`] again, or `None` if the RSS is not being read.
    pub(super) fn get_interval(&self) -> Option<Duration> {
        // A thread faults in about 2 MiB a millisecond, so one interval adds 8 MiB and 6% at most.
        self.limit_bytes.map(|limit| Duration::from_millis(4 + (limit >> 25) as u64))
    }
}

/// Purging a smaller heap would gain little, so no file is read for it.
pub(super) fn is_heap_large() -> bool {
    HEAP.usage.get_current() + HEAP.get_free_bytes() >= 4 << 20
}
