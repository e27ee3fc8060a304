//! Threads and clocks on Windows.

use core::ffi::c_void;
use core::ptr;
use core::time::Duration;
use std::io::Write;

use windows_sys::Win32::Foundation::{CloseHandle, FILETIME};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};
use windows_sys::Win32::System::Threading::{CreateThread, GetCurrentProcess, GetProcessTimes};

pub(crate) fn write_stderr(bytes: &[u8]) {
    let _ = std::io::stderr().write_all(bytes);
}

/// Starts a detached thread. Unlike `std::thread`, this never calls Rust's allocator.
pub(crate) fn spawn_thread(entry: fn()) -> bool {
    extern "system" fn start(entry: *mut c_void) -> u32 {
        // SAFETY: `spawn_thread` passed a `fn()`.
        let entry = unsafe { core::mem::transmute::<*mut c_void, fn()>(entry) };
        entry();
        0
    }

    pin_library();
    // SAFETY: the null pointers select defaults, and the handle is closed only if it is valid.
    unsafe {
        let thread =
            CreateThread(ptr::null(), 0, Some(start), entry as *const c_void, 0, ptr::null_mut());
        !thread.is_null() && CloseHandle(thread) != 0
    }
}

/// Prevents `FreeLibrary` from unloading this library while one of its threads runs.
fn pin_library() {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the name is an address within the module.
    unsafe { GetModuleHandleExW(flags, pin_library as *const u16, &mut ptr::null_mut()) };
}

/// Returns the CPU time of the whole process.
pub(crate) fn get_cpu_time() -> Duration {
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the handle is always valid, and each pointer is to a `FILETIME`.
    unsafe {
        GetProcessTimes(GetCurrentProcess(), &mut created, &mut exited, &mut kernel, &mut user)
    };
    let to_ticks =
        |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Duration::from_nanos(100 * (to_ticks(kernel) + to_ticks(user)))
}
