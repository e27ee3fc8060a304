//! Anonymous mappings, with transparent huge pages on request.

mod advice;
mod bitmap;
mod destinations;
mod mapping;
mod support;

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{MIN_PAGE_SIZE, PageSource, RemapOutcome, get_pointer};
use advice::AdviceMap;
use destinations::Destinations;
pub(crate) use mapping::get_page_size;
use mapping::{HUGE_PAGE_SIZE, advise, map_aligned, map_if};

static ADVICE: AdviceMap = AdviceMap::new();
static DESTINATIONS: Destinations = Destinations::new();

/// Tests raise `PAGE_SIZE_FLOOR` to emulate a kernel with larger base pages.
pub(crate) struct LinuxPages<const PAGE_SIZE_FLOOR: usize = MIN_PAGE_SIZE>;

/// Returns an address with unused space above it, or 0 in a small address space.
///
/// A region then grows in place and reserves no spare space, which `RLIMIT_AS`, `mlockall` and
/// `fork` would charge for. The kernel maps downwards from near the thread's storage, so the hints
/// lie far below that, and share its randomisation.
fn get_region_hint() -> usize {
    const SPACING: u64 = 32 << 30;
    const HINT_COUNT: usize = 128;
    // It guards no data, so Relaxed is enough.
    static NEXT_INDEX: AtomicUsize = AtomicUsize::new(0);
    let distance = (NEXT_INDEX.fetch_add(1, Relaxed) % HINT_COUNT + 16) as u64 * SPACING;
    // SAFETY: `pthread_self` has no preconditions.
    let reference = unsafe { libc::pthread_self() } as u64;
    round_down(reference.saturating_sub(distance) as usize, HUGE_PAGE_SIZE)
}

fn round_down(address: usize, step: usize) -> usize {
    address - address % step
}

impl<const PAGE_SIZE_FLOOR: usize> LinuxPages<PAGE_SIZE_FLOOR> {
    fn get_page_size() -> usize {
        mapping::get_page_size().max(PAGE_SIZE_FLOOR)
    }

    fn select_base_pages(&self, range: Range<usize>) -> Range<usize> {
        self.advise_huge_pages(range.clone(), false);
        range
    }
}

// SAFETY: a private anonymous mapping is zeroed and exclusive, and regions are whole huge pages.
// `support` has seen the effect of a purge and of a remap before either is reported.
unsafe impl<const PAGE_SIZE_FLOOR: usize> PageSource for LinuxPages<PAGE_SIZE_FLOOR> {
    const HUGE_PAGE_SIZE: Option<usize> = Some(HUGE_PAGE_SIZE);

    fn map_region(&self, len: usize, _mapped_bytes: usize) -> Option<Range<usize>> {
        let len = len.checked_next_multiple_of(HUGE_PAGE_SIZE)?;
        Some(self.select_base_pages(map_aligned(get_region_hint(), len, HUGE_PAGE_SIZE)?))
    }

    fn extend_region(&self, address: usize, len: usize) -> Option<Range<usize>> {
        let len = len.checked_next_multiple_of(HUGE_PAGE_SIZE)?;
        Some(self.select_base_pages(map_if(address, len, |start| start == address)?))
    }

    fn map_direct(&self, len: usize, align: usize) -> Option<Range<usize>> {
        let align = align.max(Self::get_page_size());
        let len = len.checked_next_multiple_of(align.min(HUGE_PAGE_SIZE))?;
        let mapping = map_aligned(0, len, align)?;
        // The advice would add half to the cost of a short mapping, which holds no huge page.
        Some(if len < HUGE_PAGE_SIZE { mapping } else { self.select_base_pages(mapping) })
    }

    unsafe fn resize_direct(&self, mapping: Range<usize>, len: usize) -> Option<Range<usize>> {
        let len = len.checked_next_multiple_of(Self::get_page_size())?;
        let address = get_pointer(mapping.start).cast();
        // Huge page advice would apply to the growth, or split the mapping so that `mremap` fails.
        if ADVICE.record(&mapping, false) {
            self.select_base_pages(mapping.clone());
        }
        // SAFETY: the caller owns `mapping`. On failure it is unchanged.
        let start = unsafe { libc::mremap(address, mapping.len(), len, libc::MREMAP_MAYMOVE) };
        (start != libc::MAP_FAILED).then(|| start.expose_provenance()..start.addr() + len)
    }

    unsafe fn unmap(&self, range: Range<usize>) {
        DESTINATIONS.remove_range(&range);
        ADVICE.record(&range, false);
        // SAFETY: `range` is whole pages of this source and is unused, as `unmap` requires.
        unsafe { mapping::unmap(range) };
    }

