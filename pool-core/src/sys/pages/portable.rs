//! Regions from the system allocator, for macOS, Windows and wasm. They are freed only whole.

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;
use std::alloc::System;

use super::{PageSource, get_pointer};
use crate::arena::GRANULE;

/// Windows and wasm commit memory that was never accessed, so regions have little spare space.
const MIN_REGION_BYTES: usize = 1 << 20;
const MAX_SHARED_REGION_BYTES: usize = 256 << 20;

pub(crate) struct PortablePages;

/// A high alignment would turn `calloc`, which gets untouched pages, into a `memset`. So a region
/// is aligned manually, and the byte before it stores the padding.
fn get_padded_layout(len: usize) -> Option<Layout> {
    Layout::from_size_align(len.checked_add(GRANULE)?, 1).ok()
}

fn map_exact(len: usize) -> Option<Range<usize>> {
    let len = len.checked_next_multiple_of(GRANULE)?;
    let layout = get_padded_layout(len)?;
    // SAFETY: the padding makes the size non-zero.
    let base = unsafe { System.alloc_zeroed(layout) };
    if base.is_null() {
        return None;
    }
    let padding = GRANULE - base.addr() % GRANULE;
    // SAFETY: `padding` is between 1 and `GRANULE`, so this byte is in the allocation.
    unsafe { base.add(padding - 1).write(padding as u8) };
    let start = base.expose_provenance() + padding;
    Some(start..start + len)
}

// SAFETY: each region is the aligned interior of its own zeroed allocation, and its padding
// separates it from the region below.
unsafe impl PageSource for PortablePages {
    const HUGE_PAGE_SIZE: Option<usize> = None;

    fn map_region(&self, len: usize, mapped_bytes: usize) -> Option<Range<usize>> {
        // The extra eighth lets a tensor that keeps growing reuse its earlier regions.
        let with_growth = len.saturating_add(len / 8);
        let shared_len = (mapped_bytes / 4).clamp(MIN_REGION_BYTES, MAX_SHARED_REGION_BYTES);
        map_exact(with_growth.max(shared_len)).or_else(|| map_exact(len))
    }

    unsafe fn unmap(&self, region: Range<usize>) {
        // SAFETY: `region` is a whole region, as `unmap` requires here. `map_exact` built this
        // layout from the same length, and wrote the padding before the region.
        unsafe {
            let layout = get_padded_layout(region.len()).unwrap_unchecked();
            let padding = usize::from(get_pointer(region.start - 1).read());
            System.dealloc(get_pointer(region.start - padding), layout);
        }
    }
}
