//! Counts the huge pages that were `mremap` destinations, to stay within the limit on mappings.

#![forbid(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::bitmap::PageBitmap;
use super::mapping::HUGE_PAGE_SIZE;
use crate::arena::get_whole_pages;

/// A destination adds at most two mappings, and `vm.max_map_count` is 65,530 by default.
const MAX_DESTINATIONS: usize = 12_000;

/// The atomics guard no data, so Relaxed is enough.
pub(super) struct Destinations {
    pages: PageBitmap,
    count: AtomicUsize,
}

impl Destinations {
    pub(super) const fn new() -> Self {
        Self { pages: PageBitmap::new(), count: AtomicUsize::new(0) }
    }

    /// Returns false if `page` is a new destination and the limit has been reached.
    pub(super) fn try_insert(&self, page: usize) -> bool {
        let (word, bit) = self.pages.get_bit(page);
        if word.load(Relaxed) & bit == 0 {
            if self.count.load(Relaxed) >= MAX_DESTINATIONS {
                return false;
            }
            self.count.fetch_add(usize::from(word.fetch_or(bit, Relaxed) & bit == 0), Relaxed);
        }
        true
    }

    /// Stops counting the destinations in a range that is about to be unmapped.
    pub(super) fn remove_range(&self, range: &Range<usize>) {
        for page in get_whole_pages(range, HUGE_PAGE_SIZE).step_by(HUGE_PAGE_SIZE) {
            let (word, bit) = self.pages.get_bit(page);
            if word.load(Relaxed) & bit != 0 && word.fetch_and(!bit, Relaxed) & bit != 0 {
                self.count.fetch_sub(1, Relaxed);
            }
        }
    }
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use super::*;

    #[test]
    fn new_destinations_are_refused_at_the_limit_until_some_are_unmapped() {
        let destinations = Destinations::new();
        let try_insert = |index| destinations.try_insert(index * HUGE_PAGE_SIZE);
        assert!((0..MAX_DESTINATIONS).all(try_insert));
        assert!(!try_insert(MAX_DESTINATIONS) && try_insert(7));
        destinations.remove_range(&(0..2 * HUGE_PAGE_SIZE));
        assert_eq!(
            [0, 1, 2].map(|index| try_insert(MAX_DESTINATIONS + index)),
            [true, true, false]
        );
    }
}
