//! The untyped state that a pool's handles and leases share.

use alloc::sync::Arc;
use core::alloc::{Allocator, Layout};
use core::ops::RangeInclusive;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::all_shards::{AllShardsGuard, InsertOutcome, PoolCounters};
use super::buffer::{BucketKey, Buffer};
use super::options::PoolOptions;
use super::request::{Contents, Owner, Request};
use super::shard::{CachedBuffer, PoolShard};
use super::stats::PoolStats;
use super::weak::{self, WeakPool};
#[cfg(feature = "std")]
use super::{policy, reclaim_thread};
use crate::Error;
use crate::stats::get_thread_miss_count;
use crate::sync::{Guard, Lock, SHARD_COUNT, TrackedLock};

/// The atomics guard no other data, so Relaxed suffices.
pub(super) struct Store<A> {
    pub(super) options: PoolOptions,
    pub(super) upstream: A,
    /// Larger buffers are delegated: `upstream` caches them, so this pool only counts them.
    pub(super) max_cached_size: usize,
    /// Whether unused buffers are freed after the `idle` delay.
    #[cfg(feature = "std")]
    pub(super) has_expiry: bool,
    /// Whether other threads can reach this pool through the registry of weak pools.
    pub(super) is_registered: AtomicBool,
    /// The reclaim epoch that an unregistered weak pool last acted on.
    reclaim_epoch: AtomicUsize,
    counters: TrackedLock<PoolCounters>,
    shards: [Lock<PoolShard>; SHARD_COUNT],
}

impl<A: Allocator> Store<A> {
    pub(super) fn new(options: PoolOptions, upstream: A) -> Self {
        Self {
            options,
            upstream,
            max_cached_size: usize::MAX,
            #[cfg(feature = "std")]
            has_expiry: false,
            is_registered: AtomicBool::new(false),
            reclaim_epoch: AtomicUsize::new(weak::get_reclaim_epoch()),
            counters: TrackedLock::new(PoolCounters::default()),
            shards: core::array::from_fn(|_| Lock::new(PoolShard::default())),
        }
    }

    /// Returns a cached or new buffer, and counts `request` as busy.
    ///
    /// A block's buffer has exactly the size of [`Self::get_buffer_layout`]. A lease's buffer is
    /// fully initialised, unless `contents` is `Uninitialized` and the buffer is never cached.
    #[inline(always)]
    pub(super) fn acquire_buffer(
        &self,
        request: Request,
        contents: Contents,
    ) -> Result<Buffer, Error> {
        match self.take_from_shard(request) {
            Some(entry) => Ok(initialize_buffer(entry, request, contents)),
            None => self.acquire_slow(request, contents),
        }
    }

    /// Ends a lease. `buffer` is `None` if the caller keeps the allocation.
    ///
    /// # Safety
    ///
    /// `request` is a live lease of the store at `pointer`, which came from `Arc::as_ptr`, and
    /// `buffer` was acquired for it. The store may be freed before this returns.
    #[inline(always)]
    pub(super) unsafe fn return_lease(
        pointer: NonNull<Self>,
        request: Request,
        buffer: Option<Buffer>,
    ) {
        // SAFETY: the store is alive while the shard's `lease_count` includes this lease. After
        // the decrement only the unlock accesses it, and `close` waits for that lock.
        let store = unsafe { pointer.as_ref() };
        let buffer = buffer.map(|buffer| store.poison_if_enabled(request, buffer));
        let mut shard = store.lock_shard(request);
        shard.busy_bytes.used -= request.size;
        // A closed shard has no buckets, so the insertion fails.
        let remaining = match buffer {
            Some(buffer) if store.is_cacheable(request) => {
                match shard.try_insert(request, buffer) {
                    Ok(()) => {
                        shard.lease_count -= 1;
                        return unlock_after_insert(shard, store.is_registered.load(Relaxed));
                    }
                    Err(buffer) => Some(buffer),
                }
            }
            other => other,
        };
        drop(shard);
        // SAFETY: the arguments are this function's, and the lease is still counted.
        unsafe { Self::return_lease_slow(pointer, request, remaining) };
    }

