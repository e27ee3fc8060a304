//! Which page operations work here, tested by their effect on scratch pages.
//!
//! A return value is not enough. qemu-user reports success for `MREMAP_DONTUNMAP` and then treats
//! the source as unmapped, and its older versions ignore `MADV_DONTNEED`.

use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::mapping::{advise, compare_word, get_page_size, map_anonymous, remap, unmap};
use crate::sys::pages::get_pointer;

const UNTESTED: u8 = 0;
const SUPPORTED: u8 = 1;
const UNSUPPORTED: u8 = 2;

pub(super) static PURGE: Support = Support { state: AtomicU8::new(UNTESTED), test: test_purge };
pub(super) static REMAP: Support = Support { state: AtomicU8::new(UNTESTED), test: test_remap };

pub(super) struct Support {
    /// It guards no data, so Relaxed is enough. Concurrent first calls each run the test.
    state: AtomicU8,
    /// Gets two scratch pages and their size, and unmaps them.
    test: unsafe fn(usize, usize) -> bool,
}

impl Support {
    pub(super) fn is_supported(&self) -> bool {
        if self.state.load(Relaxed) == UNTESTED
            && let Some(scratch) = map_anonymous(0, 2 * get_page_size())
        {
            // SAFETY: the two pages were mapped just above.
            let is_supported = unsafe { (self.test)(scratch, get_page_size()) };
            self.state.fetch_max(if is_supported { SUPPORTED } else { UNSUPPORTED }, Relaxed);
        }
        self.state.load(Relaxed) == SUPPORTED
    }

    pub(super) fn disable(&self) {
        self.state.store(UNSUPPORTED, Relaxed);
    }
}

/// Whether `MADV_DONTNEED` clears a page, or else reports its failure.
///
/// # Safety
///
/// The caller owns `page`.
unsafe fn is_purge_truthful(page: usize, page_size: usize) -> bool {
    // SAFETY: the caller owns the page.
    unsafe {
        get_pointer(page).write_volatile(1);
        !advise(&(page..page + page_size), libc::MADV_DONTNEED)
            || get_pointer(page).read_volatile() == 0
    }
}

/// # Safety
///
/// The caller owns two pages at `scratch`, and does not use them again.
unsafe fn test_purge(scratch: usize, page_size: usize) -> bool {
    // SAFETY: the caller owns both pages.
    unsafe {
        let is_supported = is_purge_truthful(scratch, page_size);
        unmap(scratch..scratch + 2 * page_size);
        is_supported
    }
}

/// # Safety
///
/// As for [`test_purge`].
unsafe fn test_remap(source: usize, page_size: usize) -> bool {
    let destination = source + page_size;
    // SAFETY: the caller owns both pages. After a failed remap the destination may belong to
    // another mapping, and is left alone. The source is accessed only once the kernel has read it.
    unsafe {
        get_pointer(source).cast::<u32>().write_volatile(1);
        let is_moved = remap(source, destination, page_size);
        let is_supported = is_moved
            && compare_word(destination, 1)
            && compare_word(source, 0)
            && is_purge_truthful(source, page_size);
        unmap(source..if is_moved { destination + page_size } else { destination });
        is_supported
    }
}
