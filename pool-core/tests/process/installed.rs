//! `install!()` in a whole program.

use std::cell::RefCell;
use std::hint::black_box;
use std::mem::ManuallyDrop;
use std::sync::mpsc;
use std::thread;

use pool_core::GlobalStats;
use pool_core::global::{self, MIN_TENSOR_BYTES};

use crate::MIB;
use crate::isolation::run_isolated;

/// Runs `test` in its own process, and asserts that it leaks no block.
fn run_with_leak_check(test: impl FnOnce()) {
    run_isolated("", || {
        let get_busy = || (global::stats().busy_bytes, global::stats().busy_blocks);
        let before = get_busy();
        test();
        assert_eq!(get_busy(), before);
    });
}

#[test]
fn threads_free_each_others_blocks() {
    run_with_leak_check(|| {
        let (mut senders, receivers): (Vec<_>, Vec<_>) =
            (0..4).map(|_| mpsc::channel::<Vec<u8>>()).unzip();
        senders.rotate_left(1);
        thread::scope(|scope| {
            for (seed, (sender, receiver)) in senders.into_iter().zip(receivers).enumerate() {
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(seed as u64);
                    for _ in 0..500 {
                        let len = rng.usize(1..4 * MIB) >> rng.u32(..16);
                        sender.send(vec![len as u8; len]).unwrap();
                        let mut foreign = receiver.recv().unwrap();
                        let expected = vec![foreign.len() as u8; foreign.len()];
                        foreign.reserve_exact(rng.usize(..100));
                        assert!(foreign == expected);
                    }
                });
            }
        });
    });
}

#[test]
fn thread_local_destructors_may_allocate_and_free() {
    struct Churn(Vec<Vec<u8>>);
    impl Drop for Churn {
        fn drop(&mut self) {
            assert_eq!(self.0.clone(), self.0);
        }
    }
    thread_local!(static HELD: RefCell<Churn> = const { RefCell::new(Churn(Vec::new())) });

    run_with_leak_check(|| {
        for _ in 0..20 {
            // Created before the thread's first tensor, so it is dropped after the pool's own state.
            let hold = || {
                HELD.with_borrow_mut(|held| {
                    held.0.extend([24, 100_000, 2 * MIB].map(|len| vec![7; len]))
                })
            };
            thread::spawn(hold).join().unwrap();
        }
    });
}

#[test]
fn a_new_thread_reuses_the_memory_of_one_that_has_ended() {
    run_with_leak_check(|| {
        let before = global::stats().misses;
        for _ in 0..20 {
            thread::spawn(|| drop(black_box(vec![1_u8; 100_000]))).join().unwrap();
        }
        assert_eq!(global::stats().misses - before, 1);
    });
}

/// Sizes on both sides of every boundary between two routes.
fn iter_boundary_sizes() -> impl Iterator<Item = usize> {
    [24, 256, 4096, MIN_TENSOR_BYTES, MIB]
        .into_iter()
        .flat_map(|boundary| boundary - 16..boundary + 16)
}

/// Frees `vector` as a vector of `U`, then checks that the blocks made next do not overlap.
fn free_as<T, U>(vector: Vec<T>) {
    let bytes = vector.capacity() * size_of::<T>();
    let mut vector = ManuallyDrop::new(vector);
    // SAFETY: this breaks `GlobalAlloc`'s rules as the frameworks do. The pool supports that.
    drop(unsafe {
        Vec::from_raw_parts(vector.as_mut_ptr().cast::<U>(), 0, bytes / size_of::<U>())
    });
    let next = [1_u8, 2, 3].map(|byte| vec![byte; bytes]);
    assert!(next == [1, 2, 3].map(|byte| vec![byte; bytes]));
}

/// candle does this when it saves safetensors.
#[test]
fn a_block_may_be_freed_with_a_lower_alignment() {
    run_with_leak_check(|| {
        for bytes in iter_boundary_sizes() {
            free_as::<u16, u8>(vec![0; bytes / 2]);
            free_as::<f32, u8>(vec![0.0; bytes / 4]);
            free_as::<f64, u8>(vec![0.0; bytes / 8]);
        }
    });
}

/// burn does this when it packs quantised values.
#[test]
fn a_block_may_be_freed_with_a_higher_alignment_and_its_size_rounded_down() {
    run_with_leak_check(|| {
        iter_boundary_sizes().for_each(|bytes| free_as::<i8, u32>(vec![0; bytes]))
    });
}

#[test]
fn a_vector_grows_and_shrinks_in_place() {
    run_with_leak_check(|| {
        let mut vector = vec![1_u8; 2 * MIB];
        let (address, busy) = (vector.as_ptr(), global::stats().busy_bytes);
        for capacity in [2 * MIB + 1, 2 * MIB + 4096, 2 * MIB + MIB / 8] {
            vector.reserve_exact(capacity - vector.len());
            assert_eq!(
                (vector.as_ptr(), global::stats().busy_bytes),
                (address, busy + capacity - 2 * MIB)
            );
        }
        vector.shrink_to_fit();
        assert_eq!((vector.as_ptr(), global::stats().busy_bytes), (address, busy));
    });
}

