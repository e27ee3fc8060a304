//! A global allocator that checks that each block is freed once, with its original layout.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

pub struct CheckingAllocator;

/// Precedes each block. It is `None` once the block is freed.
type Header = Option<Layout>;

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATION_COUNT: Cell<u64> = const { Cell::new(0) };
    static MIN_FAILING_SIZE: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Returns the bytes that this thread has allocated, less those it has freed.
pub fn get_live_bytes() -> isize {
    LIVE_BYTES.get()
}

/// Returns the number of this thread's allocations.
pub fn get_allocation_count() -> u64 {
    ALLOCATION_COUNT.get()
}

/// Runs `operation` while this thread's allocations of `size` bytes or more fail.
pub fn run_with_failures<R>(size: usize, operation: impl FnOnce() -> R) -> R {
    MIN_FAILING_SIZE.set(size);
    let result = operation();
    MIN_FAILING_SIZE.set(usize::MAX);
    result
}

fn add_header(layout: Layout) -> Option<(Layout, usize)> {
    Layout::new::<Header>().extend(layout).ok()
}

// SAFETY: each block is the end of a `System` block that begins with its header.
unsafe impl GlobalAlloc for CheckingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some((outer, offset)) =
            add_header(layout).filter(|_| layout.size() < MIN_FAILING_SIZE.get())
        else {
            return std::ptr::null_mut();
        };
        // SAFETY: `outer` is not empty, and holds the header and then the block.
        unsafe {
            let start = System.alloc(outer);
            if start.is_null() {
                return start;
            }
            LIVE_BYTES.update(|bytes| bytes + layout.size() as isize);
            ALLOCATION_COUNT.update(|count| count + 1);
            start.cast::<Header>().write(Some(layout));
            // The pattern makes reads of uninitialised bytes fail the tests' comparisons.
            start.add(offset).write_bytes(0xAB, layout.size());
            start.add(offset)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.update(|bytes| bytes - layout.size() as isize);
        // SAFETY: a block that is freed with its original layout has its header at this offset.
        unsafe {
            let (outer, offset) = add_header(layout).unwrap_unchecked();
            if block.sub(offset).cast::<Header>().replace(None) != Some(layout) {
                std::process::abort();
            }
            System.dealloc(block.sub(offset), outer);
        }
    }
}
