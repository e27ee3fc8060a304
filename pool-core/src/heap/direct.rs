//! Blocks that are not predicted dense: when they are recycled, and when each is a mapping.
//!
//! Recycling such a block saves page faults and costs memory, and no rule wins on both. This one
//! makes the same trade as glibc, so neither cost is noticeably above the system allocator's: a
//! block larger than any freed so far, or than 32 MiB, is mapped and unmapped on its own. Others are
//! recycled in a sparse shard, whose free end is purged when it reaches twice that threshold,
//! unless the program accesses every page anyway.

use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::allocate::NewBlock;
use super::footprint::MAX_RECURRING_BYTES;
use super::miss::Backing;
use super::page_map::Location;
use super::predictor::Prediction;
use super::sample::{DENSE_PERCENT, Kind};
use super::shard::{BlockRecord, ShardGuard};
use super::{Heap, LARGE_SHARD, poison};
use crate::arena::{Block, ExtentId, GRANULE, Request, get_whole_pages};
use crate::sys::pages::{MIN_PAGE_SIZE, PageSource, get_pointer};

/// More blocks than this go to a sparse shard, which keeps clear of `vm.max_map_count`.
const MAX_DIRECT_COUNT: usize = 16_000;

impl<P: PageSource> Heap<P> {
    #[inline]
    pub(super) fn may_recycle_sparse(size: usize, prediction: Prediction) -> bool {
        size <= MAX_RECURRING_BYTES && prediction != Prediction::ReadOnly
    }

    /// Maps a block on its own. Returns `None` if it belongs in a sparse shard, or on failure.
    pub(super) fn reserve_direct(
        &self,
        request: Request,
        record: BlockRecord,
        prediction: Prediction,
    ) -> Option<NewBlock> {
        let huge_page_size = P::HUGE_PAGE_SIZE?;
        if (self.footprint.is_recurring(record.size) && prediction != Prediction::ReadOnly)
            || self.footprint.direct_count.load(Relaxed) >= MAX_DIRECT_COUNT
        {
            return None;
        }
        // Whole huge pages can join the cache if the block proves dense.
        let min_align = if request.len >= 2 * huge_page_size { huge_page_size } else { GRANULE };
        let range = self.pages.map_direct(request.len, request.align.max(min_align))?;
        let mut shard = self.shards[LARGE_SHARD].lock_with_records();
        let Some(id) = shard.arena.add_busy_region(range.clone()) else {
            drop(shard);
            // SAFETY: the range was mapped just above, and the arena did not take it.
            unsafe { self.pages.unmap(range) };
            return None;
        };
        let block = Block { id, zeroed_range: range.clone(), range };
        let is_sampled = self.is_fresh_block_sampled(&mut shard, &block, record.size, prediction);
        shard.register_block(id, BlockRecord { is_sampled, is_direct: true, ..record }, false);
        drop(shard);
        self.footprint.direct_count.fetch_add(1, Relaxed);
        self.count_sparse_bytes(true, 0, record.size);
        if prediction == Prediction::ReadOnly {
            self.pages.advise_huge_pages(block.range.clone(), self.uses_huge_pages.load(Relaxed));
        } else {
            self.offset_growth(&block, record, Backing::OnDemand, 0);
        }
        Some(NewBlock { shard_index: LARGE_SHARD, block, is_sampled })
    }

    /// Caches a direct mapping that proved dense, and unmaps any other. Returns the cached bytes
    /// of its shard.
    ///
    /// # Safety
    ///
    /// The caller owns the direct block at `address` with this id, and does not use it again.
    #[cold]
    pub(super) unsafe fn free_direct(
        &self,
        address: usize,
        id: ExtentId,
        record: BlockRecord,
    ) -> usize {
        self.footprint.direct_count.fetch_sub(1, Relaxed);
        let is_dense = self.predictor.has_credit(record.kind)
            && self.pages.measure_residency(address..address + record.size) >= DENSE_PERCENT;
        let range = self.shards[LARGE_SHARD].lock().arena.get_range(id);
        let is_adopted = is_dense
            && P::HUGE_PAGE_SIZE.is_some_and(|size| get_whole_pages(&range, size) == range);
        if is_adopted && self.uses_huge_pages.load(Relaxed) {
            // khugepaged then collapses its base pages in a long run.
            self.pages.advise_huge_pages(range.clone(), true);
        }
        let mut shard = self.shards[LARGE_SHARD].lock_with_records();
        if is_adopted {
            // SAFETY: the caller owns the block and gives it up.
            unsafe { shard.free(id) };
            drop(shard);
            self.record_adoption(record.size);
            self.enforce_cache_limit();
        } else {
            shard.arena.remove(id);
            drop(shard);
            // SAFETY: the range is the block's whole mapping, and the arena no longer has it.
            unsafe { self.pages.unmap(range) };
        }
        self.shards[LARGE_SHARD].get_dirty_bytes()
    }

