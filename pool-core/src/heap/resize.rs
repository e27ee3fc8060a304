//! `realloc`: in place, else by remapping the block's pages, else by copying.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use super::allocate::NewBlock;
use super::miss::Backing;
use super::page_map::Location;
use super::predictor::Prediction;
use super::remap::RemapRequest;
use super::sample::Kind;
use super::shard::{BlockRecord, Shard};
use super::{FIRST_SPARSE_SHARD, FreedBlock, Heap, HeapError, LARGE_BYTES, LARGE_SHARD};
use crate::arena::{Block, GRANULE, Request, get_whole_pages};
use crate::sys::pages::{MIN_PAGE_SIZE, PageSource, RemapOutcome, get_pointer};

/// A live block that is being reallocated.
#[derive(Clone, Copy)]
struct OldBlock {
    pointer: NonNull<u8>,
    location: Location,
    record: BlockRecord,
}

impl<P: PageSource> Heap<P> {
    /// Gives a block the size of `layout`, and returns it with its old record. On an error the
    /// block is unchanged.
    ///
    /// # Safety
    ///
    /// `block` is a live block of this heap with the alignment of `layout`, owned by the caller.
    pub(crate) unsafe fn reallocate(
        &self,
        block: NonNull<u8>,
        layout: Layout,
    ) -> Result<(NonNull<u8>, FreedBlock), HeapError> {
        // SAFETY: `block` is live, as `reallocate` requires.
        let location = unsafe { self.locate(block) };
        let locked_shard = &self.shards[location.shard_index];
        let mut shard = locked_shard.lock();
        let record = shard.arena.get_metadata(location.id);
        let was_sampled = core::mem::take(&mut record.is_sampled);
        let old = OldBlock { pointer: block, location, record: *record };
        drop(shard);
        let (old_size, size) = (old.record.size, layout.size());
        let debt_bytes = match was_sampled {
            true => self.predictor.remove_for_resize(&self.pages, block.addr().get(), size),
            false => 0,
        };
        // SAFETY: the caller owns the block. Each step leaves it unchanged unless it succeeds.
        let resized = self.usage.add(size.saturating_sub(old_size), || unsafe {
            if old.record.is_direct {
                let is_remappable = layout.align() <= MIN_PAGE_SIZE && self.is_predicting();
                (is_remappable.then(|| self.resize_direct(location.id, old.record, size)).flatten())
                    .or_else(|| self.copy_block(old, layout, self.predict(Kind::GROWTH, size)))
            } else if size <= old_size {
                self.shrink_in_place(old, size);
                Some(block)
            } else {
                let prediction = self.predict(Kind::GROWTH, size - old_size);
                (self.grow_in_place(old, size, prediction))
                    .or_else(|| self.grow_by_remapping(old, layout, prediction))
                    .or_else(|| self.copy_block(old, layout, prediction))
            }
        })?;
        if debt_bytes > 0 {
            // SAFETY: the resized block is live, and the caller owns it.
            unsafe { self.carry_debt(resized, debt_bytes / old_size.div_ceil(size)) };
        }
        self.usage.subtract(old_size.saturating_sub(size));
        self.update_peak(0);
        self.enforce_cache_limit();
        let shard_free_bytes = locked_shard.get_dirty_bytes();
        Ok((resized, FreedBlock { size: old_size, label: old.record.label, shard_free_bytes }))
    }

    /// Keeps a resized block's unwritten memory in the predictor's debt, if it is still resident.
    ///
    /// # Safety
    ///
    /// `block` is a live block of this heap, owned by the caller.
    #[cold]
    unsafe fn carry_debt(&self, block: NonNull<u8>, debt_bytes: usize) {
        // SAFETY: `block` is live, as `carry_debt` requires.
        let Location { shard_index, id } = unsafe { self.locate(block) };
        let mut shard = self.shards[shard_index].lock();
        let record = shard.arena.get_metadata(id);
        if shard_index < FIRST_SPARSE_SHARD && !record.is_direct {
            record.is_sampled = true;
            drop(shard);
            self.predictor.insert_debt(block.addr().get(), debt_bytes);
        }
    }

    /// # Safety
    ///
    /// The caller owns `old`, which is not direct, and does not use its bytes past `size` again.
    unsafe fn shrink_in_place(&self, old: OldBlock, size: usize) {
        let Location { shard_index, id } = old.location;
        let mut shard = self.shards[shard_index].lock_with_records();
        self.store_new_size(&mut shard, old, size, false);
        let end = old.pointer.addr().get() + size.next_multiple_of(GRANULE);
        // SAFETY: the caller gives up the bytes past `size`.
        let tail = shard.split_tail(id, end).map(|tail| unsafe { shard.free(tail) });
        if let Some(tail) = tail.filter(|_| shard_index >= FIRST_SPARSE_SHARD) {
            self.trim_sparse_top(shard_index, shard, tail);
        }
    }