#[test]
fn off_sends_everything_to_the_inner_allocator() {
    run_isolated("off", || {
        let _tensor = black_box(vec![1_u8; 4 * MIB]);
        assert_eq!((global::stats(), global::trim()), (GlobalStats::default(), 0));
    });
}

#[test]
fn a_bad_setting_gets_one_line_and_leaves_the_pool_on() {
    let stderr = run_isolated("of", || {
        let _tensor = black_box(vec![1_u8; MIB]);
        assert!(global::stats().busy_bytes >= MIB);
    });
    if let Some(stderr) = stderr {
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(stderr.contains("`of`") && stderr.contains("valid: off, cache"), "{stderr}");
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use procfs::process::Process;

    use super::*;
    use crate::get_status_bytes;
    use crate::isolation::{report_skip, skip_if_emulated};

    #[test]
    fn a_warm_loop_causes_no_page_faults() {
        if skip_if_emulated("the page faults include the emulator's") {
            return;
        }
        run_with_leak_check(|| {
            let count_faults = || Process::myself().unwrap().stat().unwrap().minflt;
            let step = || drop(black_box([50_000, 3 * MIB, 40 * MIB].map(|len| vec![1_u8; len])));
            // Two steps show that each size is dense.
            (0..2).for_each(|_| step());
            let before = count_faults();
            (0..50).for_each(|_| step());
            assert!(count_faults() - before < 50);
        });
    }

    #[test]
    fn trim_lowers_the_resident_size_around_live_blocks() {
        run_with_leak_check(|| {
            let [below, hole, above] =
                black_box([8 * MIB, 48 * MIB, 8 * MIB].map(|len| vec![1_u8; len]));
            drop(hole);
            let before = get_status_bytes(|status| status.vmrss);
            assert!(global::trim() >= 48 * MIB);
            assert!(get_status_bytes(|status| status.vmrss) < before - 46 * MIB);
            assert_eq!(global::stats().free_bytes, 0);
            assert!(below == vec![1; 8 * MIB] && above == below);
        });
    }

    #[test]
    fn fresh_zeroed_memory_is_left_untouched() {
        run_with_leak_check(|| {
            let before = get_status_bytes(|status| status.vmrss);
            let _zeros = black_box(vec![0_u8; 256 * MIB]);
            assert!(get_status_bytes(|status| status.vmrss) < before + 8 * MIB);
        });
    }

    /// candle adds each gradient to zeros of the same size.
    #[test]
    fn zeros_that_are_only_read_take_no_memory_and_those_that_are_written_are_reused() {
        if skip_if_emulated("`MADV_HUGEPAGE` is ignored") {
            return;
        }
        const BYTES: usize = 32 * MIB;
        #[inline(never)]
        fn write_zeros() -> Vec<u8> {
            let _deeper = black_box([0_u8; 1000]);
            let mut zeros = black_box(vec![0; BYTES]);
            zeros.fill(1);
            zeros
        }
        let read_setting =
            |name| std::fs::read_to_string(format!("{THP}/{name}")).unwrap_or_default();
        const THP: &str = "/sys/kernel/mm/transparent_hugepage";
        if read_setting("use_zero_page").trim() != "1"
            || read_setting("enabled").contains("[never]")
        {
            return report_skip("this kernel has no shared huge zero page");
        }
        run_with_leak_check(|| {
            let before = get_status_bytes(|status| status.vmrss);
            for step in 0..5 {
                let hits = global::stats().hits;
                let (product, zeros) = (write_zeros(), black_box(vec![0_u8; BYTES]));
                assert!(zeros.iter().step_by(4096).all(|&byte| byte == 0) && product[0] == 1);
                assert!(get_status_bytes(|status| status.vmrss) < before + BYTES + 12 * MIB);
                assert!(step < 3 || global::stats().hits > hits);
            }
        });
    }

    #[test]
    fn a_failed_mapping_releases_the_cache_and_then_fails_cleanly() {
        if skip_if_emulated("`RLIMIT_AS` is ignored") {
            return;
        }
        run_with_leak_check(|| {
            // Smaller blocks have a shard of their own, so only a full release can help.
            drop(black_box(vec![vec![1_u8; MIB / 2]; 400]));
            let limit = (get_status_bytes(|status| status.vmsize) + 16 * MIB) as libc::rlim_t;
            // SAFETY: the pointer is to a valid `rlimit`.
            let result = unsafe {
                libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: limit, rlim_max: limit })
            };
            assert_eq!(result, 0);

            let mut vector = vec![3_u8; 100 * MIB];
            assert_eq!(global::stats().free_bytes, 0);
            assert!(vector.try_reserve_exact(2048 * MIB).is_err());
            assert_eq!((vector.len(), vector[0], vector[100 * MIB - 1]), (100 * MIB, 3, 3));
        });
    }
}
