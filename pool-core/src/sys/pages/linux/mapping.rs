//! Wrappers of the system calls that map and release anonymous memory.

use core::ops::Range;

use crate::sys::pages::get_pointer;

/// The huge page of x86-64, and of Arm with 4 KiB pages. A multiple of every base page size.
pub(super) const HUGE_PAGE_SIZE: usize = 2 << 20;

pub(crate) fn get_page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps zeroed private memory: at `hint` if that range is free, and otherwise anywhere.
pub(super) fn map_anonymous(hint: usize, len: usize) -> Option<usize> {
    // Without `MAP_NORESERVE` the kernel refuses an impossible size now, as it does for `malloc`.
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: without `MAP_FIXED` no existing mapping is replaced.
    let start = unsafe { libc::mmap(get_pointer(hint).cast(), len, access, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

/// Maps `len` bytes, which are whole pages, if the kernel's address satisfies `is_acceptable`.
pub(super) fn map_if(
    hint: usize,
    len: usize,
    is_acceptable: impl FnOnce(usize) -> bool,
) -> Option<Range<usize>> {
    let start = map_anonymous(hint, len)?;
    if is_acceptable(start) {
        return Some(start..start + len);
    }
    // SAFETY: the range was mapped just above, and has not been handed out.
    unsafe { unmap(start..start + len) };
    None
}

/// Maps `len` bytes, which are whole pages, at a multiple of `align`, which is at least a page.
pub(super) fn map_aligned(hint: usize, len: usize, align: usize) -> Option<Range<usize>> {
    map_if(hint, len, |start| start.is_multiple_of(align)).or_else(|| {
        let padded_len = len.checked_add(align - get_page_size())?;
        let padded = map_anonymous(0, padded_len)?;
        let start = padded.next_multiple_of(align);
        // SAFETY: the padding is whole pages of the new mapping, outside the returned range.
        unsafe {
            unmap(padded..start);
            unmap(start + len..padded + padded_len);
        }
        Some(start..start + len)
    })
}

/// # Safety
///
/// The caller owns `pages`, and does not use them again.
pub(super) unsafe fn unmap(pages: Range<usize>) {
    if !pages.is_empty() {
        // SAFETY: the caller owns `pages`, and does not use them again.
        unsafe { libc::munmap(get_pointer(pages.start).cast(), pages.len()) };
    }
}

/// Returns whether the kernel accepted `advice`.
///
/// # Safety
///
/// If `advice` changes contents, the caller owns `pages` and does not need theirs.
pub(super) unsafe fn advise(pages: &Range<usize>, advice: libc::c_int) -> bool {
    // SAFETY: the caller owns any contents that `advice` discards.
    unsafe { libc::madvise(get_pointer(pages.start).cast(), pages.len(), advice) == 0 }
}

/// Moves pages to `destination`. The source stays mapped, so no other `mmap` can land in it.
///
/// # Safety
///
/// Both ranges are whole pages that the caller owns.
pub(super) unsafe fn remap(source: usize, destination: usize, len: usize) -> bool {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    let (source, destination) = (get_pointer(source).cast(), get_pointer(destination));
    // SAFETY: the caller owns both ranges.
    unsafe { libc::mremap(source, len, len, flags, destination) != libc::MAP_FAILED }
}

/// Whether the word at `address` is readable and equals `expected`.
///
/// The kernel does the read, so a concurrent write or `munmap` is no data race and no fault. The
/// call wakes and requeues zero waiters, so it has no other effect.
pub(super) fn compare_word(address: usize, expected: u32) -> bool {
    let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel validates the address, and writes nothing.
    unsafe {
        libc::syscall(libc::SYS_futex, address, operation, 0, 0_usize, address, expected) == 0
    }
}
