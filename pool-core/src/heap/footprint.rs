//! Decides how much cached memory to purge when the process needs fresh memory.
//!
//! The live bytes are the dense blocks and the program's small objects. Together with the cache
//! they may exceed their own peak only by a small slack.

#![forbid(unsafe_code)]

use core::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};

use super::miss::Backing;
use super::shard::{BlockRecord, sum_dirty_bytes};
use super::{FIRST_SPARSE_SHARD, Heap};
use crate::arena::Block;
use crate::sys::pages::PageSource;

/// Sizes up to the first are always recurring, and sizes over the second never are.
const MIN_RECURRING_BYTES: usize = 128 << 10;
pub(super) const MAX_RECURRING_BYTES: usize = (32 << 20) - (4 << 10);

/// An allocation purges for about as long as this many bytes take, under 1 ms, and defers the rest.
const MAX_INLINE_PURGE_COST: usize = 6 << 20;

/// The atomics are heuristics and guard no data, so Relaxed is enough.
pub(super) struct Footprint {
    /// The live bytes in sparse shards and direct mappings, of which an unknown part is resident.
    sparse_bytes: AtomicUsize,
    /// By how much recent sparse allocations exceed all other growth. That much of the sparse cache
    /// is kept: it is only partly resident, so purging it would cost more faults than it frees pages.
    sparse_demand_bytes: AtomicUsize,
    pub(super) direct_count: AtomicUsize,
    /// The largest size freed so far, up to [`MAX_RECURRING_BYTES`].
    max_freed_size: AtomicUsize,
    /// Threads report small objects in batches, so only differences of this count are meaningful.
    small_bytes: AtomicIsize,
    /// Its peaks since the system allocator was trimmed, and in the current decay interval.
    peak_small_bytes: AtomicIsize,
    recent_peak_small_bytes: AtomicIsize,
    peak_live_bytes: AtomicIsize,
    /// The heap's growth since the small objects fell well below their peak.
    growth_since_small_peak: AtomicUsize,
    /// The dense growth that no purge offset, since [`Heap::take_net_growth_bytes`].
    net_growth_bytes: AtomicUsize,
    deferred_purge_bytes: AtomicUsize,
    is_system_trim_due: AtomicBool,
    has_deferred_work: AtomicBool,
}

/// What allocations have left to the purge thread.
pub(crate) struct DeferredWork {
    pub(crate) purge_bytes: usize,
    /// The heap is growing while the system allocator may hold many freed small objects.
    pub(crate) is_system_trim_due: bool,
}

