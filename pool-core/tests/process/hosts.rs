//! Processes that fork, load libraries, or have no huge pages.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use pool_core::{TensorPool, global};

use crate::isolation::{report_skip, run_in_fork, run_isolated, skip_if_emulated};
use crate::{MIB, allocate_block, wait_until};

fn acquire_every_lock(rng: &mut fastrand::Rng) -> bool {
    let _span = pool_core::span(["a", "b"][rng.usize(..2)]);
    let len = rng.usize(16 << 10..2 * MIB);
    let (zeros, mut lease) = (vec![0_u8; len], TensorPool::shared().rent::<u8>(len));
    lease[len - 1] = 1;
    pool_core::step();
    global::settings();
    std::hint::black_box(zeros)[len - 1] == 0 && allocate_block(len / 4)[0] == 1
}

#[test]
fn no_fork_hangs_under_load() {
    if skip_if_emulated(FORK_SKIP_REASON) {
        return;
    }
    run_isolated("watch", || {
        let is_finished = &AtomicBool::new(false);
        thread::scope(|scope| {
            for seed in 0..3 {
                let mut rng = fastrand::Rng::with_seed(seed);
                scope.spawn(move || {
                    while !is_finished.load(Relaxed) {
                        assert!(acquire_every_lock(&mut rng))
                    }
                });
            }
            scope.spawn(|| {
                while !is_finished.load(Relaxed) {
                    assert!(!global::report().to_json().is_empty());
                    sleep(Duration::from_millis(20));
                }
            });
            let forks = scope.spawn(|| {
                (0..200).for_each(|seed| {
                    run_in_fork(|| {
                        (acquire_every_lock(&mut fastrand::Rng::with_seed(seed)), global::trim()).0
                    })
                });
            });
            let result = forks.join();
            is_finished.store(true, Relaxed);
            result.unwrap();
        });
    });
}

#[test]
fn a_child_keeps_its_tensors_and_starts_its_own_purge_thread() {
    if skip_if_emulated(FORK_SKIP_REASON) {
        return;
    }
    run_isolated("idle=100ms", || {
        let kept = allocate_block(4 * MIB);
        drop(allocate_block(8 * MIB));
        run_in_fork(|| {
            drop(allocate_block(32 * MIB));
            wait_until(|| global::stats().free_bytes == 0, || sleep(Duration::from_millis(100)));
            kept == allocate_block(4 * MIB)
        });
    });
}

#[test]
fn pages_are_remapped_without_transparent_huge_pages() {
    if skip_if_emulated("`PR_SET_THP_DISABLE` and `MREMAP_DONTUNMAP` are unsupported") {
        return;
    }
    run_isolated("", || {
        // SAFETY: this call only sets a flag of the process.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) }, 0);
        let [hole, _live_block] = [16 * MIB, 8 * MIB].map(allocate_block);
        drop(hole);
        let larger = allocate_block(20 * MIB);
        assert!(global::stats().free_bytes < 4 * MIB && global::stats().moved_bytes >= 14 << 20);
        assert!(larger == allocate_block(20 * MIB));
    });
}

pub const FORK_SKIP_REASON: &str = "version 7.2 aborts when a forked child starts a thread";

/// `cargo test` builds the library, because it is an example of this crate.
#[test]
fn a_library_keeps_its_pool_after_dlclose() {
    // With `watch`, the library also captures its own call stacks, the first during `dlopen`.
    run_isolated("idle=100ms, watch", || {
        let executable = std::env::current_exe().unwrap();
        let mut candidates =
            executable.ancestors().map(|path| path.join("examples/libextension.so"));
        let Some(path) = candidates.find(|path| path.exists()) else {
            return report_skip(
                "run `cargo test` without a target selection, to build the library",
            );
        };
        let path = std::ffi::CString::new(path.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: the library is this crate's example, which exports the function with this signature.
        let call_library = move |mib: usize| unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            let allocate_and_free: extern "C" fn(usize) -> usize =
                std::mem::transmute(libc::dlsym(library, c"allocate_and_free".as_ptr()));
            let cached = allocate_and_free(mib * MIB);
            libc::dlclose(library);
            cached
        };
        assert!(
            thread::scope(|scope| scope.spawn(|| call_library(32)).join().unwrap()) >= 32 * MIB
        );
        sleep(Duration::from_millis(500));
        wait_until(|| call_library(0) == 0, || sleep(Duration::from_millis(200)));
    });
}
