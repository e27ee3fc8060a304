//! Best-fit allocation with splitting and coalescing over address ranges.
//!
//! The arena never accesses the memory that it describes, and uses no operating system call and no
//! lock. Extents tile each region; two adjacent free extents never have the same [`State`].

#![forbid(unsafe_code)]

mod bins;
mod extents;
#[cfg(any(test, fuzzing))]
pub(crate) mod model;
mod reclaim;
#[cfg(test)]
mod tests;

use core::alloc::Allocator;
use core::ops::Range;

use bins::Bins;
use extents::{Extent, Extents, State};
pub(crate) use extents::{ExtentId, RecordBuffer};

/// Every address and length is a multiple of this: a cache line, and the widest vector load.
pub(crate) const GRANULE: usize = 64;

/// The most records that one operation adds. With fewer spare records, operations return `None`.
const RECORDS_PER_OPERATION: usize = 3;

/// How many extents a miss examines for a hole, or for pages to remap. It bounds their time.
const MISS_SEARCH_LIMIT: usize = 16;

/// A busy extent.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub(crate) id: ExtentId,
    pub(crate) range: Range<usize>,
    /// The part of `range` that reads as zeros. The rest may hold old values.
    pub(crate) zeroed_range: Range<usize>,
}

impl Block {
    /// Returns the parts below and above [`Self::zeroed_range`].
    pub(crate) fn get_dirty_ranges(&self) -> [Range<usize>; 2] {
        [self.range.start..self.zeroed_range.start, self.zeroed_range.end..self.range.end]
    }
}

/// The size of a block, and the constraint `address % align == offset` on its address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) len: usize,
    /// A power of two, and at least [`GRANULE`].
    pub(crate) align: usize,
    pub(crate) offset: usize,
}

impl Request {
    pub(crate) const fn from_len(len: usize) -> Self {
        Self { len, align: GRANULE, offset: 0 }
    }

    /// Returns the length of a hole that fits the request wherever it starts.
    #[inline]
    pub(crate) fn get_padded_len(self) -> usize {
        self.len.saturating_add(self.align - GRANULE)
    }

    #[inline]
    fn get_padding(self, address: usize) -> usize {
        self.offset.wrapping_sub(address) & (self.align - 1)
    }
}

/// Returns the whole, aligned pages within `range`.
pub(crate) fn get_whole_pages(range: &Range<usize>, page_size: usize) -> Range<usize> {
    let start = range.start.next_multiple_of(page_size);
    start..start.max(range.end - range.end % page_size)
}

/// Each busy extent carries a `T` for the caller. The records are in memory from `A`.
pub(crate) struct Arena<T, A: Allocator> {
    extents: Extents<T, A>,
    dirty: Bins,
    clean: Bins,
    mapped_bytes: usize,
}

impl<T: Copy + Default, A: Allocator> Arena<T, A> {
    pub(crate) fn new_in(allocator: A) -> Self {
        let extents = Extents::new_in(allocator);
        Self { extents, dirty: Bins::new(), clean: Bins::new(), mapped_bytes: 0 }
    }

    #[inline]
    pub(crate) fn get_dirty_bytes(&self) -> usize {
        self.dirty.get_bytes()
    }

    pub(crate) fn get_mapped_bytes(&self) -> usize {
        self.mapped_bytes
    }

    #[inline]
    pub(crate) fn get_range(&self, id: ExtentId) -> Range<usize> {
        self.extents[id].range()
    }

    #[inline]
    pub(crate) fn get_metadata(&mut self, id: ExtentId) -> &mut T {
        &mut self.extents[id].metadata
    }

    /// Returns the extent at `index`, in no order, with its metadata if it is busy. Its range is
    /// empty if it is clean or the index is vacant.
    pub(crate) fn get_extent(&self, index: usize) -> Option<(Range<usize>, Option<T>)> {
        self.extents.get_record(index).map(|extent| match extent.state {
            State::Busy => (extent.range(), Some(extent.metadata)),
            State::Dirty => (extent.range(), None),
            State::Clean => (0..0, None),
        })
    }

    /// Returns the capacity to pass to [`Self::swap_records`], if few records are spare.
    #[inline]
    pub(crate) fn get_required_capacity(&self) -> Option<usize> {
        (self.extents.count_spare() < 4 * RECORDS_PER_OPERATION)
            .then(|| (2 * self.extents.get_capacity()).max(64))
    }

    /// Moves the records into `buffer` if it is larger, and returns the buffer that is left over.
    pub(crate) fn swap_records(&mut self, buffer: RecordBuffer<T, A>) -> RecordBuffer<T, A> {
        self.extents.swap_buffer(buffer)
    }

