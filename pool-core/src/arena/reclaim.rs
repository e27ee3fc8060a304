//! Selects free extents to remap, purge or unmap.
//!
//! A selected extent is busy until the caller frees or removes it, so the caller can make the
//! system call without holding the arena's lock.

use core::alloc::Allocator;
use core::ops::Range;

use super::{Arena, ExtentId, MISS_SEARCH_LIMIT, State, get_whole_pages};

impl<T: Copy + Default, A: Allocator> Arena<T, A> {
    /// Takes whole dirty pages, up to `len` bytes, from one of the smallest extents that have any.
    pub(crate) fn take_dirty_pages(&mut self, len: usize, page_size: usize) -> Option<ExtentId> {
        self.check_spare_records()?;
        // An extent as long as two pages contains a whole page wherever it starts.
        let uncertain = self.dirty.iter_ascending(&self.extents, page_size).take(MISS_SEARCH_LIMIT);
        let certain = self.dirty.iter_ascending(&self.extents, 2 * page_size).take(1);
        let (id, pages) = (uncertain.chain(certain))
            .map(|id| (id, get_whole_pages(&self.get_range(id), page_size)))
            .find(|(_, pages)| !pages.is_empty())?;
        let len = pages.len().min(len.next_multiple_of(page_size));
        let id = self.split_free(id, pages.end - len);
        self.take(id, len);
        Some(id)
    }

    /// Returns the largest dirty extent, to within one bin.
    pub(crate) fn find_largest_dirty(&self) -> Option<ExtentId> {
        self.dirty.iter_descending(&self.extents).next()
    }

    /// Whether only clean memory is above the extent in its region.
    pub(crate) fn is_at_region_end(&self, id: ExtentId) -> bool {
        let mut extents_above = self.extents.iter_upwards(id).skip(1);
        extents_above.all(|above| self.extents[above].state == State::Clean)
    }

    /// Takes a dirty extent from `start` on, with the adjacent clean extents, so that a purge can
    /// include the pages that they share. Returns the busy extent and its dirty part.
    pub(crate) fn take_for_purge(
        &mut self,
        id: ExtentId,
        start: usize,
    ) -> Option<(ExtentId, Range<usize>)> {
        self.check_spare_records()?;
        let id = self.split_free(id, start.max(self.extents[id].start));
        let dirty = self.get_range(id);
        self.take(id, usize::MAX);
        if let Some(above) = self.filter_by_state(self.extents[id].above, State::Clean) {
            self.take(above, usize::MAX);
            self.extents.coalesce(id, above);
        }
        let Some(below) = self.filter_by_state(self.extents[id].below, State::Clean) else {
            return Some((id, dirty));
        };
        self.take(below, usize::MAX);
        self.extents.coalesce(below, id);
        Some((below, dirty))
    }

    /// Removes the whole pages of one clean extent, and returns their range. Unless
    /// `may_split_region` is set, the extent is the last of its region.
    pub(crate) fn remove_clean_pages(
        &mut self,
        may_split_region: bool,
        page_size: usize,
    ) -> Option<Range<usize>> {
        self.check_spare_records()?;
        let (id, pages) = (self.clean.iter_descending(&self.extents))
            .take_while(|&id| self.extents[id].len >= page_size)
            .map(|id| (id, get_whole_pages(&self.get_range(id), page_size)))
            .find(|(id, pages)| {
                !pages.is_empty() && (may_split_region || self.extents[*id].above.is_none())
            })?;
        let id = self.split_free(id, pages.start);
        self.take(id, pages.len());
        Some(self.remove(id))
    }

    /// Removes one region that is a single clean extent, and returns its range.
    pub(crate) fn remove_clean_region(&mut self) -> Option<Range<usize>> {
        let id = (self.clean.iter_descending(&self.extents))
            .find(|&id| self.extents[id].below.is_none() && self.extents[id].above.is_none())?;
        self.take(id, usize::MAX);
        Some(self.remove(id))
    }

    /// Removes one region that has no busy extent, and returns its range. `inspect` gets each of
    /// its extents, and whether that is dirty.
    pub(crate) fn remove_free_region(
        &mut self,
        mut inspect: impl FnMut(Range<usize>, bool),
    ) -> Option<Range<usize>> {
        let first = self.iter_free().find(|&id| {
            let is_free = |id| self.extents[id].state != State::Busy;
            self.extents[id].below.is_none() && self.extents.iter_upwards(id).all(is_free)
        })?;
        let mut next = Some(first);
        while let Some(id) = next {
            inspect(self.get_range(id), self.extents[id].state == State::Dirty);
            next = self.extents[id].above;
            self.take(id, usize::MAX);
            if id != first {
                self.extents.coalesce(first, id);
            }
        }
        Some(self.remove(first))
    }

    /// Returns each free range, and whether it is dirty.
    pub(crate) fn iter_free_ranges(&self) -> impl Iterator<Item = (Range<usize>, bool)> {
        self.iter_free().map(|id| (self.get_range(id), self.extents[id].state == State::Dirty))
    }

    fn iter_free(&self) -> impl Iterator<Item = ExtentId> {
        self.dirty.iter_descending(&self.extents).chain(self.clean.iter_descending(&self.extents))
    }
}