    /// Resizes a direct mapping without a copy. On `None` the block is unchanged.
    ///
    /// # Safety
    ///
    /// The caller owns the direct block with this id and record, and needs no more than a page's
    /// alignment for it.
    pub(super) unsafe fn resize_direct(
        &self,
        id: ExtentId,
        record: BlockRecord,
        size: usize,
    ) -> Option<NonNull<u8>> {
        let old_range = self.shards[LARGE_SHARD].lock().arena.get_range(id);
        // SAFETY: the caller owns the mapping.
        let range = unsafe { self.pages.resize_direct(old_range.clone(), size)? };
        let location = Location { shard_index: LARGE_SHARD, id };
        if self.page_map.insert(range.start, location).is_none() {
            // The old address is gone, so the failure cannot be reported to the caller.
            crate::sys::print_warning(format_args!("out of memory for the page map"));
            std::process::abort();
        }
        let mut shard = self.shards[LARGE_SHARD].lock();
        shard.arena.relocate_busy_region(id, range.clone());
        shard.counters.allocated_bytes += size as u64;
        shard.counters.moved_bytes +=
            u64::from(range.start != old_range.start) * record.size as u64;
        *shard.arena.get_metadata(id) = BlockRecord { size, label: 0, ..record };
        drop(shard);
        self.count_sparse_bytes(true, record.size, size);
        let growth = Block { id, zeroed_range: range.start + record.size..range.end, range };
        self.offset_growth(&growth, record, Backing::OnDemand, 0);
        NonNull::new(get_pointer(growth.range.start))
    }

    /// Zeroes recycled memory of a sparse shard, in the cheapest way for its residency.
    ///
    /// # Safety
    ///
    /// The caller owns `range`, and does not need its contents.
    #[inline(never)]
    pub(super) unsafe fn clear_sparse(&self, range: Range<usize>, kind: Kind) {
        // A page fault costs about as much as clearing 16 resident pages.
        let is_nearly_empty =
            || range.len() >= 1 << 20 && self.pages.measure_residency(range.clone()) < 100 / 16;
        // SAFETY: the caller owns `range`, which is part of one block.
        unsafe {
            if is_nearly_empty() {
                self.clear_by_purging(range.clone(), range);
            } else if self.predictor.is_fully_accessed(kind) {
                self.clear_nonzero_pages(range);
            } else {
                poison::fill(range, 0);
            }
        }
    }

    /// Zeroes `range`, and leaves the pages that the program only reads non-resident.
    ///
    /// # Safety
    ///
    /// The caller owns `range`.
    unsafe fn clear_nonzero_pages(&self, range: Range<usize>) {
        let (mut nonzero_start, mut start) = (range.start, range.start);
        // SAFETY: each checked or filled range is part of `range`.
        unsafe {
            while start < range.end {
                let end = (start + 1).next_multiple_of(MIN_PAGE_SIZE).min(range.end);
                if self.pages.is_zeroed(start..end) {
                    poison::fill(nonzero_start..start, 0);
                    nonzero_start = end;
                }
                start = end;
            }
            poison::fill(nonzero_start..range.end, 0);
        }
    }

    /// Purges a dirty extent of a sparse shard if it is long and at the end of its region.
    #[inline(never)]
    pub(super) fn trim_sparse_top(&self, shard_index: usize, shard: ShardGuard<'_>, id: ExtentId) {
        if shard.arena.get_range(id).len()
            >= 2 * self.footprint.get_max_recurring_size() + (128 << 10)
            && shard.arena.is_at_region_end(id)
        {
            self.purge_extent(shard_index, shard, id, usize::MAX);
        }
    }
}
