//! Every system call: pages, threads, the environment and memory pressure.

pub(crate) mod address_space;
pub(crate) mod call_stack;
#[cfg_attr(not(target_os = "linux"), path = "not_linux.rs")]
mod linux;
pub(crate) mod pages;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(unix, windows)), path = "other.rs")]
mod platform;
mod pressure;

use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::io::{Cursor, Write};

use crate::Settings;

pub(crate) use linux::*;
pub(crate) use platform::*;
pub(crate) use pressure::is_under_memory_pressure;

/// Prints one line on standard error. It does not allocate, so an allocator may call it.
pub(crate) fn print_warning(message: fmt::Arguments<'_>) {
    let mut line = [0; 1024];
    let mut cursor = Cursor::new(&mut line[..1023]);
    // A longer message is truncated.
    let _ = write!(cursor, "tensor pool: {message}");
    let len = cursor.position() as usize;
    line[len] = b'\n';
    write_stderr(&line[..=len]);
}

/// Calls `read` with the value of `TENSOR_POOL`, which `std::env` cannot read without allocating.
pub(crate) fn with_settings_variable<R>(read: impl FnOnce(&[u8]) -> R) -> R {
    #[cfg(any(unix, windows))]
    // SAFETY: `getenv` returns null or a C string that lasts until the environment is changed,
    // which no program may do while another thread reads it.
    unsafe {
        let value = libc::getenv(c"TENSOR_POOL".as_ptr());
        if !value.is_null() {
            return read(core::ffi::CStr::from_ptr(value).to_bytes());
        }
    }
    read(b"")
}

/// Returns the value of `TENSOR_POOL`. The first call prints a warning for each invalid setting.
pub(crate) fn read_settings_variable() -> std::vec::Vec<u8> {
    static IS_VALIDATED: AtomicBool = AtomicBool::new(false);
    let text = with_settings_variable(<[u8]>::to_vec);
    if !IS_VALIDATED.swap(true, Relaxed) {
        Settings::default().apply(&text, |error| print_warning(format_args!("ignoring {error}")));
    }
    text
}

/// Runs `handler` when the process exits normally.
pub(crate) fn register_exit_handler(_handler: extern "C" fn()) {
    #[cfg(any(unix, windows))]
    // SAFETY: `atexit` has no preconditions.
    let _ = unsafe { libc::atexit(_handler) };
}

/// Returns the error that creating a file in `directory` would fail with. Nothing is created.
pub(crate) fn check_directory_writable(directory: &std::path::Path) -> std::io::Result<()> {
    if !std::fs::metadata(directory)?.is_dir() {
        return Err(std::io::ErrorKind::NotADirectory.into());
    }
    #[cfg(unix)]
    {
        let path = std::ffi::CString::new(directory.as_os_str().as_encoded_bytes())?;
        // SAFETY: `path` is a NUL-terminated string that outlives the call.
        if unsafe { libc::access(path.as_ptr(), libc::W_OK | libc::X_OK) } != 0 {
            return Err(std::io::Error::last_os_error());
        }
    }
    Ok(())
}
