//! Reports of processes that are killed, or whose allocations fail.

use std::fs::File;
use std::hint::black_box;
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::thread::{self, sleep};
use std::time::Duration;

use pool_core::{DeviceStats, ReportTo, global, span, step};
use serde_json::Value;

use crate::hosts::FORK_SKIP_REASON;
use crate::isolation::{
    report_skip, run_in_fork, run_isolated, run_isolated_with, skip_if_emulated,
};
use crate::{MIB, get_status_bytes, wait_until};

#[inline(never)]
fn load_weights() -> Vec<u8> {
    black_box(vec![1; 3 * MIB])
}

#[inline(never)]
fn leak_until_failure(block_bytes: usize) -> ! {
    loop {
        black_box(Vec::<u8>::with_capacity(block_bytes).leak());
    }
}

#[inline(never)]
fn try_allocate_batch(bytes: usize) -> bool {
    let mut batch = Vec::<u8>::new();
    black_box(&mut batch).try_reserve_exact(bytes).is_ok()
}

/// Returns the path that the child process was given.
fn get_report_path() -> PathBuf {
    let Some(ReportTo::File(path)) = global::settings().report else { panic!("no report file") };
    path
}

/// Returns `Value::Null` if there is no file yet. A partial file is a failure.
fn read_report(path: &Path) -> Value {
    File::open(path)
        .map_or(Value::Null, |file| serde_json::from_reader(BufReader::new(file)).unwrap())
}

fn poll_until(is_done: impl Fn() -> bool) {
    wait_until(is_done, || sleep(Duration::from_millis(5)));
}