    /// # Safety
    ///
    /// The caller owns `old`, which is not direct and is smaller than `size`.
    unsafe fn grow_in_place(
        &self,
        old: OldBlock,
        size: usize,
        prediction: Prediction,
    ) -> Option<NonNull<u8>> {
        let Location { shard_index, id } = old.location;
        let is_dense = matches!(prediction, Prediction::Dense(_));
        let prediction = match shard_index {
            LARGE_SHARD => prediction,
            FIRST_SPARSE_SHARD.. if is_dense => Prediction::Sparse { is_probe_due: false },
            FIRST_SPARSE_SHARD.. => prediction,
            _ if is_dense && size < LARGE_BYTES => prediction,
            _ => return None,
        };
        let backing = Backing::from(prediction);
        let address = old.pointer.addr().get();
        let end = address.checked_add(size)?.checked_next_multiple_of(GRANULE)?;
        let mut shard = self.shards[shard_index].lock_with_records();
        let old_end = shard.arena.get_range(id).end;
        let mut block = Block { id, range: address..end, zeroed_range: end..end };
        if end > old_end {
            let len = end - old_end;
            let take_hole = |shard: &mut Shard| {
                let hole = shard.arena.find_hole_above(id, len)?;
                Self::take_hole(shard, hole, Request::from_len(len), backing)
            };
            let (growth, top_hole) = (take_hole(&mut shard), shard.arena.get_top_hole());
            drop(shard);
            let growth = growth.or_else(|| {
                let hole = top_hole.filter(|hole| hole.start == old_end && hole.end < end)?;
                let extension = self.pages.extend_region(hole.end, end - hole.end)?;
                self.add_region(shard_index, extension, take_hole)
            })?;
            // SAFETY: the growth was just reserved, and holds nothing.
            let mut growth = unsafe { self.back_block(shard_index, growth, len, backing, 0..0)? };
            let record = BlockRecord { size, kind: Kind::GROWTH, ..old.record };
            self.offset_growth(&growth, record, backing, len);
            if shard_index == LARGE_SHARD && !is_dense {
                // SAFETY: the growth is ours, and holds nothing.
                unsafe { self.purge_growth(&mut growth, old_end) };
            }
            block.zeroed_range = growth.zeroed_range;
            shard = self.shards[shard_index].lock();
            shard.arena.join(id, growth.id);
        }
        let growth_bytes = size - old.record.size;
        let is_sampled = self.is_fresh_block_sampled(&mut shard, &block, growth_bytes, prediction);
        self.store_new_size(&mut shard, old, size, is_sampled);
        drop(shard);
        let new = NewBlock { shard_index, block, is_sampled };
        // SAFETY: the bytes past the old size are new. The address is already in the page map.
        unsafe { self.publish(new, old.record.size..size, Kind::GROWTH, prediction) }
    }

