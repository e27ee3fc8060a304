//! One arena with its lock and its counters.

use core::cell::LazyCell;
use core::ops::{Deref, DerefMut, Range};
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::alloc::System;

use super::poison::{self, POISON};
use super::sample::Kind;
use crate::arena::{Arena, Block, ExtentId, RecordBuffer};
use crate::sync::{Guard, Lock};

/// What the heap stores for each live block.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockRecord {
    pub(super) size: usize,
    /// Set by the heap's user. It is 0 after an allocation or a reallocation.
    pub(super) label: u64,
    pub(super) kind: Kind,
    /// Whether the predictor may have a sample of the block.
    pub(super) is_sampled: bool,
    /// Whether the block is a mapping of its own.
    pub(super) is_direct: bool,
}

#[derive(Clone, Copy)]
pub(super) struct ShardCounters {
    pub(super) busy_blocks: usize,
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) allocated_bytes: u64,
    pub(super) moved_bytes: u64,
}

/// The records are in [`System`] memory, so a shard never re-enters the allocator.
pub(super) struct Shard {
    pub(super) arena: LazyCell<Arena<BlockRecord, System>>,
    pub(super) counters: ShardCounters,
    /// The fewest dirty bytes in the current decay interval, and in the two before it.
    min_dirty_bytes: [usize; 3],
    /// Bytes allocated since the last sample.
    unsampled_bytes: usize,
    /// While it is set, every dirty byte is [`POISON`].
    is_poisoned: bool,
}

impl Shard {
    /// Stores the record of a new block, and counts it.
    #[inline]
    pub(super) fn register_block(&mut self, id: ExtentId, record: BlockRecord, is_hit: bool) {
        *self.arena.get_metadata(id) = record;
        self.counters.busy_blocks += 1;
        self.counters.allocated_bytes += record.size as u64;
        if is_hit {
            self.counters.hits += 1;
        } else {
            self.counters.misses += 1;
            crate::stats::count_thread_miss();
        }
    }

    /// Whether to sample a block, so that there is about one sample in each `interval` bytes.
    #[inline]
    pub(super) fn is_sample_due(&mut self, size: usize, interval: usize) -> bool {
        if size >= interval {
            return true;
        }
        self.unsampled_bytes += size;
        let is_due = self.unsampled_bytes >= interval;
        if is_due {
            // A varying start keeps the samples out of phase with a periodic program.
            let hash = (self.counters.hits + self.counters.misses).wrapping_mul(0x9E37_79B9) >> 8;
            self.unsampled_bytes = hash as usize % (interval / 4);
        }
        is_due
    }

    /// Starts a new decay interval, and returns how many dirty bytes the last three left unused.
    pub(super) fn take_unused_bytes(&mut self) -> usize {
        let [current, previous, oldest] = self.min_dirty_bytes;
        let unused = current.min(previous).min(oldest);
        self.min_dirty_bytes = [self.arena.get_dirty_bytes(), current - unused, previous - unused];
        unused
    }

    /// Returns the dirty extent that the freed one became part of.
    ///
    /// # Safety
    ///
    /// The caller owns the extent, and does not use it again.
    #[inline]
    pub(super) unsafe fn free(&mut self, id: ExtentId) -> ExtentId {
        if self.is_poisoned {
            // SAFETY: the caller owns the extent.
            unsafe { poison::fill(self.arena.get_range(id), POISON) };
        }
        self.arena.free(id)
    }

    /// Splits a busy extent at `end`, and returns the part above it for the caller to free. If
    /// there is no memory for a record, the extent keeps that part.
    pub(super) fn split_tail(&mut self, id: ExtentId, end: usize) -> Option<ExtentId> {
        (end < self.arena.get_range(id).end).then(|| self.arena.split(id, end))?
    }

    /// Frees the parts of a busy extent outside `kept`, and returns the extent of `kept`. If there
    /// is no memory for the records, it returns `None` and the remaining part stays busy.
    ///
    /// # Safety
    ///
    /// `kept` is a non-empty part of the extent. The caller owns the rest, and does not use it again.
    pub(super) unsafe fn free_around(
        &mut self,
        id: ExtentId,
        kept: Range<usize>,
    ) -> Option<ExtentId> {
        let mut rest = id;
        // SAFETY: the two freed extents are the parts outside `kept`.
        unsafe {
            self.split_tail(id, kept.end).map(|tail| self.free(tail));
            if kept.start > self.arena.get_range(id).start {
                rest = self.arena.split(id, kept.start)?;
                self.free(id);
            }
        }
        (self.arena.get_range(rest) == kept).then_some(rest)
    }

