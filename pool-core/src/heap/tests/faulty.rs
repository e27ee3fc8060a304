//! A page source that injects failures, and rejects any call that an old kernel would.

use core::ops::Range;
use std::sync::Mutex;
use std::vec::Vec;

use crate::sys::pages::{PageSource, RemapOutcome, get_pointer};

/// The contents of a lost page, which stand for another thread's data.
const FOREIGN_BYTE: u8 = 0xEE;

pub(super) struct FaultyPages<P, F> {
    inner: P,
    /// Whether the call with this number, counted from 1, fails.
    is_failing: F,
    pub(super) remap_failure: RemapOutcome,
    pub(super) supports_remap: bool,
    pub(super) log: Mutex<Log>,
}

#[derive(Default)]
pub(super) struct Log {
    pub(super) call_count: u64,
    pub(super) lost_pages: Vec<Range<usize>>,
    /// Disjoint, in no order.
    mappings: Vec<Range<usize>>,
}

fn get_overlap_len(first: &Range<usize>, second: &Range<usize>) -> usize {
    (first.start.max(second.start)..first.end.min(second.end)).len()
}

impl<P: PageSource, F: Fn(u64) -> bool> FaultyPages<P, F> {
    pub(super) fn new(inner: P, is_failing: F) -> Self {
        Self {
            inner,
            is_failing,
            remap_failure: RemapOutcome::Refused,
            supports_remap: true,
            log: Mutex::default(),
        }
    }

    /// Asserts that nothing wrote to the lost pages, and unmaps what they have pinned.
    #[cfg(target_os = "linux")]
    pub(super) fn check_and_unmap(self) {
        let log = self.log.into_inner().unwrap();
        for page in log.lost_pages {
            assert!(super::shadow::is_filled(get_pointer(page.start), page.len(), FOREIGN_BYTE));
        }
        // SAFETY: the heap that used these mappings has been dropped.
        log.mappings.into_iter().for_each(|mapping| unsafe { self.inner.unmap(mapping) });
    }

    /// Counts a call, and returns whether it succeeds.
    fn count_call(&self) -> bool {
        let mut log = self.log.lock().unwrap();
        log.call_count += 1;
        !(self.is_failing)(log.call_count)
    }

    fn log_mapping(&self, map: impl FnOnce() -> Option<Range<usize>>) -> Option<Range<usize>> {
        let mapping = self.count_call().then(map)??;
        self.log.lock().unwrap().mappings.push(mapping.clone());
        Some(mapping)
    }

    fn log_unmapping(&self, range: &Range<usize>) {
        self.assert_owned(range);
        let mappings = &mut self.log.lock().unwrap().mappings;
        let get_remainders = |mapping: &Range<usize>| {
            [mapping.start..mapping.end.min(range.start), mapping.start.max(range.end)..mapping.end]
        };
        *mappings =
            mappings.iter().flat_map(get_remainders).filter(|part| !part.is_empty()).collect();
    }

    fn assert_owned(&self, range: &Range<usize>) {
        let log = self.log.lock().unwrap();
        let sum_overlaps = |ranges: &[Range<usize>]| -> usize {
            ranges.iter().map(|other| get_overlap_len(range, other)).sum()
        };
        assert_eq!((sum_overlaps(&log.mappings), sum_overlaps(&log.lost_pages)), (range.len(), 0));
    }
}

// SAFETY: each method either reports a failure or passes the call to `inner`.
unsafe impl<P: PageSource, F: Fn(u64) -> bool> PageSource for FaultyPages<P, F> {
    const HUGE_PAGE_SIZE: Option<usize> = P::HUGE_PAGE_SIZE;

    fn map_region(&self, len: usize, mapped_bytes: usize) -> Option<Range<usize>> {
        self.log_mapping(|| self.inner.map_region(len, mapped_bytes))
    }

    fn extend_region(&self, address: usize, len: usize) -> Option<Range<usize>> {
        self.log_mapping(|| self.inner.extend_region(address, len))
    }

    fn map_direct(&self, len: usize, align: usize) -> Option<Range<usize>> {
        self.log_mapping(|| self.inner.map_direct(len, align))
    }

    unsafe fn resize_direct(&self, mapping: Range<usize>, len: usize) -> Option<Range<usize>> {
        self.log_mapping(|| {
            // SAFETY: `inner` has the same preconditions.
            let resized = unsafe { self.inner.resize_direct(mapping.clone(), len)? };
            self.log_unmapping(&mapping);
            Some(resized)
        })
    }

    unsafe fn unmap(&self, range: Range<usize>) {
        self.log_unmapping(&range);
        // SAFETY: `inner` has the same preconditions.
        unsafe { self.inner.unmap(range) }
    }

    unsafe fn purge(&self, dirty: Range<usize>, hole: Range<usize>) -> Range<usize> {
        self.assert_owned(&hole);
        if !self.count_call() {
            return dirty.end..dirty.end;
        }
        // SAFETY: `inner` has the same preconditions.
        unsafe { self.inner.purge(dirty, hole) }
    }

    fn advise_huge_pages(&self, pages: Range<usize>, is_enabled: bool) {
        self.assert_owned(&pages);
        self.inner.advise_huge_pages(pages, is_enabled);
    }

    fn can_remap(&self, pages: Range<usize>) -> bool {
        self.supports_remap && self.inner.can_remap(pages)
    }

    unsafe fn remap_page(&self, source: usize, destination: usize) -> RemapOutcome {
        // Mappings meet only at multiples of a huge page, so an aligned one is in one mapping.
        let page_size = P::HUGE_PAGE_SIZE.unwrap();
        for start in [source, destination] {
            assert!(start.is_multiple_of(page_size) && source != destination);
            self.assert_owned(&(start..start + page_size));
        }
        if self.count_call() {
            // SAFETY: `inner` has the same preconditions.
            return unsafe { self.inner.remap_page(source, destination) };
        }
        if self.remap_failure == RemapOutcome::LostDestination {
            // SAFETY: the caller owns the destination, and gives up its contents.
            unsafe { get_pointer(destination).write_bytes(FOREIGN_BYTE, page_size) };
            self.log.lock().unwrap().lost_pages.push(destination..destination + page_size);
        }
        self.remap_failure
    }

    fn measure_residency(&self, range: Range<usize>) -> usize {
        self.inner.measure_residency(range)
    }

    unsafe fn is_zeroed(&self, range: Range<usize>) -> bool {
        // SAFETY: `inner` has the same preconditions.
        unsafe { self.inner.is_zeroed(range) }
    }

    fn compare_word(&self, address: usize, expected: u32) -> bool {
        self.inner.compare_word(address, expected)
    }
}