    /// # Safety
    ///
    /// As for [`Self::return_lease`].
    #[cold]
    unsafe fn return_lease_slow(pointer: NonNull<Self>, request: Request, buffer: Option<Buffer>) {
        // SAFETY: the lease is still counted, so the store is alive.
        let store = unsafe { pointer.as_ref() };
        if let Some(buffer) = buffer {
            // SAFETY: `buffer` was acquired from this store for `request`.
            unsafe { store.insert_or_evict(request, buffer) };
        }
        let mut shard = store.lock_shard(request);
        shard.lease_count -= 1;
        let is_last_lease = shard.is_closed && shard.lease_count == 0;
        drop(shard);
        if is_last_lease {
            // SAFETY: `close` leaked one strong reference for this shard. No lease remains to
            // acquire another buffer from it, so this runs once.
            unsafe { Arc::decrement_strong_count(pointer.as_ptr()) };
        }
    }

    /// Caches or frees a buffer that is not counted as busy.
    ///
    /// # Safety
    ///
    /// `buffer` came from `upstream`, and has the size class and the alignment of `request.key`.
    /// If `request` is a cacheable lease, every byte is initialised.
    #[inline]
    pub(super) unsafe fn insert_buffer(&self, request: Request, buffer: Buffer) {
        let mut buffer = self.poison_if_enabled(request, buffer);
        if self.is_cacheable(request) {
            let mut shard = self.lock_shard(request);
            match shard.try_insert(request, buffer) {
                Ok(()) => return unlock_after_insert(shard, self.is_registered.load(Relaxed)),
                Err(rejected) => buffer = rejected,
            }
        }
        // SAFETY: both functions have the same contract.
        unsafe { self.insert_or_evict(request, buffer) };
    }

    /// Counts `request` as busy.
    pub(super) fn add_usage(&self, request: Request) {
        let mut shard = self.lock_shard(request);
        if request.size <= shard.busy_bytes.get_remaining() {
            return shard.add_usage(request);
        }
        drop(shard);
        self.lock_all_shards(request.shard_index).add_usage(request);
    }

    /// Stops counting a block as busy. Any shard may have counted it.
    #[inline]
    pub(super) fn subtract_block_usage(&self, request: Request) {
        let remainder = self.lock_shard(request).subtract_block_usage(request.size);
        if remainder > 0 {
            let mut guard = self.lock_all_shards(0);
            guard.iter_shards().fold(remainder, |size, shard| shard.subtract_block_usage(size));
        }
    }

    pub(super) fn get_stats(&self) -> PoolStats {
        self.clear_if_requested();
        self.lock_all_shards(0).get_stats()
    }

    /// Frees the cached buffers, and returns their total size.
    pub(super) fn clear(&self) -> usize {
        self.drain_and_free(self.lock_all_shards(0))
    }

    /// Frees the cached buffers, and transfers ownership of the store to the live leases.
    pub(super) fn close(self: &Arc<Self>) {
        let mut guard = self.lock_all_shards(0);
        for shard in guard.iter_shards().filter(|shard| shard.lease_count > 0) {
            shard.is_closed = true;
            core::mem::forget(Arc::clone(self));
        }
        self.drain_and_free(guard);
    }

    /// Returns the layout of a new buffer: the size class, capped at the largest cacheable size.
    #[inline]
    pub(super) fn get_buffer_layout(&self, request: Request) -> Layout {
        let PoolOptions { enabled, max_elements_to_pool, max_pool_size_bytes, .. } = self.options;
        let (element_size, align) = (request.element_size, request.key.get_align());
        let max_size = (max_elements_to_pool.saturating_mul(element_size))
            .min(max_pool_size_bytes)
            .min(self.max_cached_size);
        let size = match request.key.get_class_size() {
            _ if !enabled => request.size,
            class_size if class_size <= max_size => class_size,
            _ => request.size.max(max_size - max_size % element_size),
        };
        Layout::from_size_align(size, align).unwrap_or_else(|_| request.get_layout())
    }

    /// Whether the limits on a single buffer's size allow caching it.
    #[inline]
    pub(super) fn is_cacheable(&self, request: Request) -> bool {
        request.element_count <= self.options.max_elements_to_pool && !self.is_delegated(request)
    }

