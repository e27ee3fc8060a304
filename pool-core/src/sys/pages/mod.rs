//! The source of the heap's regions: the only module that maps memory.

#[cfg(target_os = "linux")]
pub(crate) mod linux;
#[cfg(any(test, not(target_os = "linux")))]
pub(crate) mod portable;

use core::ops::Range;
use core::ptr;

#[cfg(target_os = "linux")]
pub(crate) use linux::LinuxPages as PlatformPages;
#[cfg(not(target_os = "linux"))]
pub(crate) use portable::PortablePages as PlatformPages;

pub(crate) const PLATFORM_PAGES: PlatformPages = PlatformPages {};

/// The smallest base page of any supported kernel.
pub(crate) const MIN_PAGE_SIZE: usize = 4 << 10;

/// A region is identified by its address range. [`get_pointer`] converts an address to a pointer.
///
/// The provided methods are for a source without [`Self::HUGE_PAGE_SIZE`].
///
/// # Safety
///
/// A range from `map_region`, `map_direct` or `resize_direct` must be at least as long as
/// requested, start and end on multiples of [`GRANULE`](crate::arena::GRANULE), have its provenance
/// exposed, read as zeros where it is new, and belong to the caller until `unmap`. Regions must be
/// aligned to `HUGE_PAGE_SIZE`, and may be adjacent only if there is one. `purge`, `remap_page` and
/// `is_zeroed` must have the effect that their results state.
pub(crate) unsafe trait PageSource {
    /// The unit in which memory is mapped and remapped. `None` if the source only allocates and
    /// frees whole regions, and cannot tell which pages are used.
    const HUGE_PAGE_SIZE: Option<usize>;

    /// Maps at least `len` bytes, on base pages, for an arena that already has `mapped_bytes`.
    fn map_region(&self, len: usize, mapped_bytes: usize) -> Option<Range<usize>>;

    /// As `map_region`, but only at `address`, which is the end of a region.
    fn extend_region(&self, _address: usize, _len: usize) -> Option<Range<usize>> {
        None
    }

    /// Maps memory for one block, on base pages.
    fn map_direct(&self, _len: usize, _align: usize) -> Option<Range<usize>> {
        None
    }

    /// Resizes a mapping without copying it. The result is aligned only to a base page.
    ///
    /// # Safety
    ///
    /// `mapping` came from `map_direct` or this method, and the caller owns it.
    unsafe fn resize_direct(&self, _mapping: Range<usize>, _len: usize) -> Option<Range<usize>> {
        None
    }

    /// # Safety
    ///
    /// `range` is a whole mapping of this source, or whole huge pages of its regions, and is unused.
    unsafe fn unmap(&self, range: Range<usize>);

    /// Releases the base pages of `hole` that overlap `dirty`, and returns their range, which then
    /// reads as zeros. It is empty if the kernel refuses.
    ///
    /// # Safety
    ///
    /// `hole` contains `dirty`, is in one region of this source, and is unused.
    unsafe fn purge(&self, dirty: Range<usize>, _hole: Range<usize>) -> Range<usize> {
        dirty.end..dirty.end
    }

    /// Selects huge or base pages for future faults in `pages`. It changes no contents.
    fn advise_huge_pages(&self, _pages: Range<usize>, _is_enabled: bool) {}

    /// Moves the aligned huge page at `page` to a real one if all its base pages are resident, and
    /// returns whether it did. It changes no contents, and the page may be in use or unmapped.
    fn collapse_if_resident(&self, _page: usize) -> bool {
        false
    }

    /// Whether `remap_page` may be tried with these pages as its sources.
    fn can_remap(&self, _pages: Range<usize>) -> bool {
        false
    }

    /// Replaces the huge page at `destination` with the memory of the one at `source`.
    ///
    /// # Safety
    ///
    /// Both are different, aligned huge pages in regions of this source, the caller owns them, and
    /// `can_remap` accepted `source`.
    unsafe fn remap_page(&self, _source: usize, _destination: usize) -> RemapOutcome {
        RemapOutcome::Refused
    }

    /// Estimates the percentage of pages in `range` that were accessed. The range may be unmapped.
    fn measure_residency(&self, _range: Range<usize>) -> usize {
        100
    }

    /// Whether every byte of `range` is known to be zero.
    ///
    /// # Safety
    ///
    /// The caller owns `range`.
    unsafe fn is_zeroed(&self, _range: Range<usize>) -> bool {
        false
    }

    /// Whether the aligned word at `address` is readable and equals `expected`. Another thread may
    /// be writing or unmapping it.
    fn compare_word(&self, _address: usize, _expected: u32) -> bool {
        false
    }
}

/// The result of [`PageSource::remap_page`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) enum RemapOutcome {
    /// The source now reads as zeros.
    Done,
    /// Nothing has changed, except that the destination may now read as zeros.
    Refused,
    /// The source is unchanged. The destination may belong to another mapping now, and must never
    /// be accessed.
    LostDestination,
}

#[inline]
pub(crate) fn get_pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}
