//! Operations that lock every shard of a pool: quota rebalancing, eviction and statistics.

#![forbid(unsafe_code)]

use core::ops::RangeInclusive;

use super::buffer::{BucketKey, Buffer};
use super::options::PoolOptions;
use super::request::Request;
use super::shard::{CachedBuffer, PoolShard, Quota};
use super::stats::PoolStats;
use crate::sync::{Guard, Lock, SHARD_COUNT, TrackedGuard};

/// The counters that belong to no shard.
#[derive(Default)]
pub(super) struct PoolCounters {
    stats: PoolStats,
    /// Bytes that were evicted and then requested again, since the last eviction.
    shortfall_bytes: usize,
    /// Shards from this index on have no quota and no buffer, and are not locked.
    used_shard_count: usize,
}

/// Holds every lock of a pool: the counters' first, then the shards' in index order.
pub(super) struct AllShardsGuard<'a> {
    counters: TrackedGuard<'a, PoolCounters>,
    shards: [Option<Guard<'a, PoolShard>>; SHARD_COUNT],
    options: &'a PoolOptions,
}

pub(super) enum InsertOutcome {
    Inserted,
    Rejected(Buffer),
    /// The caller frees `victim` without the locks, and then inserts `buffer` again.
    Evicted {
        buffer: Buffer,
        victim: (BucketKey, Buffer),
    },
}

impl<'a> AllShardsGuard<'a> {
    /// Marks `shard_index` as used, and locks the used shards.
    pub(super) fn new(
        mut counters: TrackedGuard<'a, PoolCounters>,
        shards: &'a [Lock<PoolShard>; SHARD_COUNT],
        shard_index: usize,
        options: &'a PoolOptions,
    ) -> Self {
        let used_count = counters.used_shard_count.max(shard_index + 1);
        counters.used_shard_count = used_count;
        let shards =
            core::array::from_fn(|index| (index < used_count).then(|| shards[index].lock()));
        Self { counters, shards, options }
    }

    pub(super) fn iter_shards(&mut self) -> impl Iterator<Item = &mut PoolShard> {
        self.shards.iter_mut().map_while(|shard| shard.as_deref_mut())
    }

    pub(super) fn get_shard(&mut self, index: usize) -> &mut PoolShard {
        self.shards[index].as_mut().expect("`new` locks the requested shard")
    }

    /// Removes a buffer whose size is in `sizes` from any shard, the request's own first.
    pub(super) fn take_buffer(
        &mut self,
        request: Request,
        sizes: &RangeInclusive<usize>,
    ) -> Option<CachedBuffer> {
        let take = |shard: &mut PoolShard| shard.take_matching(request.key, sizes);
        let entry = take(self.get_shard(request.shard_index))
            .or_else(|| self.iter_shards().find_map(take))?;
        self.get_shard(request.shard_index).hit_count += 1;
        self.add_usage(request);
        Some(entry)
    }

    /// Counts the request as busy, and updates the peak.
    pub(super) fn add_usage(&mut self, request: Request) {
        let busy_bytes = self.sum_quotas(|shard| Some(&mut shard.busy_bytes)).used + request.size;
        let peak = self.counters.stats.peak_busy_bytes.max(busy_bytes);
        self.counters.stats.peak_busy_bytes = peak;
        self.grant_quota(
            request.shard_index,
            |shard| Some(&mut shard.busy_bytes),
            request.size,
            peak,
        );
        self.get_shard(request.shard_index).add_usage(request);
    }

    /// Counts a miss, and updates the advice if an eviction caused it.
    pub(super) fn count_miss(&mut self, request: Request) {
        let shard = self.get_shard(request.shard_index);
        shard.miss_count += 1;
        let Some(bucket) = shard.get_bucket(request.key) else { return };
        bucket.overflow_count = bucket.overflow_count.saturating_sub(1);
        let missed_bytes = bucket.evicted_bytes.min(request.key.get_class_size());
        if missed_bytes > 0 {
            bucket.evicted_bytes -= missed_bytes;
            let PoolCounters { stats, shortfall_bytes, .. } = &mut *self.counters;
            *shortfall_bytes = shortfall_bytes.saturating_add(missed_bytes);
            let required_bytes = self.options.max_pool_size_bytes.saturating_add(*shortfall_bytes);
            raise_advice(&mut stats.advice.max_pool_size_bytes, required_bytes);
        }
    }

    /// Caches `buffer`, or evicts one buffer to free capacity for it, or rejects it.
    pub(super) fn try_insert(&mut self, request: Request, buffer: Buffer) -> InsertOutcome {
        let Request { shard_index, key, .. } = request;
        let PoolOptions { max_items_per_bucket, max_pool_size_bytes, .. } = *self.options;
        let size = buffer.get_size();
        if self.count_refusal(request, size)
            || self.get_shard(shard_index).is_closed
            || self.get_shard(shard_index).reserve_entry(key).is_none()
        {
            return InsertOutcome::Rejected(buffer);
        }
        let now = self.iter_shards().map(|shard| shard.clock).max().unwrap_or(0);
        self.iter_shards().for_each(|shard| shard.clock = now);

        let victim = if !self.grant_quota(
            shard_index,
            |shard| Some(&mut shard.get_bucket(key)?.item_quota),
            1,
            max_items_per_bucket,
        ) {
            self.evict_from_bucket(shard_index, key)
        } else if !self.grant_quota(
            shard_index,
            |shard| Some(&mut shard.free_bytes),
            size,
            max_pool_size_bytes,
        ) {
            self.evict_from_pool()
        } else {
            let result = self.get_shard(shard_index).try_insert(request, buffer);
            return result.map_or_else(InsertOutcome::Rejected, |()| InsertOutcome::Inserted);
        };
        match victim {
            Some(victim) => InsertOutcome::Evicted { buffer, victim },
            None => InsertOutcome::Rejected(buffer),
        }
    }

