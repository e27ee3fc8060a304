//! Allocating and freeing: the choice of shard, the cache hit, initialisation and sampling.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::miss::Backing;
use super::page_map::Location;
use super::poison::{self, POISON};
use super::predictor::{self, Account, Prediction};
use super::sample::{Kind, Sample};
use super::shard::{BlockRecord, Shard};
use super::{FIRST_SPARSE_SHARD, FreedBlock, Heap, HeapError, select_shard};
use crate::arena::{Block, GRANULE, Request};
use crate::sys::pages::{PageSource, get_pointer};

/// A block that is registered in its shard, and is not yet initialised or in the page map.
pub(super) struct NewBlock {
    pub(super) shard_index: usize,
    pub(super) block: Block,
    pub(super) is_sampled: bool,
}

impl<P: PageSource> Heap<P> {
    /// The size of `layout` is at least [`MIN_BLOCK_BYTES`](super::MIN_BLOCK_BYTES).
    #[inline]
    pub(crate) fn allocate(
        &self,
        layout: Layout,
        is_zeroed: bool,
    ) -> Result<NonNull<u8>, HeapError> {
        let kind = Kind::from_request(layout.size(), is_zeroed);
        let block = self.usage.add(layout.size(), || {
            let prediction = self.predict(kind, layout.size());
            let new = self.reserve(layout, kind, prediction)?;
            // SAFETY: the block was just reserved with this size.
            unsafe { self.publish(new, 0..layout.size(), kind, prediction) }
        })?;
        self.update_peak(0);
        Ok(block)
    }

    /// # Safety
    ///
    /// `block` is a live block of this heap, owned by the caller, and is not used again.
    #[inline]
    pub(crate) unsafe fn free(&self, block: NonNull<u8>) -> FreedBlock {
        // SAFETY: `block` is live and is not used again, as `free` requires.
        let freed = unsafe { self.free_uncounted(block, self.locate(block)) };
        self.usage.subtract(freed.size);
        freed
    }

    #[inline]
    pub(super) fn predict(&self, kind: Kind, size: usize) -> Prediction {
        if !self.is_predicting() {
            return Prediction::Dense(Account::Allowance);
        }
        self.predictor.predict(&self.pages, kind, size, self.get_dense_bytes())
    }

    /// Finds memory for a block, from the cache if possible.
    #[inline]
    pub(super) fn reserve(
        &self,
        layout: Layout,
        kind: Kind,
        prediction: Prediction,
    ) -> Option<NewBlock> {
        let size = layout.size();
        let record = BlockRecord { size, kind, ..BlockRecord::default() };
        let is_dense = matches!(prediction, Prediction::Dense(_));
        let shard_index = select_shard(size, is_dense);
        let request = Request {
            len: size.next_multiple_of(GRANULE),
            align: layout.align().max(GRANULE),
            offset: 0,
        };
        if is_dense || Self::may_recycle_sparse(size, prediction) {
            let mut shard = self.shards[shard_index].lock_with_records();
            if let Some(block) = shard.arena.allocate_dirty(request) {
                // SAFETY: the arena returned `block` under this lock.
                unsafe { shard.check_block(&block) };
                let is_sampled = is_dense && self.is_sample_due(&mut shard, size);
                shard.register_block(block.id, BlockRecord { is_sampled, ..record }, true);
                self.count_sparse_bytes(!is_dense, 0, size);
                return Some(NewBlock { shard_index, block, is_sampled });
            }
        }
        self.reserve_on_miss(shard_index, request, record, prediction)
    }

    #[cold]
    fn reserve_on_miss(
        &self,
        shard_index: usize,
        request: Request,
        record: BlockRecord,
        prediction: Prediction,
    ) -> Option<NewBlock> {
        let backing = Backing::from(prediction);
        if backing == Backing::OnDemand
            && let Some(new) = self.reserve_direct(request, record, prediction)
        {
            return Some(new);
        }
        let block = self.allocate_fresh(shard_index, request, backing)?;
        self.offset_growth(&block, record, backing, record.size);
        let mut shard = self.shards[shard_index].lock();
        let is_sampled = self.is_fresh_block_sampled(&mut shard, &block, record.size, prediction);
        let is_hit = block.zeroed_range.is_empty();
        shard.register_block(block.id, BlockRecord { is_sampled, ..record }, is_hit);
        self.count_sparse_bytes(backing == Backing::OnDemand, 0, record.size);
        Some(NewBlock { shard_index, block, is_sampled })
    }

