//! Remapping pages, and what happens when the kernel refuses.

use core::alloc::GlobalAlloc;
use std::io::Write;
use std::vec::Vec;

use super::faulty::FaultyPages;
use super::shadow::is_filled;
use super::{Heap, MIB, can_remap, get_layout};
use crate::sys::pages::{PLATFORM_PAGES, PageSource, RemapOutcome};

/// The peak of live bytes before the block grows, and the slack of the cache at that size.
const MAX_FOOTPRINT: usize = 42 * MIB + 6 * MIB;

/// Returns true, and reports it, where the kernel or an emulator cannot remap.
fn skip_if_remap_unsupported() -> bool {
    let is_skipped = !can_remap(&PLATFORM_PAGES);
    if is_skipped {
        let name = std::thread::current().name().map(std::string::String::from).unwrap();
        // Unlike `eprintln!`, a direct write is not captured by the test harness.
        writeln!(std::io::stderr(), "SKIPPED {name}: pages cannot be remapped here").unwrap();
    }
    is_skipped
}

/// Leaves holes between live blocks, allocates a block that fits none, and then grows it past a
/// neighbour. Returns the largest footprint before it grows, or `None` if a request failed.
fn fragment_and_grow(heap: &Heap<impl PageSource>) -> Option<usize> {
    let (mut live, mut max_footprint) = (Vec::new(), 0);
    // SAFETY: each block is used within its size, and freed once with its layout.
    let mut run_script = || unsafe {
        let fill = |block: *mut u8, mib: usize| {
            block.write_bytes(mib as u8, mib * MIB);
            (block, mib)
        };
        // The first block shows that this size class is dense.
        for (index, mib) in [8, 9, 8, 9, 8, 12, 10].into_iter().enumerate() {
            let block = heap.alloc(get_layout(mib * MIB));
            live.push((!block.is_null()).then(|| fill(block, mib))?);
            max_footprint =
                max_footprint.max(heap.get_stats().busy_bytes + heap.get_stats().free_bytes);
            for freed_index in if index == 4 { &[3, 1, 0][..] } else { &[] } {
                let (block, mib) = live.remove(*freed_index);
                heap.dealloc(block, get_layout(mib * MIB));
            }
        }
        let (block, mib) = live[2];
        let grown = heap.realloc(block, get_layout(mib * MIB), 22 * MIB);
        assert!(grown.is_null() || is_filled(grown, mib * MIB, mib as u8));
        live[2] = (!grown.is_null()).then(|| fill(grown, 22))?;
        Some(())
    };
    let result = run_script();
    for (block, mib) in live {
        assert!(is_filled(block, mib * MIB, mib as u8));
        // SAFETY: the block is live with this size.
        unsafe { heap.dealloc(block, get_layout(mib * MIB)) };
    }
    assert_eq!((heap.get_stats().busy_bytes, heap.get_stats().busy_blocks), (0, 0));
    result.map(|()| max_footprint)
}

#[test]
fn a_miss_and_a_large_realloc_remap_their_pages() {
    if skip_if_remap_unsupported() {
        return;
    }
    let heap = Heap::new(PLATFORM_PAGES);
    assert!(fragment_and_grow(&heap).unwrap() <= MAX_FOOTPRINT);
    assert!(heap.get_stats().moved_bytes >= 18 * MIB as u64, "{:?}", heap.get_stats());
    heap.trim();
}

#[test]
fn without_remapping_a_miss_purges_as_much_as_it_needs() {
    let mut pages = FaultyPages::new(PLATFORM_PAGES, |_| false);
    pages.supports_remap = false;
    let heap = Heap::new(pages);
    let max_footprint = fragment_and_grow(&heap).unwrap();
    assert!(max_footprint <= MAX_FOOTPRINT, "{max_footprint}");
    assert_eq!(heap.get_stats().moved_bytes, 0);
    heap.trim();
}

#[test]
fn a_failure_at_each_call_in_turn_loses_and_corrupts_nothing() {
    if skip_if_remap_unsupported() {
        return;
    }
    let mut lost_page_count = 0;
    for failing_call in 1.. {
        let mut call_count = 0;
        for remap_failure in [RemapOutcome::Refused, RemapOutcome::LostDestination] {
            let mut pages = FaultyPages::new(PLATFORM_PAGES, |call| call == failing_call);
            pages.remap_failure = remap_failure;
            let heap = Heap::new(pages);
            assert!(
                fragment_and_grow(&heap).is_some(),
                "no recovery from a failure at call {failing_call}"
            );
            heap.trim();
            let (stats, log) = (heap.get_stats(), heap.pages.log.lock().unwrap());
            assert_eq!((stats.free_bytes, stats.mapped_bytes == 0), (0, log.lost_pages.is_empty()));
            (call_count, lost_page_count) =
                (log.call_count, lost_page_count + log.lost_pages.len());
            drop(log);
            heap.pages.check_and_unmap();
        }
        if call_count < failing_call {
            break;
        }
    }
    assert!(lost_page_count >= 8, "{lost_page_count}");
}
