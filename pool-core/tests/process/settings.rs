//! The effect of each setting.

use pool_core::{Settings, TensorPool, global};

use crate::isolation::{run_isolated, run_isolated_with};
use crate::{MIB, allocate_block};

fn try_allocate_block(bytes: usize) -> Option<Vec<u8>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(bytes).ok().map(|()| std::hint::black_box(vector))
}

#[test]
fn past_the_budget_an_allocation_fails_with_one_line() {
    let stderr = run_isolated("budget=10M", || {
        let mut live_block = allocate_block(6 * MIB);
        drop(TensorPool::shared().rent::<u8>(3 * MIB));
        assert_eq!(global::headroom(), Some(4 * MIB));
        assert!(try_allocate_block(4 * MIB).is_some(), "cached bytes do not count");
        assert!(
            try_allocate_block(5 * MIB).is_none() && live_block.try_reserve_exact(5 * MIB).is_err()
        );
        assert!(live_block.try_reserve_exact(4 * MIB).is_ok());
        assert_eq!((global::headroom(), global::stats().peak_busy_bytes), (Some(0), 10 * MIB));
    });
    if let Some(stderr) = stderr {
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(
            stderr.contains("5.0 MiB asked, 6.0 MiB busy")
                && stderr.contains("cached, 10.0 MiB allowed")
        );
    }
}

#[test]
fn the_variable_overrides_the_program_key_by_key() {
    run_isolated("cache=1M", || {
        global::configure(Settings {
            max_free_bytes: None,
            budget_bytes: Some(MIB),
            ..Settings::default()
        });
        assert_eq!(global::settings(), "cache=1M, budget=1M".parse().unwrap());
        global::configure(Settings::default());
        assert_eq!(global::headroom(), None);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn the_cache_stays_under_its_limit() {
    run_isolated("cache=5M", || {
        let mut blocks = Vec::from([MIB / 3, 20 * MIB, 3 * MIB, MIB, 9 * MIB].map(allocate_block));
        while blocks.pop().is_some() {
            assert!(global::stats().free_bytes <= 5 * MIB);
        }
    });
}

#[test]
#[cfg(target_os = "linux")]
fn huge_pages_are_requested_unless_disabled() {
    use procfs::process::{Process, VmFlags};
    if crate::isolation::skip_if_emulated("`MADV_HUGEPAGE` is ignored") {
        return;
    }
    run_isolated("", || {
        for huge_pages in [false, true] {
            global::trim();
            global::configure(Settings { huge_pages, ..Settings::default() });
            let tensor = allocate_block(8 * MIB);
            let maps = Process::myself().unwrap().smaps().unwrap();
            let map = maps
                .iter()
                .find(|map| (map.address.0..map.address.1).contains(&(tensor.as_ptr() as u64)));
            let is_supported = procfs::page_size() == 4096
                && std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
            assert_eq!(
                map.unwrap().extension.vm_flags.contains(VmFlags::HG),
                huge_pages && is_supported
            );
        }
    });
}

#[test]
fn poison_makes_stale_buffers_nan_and_leaves_zeroed_ones_zero() {
    run_isolated("poison", || {
        let pool = TensorPool::shared();
        pool.rent::<f32>(100_000).fill(1.0);
        assert!(pool.rent::<f32>(100_000).iter().all(|value| value.is_nan()));
        assert!(pool.rent_zeroed::<f32>(100_000).iter().all(|&value| value == 0.0));
        for len in [5000, 5000, MIB] {
            let mut uninitialized = std::hint::black_box(Vec::<f64>::with_capacity(len));
            // SAFETY: under `poison` the pool has written every byte.
            assert!(unsafe { uninitialized.as_ptr().add(len - 1).read_volatile() }.is_nan());
            uninitialized.resize(len, 1.0);
        }
    });
}

#[test]
fn poison_catches_a_write_after_free() {
    let output = run_isolated_with(&[("TENSOR_POOL", "poison")], || {
        let dangling = std::hint::black_box(allocate_block(4 * MIB).as_mut_ptr());
        // SAFETY: none. This is the fault under test, and the pool still has the memory mapped.
        unsafe { dangling.add(1000).write_volatile(0) };
        drop(allocate_block(4 * MIB));
    });
    if let Some(output) = output {
        assert!(
            !output.status.success()
                && String::from_utf8_lossy(&output.stderr).contains("write after free at 0x")
        );
    }
}

#[test]
#[cfg(unix)]
fn a_panic_near_the_budget_prints_its_backtrace() {
    let output =
        run_isolated_with(&[("TENSOR_POOL", "budget=64M"), ("RUST_BACKTRACE", "1")], || {
            // SAFETY: `alarm` has no preconditions. It turns a deadlock into a failure.
            unsafe { libc::alarm(60) };
            let _tensor = allocate_block(64 * MIB - 1024);
            panic!("expected panic");
        });
    if let Some(output) = output {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(101), "{stderr}");
        assert!(stderr.contains("stack backtrace") && stderr.contains("panic_fmt"), "{stderr}");
    }
}

#[test]
fn an_unwritable_report_directory_is_reported_at_start() {
    if let Some(stderr) = run_isolated("report=/nonexistent/run.json", || eprintln!("running")) {
        let before_test = stderr.split("running").next().unwrap();
        assert!(before_test.contains("cannot write the report to directory"), "{stderr}");
    }
}
