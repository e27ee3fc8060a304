//! Targets without threads, such as wasm.

use core::time::Duration;
use std::io::Write;

pub(crate) fn write_stderr(bytes: &[u8]) {
    let _ = std::io::stderr().write_all(bytes);
}

pub(crate) fn spawn_thread(_entry: fn()) -> bool {
    false
}

pub(crate) fn get_cpu_time() -> Duration {
    Duration::ZERO
}