    /// Reserves a block at the same offset within a huge page, and remaps the old one's whole pages.
    ///
    /// # Safety
    ///
    /// The caller owns `old`, which is not direct and is smaller than `layout`.
    unsafe fn grow_by_remapping(
        &self,
        old: OldBlock,
        layout: Layout,
        prediction: Prediction,
    ) -> Option<NonNull<u8>> {
        let (page_size, size, backing) = (P::HUGE_PAGE_SIZE?, layout.size(), prediction.into());
        let (source, len) = (old.pointer.addr().get(), size.next_multiple_of(GRANULE));
        // A copy into cached memory needs no fresh pages, and leaves the cache unfragmented.
        let is_copy_cheaper = backing == Backing::Speculative
            && self.shards[LARGE_SHARD].lock().arena.find_dirty(Request::from_len(len)).is_some();
        if old.location.shard_index != LARGE_SHARD
            || is_copy_cheaper
            || layout.align() > page_size
            || !self.is_predicting()
        {
            return None;
        }
        let request = Request { len, align: page_size, offset: source % page_size };
        let block = self.reserve_hole(LARGE_SHARD, request, backing)?;
        let destination = block.range.start;
        let to_source = |address: usize| address - destination + source;
        let contents = destination..destination + old.record.size;
        let fresh = block.zeroed_range.clone();
        let pages = get_whole_pages(&(fresh.start..fresh.end.min(contents.end)), page_size);
        let location = Location { shard_index: LARGE_SHARD, id: block.id };
        // SAFETY: the new block holds nothing, and the caller gives up the old one on success.
        // `moved` is in `contents`, so its counterpart is in the old block. Every step that can fail
        // comes before the remap, except a lost page, after which the moved pages are copied back.
        unsafe {
            if self.page_map.insert(destination, location).is_none() {
                self.free_remap_source(LARGE_SHARD, block.id, 0..0);
                return None;
            }
            let mut block = self.back_block(LARGE_SHARD, block, len, backing, contents.clone())?;
            let mut remap = RemapRequest::new(pages.clone());
            let vacated =
                remap.remap_from(&self.pages, to_source(pages.start)..to_source(pages.end));
            let moved = pages.start..pages.start + vacated.len();
            if remap.outcome == RemapOutcome::LostDestination {
                self.copy_bytes(moved.start, vacated.clone(), 0..0);
            }
            self.quarantine_lost_page(LARGE_SHARD, block.id, &remap)?;
            let moved = if moved.is_empty() { destination..destination } else { moved };
            for rest in [contents.start..moved.start, moved.end..contents.end] {
                self.copy_bytes(to_source(rest.start), rest, fresh.clone());
            }
            self.shards[LARGE_SHARD].lock().counters.busy_blocks -= 1;
            self.free_remap_source(LARGE_SHARD, old.location.id, vacated);

            block.zeroed_range.start =
                block.zeroed_range.start.max(contents.end).min(block.range.end);
            block.zeroed_range.end = block.zeroed_range.end.max(block.zeroed_range.start);
            let (record, growth_bytes) =
                (BlockRecord { size, ..BlockRecord::default() }, size - old.record.size);
            self.offset_growth(&block, record, backing, growth_bytes);
            if backing == Backing::OnDemand {
                self.purge_growth(&mut block, contents.end);
            }
            let mut shard = self.shards[LARGE_SHARD].lock();
            let is_sampled =
                self.is_fresh_block_sampled(&mut shard, &block, growth_bytes, prediction);
            shard.register_block(block.id, BlockRecord { is_sampled, ..record }, false);
            drop(shard);
            let new = NewBlock { shard_index: LARGE_SHARD, block, is_sampled };
            self.publish(new, old.record.size..size, Kind::GROWTH, prediction)
        }
    }

    /// # Safety
    ///
    /// The caller owns `old`, and does not use it again on success.
    unsafe fn copy_block(
        &self,
        old: OldBlock,
        layout: Layout,
        prediction: Prediction,
    ) -> Option<NonNull<u8>> {
        let new = self.reserve(layout, Kind::GROWTH, prediction)?;
        let (address, zeroed_range) = (new.block.range.start, new.block.zeroed_range.clone());
        let len = old.record.size.min(layout.size());
        // SAFETY: both blocks are live and at least `len` bytes long. `publish` writes only past `len`.
        unsafe {
            let copy = self.publish(new, len..layout.size(), Kind::GROWTH, prediction)?;
            self.copy_bytes(old.pointer.addr().get(), address..address + len, zeroed_range);
            self.free_uncounted(old.pointer, old.location);
            Some(copy)
        }
    }

    /// Copies to `destination`, except zeros into `zeroed_range`, which then stays non-resident.
    ///
    /// # Safety
    ///
    /// The caller owns both ranges, which do not overlap, and `zeroed_range` reads as zeros.
    unsafe fn copy_bytes(
        &self,
        source: usize,
        destination: Range<usize>,
        zeroed_range: Range<usize>,
    ) {
        let mut start = destination.start;
        while start < destination.end {
            let is_zeroed = zeroed_range.contains(&start);
            let end = match is_zeroed {
                true => (start + 1).next_multiple_of(MIN_PAGE_SIZE).min(zeroed_range.end),
                false if start < zeroed_range.start => zeroed_range.start,
                false => destination.end,
            };
            let (from, len) =
                (start - destination.start + source, end.min(destination.end) - start);
            // SAFETY: the caller owns these parts of both ranges.
            unsafe {
                if !(is_zeroed && self.pages.is_zeroed(from..from + len)) {
                    get_pointer(start).copy_from_nonoverlapping(get_pointer(from), len);
                }
            }
            start += len;
        }
    }

    /// Purges the cached memory that a large block has grown over without a dense prediction.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, and does not need its contents from `start` on.
    unsafe fn purge_growth(&self, block: &mut Block, start: usize) {
        let growth = start..block.range.end;
        if block.zeroed_range.len() < growth.len() {
            // SAFETY: the caller owns the growth, which is in one region, and does not need its contents.
            unsafe { self.clear_by_purging(growth.clone(), growth.clone()) };
            block.zeroed_range = growth;
        }
    }

    fn store_new_size(&self, shard: &mut Shard, old: OldBlock, size: usize, is_sampled: bool) {
        *shard.arena.get_metadata(old.location.id) =
            BlockRecord { size, is_sampled, ..Default::default() };
        shard.counters.allocated_bytes += size as u64;
        let is_sparse = old.location.shard_index >= FIRST_SPARSE_SHARD;
        self.count_sparse_bytes(is_sparse, old.record.size, size);
    }
}