    /// Initialises and samples the bytes of a block at the offsets `new_bytes`, which reach its
    /// end, and enters it in the page map. If that fails, it frees the block.
    ///
    /// # Safety
    ///
    /// `new` was reserved by the caller, and the contents of `new_bytes` are not needed.
    #[inline]
    pub(super) unsafe fn publish(
        &self,
        new: NewBlock,
        new_bytes: Range<usize>,
        kind: Kind,
        prediction: Prediction,
    ) -> Option<NonNull<u8>> {
        let NewBlock { shard_index, block, is_sampled } = new;
        let (address, location) = (block.range.start, Location { shard_index, id: block.id });
        let pointer = NonNull::new(get_pointer(address))?;
        let clamp = |range: Range<usize>| {
            range.start.max(address + new_bytes.start)..range.end.min(address + new_bytes.end)
        };
        // SAFETY: the caller owns the block, and each write is clamped to `new_bytes`.
        unsafe {
            if self.page_map.insert(address, location).is_none() {
                self.free_uncounted(pointer, location);
                return None;
            }
            if kind.is_zeroed() {
                for range in block.get_dirty_ranges().map(clamp) {
                    match shard_index {
                        FIRST_SPARSE_SHARD.. => self.clear_sparse(range, kind),
                        _ => poison::fill(range, 0),
                    }
                }
            } else if self.is_poisoned.load(Relaxed) {
                poison::fill(clamp(block.range.clone()), POISON);
            }
            if is_sampled {
                self.start_sample(block, new_bytes, kind, prediction);
            }
        }
        Some(pointer)
    }

    /// # Safety
    ///
    /// As for [`Self::publish`].
    #[inline(never)]
    unsafe fn start_sample(
        &self,
        block: Block,
        new_bytes: Range<usize>,
        kind: Kind,
        prediction: Prediction,
    ) {
        let range = block.range.start..block.range.start + new_bytes.end;
        let account = match prediction {
            Prediction::Dense(account) => account,
            Prediction::Sparse { .. } => Account::Probe,
            Prediction::ReadOnly => Account::ReadOnly,
        };
        let is_dense = matches!(prediction, Prediction::Dense(_));
        // A canary makes its page resident, so fresh pages normally get none.
        let needs_canaries = is_dense && self.predictor.may_write_zeros(kind);
        let zeroed_range = if needs_canaries { 0..0 } else { block.zeroed_range };
        let Some(sample) = Sample::new(kind, range, new_bytes.start, zeroed_range) else { return };
        if !is_dense {
            return self.predictor.insert(sample, account, 0);
        }
        // SAFETY: the sample lies in `new_bytes`, whose contents are not needed.
        unsafe { sample.write_canaries() };
        let interval = predictor::get_sample_interval(self.get_dense_bytes());
        self.predictor.insert(sample, account, new_bytes.len().max(interval));
    }

    /// Frees a block without subtracting it from the usage.
    ///
    /// # Safety
    ///
    /// `block` is at `location`. The caller owns it, and does not use it again.
    #[inline]
    pub(super) unsafe fn free_uncounted(
        &self,
        block: NonNull<u8>,
        location: Location,
    ) -> FreedBlock {
        let Location { shard_index, id } = location;
        let mut shard = self.shards[shard_index].lock();
        let record = *shard.arena.get_metadata(id);
        let BlockRecord { size, label, .. } = record;
        shard.counters.busy_blocks -= 1;
        let is_sparse = shard_index >= FIRST_SPARSE_SHARD;
        self.count_sparse_bytes(is_sparse || record.is_direct, size, 0);
        self.footprint.record_freed_size(size);
        // SAFETY: the caller owns the block and gives it up.
        unsafe {
            if record.is_sampled || record.is_direct {
                drop(shard);
                if record.is_sampled {
                    self.predictor.remove(&self.pages, block.addr().get());
                }
                if record.is_direct {
                    let shard_free_bytes = self.free_direct(block.addr().get(), id, record);
                    return FreedBlock { size, label, shard_free_bytes };
                }
                shard = self.shards[shard_index].lock();
            }
            let extent = shard.free(id);
            let shard_free_bytes = shard.arena.get_dirty_bytes();
            if is_sparse && !self.predictor.is_fully_accessed(record.kind) {
                self.trim_sparse_top(shard_index, shard, extent);
            } else {
                drop(shard);
            }
            self.enforce_cache_limit();
            FreedBlock { size, label, shard_free_bytes }
        }
    }

    /// Whether to sample a block with `size` new bytes, of which some may be on fresh pages.
    pub(super) fn is_fresh_block_sampled(
        &self,
        shard: &mut Shard,
        block: &Block,
        size: usize,
        prediction: Prediction,
    ) -> bool {
        match prediction {
            Prediction::Dense(_) => self.is_sample_due(shard, size),
            // Residency says nothing about recycled pages.
            Prediction::Sparse { is_probe_due } => is_probe_due && block.zeroed_range.len() >= size,
            Prediction::ReadOnly => true,
        }
    }

    #[inline]
    fn is_sample_due(&self, shard: &mut Shard, size: usize) -> bool {
        self.is_predicting()
            && shard.is_sample_due(size, predictor::get_sample_interval(self.get_dense_bytes()))
    }

    /// Poison makes every block resident, and a portable source cannot measure density.
    #[inline]
    pub(super) fn is_predicting(&self) -> bool {
        P::HUGE_PAGE_SIZE.is_some() && !self.is_poisoned.load(Relaxed)
    }
}