    #[inline]
    pub(super) fn is_poisoned(&self) -> bool {
        self.is_poisoned
    }

    pub(super) fn set_poisoned(&mut self, is_poisoned: bool) {
        if !core::mem::replace(&mut self.is_poisoned, is_poisoned) && is_poisoned {
            for (range, _) in self.arena.iter_free_ranges().filter(|&(_, is_dirty)| is_dirty) {
                // SAFETY: a locked shard owns its free extents.
                unsafe { poison::fill(range, POISON) };
            }
        }
    }

    /// Under poison, checks a range that the arena has just handed out or removed.
    ///
    /// # Safety
    ///
    /// `range` was free in this shard, in the given state, while the caller has held the lock.
    #[inline]
    pub(super) unsafe fn check_range(&self, range: Range<usize>, is_dirty: bool) {
        if self.is_poisoned {
            // SAFETY: a locked shard owns what was free, and `free` filled the dirty extents.
            unsafe { poison::check(range, is_dirty) };
        }
    }

    /// As [`Self::check_range`], for each part of a block.
    ///
    /// # Safety
    ///
    /// The arena returned `block` while the caller has held the lock.
    #[inline]
    pub(super) unsafe fn check_block(&self, block: &Block) {
        // SAFETY: the arena reported the state in which each part was free.
        unsafe {
            block.get_dirty_ranges().into_iter().for_each(|range| self.check_range(range, true));
            self.check_range(block.zeroed_range.clone(), false);
        }
    }

    /// Under poison, checks every free extent.
    pub(super) fn check_free_extents(&self) {
        for (range, is_dirty) in self.arena.iter_free_ranges().take_while(|_| self.is_poisoned) {
            // SAFETY: the range is free in this state.
            unsafe { self.check_range(range, is_dirty) };
        }
    }
}

pub(super) struct LockedShard {
    shard: Lock<Shard>,
    /// The dirty bytes at the last unlock. It guards no data, so Relaxed is enough.
    dirty_bytes: AtomicUsize,
    /// Set before the first block, so that a pass over all shards skips the unused ones.
    is_used: AtomicBool,
}

impl LockedShard {
    pub(super) const fn new() -> Self {
        let counters = ShardCounters {
            busy_blocks: 0,
            hits: 0,
            misses: 0,
            allocated_bytes: 0,
            moved_bytes: 0,
        };
        let shard = Shard {
            arena: LazyCell::new(|| Arena::new_in(System)),
            counters,
            min_dirty_bytes: [0; _],
            unsampled_bytes: 0,
            is_poisoned: false,
        };
        Self {
            shard: Lock::new(shard),
            dirty_bytes: AtomicUsize::new(0),
            is_used: AtomicBool::new(false),
        }
    }

    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// It takes no lock.
    #[inline]
    pub(super) fn get_dirty_bytes(&self) -> usize {
        self.dirty_bytes.load(Relaxed)
    }

    /// Locks the shard for operations that split no extent.
    #[inline]
    pub(super) fn lock(&self) -> ShardGuard<'_> {
        ShardGuard { shard: self.shard.lock(), dirty_bytes: &self.dirty_bytes }
    }

    /// Locks the shard, with spare records for a few operations unless memory is exhausted.
    #[inline]
    pub(super) fn lock_with_records(&self) -> ShardGuard<'_> {
        let shard = self.lock();
        let Some(capacity) = shard.arena.get_required_capacity() else { return shard };
        drop(shard);
        self.grow_records(capacity)
    }

    /// `malloc` may make a system call, so both buffers are handled outside the lock.
    #[cold]
    fn grow_records(&self, capacity: usize) -> ShardGuard<'_> {
        self.is_used.store(true, Relaxed);
        let Some(buffer) = RecordBuffer::with_capacity_in(capacity, System) else {
            return self.lock();
        };
        let old_buffer = self.lock().arena.swap_records(buffer);
        drop(old_buffer);
        self.lock_with_records()
    }
}

/// It takes no lock.
pub(super) fn sum_dirty_bytes(shards: &[LockedShard]) -> usize {
    shards.iter().map(LockedShard::get_dirty_bytes).sum()
}

pub(super) struct ShardGuard<'a> {
    shard: Guard<'a, Shard>,
    dirty_bytes: &'a AtomicUsize,
}

impl Deref for ShardGuard<'_> {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        &self.shard
    }
}

impl DerefMut for ShardGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.shard
    }
}

impl Drop for ShardGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let dirty_bytes = self.shard.arena.get_dirty_bytes();
        self.shard.min_dirty_bytes[0] = self.shard.min_dirty_bytes[0].min(dirty_bytes);
        self.dirty_bytes.store(dirty_bytes, Relaxed);
    }
}
