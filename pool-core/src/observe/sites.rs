//! Block counts by span, call stack and size, in bounded memory from the system allocator.

use core::ops::RangeInclusive;
use std::alloc::System;
use std::vec::Vec;

use super::leak_detector::{GrowthTrend, Tick, Usage};
use super::spans::SpanId;
use super::stacks::{LookupCache, StackId};
use crate::size_class::SizeClasses;

/// Above this site count, new sizes of one origin share a site if they differ by less than 25%.
const MAX_EXACT_SITES: usize = 16_384;
/// Above this site count, new keys use site 0.
const MAX_SITES: usize = 2 * MAX_EXACT_SITES;

pub(super) type SiteId = u16;

/// Where a block was allocated.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub(super) span: SpanId,
    pub(super) stack: StackId,
}

/// The origin, and the size or the size class index. An index is below every tensor's size.
type SiteKey = (Origin, usize);

/// The blocks of one origin and size.
#[derive(Clone, Copy, Default)]
pub(super) struct Site {
    pub(super) origin: Origin,
    origin_index: u16,
    pub(super) min_size: usize,
    pub(super) max_size: usize,
    pub(super) allocations: u64,
    pub(super) allocated_bytes: u64,
    /// The table's `allocated_bytes` after this site's last allocation.
    last_allocation: u64,
    pub(super) live: Usage,
    /// A peak number, and `live` at that peak. If a later peak exists, `live` is unchanged since.
    at_peak: (u64, Usage),
}

/// The blocks of one origin, of every size.
#[derive(Default)]
pub(super) struct OriginState {
    pub(super) origin: Origin,
    live: Usage,
    is_changed: bool,
    pub(super) trend: GrowthTrend,
}

pub(super) struct SiteTable {
    /// Site 0 counts the blocks that predate the recording or exceed `MAX_SITES`.
    pub(super) sites: Vec<Site, System>,
    /// Sorted by key. No stable map type takes an allocator.
    index: Vec<(SiteKey, SiteId), System>,
    cache: LookupCache,
    pub(super) origins: Vec<OriginState, System>,
    /// The indices of the origins that changed in this tick. Its capacity covers all origins.
    changed_origins: Vec<u16, System>,
    pub(super) allocated_bytes: u64,
    pub(super) busy_bytes: usize,
    pub(super) peak_busy_bytes: usize,
    /// The span of the allocation that reached the peak.
    pub(super) peak_span: SpanId,
    peak_number: u64,
}

impl SiteTable {
    pub(super) fn new() -> Self {
        Self {
            sites: Vec::new_in(System),
            index: Vec::new_in(System),
            cache: LookupCache::new(),
            origins: Vec::new_in(System),
            changed_origins: Vec::new_in(System),
            allocated_bytes: 0,
            busy_bytes: 0,
            peak_busy_bytes: 0,
            peak_span: 0,
            peak_number: 0,
        }
    }

    /// Assigns to site 0 the part of `busy_bytes` that was allocated while recording was off.
    pub(super) fn start_recording(&mut self, busy_bytes: usize) {
        if self.sites.is_empty() {
            self.sites.push(Site::default());
            self.origins.push(OriginState::default());
        }
        let labelled_bytes = self.busy_bytes - self.sites[0].live.bytes;
        self.update_usage(0, |_| Usage {
            bytes: busy_bytes.saturating_sub(labelled_bytes),
            blocks: 0,
        });
    }

    #[inline]
    pub(super) fn add_block(&mut self, origin: Origin, size: usize) -> SiteId {
        let key = [size, usize::from(origin.span) << 16 | usize::from(origin.stack)];
        let mut id = *self.cache.get_slot(&key);
        let cached = &self.sites[usize::from(id)];
        if id == 0 || (cached.origin, cached.min_size, cached.max_size) != (origin, size, size) {
            id = (self.get_or_insert((origin, size), MAX_EXACT_SITES))
                .or_else(|| self.get_or_insert((origin, SizeClasses::<2>::floor(size)), MAX_SITES))
                .unwrap_or(0);
            *self.cache.get_slot(&key) = id;
        }
        let site = &mut self.sites[usize::from(id)];
        site.min_size = if site.allocations == 0 { size } else { site.min_size.min(size) };
        site.max_size = site.max_size.max(size);
        site.allocations += 1;
        site.allocated_bytes += size as u64;
        self.allocated_bytes += size as u64;
        site.last_allocation = self.allocated_bytes;
        self.update_usage(id, |live| Usage { bytes: live.bytes + size, blocks: live.blocks + 1 });
        id
    }

