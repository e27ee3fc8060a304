//! Substitutes for the functions in `linux.rs`, which documents them.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

pub(crate) fn read_anonymous_bytes() -> Option<usize> {
    None
}

pub(crate) fn are_huge_pages_enabled() -> bool {
    false
}

/// No work is deferred to the purge thread on these targets, so it needs no early wake-up.
pub(crate) fn wait_on_word(_word: &AtomicU32, _expected: u32, timeout: Duration) {
    std::thread::sleep(timeout);
}

pub(crate) fn wake_waiter(_word: &AtomicU32) {}

pub(crate) fn trim_system_allocator() {}

pub(crate) fn set_thread_exit_handler(handler: fn()) -> bool {
    struct ExitHandler(Cell<fn()>);

    impl Drop for ExitHandler {
        fn drop(&mut self) {
            self.0.get()();
        }
    }

    std::thread_local!(static HANDLER: ExitHandler = const { ExitHandler(Cell::new(|| ())) });
    HANDLER.try_with(|stored| stored.0.set(handler)).is_ok()
}

pub(super) fn get_binary_size() -> Option<usize> {
    None
}

#[cfg(unix)]
pub(super) fn is_executable(_base_address: *mut core::ffi::c_void) -> bool {
    false
}