fn set_soft_limit(resource: libc::c_int, bytes: usize) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both pointers are to a valid `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(resource as _, &mut limit), 0);
        limit.rlim_cur = limit.rlim_max.min(bytes as _);
        assert_eq!(libc::setrlimit(resource as _, &limit), 0);
    }
}

/// Runs `test` in a child that must end by `signal`, and returns its report and standard error.
fn run_until_signal(settings: &str, signal: i32, test: impl FnOnce()) -> Option<(Value, String)> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("run.json");
    let settings = format!("report={}, {settings}", path.display());
    let output = run_isolated_with(&[("TENSOR_POOL", &settings), ("RUST_BACKTRACE", "0")], || {
        std::fs::remove_dir(&directory).unwrap();
        set_soft_limit(libc::RLIMIT_CORE as _, 0);
        test();
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.signal(), Some(signal), "{stderr}");
    Some((read_report(&path), stderr))
}

/// Without the `call-stacks` feature, asserts that `text` does not name `function`.
#[track_caller]
fn assert_names_function(text: impl ToString, function: &str) {
    let text = text.to_string();
    assert_eq!(text.contains(function), cfg!(feature = "call-stacks"), "{function} in {text}");
}

/// Asserts that the summary precedes std's message, and that both reports name the call sites.
fn assert_failure_reported(report: &Value, stderr: &str, size: usize, cause: &str) {
    let failure = &report["failed_allocation"];
    assert!(failure["size"] == size && failure["cause"] == cause, "{failure}\n{stderr}");
    assert_names_function(&failure["call_site"], "leak_until_failure");
    assert_names_function(&report["call_sites"], "load_weights");
    let (summary, _) = stderr.split_once("memory allocation of").expect(stderr);
    assert_eq!(summary.matches(&format!("({})", cause.replace('_', " "))).count(), 1, "{stderr}");
    assert_names_function(summary, "3.0 MiB: process::crash_reports::load_weights");
}

#[test]
fn sigkill_leaves_a_recent_report_whose_writing_changed_no_statistic() {
    let Some((report, _)) = run_until_signal("", libc::SIGKILL, || {
        let (path, allocated_bytes) = (get_report_path(), global::stats().allocated_bytes);
        for number in 1..=2 {
            std::mem::forget(load_weights());
            step();
            poll_until(|| read_report(&path)["steps"] == number);
        }
        assert_eq!(global::stats().allocated_bytes, allocated_bytes + 6 * MIB as u64);
        // SAFETY: `raise` has no preconditions.
        unsafe { libc::raise(libc::SIGKILL) };
    }) else {
        return;
    };
    assert!(report["steps"] == 2 && report["busy_bytes"] == 6 * MIB, "{report}");
    assert!(report["failed_allocation"].is_null());
    assert_names_function(&report["call_sites"][0], "load_weights");
}

#[test]
fn an_unchanged_report_is_not_rewritten_and_device_callbacks_may_call_the_pool() {
    static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    let directory = tempfile::tempdir().unwrap();
    run_isolated(&format!("idle=never, report={}/run.json", directory.path().display()), || {
        global::register_device("gpu", || {
            global::configure(global::settings());
            CALL_COUNT.fetch_add(1, Relaxed);
            Some(DeviceStats::default())
        });
        let (path, _weights) = (get_report_path(), load_weights());
        poll_until(|| read_report(&path)["busy_bytes"] == 3 * MIB);
        // The open file keeps its inode number from being reused.
        let (first_file, call_count) = (File::open(&path).unwrap(), CALL_COUNT.load(Relaxed));
        poll_until(|| CALL_COUNT.load(Relaxed) >= call_count + 2);
        assert_eq!(path.metadata().unwrap().ino(), first_file.metadata().unwrap().ino());
    });
}

#[test]
fn an_exhausted_budget_is_reported_once_before_any_thread_aborts() {
    let Some((report, stderr)) = run_until_signal("budget=20M", libc::SIGABRT, || {
        let (_weights, barrier) = (load_weights(), Barrier::new(4));
        let run_layer = || {
            let _span = span("layer");
            barrier.wait();
            leak_until_failure(2 * MIB)
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run_layer))));
    }) else {
        return;
    };
    assert_failure_reported(&report, &stderr, 2 * MIB, "over_budget");
    assert!(report["busy_bytes"] == 19 * MIB && report["failed_allocation"]["span"] == "layer");
}

fn check_address_space_exhaustion(block_bytes: usize) {
    if skip_if_emulated("`RLIMIT_AS` is ignored") {
        return;
    }
    if std::env::current_exe().unwrap().metadata().unwrap().len() > 40 << 20 {
        return report_skip("this binary's symbols exceed the reserve; build without debug info");
    }
    let Some((report, stderr)) = run_until_signal("", libc::SIGABRT, || {
        // The first file shows that the report thread has started. The stacks below are new.
        let path = get_report_path();
        drop(crate::allocate_block(MIB));
        poll_until(|| path.exists());
        let _weights = load_weights();
        set_soft_limit(libc::RLIMIT_AS as _, get_status_bytes(|status| status.vmsize) + 8 * MIB);
        leak_until_failure(block_bytes)
    }) else {
        return;
    };
    assert_failure_reported(&report, &stderr, block_bytes, "out_of_memory");
}

#[test]
fn address_space_that_tensors_exhaust_is_reported() {
    check_address_space_exhaustion(MIB / 4);
}

#[test]
fn address_space_that_small_objects_exhaust_is_reported() {
    check_address_space_exhaustion(8 << 10);
}

#[test]
#[cfg(feature = "call-stacks")]
fn address_space_that_is_too_small_for_symbols_only_postpones_them() {
    if skip_if_emulated("`RLIMIT_AS` is ignored") {
        return;
    }
    run_isolated("watch", || {
        let _weights = load_weights();
        set_soft_limit(libc::RLIMIT_AS as _, get_status_bytes(|status| status.vmsize) + MIB);
        let report = global::report();
        set_soft_limit(libc::RLIMIT_AS as _, usize::MAX);
        assert!(report.to_string().contains("too little memory to load symbols"), "{report}");
        assert_eq!(report.stacks[0].counts.peak_bytes, 3 * MIB);
        assert_names_function(global::report(), "load_weights");
    });
}

#[test]
fn a_program_continues_after_a_failure_under_a_lock_that_a_device_needs() {
    static DEVICE_LOCK: Mutex<()> = Mutex::new(());
    let Some(stderr) = run_isolated("report, budget=4M, release_thread=off", || {
        global::register_device("gpu", || DEVICE_LOCK.lock().ok().map(|_| DeviceStats::default()));
        let (_weights, _guard) = (load_weights(), DEVICE_LOCK.lock());
        assert!(!try_allocate_batch(2 * MIB) && !try_allocate_batch(5 * MIB));
        assert!(try_allocate_batch(MIB));
        eprintln!("continuing");
    }) else {
        return;
    };
    let (at_failure, at_exit) = stderr.split_once("continuing").unwrap();
    for summary in [at_failure, at_exit] {
        assert_eq!(summary.matches("failed      2.0 MiB (over budget)").count(), 1, "{stderr}");
        assert_names_function(summary, "try_allocate_batch");
    }
    assert!(at_exit.contains("gpu") && !stderr.contains("5.0 MiB"), "{stderr}");
}

#[test]
fn new_spans_and_a_whole_report_need_no_headroom() {
    run_isolated("watch, budget=3M", || {
        let _weights = load_weights();
        (0..2000).for_each(|index| drop(span(format!("layer {index}"))));
        let report = global::report();
        assert!(report.failed_allocation.is_none() && report.stats == global::stats());
    });
}

#[test]
fn a_forked_child_writes_only_a_file_of_its_own() {
    if skip_if_emulated(FORK_SKIP_REASON) {
        return;
    }
    let stderr = run_isolated("budget=4M", || {
        let (directory, _weights) = (tempfile::tempdir().unwrap(), load_weights());
        for (name, is_written) in [("run.json", false), ("run-{pid}.json", true)] {
            let pattern = directory.path().join(name).display().to_string();
            let settings = format!("report={pattern}, release_thread=off");
            global::configure(settings.parse().unwrap());
            run_in_fork(|| {
                global::configure(global::settings());
                let path = pattern.replace("{pid}", &std::process::id().to_string());
                !try_allocate_batch(2 * MIB)
                    && read_report(path.as_ref())["failed_allocation"].is_object() == is_written
            });
        }
        global::configure(Default::default());
    });
    if let Some(stderr) = stderr {
        assert_eq!(stderr.matches("failed      2.0 MiB").count(), 2, "{stderr}");
    }
}

#[test]
fn replacing_a_report_keeps_its_link_and_permissions_and_leaves_no_other_file() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    let [path, link] = ["run.json", "latest.json"].map(|name| directory.path().join(name));
    let old_file = File::create(&path).unwrap();
    old_file.set_permissions(PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink(&path, &link).unwrap();
    global::report().write(&link).unwrap();
    assert!(link.is_symlink() && read_report(&path)["format_version"] == 1);
    assert_eq!(
        (old_file.metadata().unwrap().len(), path.metadata().unwrap().mode() & 0o777),
        (0, 0o600)
    );
    assert_eq!(directory.path().read_dir().unwrap().count(), 2);
}