    /// Returns the trend of the block's origin.
    #[inline]
    pub(super) fn remove_block(&mut self, id: SiteId, size: usize) -> &mut GrowthTrend {
        // The counts saturate, because a block of site 0 may never have been added.
        self.update_usage(id, |live| Usage {
            bytes: live.bytes.saturating_sub(size),
            blocks: live.blocks.saturating_sub(1),
        });
        &mut self.origins[usize::from(self.sites[usize::from(id)].origin_index)].trend
    }

    pub(super) fn get_peak_usage(&self, site: &Site) -> Usage {
        if site.at_peak.0 == self.peak_number { site.at_peak.1 } else { site.live }
    }

    /// Updates the trends of the changed origins. Returns true if one is a leak without a warning.
    pub(super) fn end_tick(&mut self, tick: Tick) -> bool {
        let mut has_new_leak = false;
        while let Some(index) = self.changed_origins.pop() {
            let state = &mut self.origins[usize::from(index)];
            state.is_changed = false;
            state.trend.add_tick(tick, state.live);
            has_new_leak |= state.trend.is_leak(tick.number) && !state.trend.has_warned;
        }
        has_new_leak
    }

    /// Returns the range of sizes that `origin` has allocated since `start`: the live ones, if any.
    pub(super) fn find_size_range(&self, origin: Origin, start: Tick) -> RangeInclusive<usize> {
        let sites = self.index[self.find_origin_start(origin)..]
            .iter()
            .take_while(|(key, _)| key.0 == origin);
        let sites = sites.map(|&(_, id)| &self.sites[usize::from(id)]);
        let sites = sites.filter(|site| site.last_allocation > start.allocated_bytes);
        let has_live_block = sites.clone().any(|site| site.live.bytes > 0);
        let sites = sites.filter(|site| site.live.bytes > 0 || !has_live_block);
        let min_size = sites.clone().map(|site| site.min_size).min().unwrap_or(0);
        min_size..=sites.map(|site| site.max_size).max().unwrap_or(0)
    }

    fn find_origin_start(&self, origin: Origin) -> usize {
        self.index.partition_point(|(key, _)| key.0 < origin)
    }

    #[inline]
    fn update_usage(&mut self, id: SiteId, update: impl FnOnce(Usage) -> Usage) {
        let site = &mut self.sites[usize::from(id)];
        if site.at_peak.0 != self.peak_number {
            site.at_peak = (self.peak_number, site.live);
        }
        let (old, new) = (site.live, update(site.live));
        site.live = new;
        let state = &mut self.origins[usize::from(site.origin_index)];
        state.live.bytes = state.live.bytes - old.bytes + new.bytes;
        state.live.blocks = state.live.blocks - old.blocks + new.blocks;
        if !core::mem::replace(&mut state.is_changed, true) {
            self.changed_origins.push(site.origin_index);
        }
        self.busy_bytes = self.busy_bytes - old.bytes + new.bytes;
        if self.busy_bytes > self.peak_busy_bytes {
            self.peak_busy_bytes = self.busy_bytes;
            self.peak_span = site.origin.span;
            self.peak_number += 1;
        }
    }

    /// Returns the site for `key`, and inserts it if there are fewer than `limit` sites.
    #[inline]
    fn get_or_insert(&mut self, key: SiteKey, limit: usize) -> Option<SiteId> {
        match self.index.binary_search_by_key(&key, |&(key, _)| key) {
            Ok(position) => Some(self.index[position].1),
            Err(position) if self.sites.len() < limit => self.insert_site(key, position),
            Err(_) => None,
        }
    }

    #[cold]
    fn insert_site(&mut self, key @ (origin, _): SiteKey, position: usize) -> Option<SiteId> {
        self.sites
            .try_reserve(1)
            .and(self.index.try_reserve(1))
            .and(self.origins.try_reserve(1))
            .ok()?;
        self.changed_origins
            .try_reserve(self.origins.len() + 1 - self.changed_origins.len())
            .ok()?;
        let origin_index = match self.index.get(self.find_origin_start(origin)) {
            Some(&(other, id)) if other.0 == origin => self.sites[usize::from(id)].origin_index,
            _ => {
                self.origins.push(OriginState { origin, ..OriginState::default() });
                (self.origins.len() - 1) as u16
            }
        };
        let id = self.sites.len() as SiteId;
        self.index.insert(position, (key, id));
        self.sites.push(Site { origin, origin_index, ..Site::default() });
        Some(id)
    }
}
