//! The cached buffers and counters of one thread shard.
//!
//! A pool's limits apply to the sum of its shards. Each shard holds a [`Quota`] of each limit, and
//! needs no other shard's lock while that quota suffices.

#![forbid(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use super::buffer::{BucketKey, Buffer};
use super::request::{Owner, Request};

/// How many of a bucket's newest buffers a lookup examines. Most have the full class size.
const SEARCH_LIMIT: usize = 8;

/// `used` never exceeds `allowed`, and the sum of the shards' `allowed` never exceeds the limit.
#[derive(Clone, Copy, Default)]
pub(super) struct Quota {
    pub(super) used: usize,
    pub(super) allowed: usize,
}

impl Quota {
    #[inline]
    pub(super) fn get_remaining(&self) -> usize {
        self.allowed - self.used
    }
}

pub(super) struct CachedBuffer {
    pub(super) buffer: Buffer,
    /// Only a lease leaves every byte initialised.
    pub(super) last_owner: Owner,
    /// The shard's `clock` at insertion.
    inserted_at: u64,
}

#[derive(Default)]
pub(super) struct Bucket {
    /// Oldest first.
    entries: VecDeque<CachedBuffer>,
    pub(super) item_quota: Quota,
    /// Buffers freed because the bucket was full, less the misses since.
    pub(super) overflow_count: usize,
    /// Bytes evicted because the pool was full, less the bytes missed since.
    pub(super) evicted_bytes: usize,
}

impl Bucket {
    pub(super) fn get_oldest_time(&self) -> Option<u64> {
        self.entries.front().map(|entry| entry.inserted_at)
    }
}

#[derive(Default)]
pub(super) struct PoolShard {
    /// Indexed by alignment, then by size class.
    buckets: Vec<Vec<Bucket>>,
    pub(super) free_bytes: Quota,
    /// Its limit is the pool's peak so far.
    pub(super) busy_bytes: Quota,
    /// The part of `busy_bytes` in `Allocator` blocks, which may be returned to any shard.
    block_bytes: usize,
    pub(super) hit_count: u64,
    pub(super) miss_count: u64,
    /// A logical clock that counts insertions. The shards' clocks are synchronised before eviction.
    pub(super) clock: u64,
    /// The clock at the end of the last sweep for expired buffers.
    #[cfg(feature = "std")]
    swept_at: u64,
    /// Live leases that will be returned to this shard.
    pub(super) lease_count: usize,
    /// Set if the pool's last handle was dropped while `lease_count` was non-zero. The shard then
    /// owns a strong reference to the store.
    pub(super) is_closed: bool,
}

impl PoolShard {
    /// `busy_bytes` must have `request.size` remaining.
    #[inline(always)]
    pub(super) fn add_usage(&mut self, request: Request) {
        self.busy_bytes.used += request.size;
        match request.owner {
            Owner::Lease => self.lease_count += 1,
            Owner::Block => self.block_bytes += request.size,
        }
    }

    /// Subtracts up to `size` bytes of block usage, and returns the remainder.
    #[inline]
    pub(super) fn subtract_block_usage(&mut self, size: usize) -> usize {
        let subtracted = size.min(self.block_bytes);
        self.block_bytes -= subtracted;
        self.busy_bytes.used -= subtracted;
        size - subtracted
    }

    #[inline]
    pub(super) fn get_bucket(&mut self, key: BucketKey) -> Option<&mut Bucket> {
        let [align, class] = key.to_indices();
        self.buckets.get_mut(align)?.get_mut(class)
    }

    pub(super) fn has_buffer(&self, key: BucketKey) -> bool {
        let [align, class] = key.to_indices();
        let bucket = self.buckets.get(align).and_then(|buckets| buckets.get(class));
        bucket.is_some_and(|bucket| bucket.item_quota.used > 0)
    }

    pub(super) fn iter_buckets(&self) -> impl Iterator<Item = (BucketKey, &Bucket)> {
        self.buckets.iter().enumerate().flat_map(|(align, buckets)| {
            let buckets = buckets.iter().enumerate();
            buckets.map(move |(class, bucket)| (BucketKey::from_indices([align, class]), bucket))
        })
    }

