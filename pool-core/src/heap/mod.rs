//! The heap of tensor-sized blocks.
//!
//! It keeps two invariants. A page becomes resident only because the program wrote it, apart from
//! the speculation that [`predictor`] bounds. And cached memory is purged before the footprint
//! passes its previous peak; see [`footprint`].
//!
//! No system call is made under a lock: an extent is marked busy, and is then worked on unlocked.

mod allocate;
mod collapse;
mod direct;
mod footprint;
mod miss;
mod page_map;
mod poison;
mod predictor;
mod purge;
mod remap;
mod resize;
mod sample;
mod shard;
#[cfg(test)]
mod tests;
mod usage;

use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub(crate) use collapse::CollapseCursor;
pub(crate) use page_map::MIN_BLOCK_BYTES;
pub(crate) use poison::POISON;
pub(crate) use usage::HeapError;

use crate::sync::{self, SHARD_COUNT};
use crate::sys::pages::PageSource;
use crate::{GlobalStats, Settings};
use footprint::Footprint;
use page_map::{Location, PageMap};
use predictor::Predictor;
use shard::LockedShard;
use usage::UsageCounter;

/// Dense blocks of this size or more share one shard, so that any thread reuses them. Smaller ones
/// stay in their thread's shard: there they are in its core's cache, meet no contention, and cannot
/// pin the space between large blocks. Whole free pages are remapped between dense shards.
const LARGE_BYTES: usize = 8 << 20;

/// The shards, in the order in which they are purged: the large one, a dense one for each thread
/// shard, and a sparse one for each. Sparse shards use base pages and are only partly resident.
const LARGE_SHARD: usize = 0;
const FIRST_SPARSE_SHARD: usize = 1 + SHARD_COUNT;
const TOTAL_SHARD_COUNT: usize = FIRST_SPARSE_SHARD + SHARD_COUNT;

#[inline]
fn select_shard(size: usize, is_dense: bool) -> usize {
    match is_dense {
        true if size >= LARGE_BYTES => LARGE_SHARD,
        true => 1 + sync::get_thread_shard(),
        false => FIRST_SPARSE_SHARD + sync::get_thread_shard(),
    }
}

/// No atomic here guards other data, so Relaxed is enough.
pub(crate) struct Heap<P> {
    pages: P,
    shards: [LockedShard; TOTAL_SHARD_COUNT],
    page_map: PageMap,
    predictor: Predictor,
    pub(crate) usage: UsageCounter,
    footprint: Footprint,
    max_free_bytes: AtomicUsize,
    uses_huge_pages: AtomicBool,
    is_poisoned: AtomicBool,
    has_forked: AtomicBool,
}

/// What the heap recorded about a block that was freed or reallocated.
#[derive(Clone, Copy)]
pub(crate) struct FreedBlock {
    pub(crate) size: usize,
    pub(crate) label: u64,
    /// The cached bytes in the block's shard afterwards.
    pub(crate) shard_free_bytes: usize,
}

impl<P: PageSource> Heap<P> {
    pub(crate) const fn new(pages: P) -> Self {
        Self {
            pages,
            shards: [const { LockedShard::new() }; _],
            page_map: PageMap::new(),
            predictor: Predictor::new(),
            usage: UsageCounter::new(),
            footprint: Footprint::new(),
            max_free_bytes: AtomicUsize::new(usize::MAX),
            uses_huge_pages: AtomicBool::new(true),
            is_poisoned: AtomicBool::new(false),
            has_forked: AtomicBool::new(false),
        }
    }

    pub(crate) fn configure(&self, settings: &Settings) {
        self.usage.set_budget(settings.budget_bytes);
        self.uses_huge_pages.store(settings.huge_pages, Relaxed);
        self.max_free_bytes.store(settings.max_free_bytes.unwrap_or(usize::MAX), Relaxed);
        self.enforce_cache_limit();
        if self.is_poisoned.swap(settings.poison, Relaxed) != settings.poison {
            self.shards.iter().for_each(|shard| shard.lock().set_poisoned(settings.poison));
        }
    }

    /// Stores a value that [`Self::free`] and [`Self::reallocate`] return.
    ///
    /// # Safety
    ///
    /// `block` is a live block of this heap, owned by the caller.
    pub(crate) unsafe fn set_label(&self, block: NonNull<u8>, label: u64) {
        // SAFETY: `block` is live, as `set_label` requires.
        let Location { shard_index, id } = unsafe { self.locate(block) };
        self.shards[shard_index].lock().arena.get_metadata(id).label = label;
    }

    pub(crate) fn get_stats(&self) -> GlobalStats {
        let mut stats = GlobalStats::default();
        for shard in self.shards.iter().filter(|shard| shard.is_used()) {
            let shard = shard.lock();
            stats.free_bytes += shard.arena.get_dirty_bytes();
            stats.mapped_bytes += shard.arena.get_mapped_bytes();
            stats.busy_blocks += shard.counters.busy_blocks;
            stats.hits += shard.counters.hits;
            stats.misses += shard.counters.misses;
            stats.allocated_bytes += shard.counters.allocated_bytes;
            stats.moved_bytes += shard.counters.moved_bytes;
        }
        stats.busy_bytes = self.usage.get_current();
        stats.peak_busy_bytes = self.usage.get_peak().max(stats.busy_bytes);
        stats
    }

    /// It takes no lock.
    pub(crate) fn get_free_bytes(&self) -> usize {
        shard::sum_dirty_bytes(&self.shards)
    }

    /// Holds every lock until the result is dropped.
    #[cfg(unix)]
    pub(crate) fn lock_for_fork(&self) -> ForkGuard<'_> {
        self.has_forked.store(true, Relaxed);
        ForkGuard {
            _samples: self.predictor.lock_for_fork(),
            _shards: self.shards.each_ref().map(LockedShard::lock),
        }
    }

    /// # Safety
    ///
    /// `block` is a live block of this heap.
    #[inline]
    unsafe fn locate(&self, block: NonNull<u8>) -> Location {
        // SAFETY: each live block was inserted, and no other starts in its unit of the page map.
        unsafe { self.page_map.get(block.addr().get()).unwrap_unchecked() }
    }
}

#[cfg(unix)]
pub(crate) struct ForkGuard<'a> {
    _samples: sync::Guard<'a, predictor::PendingSamples>,
    _shards: [shard::ShardGuard<'a>; TOTAL_SHARD_COUNT],
}