impl Footprint {
    pub(super) const fn new() -> Self {
        Self {
            sparse_bytes: AtomicUsize::new(0),
            sparse_demand_bytes: AtomicUsize::new(0),
            direct_count: AtomicUsize::new(0),
            max_freed_size: AtomicUsize::new(MIN_RECURRING_BYTES),
            small_bytes: AtomicIsize::new(0),
            peak_small_bytes: AtomicIsize::new(0),
            recent_peak_small_bytes: AtomicIsize::new(0),
            peak_live_bytes: AtomicIsize::new(0),
            growth_since_small_peak: AtomicUsize::new(0),
            net_growth_bytes: AtomicUsize::new(0),
            deferred_purge_bytes: AtomicUsize::new(0),
            is_system_trim_due: AtomicBool::new(false),
            has_deferred_work: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn record_freed_size(&self, size: usize) {
        if size > self.get_max_recurring_size() && size <= MAX_RECURRING_BYTES {
            self.max_freed_size.fetch_max(size, Relaxed);
        }
    }

    #[inline]
    pub(super) fn get_max_recurring_size(&self) -> usize {
        self.max_freed_size.load(Relaxed)
    }

    /// Whether the program has freed a block at least this large, so that such sizes may recur.
    pub(super) fn is_recurring(&self, size: usize) -> bool {
        size <= self.get_max_recurring_size()
    }
}

impl<P: PageSource> Heap<P> {
    /// Records that the program's small objects changed by `bytes`, and purges if they grew.
    pub(crate) fn record_small_objects(&self, bytes: isize) {
        let small_bytes = self.footprint.small_bytes.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        if bytes > 0 {
            self.footprint.peak_small_bytes.fetch_max(small_bytes, Relaxed);
            self.footprint.recent_peak_small_bytes.fetch_max(small_bytes, Relaxed);
            self.update_peak(0);
            self.lower_sparse_demand(bytes as usize);
            self.purge_or_defer(self.get_excess_bytes(0).min(bytes as usize));
        }
    }

    #[inline]
    pub(crate) fn has_deferred_work(&self) -> bool {
        self.footprint.has_deferred_work.load(Relaxed)
    }

    pub(crate) fn take_deferred_work(&self) -> DeferredWork {
        let footprint = &self.footprint;
        footprint.has_deferred_work.store(false, Relaxed);
        let purge_bytes = footprint.deferred_purge_bytes.swap(0, Relaxed);
        DeferredWork {
            purge_bytes: purge_bytes.min(self.get_purgeable_bytes()),
            is_system_trim_due: footprint.is_system_trim_due.swap(false, Relaxed),
        }
    }

    /// Returns the largest size freed so far, between 128 KiB and [`MAX_RECURRING_BYTES`].
    pub(crate) fn get_max_recurring_size(&self) -> usize {
        self.footprint.get_max_recurring_size()
    }

    /// Returns by how much the heap has deliberately raised the RSS since the last call.
    pub(crate) fn take_net_growth_bytes(&self) -> usize {
        self.footprint.net_growth_bytes.swap(0, Relaxed)
    }

    /// Whether the small objects are well below their peak since the system allocator was trimmed.
    pub(crate) fn has_freed_small_objects(&self) -> bool {
        self.get_freed_small_bytes(self.footprint.small_bytes.load(Relaxed)).is_some()
    }

    /// Requests a trim of the system allocator if the small objects stayed well below their peak
    /// since the last call.
    pub(super) fn decay_small_objects(&self) {
        let small_bytes = self.footprint.small_bytes.load(Relaxed);
        let recent_peak = self.footprint.recent_peak_small_bytes.swap(small_bytes, Relaxed);
        if self.get_freed_small_bytes(recent_peak).is_some() {
            self.request_system_trim();
        }
    }

    /// Returns the cached bytes beyond the slack, less the sparse ones that are being reused.
    pub(crate) fn get_purgeable_bytes(&self) -> usize {
        let sparse_shards = &self.shards[FIRST_SPARSE_SHARD..];
        let reused_bytes = sum_dirty_bytes(sparse_shards).min(self.get_sparse_demand());
        self.get_free_bytes().saturating_sub(reused_bytes + self.get_slack())
    }

    /// Purges for `bytes` of growth that the heap cannot see, and returns the purged bytes.
    pub(crate) fn offset_foreign_growth(&self, bytes: usize) -> usize {
        self.lower_sparse_demand(bytes);
        self.purge(bytes.min(self.get_purgeable_bytes()))
    }

    #[inline]
    fn get_sparse_bytes(&self) -> usize {
        self.footprint.sparse_bytes.load(Relaxed)
    }

    fn get_sparse_demand(&self) -> usize {
        self.footprint.sparse_demand_bytes.load(Relaxed).min(self.get_sparse_bytes())
    }

    fn lower_sparse_demand(&self, growth_bytes: usize) {
        let demand_bytes = self.get_sparse_demand().saturating_sub(growth_bytes);
        self.footprint.sparse_demand_bytes.store(demand_bytes, Relaxed);
    }

    #[inline]
    pub(super) fn get_dense_bytes(&self) -> usize {
        self.usage.get_current().saturating_sub(self.get_sparse_bytes())
    }

    #[inline]
    pub(super) fn count_sparse_bytes(&self, is_sparse: bool, old_size: usize, size: usize) {
        if is_sparse {
            self.footprint.sparse_bytes.fetch_add(size.wrapping_sub(old_size), Relaxed);
            self.footprint.sparse_demand_bytes.fetch_add(size.saturating_sub(old_size), Relaxed);
        }
    }

    /// `uncounted_bytes` are dense and not yet in the usage.
    #[inline]
    pub(super) fn update_peak(&self, uncounted_bytes: usize) {
        let live_bytes = self.get_live_bytes(uncounted_bytes);
        if live_bytes > self.footprint.peak_live_bytes.load(Relaxed) {
            self.footprint.peak_live_bytes.fetch_max(live_bytes, Relaxed);
        }
    }

    /// Purges as much as the fresh pages of `block` will take, if the footprint would be too large.
    /// `uncounted_bytes` of the block are not yet in the usage.
    pub(super) fn offset_growth(
        &self,
        block: &Block,
        record: BlockRecord,
        backing: Backing,
        uncounted_bytes: usize,
    ) {
        let mut fresh_bytes = block.zeroed_range.len();
        // Recurring sizes leave fragments at every step. A quarter of each miss is added to the
        // cache until it absorbs them, so a steady program stops faulting.
        let is_recurring = self.footprint.is_recurring(record.size);
        let get_limit = |bytes: usize| if is_recurring { bytes / 4 * 3 } else { bytes };
        let purge_bytes = match backing {
            Backing::Speculative => {
                self.update_peak(uncounted_bytes);
                self.lower_sparse_demand(fresh_bytes);
                // The rest of a fresh huge page has joined the cache.
                if let Some(page_size) = P::HUGE_PAGE_SIZE.filter(|_| fresh_bytes > 0) {
                    fresh_bytes += block.range.end.wrapping_neg() % page_size;
                }
                let purge_bytes =
                    self.get_excess_bytes(uncounted_bytes).min(get_limit(fresh_bytes));
                self.footprint.net_growth_bytes.fetch_add(fresh_bytes - purge_bytes, Relaxed);
                purge_bytes
            }
            Backing::OnDemand => {
                fresh_bytes = self.predictor.estimate_resident_bytes(record.kind, fresh_bytes);
                let dense_free_bytes = sum_dirty_bytes(&self.shards[..FIRST_SPARSE_SHARD]);
                get_limit(fresh_bytes).min(dense_free_bytes.saturating_sub(self.get_slack()))
            }
        };
        self.purge_or_defer(purge_bytes);
        self.check_freed_small_objects(fresh_bytes);
        self.enforce_cache_limit();
    }

    /// Records that a direct mapping of `size` bytes proved dense and has joined the cache. The
    /// usage still counts it.
    pub(super) fn record_adoption(&self, size: usize) {
        self.update_peak(0);
        self.footprint.net_growth_bytes.fetch_add(size, Relaxed);
    }

    pub(super) fn reset_footprint_peak(&self) {
        self.footprint.peak_live_bytes.store(self.get_live_bytes(0), Relaxed);
        self.reset_small_object_peak();
    }

    pub(super) fn lower_footprint_peak(&self, bytes: usize) {
        self.footprint.peak_live_bytes.fetch_sub(bytes as isize, Relaxed);
        self.update_peak(0);
    }

    fn purge_or_defer(&self, bytes: usize) {
        if bytes > 0 {
            // A portable source frees whole regions, so a deferred purge would find no more.
            let max_cost = P::HUGE_PAGE_SIZE.map_or(usize::MAX, |_| MAX_INLINE_PURGE_COST);
            let remaining_bytes = bytes.saturating_sub(self.purge_within(bytes, max_cost));
            if remaining_bytes > 0 && max_cost != usize::MAX {
                self.footprint.deferred_purge_bytes.fetch_add(remaining_bytes, Relaxed);
                self.footprint.has_deferred_work.store(true, Relaxed);
            }
        }
    }

    /// Without the pool, new tensors would reuse the holes that freed small objects have left.
    fn check_freed_small_objects(&self, fresh_bytes: usize) {
        let growth = &self.footprint.growth_since_small_peak;
        match self.get_freed_small_bytes(self.footprint.small_bytes.load(Relaxed)) {
            None => growth.store(0, Relaxed),
            Some(freed_bytes) => {
                let growth_bytes = growth.fetch_add(fresh_bytes, Relaxed) + fresh_bytes;
                if growth_bytes > self.get_slack().max(freed_bytes / 64) {
                    self.request_system_trim();
                }
            }
        }
    }

    /// Returns how far `small_bytes` is below the peak, if that exceeds the slack.
    fn get_freed_small_bytes(&self, small_bytes: isize) -> Option<usize> {
        let freed_bytes = self.footprint.peak_small_bytes.load(Relaxed).wrapping_sub(small_bytes);
        usize::try_from(freed_bytes).ok().filter(|&bytes| bytes > self.get_slack())
    }

    fn request_system_trim(&self) {
        self.reset_small_object_peak();
        self.footprint.is_system_trim_due.store(true, Relaxed);
        self.footprint.has_deferred_work.store(true, Relaxed);
    }

    fn reset_small_object_peak(&self) {
        self.footprint.peak_small_bytes.store(self.footprint.small_bytes.load(Relaxed), Relaxed);
    }

    fn get_excess_bytes(&self, uncounted_bytes: usize) -> usize {
        let peak_live_bytes = self.footprint.peak_live_bytes.load(Relaxed);
        let below_peak = peak_live_bytes.wrapping_sub(self.get_live_bytes(uncounted_bytes)).max(0);
        self.get_purgeable_bytes().saturating_sub(below_peak as usize)
    }

    fn get_slack(&self) -> usize {
        (4 << 20) + self.get_dense_bytes() / 32
    }

    #[inline]
    fn get_live_bytes(&self, uncounted_bytes: usize) -> isize {
        let small_bytes = self.footprint.small_bytes.load(Relaxed);
        small_bytes.wrapping_add_unsigned(self.get_dense_bytes() + uncounted_bytes)
    }
}
