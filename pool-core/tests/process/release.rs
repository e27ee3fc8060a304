//! Cached memory is returned to the system without a request, and yields to other memory.

use std::hint::black_box;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use pool_core::{TensorPool, global};
use procfs::process::Process;

use crate::isolation::{run_isolated, skip_if_emulated};
use crate::{MIB, allocate_block, get_status_bytes, wait_until};

fn get_rss() -> usize {
    get_status_bytes(|status| status.vmrss)
}

fn get_peak_rss() -> usize {
    get_status_bytes(|status| status.vmhwm)
}

fn sleep_briefly() {
    sleep(Duration::from_millis(200));
}

fn has_purge_thread() -> bool {
    let mut tasks = Process::myself().unwrap().tasks().unwrap().flatten();
    tasks.any(|task| task.stat().is_ok_and(|stat| stat.comm == "tensor-pool"))
}

/// Leaves `block_count` written blocks of 8 MiB in the cache.
fn fill_cache(block_count: usize) {
    drop((0..block_count).map(|_| allocate_block(8 * MIB)).collect::<Vec<_>>());
    assert!(global::stats().free_bytes >= block_count * 8 * MIB);
}

/// As [`run_isolated`], for a test that the emulator's own memory would disturb.
fn run_natively(settings: &str, test: impl FnOnce()) {
    if !skip_if_emulated("the RSS includes the emulator's") {
        run_isolated(settings, test);
    }
}

#[test]
fn an_idle_program_returns_everything_and_then_has_no_thread() {
    run_natively("idle=200ms", || {
        let rss_before = get_rss();
        for _ in 0..2 {
            let allocate = || drop((allocate_block(96 * MIB), vec![allocate_block(100_000); 100]));
            thread::spawn(allocate).join().unwrap();
            TensorPool::shared().rent::<u8>(32 * MIB).fill(1);
            wait_until(|| global::stats().mapped_bytes == 0 && !has_purge_thread(), sleep_briefly);
            assert!(get_rss() < rss_before + 8 * MIB);
        }
    });
}

#[test]
fn a_long_computation_is_not_idle() {
    run_isolated("idle=2s", || {
        fill_cache(4);
        // Longer than the idle delay, and shorter than the decay of a busy program's cache.
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(2400) {}
        assert!(global::stats().free_bytes >= 32 * MIB);
    });
}

#[test]
fn a_busy_program_loses_its_unused_cache_and_keeps_its_working_set() {
    run_isolated("idle=500ms", || {
        fill_cache(16);
        wait_until(|| global::stats().free_bytes < 16 * MIB, || drop(allocate_block(8 * MIB)));
        assert!(global::stats().free_bytes >= 6 * MIB);
    });
}

#[test]
fn the_thread_can_be_disabled() {
    run_isolated("idle=0, release_thread=off", || {
        fill_cache(1);
        (0..3).for_each(|_| sleep_briefly());
        assert!(!has_purge_thread() && global::stats().free_bytes >= 8 * MIB);
    });
}

#[test]
fn the_cache_yields_to_small_objects() {
    run_natively("release_thread=off", || {
        let rss_before = get_rss();
        fill_cache(12);
        let _objects = black_box(vec![vec![1_u8; 1000]; 96 * 1024]);
        assert!(get_peak_rss() < rss_before + 120 * MIB);
    });
}

#[test]
fn the_cache_yields_to_a_c_library() {
    run_natively("idle=1h", || {
        fill_cache(12);
        // The thread's first reading of the RSS must precede the growth.
        let mut blocks = Vec::new_in(std::alloc::System);
        wait_until(
            || global::stats().free_bytes < 16 * MIB,
            || {
                sleep(Duration::from_millis(20));
                assert!(blocks.len() < 400 * MIB, "{}", global::stats());
                blocks.resize(blocks.len() + 8 * MIB, 1_u8);
            },
        );
    });
}

#[test]
fn zeroed_blocks_stay_sparse_until_their_size_proves_dense() {
    run_natively("", || {
        drop(allocate_block(64 * MIB));
        global::trim();
        let rss_before = get_rss();
        for _ in 0..3 {
            let mut cache = vec![0_u8; 64 * MIB];
            cache.chunks_mut(MIB).for_each(|head| head[..8192].fill(1));
            assert!(get_rss() < rss_before + 4 * MIB && black_box(cache)[MIB - 1] == 0);
        }
        let hit_count = global::stats().hits;
        (0..3).for_each(|_| black_box(vec![0_u8; 40 * MIB]).fill(1));
        assert!(global::stats().hits > hit_count);
    });
}

#[test]
fn a_growing_vector_is_never_resident_twice() {
    run_natively("", || {
        let rss_before = get_rss();
        let (mut vector, mut neighbours) = (allocate_block(8 * MIB), Vec::new());
        while vector.len() < 128 * MIB {
            neighbours.push(allocate_block(MIB));
            vector.reserve_exact(24 * MIB);
            vector.resize(vector.capacity(), 1);
        }
        assert!(get_peak_rss() < rss_before + 150 * MIB);
        assert!(vector.chunks(MIB).all(|chunk| chunk == neighbours[0]));
    });
}

#[test]
fn a_vector_that_grows_past_a_neighbour_is_remapped_and_not_copied() {
    run_natively("", || {
        let rss_before = get_rss();
        // Both size classes prove dense, so the next two blocks are adjacent in the large shard.
        drop([64 * MIB, 8 * MIB].map(allocate_block));
        global::trim();
        let [mut vector, _neighbour] = [64 * MIB, 8 * MIB].map(allocate_block);
        let address = vector.as_ptr();
        vector.reserve_exact(24 * MIB);
        assert_ne!(vector.as_ptr(), address);
        assert!(get_peak_rss() < rss_before + 96 * MIB);
        assert!(vector == allocate_block(64 * MIB));
    });
}
