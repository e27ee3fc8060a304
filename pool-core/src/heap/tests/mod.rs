//! One suite for every page source, and the same random programs through `GlobalPool`.

#[cfg(target_os = "linux")]
mod collapse;
mod faulty;
#[cfg(target_os = "linux")]
mod remap;
mod shadow;

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use std::alloc::System;

use super::Heap;
use crate::global::{self, MIN_TENSOR_BYTES};
use crate::sys::pages::PageSource;
use crate::sys::pages::portable::PortablePages;
use crate::{GlobalPool, Settings};
use faulty::FaultyPages;
use shadow::Shadow;

const MIB: usize = 1 << 20;

/// Does what the purge thread does for the process-wide heap.
fn run_deferred_purge(heap: &Heap<impl PageSource>) {
    heap.purge(heap.take_deferred_work().purge_bytes);
}

fn allocate_or_null(heap: &Heap<impl PageSource>, layout: Layout, is_zeroed: bool) -> *mut u8 {
    let block = heap.allocate(layout, is_zeroed);
    run_deferred_purge(heap);
    block.map_or(ptr::null_mut(), NonNull::as_ptr)
}

// SAFETY: the heap hands out exclusive blocks that fit the layout.
unsafe impl<P: PageSource> GlobalAlloc for Heap<P> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        allocate_or_null(self, layout, false)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        allocate_or_null(self, layout, true)
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller passes a live block.
        unsafe { self.free(NonNull::new(block).unwrap()) };
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let layout = Layout::from_size_align(size, layout.align()).unwrap();
        // SAFETY: the caller passes a live block with its layout.
        let resized = unsafe { self.reallocate(NonNull::new(block).unwrap(), layout) };
        run_deferred_purge(self);
        resized.map_or(ptr::null_mut(), |(block, _)| block.as_ptr())
    }
}

/// Returns how many requests failed.
fn run_random_programs(heap: &Heap<impl PageSource>) -> usize {
    let mut failure_count = 0;
    for seed in 0..2 {
        heap.usage.reset_peak();
        let mut shadow = Shadow::new(heap, seed);
        for step in 1..=600 {
            failure_count += usize::from(!shadow.run_step(MIN_TENSOR_BYTES));
            if step % 150 == 0 {
                let before = heap.get_stats().free_bytes;
                assert_eq!(heap.trim(), before - heap.get_stats().free_bytes);
            }
            shadow.assert_counted_by(heap.get_stats());
        }
    }
    heap.trim();
    assert_eq!((heap.get_stats().mapped_bytes, heap.get_stats().free_bytes), (0, 0));
    failure_count
}

fn can_remap(pages: &impl PageSource) -> bool {
    let region = pages.map_region(1, 0).unwrap();
    let can_remap = pages.can_remap(region.clone());
    // SAFETY: the region was mapped just above.
    unsafe { pages.unmap(region) };
    can_remap
}

fn get_layout(size: usize) -> Layout {
    Layout::from_size_align(size, 1).unwrap()
}

fn allocate_and_free(heap: &Heap<impl PageSource>, size: usize) {
    let block = NonNull::new(allocate_or_null(heap, get_layout(size), false)).unwrap();
    // SAFETY: the block was just allocated with this size.
    unsafe {
        (0..size).step_by(4096).for_each(|offset| block.add(offset).write(1));
        heap.free(block);
    }
}

macro_rules! page_source_suite {
    ($name:ident, $pages:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn random_programs_agree_with_the_shadow() {
                assert_eq!(run_random_programs(&Heap::new($pages)), 0);
            }

            #[test]
            fn failed_calls_lose_and_corrupt_nothing() {
                let pages = FaultyPages::new($pages, |call| call / 5 % 3 == 0);
                assert!(run_random_programs(&Heap::new(pages)) > 0);
            }

            #[test]
            fn poison_a_cache_limit_and_base_pages_change_no_result() {
                let heap = Heap::new($pages);
                heap.configure(&"poison, cache=9M, huge_pages=off".parse::<Settings>().unwrap());
                assert_eq!(run_random_programs(&heap), 0);
            }

            #[test]
            fn threads_run_random_programs_concurrently() {
                let heap = &Heap::new($pages);
                std::thread::scope(|scope| {
                    for seed in 0..20 {
                        scope.spawn(move || {
                            let mut shadow = Shadow::new(heap, seed);
                            assert!((0..40).all(|_| shadow.run_step(MIN_TENSOR_BYTES)));
                            heap.trim();
                        });
                    }
                });
                heap.trim();
                assert_eq!((heap.get_stats().busy_bytes, heap.get_stats().mapped_bytes), (0, 0));
            }

            /// A thread leaves such a region when another one frees a better hole while it maps.
            #[test]
            fn trim_unmaps_a_region_that_was_never_used() {
                let heap = Heap::new($pages);
                heap.add_region(0, heap.pages.map_region(4 * MIB, 0).unwrap(), |_| None);
                assert!(heap.get_stats().mapped_bytes >= 4 * MIB);
                heap.trim();
                assert_eq!(heap.get_stats().mapped_bytes, 0);
            }

            #[test]
            fn a_freed_block_serves_the_next_request() {
                let heap = Heap::new($pages);
                for size in [3 << 20, 3 << 20, 2 << 20] {
                    allocate_and_free(&heap, size);
                }
                assert_eq!((heap.get_stats().misses, heap.get_stats().hits), (1, 2));
                heap.trim();
            }

            #[test]
            fn a_growing_size_does_not_accumulate() {
                let heap = Heap::new($pages);
                (1..=200).for_each(|mib| allocate_and_free(&heap, mib << 20));
                // What cannot be remapped is purged only beyond the slack, 4 MiB and 1/32. Without
                // one, a program would fault at each step for the fragments that it leaves.
                let limit = if can_remap(&heap.pages) { 201 * MIB } else { 210 * MIB };
                assert!(heap.get_stats().free_bytes <= limit, "{}", heap.get_stats());
                heap.trim();
            }

            #[test]
            fn an_impossible_request_fails_and_is_not_counted() {
                let heap = Heap::new($pages);
                let huge_alignment = Layout::from_size_align(1 << 20, 1 << (usize::BITS - 2));
                for layout in [get_layout(isize::MAX as usize), huge_alignment.unwrap()] {
                    assert_eq!(
                        heap.allocate(layout, true),
                        Err(super::super::HeapError::OutOfMemory)
                    );
                }
                assert_eq!(heap.get_stats(), crate::GlobalStats::default());
            }
        }
    };
}

#[cfg(target_os = "linux")]
page_source_suite!(linux, crate::sys::pages::PLATFORM_PAGES);
#[cfg(target_os = "linux")]
page_source_suite!(linux_with_64_kib_pages, crate::sys::pages::linux::LinuxPages::<65536>);
page_source_suite!(portable, PortablePages);

/// The only test of this binary that uses the process-wide heap.
#[test]
fn random_programs_of_all_sizes_agree_with_the_shadow_through_global_pool() {
    for (seed, pool) in
        [(0, GlobalPool::new()), (1, GlobalPool::new()), (2, GlobalPool::over(System))]
    {
        global::reset_peak();
        let mut shadow = Shadow::new(&pool, seed);
        for _ in 0..1500 {
            assert!(shadow.run_step(1));
            shadow.assert_counted_by(global::stats());
        }
    }
}
