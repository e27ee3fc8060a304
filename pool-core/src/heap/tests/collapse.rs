//! Collapsing into huge pages changes neither contents nor residency.

use super::*;
use crate::heap::CollapseCursor;
use crate::sys::pages::{PLATFORM_PAGES, get_pointer};

fn can_collapse() -> bool {
    let page = PLATFORM_PAGES.map_region(2 * MIB, 0).unwrap();
    // SAFETY: the region was mapped just above.
    unsafe {
        get_pointer(page.start).write_bytes(1, page.len());
        let is_collapsed = PLATFORM_PAGES.collapse_if_resident(page.start);
        PLATFORM_PAGES.unmap(page);
        is_collapsed
    }
}

fn count_collapsed_pages(heap: &Heap<impl PageSource>) -> usize {
    let mut cursor = CollapseCursor::default();
    core::iter::from_fn(|| heap.run_collapse_step(&mut cursor)).map(usize::from).sum()
}

#[test]
fn only_written_pages_are_collapsed_and_none_after_a_fork() {
    if !can_collapse() {
        return crate::sys::print_warning(format_args!(
            "SKIPPED: MADV_COLLAPSE has no effect here"
        ));
    }
    let heap = Heap::new(PLATFORM_PAGES);
    // The first block of each kind is on base pages.
    let [written, zeros] =
        [false, true].map(|is_zeroed| allocate_or_null(&heap, get_layout(16 * MIB), is_zeroed));
    let unwritten = written.addr() + 8 * MIB..written.addr() + 16 * MIB;
    // SAFETY: both blocks are live, and 16 MiB long.
    unsafe {
        written.write_bytes(7, 8 * MIB - 4096);
        assert!(shadow::is_filled(zeros, 16 * MIB, 0));
        assert_eq!([(); 2].map(|()| count_collapsed_pages(&heap)), [3, 0]);
        assert!(shadow::is_filled(written, 8 * MIB - 4096, 7));
        assert_eq!(PLATFORM_PAGES.measure_residency(unwritten), 0);

        // A copy would be a miss.
        let written = heap.realloc(written, get_layout(16 * MIB), 64 * MIB);
        assert_eq!(heap.get_stats().misses, 2);

        written.write_bytes(7, 64 * MIB);
        drop(heap.lock_for_fork());
        assert_eq!(count_collapsed_pages(&heap), 0);
        heap.dealloc(written, get_layout(64 * MIB));
        heap.dealloc(zeros, get_layout(16 * MIB));
    }
    heap.trim();
}
