//! Allocation when no cached extent fits: finds address space, and selects the memory behind it.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::Heap;
use super::predictor::Prediction;
use super::remap::RemapRequest;
use super::shard::Shard;
use crate::arena::{Block, ExtentId, Request, get_whole_pages};
use crate::sys::pages::PageSource;

/// The memory behind the fresh part of a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backing {
    /// Cached pages are remapped to it, and the rest uses huge pages.
    Speculative,
    /// Base pages, each faulted in by the program's first access.
    OnDemand,
}

impl From<Prediction> for Backing {
    fn from(prediction: Prediction) -> Self {
        match prediction {
            Prediction::Dense(_) => Self::Speculative,
            Prediction::Sparse { .. } | Prediction::ReadOnly => Self::OnDemand,
        }
    }
}

impl<P: PageSource> Heap<P> {
    pub(super) fn allocate_fresh(
        &self,
        shard_index: usize,
        request: Request,
        backing: Backing,
    ) -> Option<Block> {
        // `LostDestination` disables remapping, so one retry suffices.
        (0..2).find_map(|_| {
            let block = self.reserve_hole(shard_index, request, backing)?;
            // SAFETY: the block was just reserved, and holds nothing.
            unsafe { self.back_block(shard_index, block, request.len, backing, 0..0) }
        })
    }

    /// Takes address space for `request`, and maps more if the shard has no hole that fits.
    pub(super) fn reserve_hole(
        &self,
        shard_index: usize,
        request: Request,
        backing: Backing,
    ) -> Option<Block> {
        let take_best_hole = |shard: &mut Shard| {
            let hole = shard.arena.find_hole(request)?;
            Self::take_hole(shard, hole, request, backing)
        };
        let mut shard = self.shards[shard_index].lock_with_records();
        if let Some(block) = take_best_hole(&mut shard) {
            return Some(block);
        }
        let (top_hole, mapped_bytes) = (shard.arena.get_top_hole(), shard.arena.get_mapped_bytes());
        drop(shard);
        let len = request.get_padded_len();
        let extension = top_hole.filter(|hole| hole.len() < len);
        let extension =
            extension.and_then(|hole| self.pages.extend_region(hole.end, len - hole.len()));
        // Another thread may have taken the top hole meanwhile. A new region fits regardless.
        extension.and_then(|range| self.add_region(shard_index, range, take_best_hole)).or_else(
            || {
                let map = || self.pages.map_region(len, mapped_bytes);
                let range = map().or_else(|| self.unmap_clean_pages(true).then(map)?)?;
                self.add_region(shard_index, range, take_best_hole)
            },
        )
    }

    /// Adds a new mapping to a shard, and runs `allocate` under the same lock.
    pub(super) fn add_region(
        &self,
        shard_index: usize,
        range: Range<usize>,
        allocate: impl FnOnce(&mut Shard) -> Option<Block>,
    ) -> Option<Block> {
        let mut shard = self.shards[shard_index].lock_with_records();
        if shard.arena.add_region(range.clone()).is_some() {
            return allocate(&mut shard);
        }
        drop(shard);
        // SAFETY: the range is a new mapping, and the arena did not take it.
        unsafe { self.pages.unmap(range) };
        None
    }

    /// A speculative block gets all of its last huge page, until [`Self::back_block`] has run.
    pub(super) fn take_hole(
        shard: &mut Shard,
        hole: ExtentId,
        request: Request,
        backing: Backing,
    ) -> Option<Block> {
        // A shard starts on base pages, so that a thread with one buffer does not cost a huge page.
        let page_size = P::HUGE_PAGE_SIZE.filter(|&size| {
            backing == Backing::Speculative && shard.arena.get_mapped_bytes() > size
        });
        let block = shard.arena.allocate_in_hole(hole, request, page_size)?;
        // SAFETY: the arena returned `block` under the caller's lock.
        unsafe { shard.check_block(&block) };
        Some(block)
    }

    /// Selects the memory behind the whole fresh pages of `block` above `excluded`, and shortens
    /// the block to `len` bytes. If a remap loses a page, it frees the block and returns `None`.
    ///
    /// # Safety
    ///
    /// `block` came from [`Self::take_hole`] in this shard, and holds nothing.
    pub(super) unsafe fn back_block(
        &self,
        shard_index: usize,
        mut block: Block,
        len: usize,
        backing: Backing,
        excluded: Range<usize>,
    ) -> Option<Block> {
        let Some(page_size) = P::HUGE_PAGE_SIZE.filter(|_| backing == Backing::Speculative) else {
            return Some(block);
        };
        let fresh = block.zeroed_range.start.max(excluded.end)..block.zeroed_range.end;
        let pages = get_whole_pages(&fresh, page_size);
        let mut request = RemapRequest::new(pages.clone());
        // SAFETY: the pages are part of the caller's block, which holds nothing.
        unsafe {
            self.remap_free_pages(shard_index, &mut request);
            self.quarantine_lost_page(shard_index, block.id, &request)?;
        }
        if request.pages.start > pages.start {
            block.zeroed_range.start = request.pages.start;
        }
        let uses_huge_pages = self.uses_huge_pages.load(Relaxed);
        if uses_huge_pages && !request.pages.is_empty() {
            self.pages.advise_huge_pages(request.pages.clone(), true);
        }
        let end = block.range.start + len;
        if end < block.range.end {
            let mut shard = self.shards[shard_index].lock_with_records();
            match shard.split_tail(block.id, end) {
                // SAFETY: the rest of the last page was not requested.
                Some(tail) if uses_huge_pages || request.pages.is_empty() => unsafe {
                    shard.free(tail)
                },
                Some(tail) => shard.arena.free_clean(tail),
                None => block.id,
            };
        }
        block.range.end = end;
        block.zeroed_range = block.zeroed_range.start.min(end)..block.zeroed_range.end.min(end);
        Some(block)
    }
}