    /// Adds a range of zeros. It extends the top region if it is adjacent, or becomes the top.
    pub(crate) fn add_region(&mut self, range: Range<usize>) -> Option<()> {
        self.check_spare_records()?;
        self.mapped_bytes += range.len();
        let below = self.extents.top.filter(|&top| self.get_range(top).end == range.start);
        let id = self.extents.append(below, range);
        self.extents.top = Some(id);
        self.free_clean(id);
        Some(())
    }

    /// Adds a region that is one busy extent.
    pub(crate) fn add_busy_region(&mut self, range: Range<usize>) -> Option<ExtentId> {
        self.check_spare_records()?;
        self.mapped_bytes += range.len();
        Some(self.extents.append(None, range))
    }

    /// Changes the range of an extent from [`Self::add_busy_region`].
    pub(crate) fn relocate_busy_region(&mut self, id: ExtentId, range: Range<usize>) {
        let extent = &mut self.extents[id];
        self.mapped_bytes = self.mapped_bytes - extent.len + range.len();
        (extent.start, extent.len) = (range.start, range.len());
    }

    /// Removes a busy extent from the arena, and returns its range.
    pub(crate) fn remove(&mut self, id: ExtentId) -> Range<usize> {
        let range = self.get_range(id);
        self.mapped_bytes -= range.len();
        self.extents.detach(id);
        range
    }

    /// Returns the hole at the end of the top region, which is empty if that end is busy.
    pub(crate) fn get_top_hole(&self) -> Option<Range<usize>> {
        let top = self.extents.top?;
        let end = self.get_range(top).end;
        let clean = self.filter_by_state(Some(top), State::Clean);
        let highest_other = clean.map_or(Some(top), |clean| self.extents[clean].below);
        let lowest = self.filter_by_state(highest_other, State::Dirty).or(clean);
        Some(lowest.map_or(end, |lowest| self.extents[lowest].start)..end)
    }

    /// Returns the dirty extent that fits `request` best.
    #[inline]
    pub(crate) fn find_dirty(&self, request: Request) -> Option<ExtentId> {
        self.find_best_fit(&self.dirty, request)
    }

    /// Allocates from the dirty extent that fits best. `None` is a miss.
    #[inline]
    pub(crate) fn allocate_dirty(&mut self, request: Request) -> Option<Block> {
        self.check_spare_records()?;
        let id = self.skip_padding(self.find_dirty(request)?, request);
        self.take(id, request.len);
        let range = self.get_range(id);
        Some(Block { id, zeroed_range: range.end..range.end, range })
    }

    /// Returns the start of a run of free extents that fits `request` and needs few fresh pages.
    pub(crate) fn find_hole(&self, request: Request) -> Option<ExtentId> {
        let with_dirty_below = |clean: ExtentId| {
            self.filter_by_state(self.extents[clean].below, State::Dirty).unwrap_or(clean)
        };
        let largest = self.dirty.iter_descending(&self.extents).take(MISS_SEARCH_LIMIT);
        let top = self.filter_by_state(self.extents.top, State::Clean);
        (largest.chain(
            self.find_best_fit(&self.clean, request).into_iter().chain(top).map(with_dirty_below),
        ))
        .find(|&id| self.starts_hole(id, request))
    }

    /// Returns the hole of `len` bytes that starts at the end of a busy extent, if there is one.
    pub(crate) fn find_hole_above(&self, id: ExtentId, len: usize) -> Option<ExtentId> {
        self.extents[id].above.filter(|&above| self.starts_hole(above, Request::from_len(len)))
    }

    /// Allocates in a hole. A block that ends inside a wholly clean page of `page_size` bytes
    /// gets the rest of that page too.
    pub(crate) fn allocate_in_hole(
        &mut self,
        hole: ExtentId,
        request: Request,
        page_size: Option<usize>,
    ) -> Option<Block> {
        self.check_spare_records()?;
        let id = self.skip_padding(hole, request);
        let start = self.extents[id].start;
        let mut end = start + request.len;
        let clean = (self.extents.iter_upwards(id).map(|id| &self.extents[id]))
            .take_while(|extent| extent.start < end)
            .find(|extent| extent.state == State::Clean)
            .map_or(end..end, Extent::range);
        if let Some(page_size) = page_size
            && get_whole_pages(&clean, page_size).contains(&(end - 1))
        {
            end = end.next_multiple_of(page_size);
        }
        self.take(id, end - start);
        while let Extent { len, above: Some(above), .. } = self.extents[id]
            && start + len < end
        {
            self.take(above, end - start - len);
            self.extents.coalesce(id, above);
        }
        Some(Block { id, range: start..end, zeroed_range: clean.start..clean.end.min(end) })
    }

