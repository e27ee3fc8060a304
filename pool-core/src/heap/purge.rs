//! Returns cached memory to the system, in short steps that hold no lock.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::shard::ShardGuard;
use super::{Heap, TOTAL_SHARD_COUNT, poison};
use crate::arena::ExtentId;
use crate::sys::pages::PageSource;

/// The most that one system call purges. Another thread's `mmap` waits for that call.
const MAX_STEP_BYTES: usize = 4 << 20;

/// A step that splits a huge page takes about as long as purging this much.
const MIN_STEP_COST: usize = 512 << 10;

impl<P: PageSource> Heap<P> {
    /// Purges all cached memory and unmaps what it can. Returns the purged bytes.
    pub(crate) fn trim(&self) -> usize {
        for shard in self.shards.iter().filter(|shard| shard.is_used()) {
            shard.lock().check_free_extents();
        }
        let purged_bytes = self.purge(usize::MAX);
        self.unmap_clean_pages(false);
        self.reset_footprint_peak();
        purged_bytes
    }

    /// Purges at least `bytes` if that much is cached, and returns the purged bytes.
    pub(crate) fn purge(&self, bytes: usize) -> usize {
        self.purge_within(bytes, usize::MAX)
    }

    /// Ends a decay interval, and purges the memory that the last three left unused.
    pub(crate) fn decay(&self) -> usize {
        self.decay_small_objects();
        let used_shards = (0..TOTAL_SHARD_COUNT).filter(|&index| self.shards[index].is_used());
        let purged_bytes = used_shards
            .map(|index| {
                let unused_bytes = self.shards[index].lock().take_unused_bytes();
                self.purge_shard(index, unused_bytes, &mut { usize::MAX })
            })
            .sum();
        if purged_bytes > 0 {
            self.unmap_clean_pages(false);
            self.lower_footprint_peak(purged_bytes);
        }
        purged_bytes
    }

    /// As [`Self::purge`], but stops after the time that `max_cost` contiguous bytes take.
    pub(super) fn purge_within(&self, bytes: usize, mut max_cost: usize) -> usize {
        (0..TOTAL_SHARD_COUNT).fold(0, |purged_bytes, index| {
            purged_bytes
                + self.purge_shard(index, bytes.saturating_sub(purged_bytes), &mut max_cost)
        })
    }

    #[inline]
    pub(super) fn enforce_cache_limit(&self) {
        let limit = self.max_free_bytes.load(Relaxed);
        if limit != usize::MAX {
            self.purge(self.get_free_bytes().saturating_sub(limit));
        }
    }

    /// Purges about `len` bytes from the end of a dirty extent, and returns the purged bytes.
    pub(super) fn purge_extent(
        &self,
        shard_index: usize,
        mut shard: ShardGuard<'_>,
        id: ExtentId,
        len: usize,
    ) -> Option<usize> {
        // Starting on a boundary splits no more huge pages than the extent's ends do.
        let start = shard.arena.get_range(id).end.saturating_sub(len);
        let (id, dirty) = shard.arena.take_for_purge(id, start - start % P::HUGE_PAGE_SIZE?)?;
        let hole = shard.arena.get_range(id);
        // SAFETY: `hole` was free until this lock was taken, with `dirty` as its only dirty part,
        // and is now ours.
        unsafe {
            shard.check_range(dirty.clone(), true);
            drop(shard);
            self.clear_by_purging(dirty.clone(), hole);
        }
        self.shards[shard_index].lock().arena.free_clean(id);
        Some(dirty.len())
    }

    /// Zeroes `dirty`, by purging where it can.
    ///
    /// # Safety
    ///
    /// `hole` contains `dirty` and is in one region. The caller owns it, and does not need its contents.
    pub(super) unsafe fn clear_by_purging(&self, dirty: Range<usize>, hole: Range<usize>) {
        // SAFETY: `purge` has this function's preconditions, and the filled edges are in `dirty`.
        unsafe {
            let purged = self.pages.purge(dirty.clone(), hole);
            poison::fill(dirty.start..purged.start.min(dirty.end), 0);
            poison::fill(purged.end.max(dirty.start)..dirty.end, 0);
        }
    }

    /// Unmaps the clean pages at the ends of regions, and with `may_split_region` all others too.
    /// A portable source unmaps only whole regions. Returns whether there were any.
    pub(super) fn unmap_clean_pages(&self, may_split_region: bool) -> bool {
        let mut has_unmapped = false;
        for locked_shard in self.shards.iter().filter(|shard| shard.is_used()) {
            loop {
                let mut shard = locked_shard.lock_with_records();
                let pages = match P::HUGE_PAGE_SIZE {
                    Some(size) => shard.arena.remove_clean_pages(may_split_region, size),
                    None => shard.arena.remove_clean_region(),
                };
                let Some(pages) = pages else { break };
                // SAFETY: these whole pages or this region were clean until this lock was taken, and have left the arena.
                unsafe {
                    shard.check_range(pages.clone(), false);
                    drop(shard);
                    self.pages.unmap(pages);
                }
                has_unmapped = true;
            }
        }
        has_unmapped
    }

    fn purge_shard(&self, shard_index: usize, bytes: usize, remaining_cost: &mut usize) -> usize {
        // Without this bound, other threads' frees could keep the loop running.
        let bytes = bytes.min(self.shards[shard_index].get_dirty_bytes());
        let mut purged_bytes = 0;
        while purged_bytes < bytes && *remaining_cost > 0 {
            let shard = self.shards[shard_index].lock_with_records();
            let step_bytes = if P::HUGE_PAGE_SIZE.is_none() {
                self.unmap_free_region(shard)
            } else {
                let len = (bytes - purged_bytes).min(MAX_STEP_BYTES);
                let largest = shard.arena.find_largest_dirty();
                largest.and_then(|id| self.purge_extent(shard_index, shard, id, len))
            };
            let Some(step_bytes) = step_bytes else { break };
            purged_bytes += step_bytes;
            *remaining_cost = remaining_cost.saturating_sub(step_bytes.max(MIN_STEP_COST));
        }
        purged_bytes
    }

    /// The only way to purge on a portable source. Returns the region's dirty bytes.
    fn unmap_free_region(&self, mut shard: ShardGuard<'_>) -> Option<usize> {
        let (dirty_bytes, is_poisoned) = (shard.arena.get_dirty_bytes(), shard.is_poisoned());
        let region = shard.arena.remove_free_region(|range, is_dirty| {
            if is_poisoned {
                // SAFETY: the locked shard owns its free extents, and filled the dirty ones.
                unsafe { poison::check(range, is_dirty) };
            }
        })?;
        let purged_bytes = dirty_bytes - shard.arena.get_dirty_bytes();
        drop(shard);
        // SAFETY: the whole region was free, and has left the arena.
        unsafe { self.pages.unmap(region) };
        Some(purged_bytes)
    }
}