    /// Creates the bucket if necessary, and reserves one more entry. `None` if allocation fails.
    pub(super) fn reserve_entry(&mut self, key: BucketKey) -> Option<()> {
        let [align, class] = key.to_indices();
        let bucket = get_or_grow(get_or_grow(&mut self.buckets, align)?, class)?;
        bucket.entries.try_reserve(1).ok()
    }

    /// Removes the newest buffer, the likeliest to be in a CPU cache, if its size is in `sizes`.
    #[inline(always)]
    pub(super) fn take_newest(
        &mut self,
        key: BucketKey,
        sizes: RangeInclusive<usize>,
    ) -> Option<CachedBuffer> {
        let bucket = self.get_bucket(key)?;
        let entry = bucket.entries.pop_back_if(|entry| sizes.contains(&entry.buffer.get_size()))?;
        bucket.item_quota.used -= 1;
        self.free_bytes.used -= entry.buffer.get_size();
        Some(entry)
    }

    /// Removes the newest of the buffers whose size is in `sizes`.
    pub(super) fn take_matching(
        &mut self,
        key: BucketKey,
        sizes: &RangeInclusive<usize>,
    ) -> Option<CachedBuffer> {
        let mut newest = self.get_bucket(key)?.entries.iter().enumerate().rev().take(SEARCH_LIMIT);
        let (index, _) = newest.find(|(_, entry)| sizes.contains(&entry.buffer.get_size()))?;
        self.remove_entry(key, index)
    }

    pub(super) fn take_oldest(&mut self, key: BucketKey) -> Option<(BucketKey, Buffer)> {
        Some((key, self.remove_entry(key, 0)?.buffer))
    }

    fn remove_entry(&mut self, key: BucketKey, index: usize) -> Option<CachedBuffer> {
        let bucket = self.get_bucket(key)?;
        let entry = bucket.entries.remove(index)?;
        bucket.item_quota.used -= 1;
        self.free_bytes.used -= entry.buffer.get_size();
        Some(entry)
    }

    /// Returns the insertion time and the bucket of the least recently used buffer.
    pub(super) fn find_oldest(&self) -> Option<(u64, BucketKey)> {
        self.iter_buckets().filter_map(|(key, bucket)| Some((bucket.get_oldest_time()?, key))).min()
    }

    /// Removes a buffer that has been cached since the last sweep. `None` ends the current sweep.
    #[cfg(feature = "std")]
    pub(super) fn take_expired(&mut self) -> Option<(BucketKey, Buffer)> {
        match self.find_oldest() {
            Some((inserted_at, key)) if inserted_at < self.swept_at => self.take_oldest(key),
            _ => {
                self.swept_at = self.clock;
                None
            }
        }
    }

    /// Caches the buffer if this shard's quotas allow it. Never allocates.
    #[inline(always)]
    pub(super) fn try_insert(&mut self, request: Request, buffer: Buffer) -> Result<(), Buffer> {
        let (size, inserted_at) = (buffer.get_size(), self.clock);
        let has_capacity = size <= self.free_bytes.get_remaining();
        match self.get_bucket(request.key) {
            Some(Bucket { entries, item_quota, .. })
                if has_capacity
                    && item_quota.get_remaining() > 0
                    && entries.len() < entries.capacity() =>
            {
                entries.push_back(CachedBuffer { buffer, last_owner: request.owner, inserted_at });
                item_quota.used += 1;
            }
            _ => return Err(buffer),
        }
        self.free_bytes.used += size;
        self.clock += 1;
        Ok(())
    }

    /// Removes every bucket, and returns their buffers.
    pub(super) fn drain_buffers(&mut self) -> impl Iterator<Item = (BucketKey, Buffer)> + use<> {
        self.free_bytes.used = 0;
        core::mem::take(&mut self.buckets).into_iter().enumerate().flat_map(|(align, buckets)| {
            buckets.into_iter().enumerate().flat_map(move |(class, bucket)| {
                let key = BucketKey::from_indices([align, class]);
                bucket.entries.into_iter().map(move |entry| (key, entry.buffer))
            })
        })
    }
}

fn get_or_grow<T: Default>(table: &mut Vec<T>, index: usize) -> Option<&mut T> {
    if table.len() <= index {
        table.try_reserve_exact(index + 1 - table.len()).ok()?;
        table.resize_with(index + 1, T::default);
    }
    table.get_mut(index)
}