    unsafe fn purge(&self, dirty: Range<usize>, hole: Range<usize>) -> Range<usize> {
        // khugepaged would refill a partly purged huge page, and one write would refill a whole one.
        let end = dirty.end.next_multiple_of(HUGE_PAGE_SIZE);
        self.select_base_pages(round_down(dirty.start, HUGE_PAGE_SIZE)..end);
        let page_size = Self::get_page_size();
        let pages = round_down(dirty.start, page_size).max(hole.start.next_multiple_of(page_size))
            ..dirty.end.next_multiple_of(page_size).min(round_down(hole.end, page_size));
        let is_purged = !pages.is_empty()
            && support::PURGE.is_supported()
            // SAFETY: these whole pages are in `hole`, which is unused.
            && unsafe {
                advise(&pages, libc::MADV_DONTNEED) || advise(&pages, libc::MADV_DONTNEED_LOCKED)
            };
        if is_purged { pages } else { dirty.end..dirty.end }
    }

    fn advise_huge_pages(&self, pages: Range<usize>, is_enabled: bool) {
        // With larger base pages the kernel's huge page exceeds `HUGE_PAGE_SIZE`.
        let is_enabled = is_enabled && Self::get_page_size() == MIN_PAGE_SIZE;
        let advice = if is_enabled { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // SAFETY: neither advice changes contents. A kernel that refuses it has no huge pages.
        if ADVICE.allows(&pages, is_enabled) && unsafe { advise(&pages, advice) } {
            ADVICE.record(&pages, is_enabled);
        }
    }

    fn collapse_if_resident(&self, page: usize) -> bool {
        /// From Linux 6.1. The libc crate defines it only for glibc.
        const MADV_COLLAPSE: libc::c_int = 25;
        let pages = page..page + HUGE_PAGE_SIZE;
        // SAFETY: this advice changes no contents.
        let collapse = || unsafe { advise(&pages, MADV_COLLAPSE) };
        if Self::get_page_size() != MIN_PAGE_SIZE || self.measure_residency(pages.clone()) < 100 {
            return false;
        }
        // It succeeds if the page is huge already, and fails under the advice to use base pages.
        if collapse() {
            return false;
        }
        // On an older kernel, khugepaged acts on this advice later.
        self.advise_huge_pages(pages.clone(), true);
        collapse()
    }

    fn can_remap(&self, pages: Range<usize>) -> bool {
        // Some kernels unlock the whole source mapping. `MS_INVALIDATE` fails on locked memory.
        support::REMAP.is_supported()
            // SAFETY: on private anonymous memory this call has no effect.
            && unsafe {
                libc::msync(get_pointer(pages.start).cast(), pages.len(), libc::MS_INVALIDATE) == 0
            }
    }

    /// One call moves one page. Every boundary between the heap's mappings is a multiple of that, so
    /// no call spans two mappings, which kernels before 6.17 refuse after unmapping the destination.
    unsafe fn remap_page(&self, source: usize, destination: usize) -> RemapOutcome {
        if !DESTINATIONS.try_insert(destination) {
            return RemapOutcome::Refused;
        }
        // SAFETY: the caller owns both pages, as `remap_page` requires.
        if unsafe { mapping::remap(source, destination, HUGE_PAGE_SIZE) } {
            return RemapOutcome::Done;
        }
        // The kernel may have unmapped the destination before it failed, so a mapping there may be
        // another thread's. Disabling remaps limits such losses to a few pages.
        support::REMAP.disable();
        let restored = self.extend_region(destination, HUGE_PAGE_SIZE);
        restored.map_or(RemapOutcome::LostDestination, |_| RemapOutcome::Refused)
    }

    fn measure_residency(&self, range: Range<usize>) -> usize {
        const MAX_WINDOW_COUNT: usize = 8;
        const WINDOW_PAGES: usize = 128;
        let page_size = mapping::get_page_size();
        let pages = range.start / page_size..range.end.div_ceil(page_size);
        let window_count = pages.len().div_ceil(WINDOW_PAGES).min(MAX_WINDOW_COUNT);
        let window_len = pages.len().min(WINDOW_PAGES);
        // The windows are evenly spaced, and include both ends of the range.
        let spacing = (pages.len() - window_len) / (window_count.max(2) - 1);
        let resident_count: usize = (0..window_count)
            .map(|index| {
                let start = get_pointer((pages.start + index * spacing) * page_size).cast();
                let mut flags = [0; WINDOW_PAGES];
                // SAFETY: `flags` has a byte for each page, and the kernel validates the range.
                unsafe { libc::mincore(start, window_len * page_size, flags.as_mut_ptr()) };
                flags.iter().filter(|&flag| flag & 1 != 0).count()
            })
            .sum();
        100 * resident_count / (window_count * window_len).max(1)
    }

    unsafe fn is_zeroed(&self, range: Range<usize>) -> bool {
        static ZEROS: [u8; MIN_PAGE_SIZE] = [0; _];
        range.clone().step_by(ZEROS.len()).all(|start| {
            let len = ZEROS.len().min(range.end - start);
            // SAFETY: the caller owns `range`. The C library reads it, because to Rust some of its
            // bytes may be uninitialised; the kernel gave each of them a value.
            unsafe { libc::memcmp(get_pointer(start).cast(), ZEROS.as_ptr().cast(), len) == 0 }
        })
    }

    fn compare_word(&self, address: usize, expected: u32) -> bool {
        mapping::compare_word(address, expected)
    }
}
