//! `install!(over = ...)`, beside a second pool with another inner allocator.

#![cfg(feature = "std")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use pool_core::GlobalPool;
use pool_core::global::MIN_TENSOR_BYTES;

struct CountingAllocator;

thread_local!(static LIVE_BYTES: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call is forwarded to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: `layout` has a non-zero size, as `alloc` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_sub(layout.size()));
        // SAFETY: `dealloc` requires a live block with this layout, which came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

pool_core::install!(over = CountingAllocator);

#[test]
fn the_inner_allocator_gets_exactly_the_small_blocks() {
    let before = LIVE_BYTES.get();
    let get_inner_bytes = || LIVE_BYTES.get().wrapping_sub(before);
    let mut vector = black_box(vec![1_u8; MIN_TENSOR_BYTES - 1]);
    assert_eq!(get_inner_bytes(), MIN_TENSOR_BYTES - 1);
    vector.reserve_exact(1);
    assert_eq!(get_inner_bytes(), 0);
    vector.truncate(10);
    vector.shrink_to_fit();
    assert_eq!((get_inner_bytes(), &vector[..]), (10, &[1; 10][..]));
    drop(vector);
    assert_eq!(get_inner_bytes(), 0);
}

#[test]
fn a_block_cached_by_another_pool_is_not_reused() {
    let (other, layout) = (GlobalPool::new(), Layout::new::<[u8; 48]>());
    // SAFETY: the block is freed once, with its layout, and only its address is kept.
    let cached = unsafe {
        let block = other.alloc(layout);
        other.dealloc(block, layout);
        block.addr()
    };
    let own = black_box(Box::new([0_u8; 48]));
    assert_ne!(own.as_ptr().addr(), cached);
}
