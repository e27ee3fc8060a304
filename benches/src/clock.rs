//! A monotonic clock that stops while this process waits for its turn.
//!
//! mimalloc, jemalloc and the pool purge memory by age. If they saw the waits, they would purge what
//! an uninterrupted program reuses. So this binary replaces the C library's `clock_gettime`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> libc::c_int;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The total length of the waits, and the latest time that the clock may show.
static HIDDEN_NANOS: AtomicI64 = AtomicI64::new(0);
static MAX_NANOS: AtomicI64 = AtomicI64::new(i64::MAX);

fn find_libc_clock_gettime() -> ClockGettime {
    static FUNCTION: OnceLock<ClockGettime> = OnceLock::new();
    // SAFETY: the C library defines this symbol, with this signature.
    *FUNCTION.get_or_init(|| unsafe {
        std::mem::transmute::<*mut libc::c_void, ClockGettime>(libc::dlsym(
            libc::RTLD_NEXT,
            c"clock_gettime".as_ptr(),
        ))
    })
}

fn read_running_nanos() -> i64 {
    let mut time = libc::timespec::default();
    // SAFETY: the pointer is to a `timespec`.
    unsafe { find_libc_clock_gettime()(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec * NANOS_PER_SECOND + time.tv_nsec - HIDDEN_NANOS.load(SeqCst)
}

/// # Safety
///
/// `time` is valid for writes.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(
    clock: libc::clockid_t,
    time: *mut libc::timespec,
) -> libc::c_int {
    // SAFETY: `time` is valid for writes, as this function requires.
    unsafe {
        if ![libc::CLOCK_MONOTONIC, libc::CLOCK_MONOTONIC_COARSE].contains(&clock) {
            return find_libc_clock_gettime()(clock, time);
        }
        let nanos = MAX_NANOS.load(SeqCst).min(read_running_nanos());
        ((*time).tv_sec, (*time).tv_nsec) = (nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND);
    }
    0
}

/// Runs `wait` with the clock stopped.
pub fn run_with_clock_stopped<T>(wait: impl FnOnce() -> T) -> T {
    let start = read_running_nanos();
    MAX_NANOS.store(start, SeqCst);
    let result = wait();
    HIDDEN_NANOS.fetch_add(read_running_nanos() - start, SeqCst);
    MAX_NANOS.store(i64::MAX, SeqCst);
    result
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn the_standard_clock_stops_during_a_wait_and_then_continues() {
        let stopped_time = run_with_clock_stopped(|| {
            let time = Instant::now();
            std::thread::sleep(std::time::Duration::from_millis(2));
            assert_eq!(Instant::now(), time);
            time
        });
        std::thread::sleep(std::time::Duration::from_millis(2));
        assert!(Instant::now() > stopped_time);
    }
}
