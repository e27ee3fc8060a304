//! Moves cached huge pages to a block that no cached extent fits.
//!
//! Fragmentation then costs address space, and neither memory nor page faults.

use core::ops::Range;

use super::{FIRST_SPARSE_SHARD, Heap};
use crate::arena::ExtentId;
use crate::sys::pages::{PageSource, RemapOutcome};

/// A run of huge pages that need memory.
pub(super) struct RemapRequest {
    /// Those that have none yet.
    pub(super) pages: Range<usize>,
    /// The result of the last remap. A failure was at the first of `pages`.
    pub(super) outcome: RemapOutcome,
}

impl RemapRequest {
    pub(super) fn new(pages: Range<usize>) -> Self {
        Self { pages, outcome: RemapOutcome::Done }
    }

    fn is_pending(&self) -> bool {
        self.outcome == RemapOutcome::Done && !self.pages.is_empty()
    }

    /// Moves pages here from the start of `source`, and returns those that now read as zeros.
    ///
    /// # Safety
    ///
    /// The caller owns both runs of pages, and needs the contents of neither at their addresses.
    pub(super) unsafe fn remap_from<P: PageSource>(
        &mut self,
        pages: &P,
        source: Range<usize>,
    ) -> Range<usize> {
        let mut vacated = source.start..source.start;
        let page_size =
            P::HUGE_PAGE_SIZE.filter(|_| self.is_pending() && pages.can_remap(source.clone()));
        let Some(page_size) = page_size else {
            self.outcome = RemapOutcome::Refused;
            return vacated;
        };
        while self.is_pending() && vacated.end < source.end {
            // SAFETY: the caller owns both pages, and `can_remap` accepted the source.
            self.outcome = unsafe { pages.remap_page(vacated.end, self.pages.start) };
            if self.outcome == RemapOutcome::Done {
                self.pages.start += page_size;
                vacated.end += page_size;
            }
        }
        // A clean page never has the huge page advice.
        pages.advise_huge_pages(vacated.clone(), false);
        vacated
    }
}

impl<P: PageSource> Heap<P> {
    /// Serves `request` from the cached pages of one shard, and then of the other dense shards.
    ///
    /// # Safety
    ///
    /// The caller owns the requested pages, and does not need their contents.
    pub(super) unsafe fn remap_free_pages(&self, shard_index: usize, request: &mut RemapRequest) {
        let Some(page_size) = P::HUGE_PAGE_SIZE else { return };
        for source_index in core::iter::once(shard_index).chain(0..FIRST_SPARSE_SHARD) {
            let source_shard = &self.shards[source_index];
            while request.is_pending() && source_shard.get_dirty_bytes() >= page_size {
                let mut shard = source_shard.lock_with_records();
                let Some(id) = shard.arena.take_dirty_pages(request.pages.len(), page_size) else {
                    break;
                };
                let source = shard.arena.get_range(id);
                // SAFETY: the source was dirty until this lock was taken, and is now ours. The
                // caller owns the destination. The part that was not vacated is freed unused.
                unsafe {
                    shard.check_range(source.clone(), true);
                    drop(shard);
                    let vacated = request.remap_from(&self.pages, source);
                    self.free_remap_source(source_index, id, vacated);
                }
            }
        }
    }

    /// Frees an extent, of which `vacated` reads as zeros.
    ///
    /// # Safety
    ///
    /// The caller owns the extent, and does not use it again.
    pub(super) unsafe fn free_remap_source(
        &self,
        shard_index: usize,
        id: ExtentId,
        vacated: Range<usize>,
    ) {
        let mut shard = self.shards[shard_index].lock_with_records();
        shard.counters.moved_bytes += vacated.len() as u64;
        // SAFETY: the caller gives up the whole extent.
        unsafe {
            if vacated.is_empty() {
                shard.free(id);
            } else if let Some(clean) = shard.free_around(id, vacated) {
                shard.arena.free_clean(clean);
            }
        }
    }

    /// If a failed remap lost a page of this extent, frees the rest, leaves that page busy
    /// permanently, and returns `None`.
    ///
    /// # Safety
    ///
    /// `request` is for pages of this extent. The caller owns it, and does not use it after `None`.
    pub(super) unsafe fn quarantine_lost_page(
        &self,
        shard_index: usize,
        id: ExtentId,
        request: &RemapRequest,
    ) -> Option<()> {
        if request.outcome != RemapOutcome::LostDestination {
            return Some(());
        }
        let lost_page = request.pages.start..request.pages.start + P::HUGE_PAGE_SIZE?;
        // SAFETY: the lost page is in the extent, and the caller gives up the rest.
        unsafe { self.shards[shard_index].lock_with_records().free_around(id, lost_page) };
        None
    }
}
