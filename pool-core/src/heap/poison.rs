//! The byte pattern that marks freed and uninitialised memory.

use core::ops::Range;

use crate::sys::pages::get_pointer;

/// Repeated, it is a NaN in every float type from `f16` to `f64`.
pub(crate) const POISON: u8 = 0xFF;

/// # Safety
///
/// The caller owns `range`.
#[inline]
pub(super) unsafe fn fill(range: Range<usize>, byte: u8) {
    if !range.is_empty() {
        // SAFETY: the caller owns `range`, so it is mapped and nothing else accesses it.
        unsafe { get_pointer(range.start).write_bytes(byte, range.len()) };
    }
}

/// Aborts unless a free range holds [`POISON`] if it is dirty, or zeros if it is clean.
///
/// # Safety
///
/// The caller owns `range`, and it was filled when it became dirty.
pub(super) unsafe fn check(range: Range<usize>, is_dirty: bool) {
    let expected = if is_dirty { POISON } else { 0 };
    // SAFETY: the caller owns `range`, and `fill` or the kernel initialised it.
    let bytes = unsafe { core::slice::from_raw_parts(get_pointer(range.start), range.len()) };
    // Comparing the bytes with themselves, shifted by one, is a single `memcmp`.
    if bytes.split_last().is_some_and(|(&last, rest)| last != expected || *rest != bytes[1..]) {
        let address = range.start + bytes.iter().take_while(|&&byte| byte == expected).count();
        crate::sys::print_warning(format_args!("write after free at {address:#x}"));
        std::process::abort();
    }
}
