//! Release under memory pressure, which a mock of `/proc/meminfo` simulates.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use pool_core::{PoolOptions, TensorPool, global};

use crate::isolation::{run_isolated, wait_until};
use crate::{MIB, allocate_block, get_status_bytes};

static MOCK_MEMINFO_PATH: OnceLock<CString> = OnceLock::new();

/// Overrides glibc's function in this test binary, to redirect `/proc/meminfo`.
///
/// # Safety
///
/// `path` is a NUL-terminated string.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: `path` is NUL-terminated, as this function requires, and so is the mock's path.
    unsafe {
        let mock_path =
            MOCK_MEMINFO_PATH.get().filter(|_| CStr::from_ptr(path) == c"/proc/meminfo");
        libc::openat64(libc::AT_FDCWD, mock_path.map_or(path, |path| path.as_ptr()), flags, mode)
    }
}

#[test]
fn memory_pressure_releases_the_cache_and_only_the_weak_pools() {
    run_isolated("idle=never", || {
        let meminfo = tempfile::NamedTempFile::new().unwrap();
        let set_available_percent = |percent: u32| {
            std::fs::write(&meminfo, format!("MemTotal: 100 kB\nMemAvailable: {percent} kB\n"))
                .unwrap()
        };
        let sleep = || std::thread::sleep(std::time::Duration::from_millis(500));
        set_available_percent(50);
        MOCK_MEMINFO_PATH.set(CString::new(meminfo.path().to_str().unwrap()).unwrap()).unwrap();

        let [weak, strong] = [true, false].map(|is_weak| {
            let pool =
                TensorPool::with_options(PoolOptions::default().with_weak_references(is_weak));
            pool.warm_up::<u32>(&[4 * MIB]).unwrap();
            pool
        });
        drop(allocate_block(32 * MIB));
        sleep();
        assert!(weak.stats().free_bytes == 16 * MIB && global::stats().free_bytes >= 32 * MIB);

        let rss_before = get_status_bytes(|status| status.vmrss);
        set_available_percent(5);
        wait_until(|| get_status_bytes(|status| status.vmrss) < rss_before - 40 * MIB, sleep);
        assert_eq!((weak.stats().free_bytes, strong.stats().free_bytes), (0, 16 * MIB));
    });
}
