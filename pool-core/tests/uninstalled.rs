//! `TensorPool::shared()` in a program whose global allocator is not `GlobalPool`.

#![cfg(all(feature = "std", target_os = "linux"))]

#[allow(dead_code, reason = "the `process` tests use the rest")]
#[path = "process/isolation.rs"]
mod isolation;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use pool_core::{GlobalPool, TensorPool};

use isolation::{run_in_fork, run_isolated, wait_until};

const MIB: usize = 1 << 20;

/// Sleeps in one chosen allocation of a thread.
struct PausingAllocator;

thread_local!(static ALLOCATIONS_UNTIL_PAUSE: Cell<usize> = const { Cell::new(0) });
static HAS_PAUSED: AtomicBool = AtomicBool::new(false);

// SAFETY: every call is forwarded to `System`.
unsafe impl GlobalAlloc for PausingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if ALLOCATIONS_UNTIL_PAUSE.replace(ALLOCATIONS_UNTIL_PAUSE.get().saturating_sub(1)) == 1 {
            HAS_PAUSED.store(true, SeqCst);
            sleep_briefly();
        }
        // SAFETY: `layout` has a non-zero size, as `alloc` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `dealloc` requires a live block with this layout, which came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: PausingAllocator = PausingAllocator;

fn sleep_briefly() {
    thread::sleep(Duration::from_millis(100));
}

#[test]
fn a_fork_during_initialization_does_not_hang_the_child() {
    run_isolated("", || {
        for allocation_number in 1..=4 {
            // Each forked process starts with the shared pool uninitialised.
            run_in_fork(|| {
                let initializer = thread::spawn(move || {
                    ALLOCATIONS_UNTIL_PAUSE.set(allocation_number);
                    TensorPool::shared();
                });
                wait_until(|| HAS_PAUSED.load(SeqCst), thread::yield_now);
                run_in_fork(|| TensorPool::shared().rent::<u8>(1).len() == 1);
                initializer.join().is_ok()
            });
        }
    });
}

#[test]
fn tensor_sized_buffers_are_cached_until_the_process_is_idle() {
    run_isolated("idle=1s", || {
        // This initialises `GlobalPool` without making it the global allocator.
        drop(Vec::<u8, _>::with_capacity_in(MIB, GlobalPool::new()));
        let pool = TensorPool::shared();
        for _ in 0..2 {
            drop(pool.rent::<u8>(8 * MIB));
            assert_eq!(pool.stats().free_bytes, 8 * MIB);
            wait_until(|| pool.stats().free_bytes == 0, sleep_briefly);
        }
    });
}

#[test]
fn an_active_process_frees_unused_buffers_and_keeps_its_working_set() {
    run_isolated("idle=300ms", || {
        let pool = TensorPool::shared();
        drop(pool.rent::<u8>(16 * MIB));
        wait_until(|| pool.stats().free_bytes < 16 * MIB, || drop(pool.rent::<u8>(2 * MIB)));
        assert_eq!((pool.stats().free_bytes, pool.stats().misses), (2 * MIB, 2));
    });
}

#[test]
fn the_settings_apply_without_a_global_pool() {
    let stderr = run_isolated("poison, idle=0, release_thread=off, fast", || {
        let pool = TensorPool::shared();
        pool.rent::<f32>(MIB).fill(1.0);
        (0..5).for_each(|_| sleep_briefly());
        assert!(pool.rent::<f32>(MIB).iter().all(|value| value.is_nan()));
        assert_eq!(pool.stats().hits, 1);
        assert!(pool_core::global::settings().poison);
    });
    assert!(stderr.is_none_or(|stderr| stderr.matches("`fast`").count() == 1));
}

#[test]
fn off_disables_the_shared_pool() {
    run_isolated("off", || assert!(!TensorPool::shared().options().enabled));
}
