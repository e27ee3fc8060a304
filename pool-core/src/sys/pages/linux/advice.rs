//! Counts the boundaries between huge and base page advice, each of which splits a mapping.

#![forbid(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::bitmap::PageBitmap;
use super::mapping::HUGE_PAGE_SIZE;

/// With the destinations of remaps and the direct mappings, this stays under `vm.max_map_count`.
const MAX_BOUNDARY_COUNT: usize = 12_000;

/// The atomics guard no data, so Relaxed is enough.
pub(super) struct AdviceMap {
    huge_pages: PageBitmap,
    /// It omits the boundaries between two words of the bitmap, which are 128 MiB apart.
    boundary_count: AtomicUsize,
}

impl AdviceMap {
    pub(super) const fn new() -> Self {
        Self { huge_pages: PageBitmap::new(), boundary_count: AtomicUsize::new(0) }
    }

    /// Whether `pages` may get this advice. At the limit, it must extend that of a neighbour.
    pub(super) fn allows(&self, pages: &Range<usize>, is_huge: bool) -> bool {
        let has_advice = |page| {
            let (word, bit) = self.huge_pages.get_bit(page);
            (word.load(Relaxed) & bit != 0) == is_huge
        };
        (self.boundary_count.load(Relaxed) as isize) < MAX_BOUNDARY_COUNT as isize
            || has_advice(pages.start.wrapping_sub(1))
            || has_advice(pages.end)
    }

    /// Returns whether any of `pages` had the other advice.
    pub(super) fn record(&self, pages: &Range<usize>, is_huge: bool) -> bool {
        let mut has_changed = false;
        let count_boundaries = |word: u64| ((word ^ word >> 1) << 1).count_ones() as usize;
        for page in pages.clone().step_by(HUGE_PAGE_SIZE) {
            let (word, bit) = self.huge_pages.get_bit(page);
            let flip = |old: u64| ((old & bit != 0) != is_huge).then_some(old ^ bit);
            if let Ok(old) = word.try_update(Relaxed, Relaxed, flip) {
                let change = count_boundaries(old ^ bit).wrapping_sub(count_boundaries(old));
                self.boundary_count.fetch_add(change, Relaxed);
                has_changed = true;
            }
        }
        has_changed
    }
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use super::*;

    #[test]
    fn advice_that_splits_a_mapping_is_refused_at_the_limit() {
        let map = AdviceMap::new();
        let get_pages = |start: usize, end: usize| start * HUGE_PAGE_SIZE..end * HUGE_PAGE_SIZE;
        map.record(&get_pages(0, 40_000), true);
        let hole_count = (0..10_000)
            .map(|index| get_pages(4 * index + 1, 4 * index + 2))
            .take_while(|hole| map.allows(hole, false))
            .filter(|hole| map.record(hole, false))
            .count();
        assert_eq!(hole_count, MAX_BOUNDARY_COUNT / 2);
        assert!(
            map.allows(&get_pages(2, 3), false) && !map.allows(&get_pages(50_001, 50_002), true)
        );
        map.record(&get_pages(0, 8), false);
        assert!(map.allows(&get_pages(50_001, 50_002), true));
    }
}