    pub(super) fn get_stats(&self) -> PoolStats {
        let mut stats = self.counters.stats;
        stats.max_pool_size_bytes = self.options.max_pool_size_bytes;
        let iter_shards = || self.shards.iter().flatten();
        for (index, shard) in iter_shards().enumerate() {
            stats.busy_bytes += shard.busy_bytes.used;
            stats.free_bytes += shard.free_bytes.used;
            stats.hits += shard.hit_count;
            stats.misses += shard.miss_count;
            for (key, bucket) in
                shard.iter_buckets().filter(|(_, bucket)| bucket.item_quota.used > 0)
            {
                stats.pooled_tensor_count += bucket.item_quota.used;
                let is_first = !iter_shards().take(index).any(|earlier| earlier.has_buffer(key));
                stats.tensor_buckets += usize::from(is_first);
            }
        }
        stats
    }

    /// Returns true, and counts the reason, if the options exclude a buffer of `size` bytes.
    fn count_refusal(&mut self, request: Request, size: usize) -> bool {
        let PoolStats { refusals, advice, .. } = &mut self.counters.stats;
        if !self.options.enabled {
            refusals.disabled += 1;
        } else if request.element_count > self.options.max_elements_to_pool {
            refusals.too_many_elements += 1;
            raise_advice(&mut advice.max_elements_to_pool, request.element_count);
        } else if size > self.options.max_pool_size_bytes {
            refusals.larger_than_pool += 1;
            raise_advice(&mut advice.max_pool_size_bytes, size);
        } else {
            return false;
        }
        true
    }

    fn evict_from_bucket(
        &mut self,
        shard_index: usize,
        key: BucketKey,
    ) -> Option<(BucketKey, Buffer)> {
        self.counters.stats.refusals.bucket_full += 1;
        let bucket = self.get_shard(shard_index).get_bucket(key)?;
        bucket.overflow_count = bucket.overflow_count.saturating_add(1);
        let required_count =
            bucket.overflow_count.saturating_add(self.options.max_items_per_bucket);
        raise_advice(&mut self.counters.stats.advice.max_items_per_bucket, required_count);
        let candidates = self
            .iter_shards()
            .filter_map(|shard| Some((shard.get_bucket(key)?.get_oldest_time()?, shard)));
        candidates.min_by_key(|(inserted_at, _)| *inserted_at)?.1.take_oldest(key)
    }

    fn evict_from_pool(&mut self) -> Option<(BucketKey, Buffer)> {
        let candidates = self.iter_shards().filter_map(|shard| Some((shard.find_oldest()?, shard)));
        let ((_, key), shard) = candidates.min_by_key(|(oldest, _)| *oldest)?;
        let victim = shard.take_oldest(key)?;
        if let Some(bucket) = shard.get_bucket(key) {
            bucket.evicted_bytes = bucket.evicted_bytes.saturating_add(victim.1.get_size());
        }
        self.counters.stats.evictions += 1;
        self.counters.shortfall_bytes = 0;
        Some(victim)
    }

    fn sum_quotas(&mut self, get_quota: impl Fn(&mut PoolShard) -> Option<&mut Quota>) -> Quota {
        self.iter_shards().filter_map(get_quota).fold(Quota::default(), |sum, quota| Quota {
            used: sum.used + quota.used,
            allowed: sum.allowed + quota.allowed,
        })
    }

    /// Ensures that shard `shard_index` has `amount` remaining, and takes unused quota from other
    /// shards if necessary. Returns false if the total usage would exceed `limit`.
    fn grant_quota(
        &mut self,
        shard_index: usize,
        get_quota: impl Fn(&mut PoolShard) -> Option<&mut Quota>,
        amount: usize,
        limit: usize,
    ) -> bool {
        let total = self.sum_quotas(&get_quota);
        let is_within_limit = amount <= limit - total.used;
        let Some(quota) = get_quota(self.get_shard(shard_index)).filter(|_| is_within_limit) else {
            return false;
        };
        let deficit = amount.saturating_sub(quota.get_remaining());
        quota.allowed += deficit;
        let mut excess = deficit.saturating_sub(limit - total.allowed);
        for (_, shard) in self.iter_shards().enumerate().filter(|(index, _)| *index != shard_index)
        {
            if let Some(other_quota) = get_quota(shard) {
                let reduction = excess.min(other_quota.get_remaining());
                other_quota.allowed -= reduction;
                excess -= reduction;
            }
        }
        true
    }
}

fn raise_advice(advice: &mut Option<usize>, value: usize) {
    *advice = (*advice).max(Some(value));
}