    /// Locks the counters and every used shard, including `shard_index`.
    pub(super) fn lock_all_shards(&self, shard_index: usize) -> AllShardsGuard<'_> {
        AllShardsGuard::new(self.counters.lock(), &self.shards, shard_index, &self.options)
    }

    #[inline(always)]
    #[allow(clippy::modulo_one, reason = "it elides a bounds check; no_std has one shard")]
    fn lock_shard(&self, request: Request) -> Guard<'_, PoolShard> {
        self.shards[request.shard_index % SHARD_COUNT].lock()
    }

    #[inline]
    fn is_delegated(&self, request: Request) -> bool {
        request.size > self.max_cached_size
    }

    /// A block is returned with only its layout, so that must determine its buffer's size.
    #[inline(always)]
    fn get_accepted_sizes(&self, request: Request) -> RangeInclusive<usize> {
        match request.owner {
            Owner::Lease => request.size..=usize::MAX,
            Owner::Block => {
                let size = self.get_buffer_layout(request).size();
                size..=size
            }
        }
    }

    /// The fast path: the request's own shard has a buffer, and the quota to count it as busy.
    #[inline(always)]
    fn take_from_shard(&self, request: Request) -> Option<CachedBuffer> {
        if !self.is_cacheable(request) {
            return None;
        }
        let sizes = self.get_accepted_sizes(request);
        let mut shard = self.lock_shard(request);
        if shard.busy_bytes.get_remaining() < request.size {
            return None;
        }
        let entry = shard.take_newest(request.key, sizes)?;
        shard.add_usage(request);
        shard.hit_count += 1;
        Some(entry)
    }

    /// Takes a buffer from any shard, or allocates one.
    #[cold]
    fn acquire_slow(&self, request: Request, contents: Contents) -> Result<Buffer, Error> {
        self.clear_if_requested();
        if self.is_cacheable(request) {
            let sizes = self.get_accepted_sizes(request);
            let entry = self.lock_all_shards(request.shard_index).take_buffer(request, &sizes);
            if let Some(entry) = entry {
                return Ok(initialize_buffer(entry, request, contents));
            }
        }
        let miss_count_before = get_thread_miss_count();
        let Some(buffer) = self.allocate_upstream(request, contents) else {
            let PoolStats { busy_bytes, free_bytes, .. } = self.get_stats();
            return Err(Error::OutOfMemory { bytes: request.size, busy_bytes, free_bytes });
        };
        if self.is_delegated(request) {
            let is_hit = get_thread_miss_count() == miss_count_before;
            self.add_usage(request);
            let shard = &mut *self.lock_shard(request);
            *(if is_hit { &mut shard.hit_count } else { &mut shard.miss_count }) += 1;
        } else {
            let mut guard = self.lock_all_shards(request.shard_index);
            guard.count_miss(request);
            guard.add_usage(request);
        }
        Ok(buffer)
    }

    fn allocate_upstream(&self, request: Request, contents: Contents) -> Option<Buffer> {
        // A lease that may enter the cache is initialised up to the end of its size class.
        let is_zeroed = contents != Contents::Uninitialized
            || (request.owner == Owner::Lease && self.is_cacheable(request));
        let layout = self.get_buffer_layout(request);
        let mut buffer = Buffer::allocate(layout, is_zeroed, &self.upstream).or_else(|| {
            weak::reclaim();
            self.clear_if_requested();
            let layout = if request.owner == Owner::Lease { request.get_layout() } else { layout };
            Buffer::allocate(layout, is_zeroed, &self.upstream)
        })?;
        if contents == Contents::Initialized {
            self.fill_with_poison(&mut buffer);
        }
        Some(buffer)
    }

    /// Caches a buffer that exceeded its shard's quota, or frees it.
    ///
    /// # Safety
    ///
    /// As for [`Self::insert_buffer`].
    #[inline(never)]
    unsafe fn insert_or_evict(&self, request: Request, mut buffer: Buffer) {
        while !self.is_delegated(request) {
            let outcome = self.lock_all_shards(request.shard_index).try_insert(request, buffer);
            match outcome {
                InsertOutcome::Inserted => {
                    let is_registered = self.is_registered.load(Relaxed);
                    return unlock_after_insert(self.lock_shard(request), is_registered);
                }
                InsertOutcome::Rejected(rejected) => {
                    buffer = rejected;
                    break;
                }
                InsertOutcome::Evicted { buffer: pending, victim: (key, victim) } => {
                    // SAFETY: every cached buffer came from `upstream` with its key's alignment.
                    unsafe { victim.free(key, &self.upstream) };
                    buffer = pending;
                }
            }
        }
        // SAFETY: `buffer` came from `upstream` with this alignment, as this function requires.
        unsafe { buffer.free(request.key, &self.upstream) };
    }

    #[inline]
    fn poison_if_enabled(&self, request: Request, mut buffer: Buffer) -> Buffer {
        if self.options.use_weak_references && self.is_cacheable(request) {
            self.fill_with_poison(&mut buffer);
        }
        buffer
    }

    /// Only weak pools follow the `poison` setting.
    #[inline]
    fn fill_with_poison(&self, _buffer: &mut Buffer) {
        #[cfg(feature = "std")]
        if self.options.use_weak_references && policy::load().is_poisoned {
            _buffer.fill_bytes(usize::MAX, crate::heap::POISON);
        }
    }

    /// No other thread may call the upstream of an unregistered weak pool, so the pool itself
    /// applies a `reclaim` that happened since its last call.
    fn clear_if_requested(&self) {
        if self.options.use_weak_references && !self.is_registered.load(Relaxed) {
            let epoch = weak::get_reclaim_epoch();
            if self.reclaim_epoch.swap(epoch, Relaxed) != epoch {
                self.clear();
            }
        }
    }

    /// Empties the shards, releases `guard`, and then frees the buffers.
    fn drain_and_free(&self, mut guard: AllShardsGuard<'_>) -> usize {
        let mut shards = guard.iter_shards();
        let buffers: [_; SHARD_COUNT] =
            core::array::from_fn(|_| shards.next().map(PoolShard::drain_buffers));
        drop(shards);
        drop(guard);
        // SAFETY: the buffers were removed from this store's shards.
        unsafe { self.free_buffers(buffers.into_iter().flatten().flatten()) }
    }

    /// # Safety
    ///
    /// Each buffer and its key were removed from a shard of this store.
    unsafe fn free_buffers(&self, buffers: impl Iterator<Item = (BucketKey, Buffer)>) -> usize {
        buffers.fold(0, |total_size, (key, buffer)| {
            let size = buffer.get_size();
            // SAFETY: every cached buffer came from `upstream` with its key's alignment.
            unsafe { buffer.free(key, &self.upstream) };
            total_size + size
        })
    }
}