    /// Splits a busy extent at `address`, which is inside it, and returns the upper part.
    pub(crate) fn split(&mut self, id: ExtentId, address: usize) -> Option<ExtentId> {
        self.check_spare_records()?;
        Some(self.extents.split(id, address - self.extents[id].start))
    }

    /// Makes the busy extent just above `id` part of it.
    pub(crate) fn join(&mut self, id: ExtentId, upper: ExtentId) {
        self.extents.coalesce(id, upper);
    }

    /// Returns the dirty extent that the freed one became part of.
    #[inline]
    pub(crate) fn free(&mut self, id: ExtentId) -> ExtentId {
        self.coalesce_and_list(id, State::Dirty)
    }

    /// Frees an extent that reads as zeros, and returns the clean extent that it became part of.
    pub(crate) fn free_clean(&mut self, id: ExtentId) -> ExtentId {
        self.coalesce_and_list(id, State::Clean)
    }

    #[inline]
    fn check_spare_records(&self) -> Option<()> {
        (self.extents.count_spare() >= RECORDS_PER_OPERATION).then_some(())
    }

    #[inline]
    fn find_best_fit(&self, bins: &Bins, request: Request) -> Option<ExtentId> {
        // A freed block of the same layout fits with no padding.
        let unpadded = bins.find_best_fit(&self.extents, request.len)?;
        let Extent { start, len, .. } = self.extents[unpadded];
        if request.get_padding(start) <= len - request.len {
            return Some(unpadded);
        }
        bins.find_best_fit(&self.extents, request.get_padded_len())
    }

    /// Whether the free extents from `id` upwards fit `request`, with one clean extent at most.
    fn starts_hole(&self, id: ExtentId, request: Request) -> bool {
        let count = if self.extents[id].state == State::Dirty { 3 } else { 2 };
        let extents = self.extents.iter_upwards(id).take(count).map(|id| &self.extents[id]);
        let free = extents.take_while(|extent| extent.state != State::Busy);
        let len: usize = free.map(|extent| extent.len).sum();
        len.saturating_sub(request.get_padding(self.extents[id].start)) >= request.len
    }

    /// Returns the free extent that starts at the first address for `request` in a hole.
    #[inline]
    fn skip_padding(&mut self, mut id: ExtentId, request: Request) -> ExtentId {
        let start = self.extents[id].start + request.get_padding(self.extents[id].start);
        while let Some(above) = self.extents[id].above.filter(|_| self.get_range(id).end <= start) {
            id = above;
        }
        self.split_free(id, start)
    }

    /// Returns the part of a free extent from `address` on. The caller must take it next.
    #[inline]
    fn split_free(&mut self, id: ExtentId, address: usize) -> ExtentId {
        if address == self.extents[id].start {
            return id;
        }
        self.unlist(id);
        let upper = self.extents.split(id, address - self.extents[id].start);
        self.list(id);
        self.list(upper);
        upper
    }

    /// Makes at most `len` bytes at the start of a free extent busy.
    #[inline]
    fn take(&mut self, id: ExtentId, len: usize) {
        self.unlist(id);
        if len < self.extents[id].len {
            let rest = self.extents.split(id, len);
            self.list(rest);
        }
        self.extents[id].state = State::Busy;
    }

    #[inline]
    fn coalesce_and_list(&mut self, mut id: ExtentId, state: State) -> ExtentId {
        debug_assert_eq!(self.extents[id].state, State::Busy);
        let Extent { below, above, .. } = self.extents[id];
        self.extents[id].state = state;
        if let Some(above) = self.filter_by_state(above, state) {
            self.unlist(above);
            self.extents.coalesce(id, above);
        }
        if let Some(below) = self.filter_by_state(below, state) {
            self.unlist(below);
            self.extents.coalesce(below, id);
            id = below;
        }
        self.list(id);
        id
    }

    #[inline]
    fn filter_by_state(&self, id: Option<ExtentId>, state: State) -> Option<ExtentId> {
        id.filter(|&id| self.extents[id].state == state)
    }

    #[inline]
    fn list(&mut self, id: ExtentId) {
        let (bins, extents) = self.get_bins(id);
        bins.insert(extents, id);
    }

    #[inline]
    fn unlist(&mut self, id: ExtentId) {
        let (bins, extents) = self.get_bins(id);
        bins.remove(extents, id);
    }

    #[inline]
    fn get_bins(&mut self, id: ExtentId) -> (&mut Bins, &mut Extents<T, A>) {
        let is_dirty = self.extents[id].state == State::Dirty;
        (if is_dirty { &mut self.dirty } else { &mut self.clean }, &mut self.extents)
    }
}
