//! Unused address space, so that a report can be written after `RLIMIT_AS` is exhausted.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The start of the reserve, or 0. It publishes `RESERVE_BYTES`, which is set once.
static RESERVE_ADDRESS: AtomicUsize = AtomicUsize::new(0);
static RESERVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Maps `bytes` that are never accessed. Only the first call has an effect.
pub(crate) fn acquire_reserve(bytes: usize) {
    if RESERVE_BYTES.compare_exchange(0, bytes, Relaxed, Relaxed).is_ok() {
        RESERVE_ADDRESS.store(map_unused(bytes).unwrap_or(0), Release);
    }
}

pub(crate) fn release_reserve() {
    let address = RESERVE_ADDRESS.swap(0, Acquire);
    if address != 0 {
        // SAFETY: `acquire_reserve` mapped this range, and the swap gives it to one caller.
        unsafe { unmap(address, RESERVE_BYTES.load(Relaxed)) };
    }
}

/// Whether the process can map `bytes` more.
pub(crate) fn is_available(bytes: usize) -> bool {
    // SAFETY: the range was just mapped, and has no other owner.
    map_unused(bytes).map(|address| unsafe { unmap(address, bytes) }).is_some()
}

/// The mapping is writable, so that it also counts against `RLIMIT_DATA` and the commit limit.
#[cfg(target_os = "linux")]
fn map_unused(bytes: usize) -> Option<usize> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without `MAP_FIXED`, a new mapping replaces no other.
    let start = unsafe { libc::mmap(core::ptr::null_mut(), bytes, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start.addr())
}

/// Other systems are assumed to have no limit, so nothing is mapped.
#[cfg(not(target_os = "linux"))]
fn map_unused(_bytes: usize) -> Option<usize> {
    Some(0)
}

/// # Safety
///
/// `map_unused(_bytes)` returned `_address`, and the caller owns that mapping.
unsafe fn unmap(_address: usize, _bytes: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: the caller owns the mapping, and nothing refers to its contents.
    let _ = unsafe { libc::munmap(core::ptr::without_provenance_mut(_address), _bytes) };
}
