//! Captures and symbolises call stacks. Without the `call-stacks` feature every stack is empty.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::string::String;
use std::vec::Vec;

/// A function, or an inlined call, at a code address.
pub(crate) struct RawSymbol {
    /// Demangled, without a hash.
    pub(crate) name: String,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
}

#[cfg(all(
    feature = "call-stacks",
    target_os = "linux",
    target_arch = "x86_64",
    target_pointer_width = "64"
))]
mod eh_frame;

/// Fills `buffer` with return addresses, innermost first. An allocator may call this.
#[inline]
pub(crate) fn capture_stack(buffer: &mut [usize]) -> &[usize] {
    let depth = cfg_select! {
        not(feature = "call-stacks") => 0,
        all(target_os = "linux", target_arch = "x86_64", target_pointer_width = "64") => eh_frame::unwind_stack(buffer),
        _ => unwind_with_system(buffer),
    };
    &buffer[..depth]
}

#[cfg(feature = "call-stacks")]
#[allow(dead_code, reason = "where `eh_frame` replaces it, only the tests call it")]
fn unwind_with_system(buffer: &mut [usize]) -> usize {
    let mut depth = 0;
    let add_frame = |frame: &backtrace::Frame| {
        buffer[depth] = frame.ip().addr();
        depth += 1;
        depth < buffer.len()
    };
    // The lock in `trace` may be held by a thread that loads symbols, or at a `fork`.
    #[cfg(unix)]
    // SAFETY: only Windows' dbghelp needs synchronisation. `_Unwind_Backtrace` is thread-safe.
    unsafe {
        backtrace::trace_unsynchronized(add_frame)
    };
    #[cfg(not(unix))]
    backtrace::trace(add_frame);
    depth
}

/// Returns the address space that [`resolve_addresses`] needs: it maps the binary and indexes it.
pub(crate) fn estimate_symbol_bytes() -> usize {
    // It guards no data, so Relaxed suffices.
    static ESTIMATE: AtomicUsize = AtomicUsize::new(0);
    if cfg!(feature = "call-stacks") && ESTIMATE.load(Relaxed) == 0 {
        let file_bytes = super::linux::get_binary_size().unwrap_or(0);
        ESTIMATE.store((file_bytes + file_bytes / 2).max(1 << 20), Relaxed);
    }
    ESTIMATE.load(Relaxed)
}

/// Returns the symbols at each return address, innermost first, or nothing if memory is low.
///
/// It loads the binary's symbol and line tables through the global allocator, and frees them again.
#[cfg(feature = "call-stacks")]
pub(crate) fn resolve_addresses(addresses: &[usize]) -> Vec<Vec<RawSymbol>> {
    if !super::address_space::is_available(estimate_symbol_bytes()) {
        return Vec::new();
    }
    let resolve_address = |&address| {
        let mut symbols = Vec::new();
        // The outermost address is in the C library, whose debug information may be large.
        #[cfg(all(target_os = "linux", target_arch = "x86_64", target_pointer_width = "64"))]
        if !eh_frame::is_in_binary(address) {
            return symbols;
        }
        backtrace::resolve(core::ptr::without_provenance_mut(address), |symbol| {
            symbols.extend(symbol.name().map(|name| RawSymbol {
                name: std::format!("{name:#}"),
                file: symbol.filename().map(|path| path.to_string_lossy().into()),
                line: symbol.lineno(),
            }));
        });
        symbols
    };
    let symbols = addresses.iter().map(resolve_address).collect();
    backtrace::clear_symbol_cache();
    symbols
}

#[cfg(not(feature = "call-stacks"))]
pub(crate) fn resolve_addresses(_addresses: &[usize]) -> Vec<Vec<RawSymbol>> {
    Vec::new()
}