impl<A: Allocator + Send + Sync> WeakPool for Store<A> {
    fn reclaim(&self) -> usize {
        // The failed allocation that triggers this may come from under this store's own locks.
        self.counters.lock_unless_reentrant().map_or(0, |counters| {
            self.drain_and_free(AllShardsGuard::new(counters, &self.shards, 0, &self.options))
        })
    }

    #[cfg(feature = "std")]
    fn get_stats(&self) -> PoolStats {
        Store::get_stats(self)
    }

    #[cfg(feature = "std")]
    fn has_expiry(&self) -> bool {
        self.has_expiry
    }

    #[cfg(feature = "std")]
    fn free_expired(&self) {
        for shard in &self.shards {
            // SAFETY: `take_expired` removes each buffer from this store's shard.
            unsafe { self.free_buffers(core::iter::from_fn(|| shard.lock().take_expired())) };
        }
    }
}

/// Prepares a cached buffer for its next owner. Safe code must not read what a block left behind.
#[inline(always)]
fn initialize_buffer(entry: CachedBuffer, request: Request, contents: Contents) -> Buffer {
    let mut buffer = entry.buffer;
    if request.owner == Owner::Lease && entry.last_owner == Owner::Block {
        buffer.fill_bytes(usize::MAX, 0);
    } else if contents == Contents::Zeroed {
        buffer.fill_bytes(request.size, 0);
    }
    buffer
}

/// Unlocks `shard`, and then starts the reclaim thread if a registered pool now needs it.
#[inline(always)]
fn unlock_after_insert(shard: Guard<'_, PoolShard>, is_registered: bool) {
    let _free_bytes = if is_registered { shard.free_bytes.used } else { 0 };
    drop(shard);
    #[cfg(feature = "std")]
    reclaim_thread::start_if_needed(_free_bytes);
}
