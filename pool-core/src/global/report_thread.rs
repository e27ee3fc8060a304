//! The thread that keeps the report file current, and reports the first failed allocation.
//!
//! A failing thread cannot write the report itself: it is inside the allocator, and may hold any
//! lock. It waits for this thread, so that the report precedes the abort.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;
use std::alloc::System;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::string::String;
use std::time::Instant;
use std::vec::Vec;

use super::{HEAP, report_writer, reporting, uncounted};
use crate::observe::{self, FailureCause};
use crate::sys::{self, address_space};
use crate::{DeviceStats, GlobalStats, Settings};

const FIRST_WRITE_DELAY: Duration = Duration::from_secs(1);
/// It leaves a second for the write itself, within the documented 5 s.
const WRITE_INTERVAL: Duration = Duration::from_secs(4);
/// It bounds the delay of a failure's report on targets where `wake_waiter` does nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// It ends the wait if the report needs a lock that a failing thread holds.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(30);

/// glibc needs this much address space to create a thread's arena.
const THREAD_BYTES: usize = 128 << 20;

const STOPPED: u32 = 0;
const RUNNING: u32 = 1;
/// The system refused a thread. A failed allocation tries again.
const REFUSED: u32 = 2;

const NO_FAILURE: u32 = 0;
/// The failing thread is recording its call stack.
const RECORDING: u32 = 1;
const PENDING: u32 = 2;
const REPORTED: u32 = 3;

/// These three guard no data, so Relaxed suffices.
static THREAD_STATE: AtomicU32 = AtomicU32::new(STOPPED);
static HAS_TARGET: AtomicBool = AtomicBool::new(false);
/// The `release_thread` setting. If false, a thread runs only to report a failure.
static ALLOWS_THREADS: AtomicBool = AtomicBool::new(false);
/// `PENDING` publishes the recorded failure.
static FAILURE_STATE: AtomicU32 = AtomicU32::new(NO_FAILURE);

pub(super) fn configure(settings: &Settings) {
    HAS_TARGET.store(settings.report.is_some(), Relaxed);
    ALLOWS_THREADS.store(settings.release_thread, Relaxed);
}

#[inline]
fn is_persistent() -> bool {
    HAS_TARGET.load(Relaxed) && ALLOWS_THREADS.load(Relaxed)
}

#[cfg(unix)]
pub(super) fn reset_after_fork() {
    THREAD_STATE.store(STOPPED, Relaxed);
    FAILURE_STATE.store(NO_FAILURE, Relaxed);
}

#[inline]
pub(super) fn start_if_needed() {
    if is_persistent() && THREAD_STATE.load(Relaxed) == STOPPED {
        start_thread();
    }
}

/// Prints the leak warning from inside the allocator. Only another thread can add the call sites.
#[cold]
pub(super) fn submit_leak_warning() {
    let is_submitted = cfg!(feature = "call-stacks")
        && ALLOWS_THREADS.load(Relaxed)
        && address_space::is_available(THREAD_BYTES)
        && sys::spawn_thread(reporting::print_leak_warning);
    if !is_submitted {
        observe::print_leak_warning(false);
    }
}

/// Records the first failed allocation. Under `report`, returns when it has been reported.
#[cold]
pub(super) fn report_failure(size: usize, cause: FailureCause) {
    if !observe::is_recording() || uncounted::is_active() {
        return;
    }
    if FAILURE_STATE.compare_exchange(NO_FAILURE, RECORDING, Relaxed, Relaxed).is_ok() {
        address_space::release_reserve();
        observe::record_failure(size, cause);
        FAILURE_STATE.store(if HAS_TARGET.load(Relaxed) { PENDING } else { REPORTED }, Release);
        sys::wake_waiter(&FAILURE_STATE);
    }
    // Every failing thread waits, because any of them may abort the process.
    let start_time = Instant::now();
    while let state @ (RECORDING | PENDING) = FAILURE_STATE.load(Relaxed) {
        if state == PENDING && !start_thread() {
            return abandon_failure("the system refused a thread");
        }
        if start_time.elapsed() >= FAILURE_TIMEOUT {
            return abandon_failure("it timed out");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn abandon_failure(cause: &str) {
    if FAILURE_STATE.swap(REPORTED, Relaxed) != REPORTED {
        sys::print_warning(format_args!("the failed allocation has no report: {cause}"));
    }
}

/// Returns whether the thread is running.
#[cold]
fn start_thread() -> bool {
    let is_running = THREAD_STATE.swap(RUNNING, Relaxed) == RUNNING
        || sys::spawn_thread(|| uncounted::run_uncounted(run));
    if !is_running {
        THREAD_STATE.store(REFUSED, Relaxed);
    }
    is_running
}

fn run() {
    // glibc maps a thread's arena at its first `malloc`, which must precede the exhaustion.
    let mut first_block = Vec::<u8, _>::new_in(System);
    let _ = first_block.try_reserve(1);
    drop(core::hint::black_box(first_block));

    let (mut next_write_time, mut written_state) = (Instant::now() + FIRST_WRITE_DELAY, None);
    loop {
        let failure_state = FAILURE_STATE.load(Acquire);
        if failure_state == PENDING {
            let _ = catch_unwind(report_writer::write_failure_report);
            FAILURE_STATE.store(REPORTED, Relaxed);
            // The process is probably aborting, which would leave a temporary file behind.
            next_write_time = Instant::now() + WRITE_INTERVAL;
        } else if !is_persistent() {
            return THREAD_STATE.store(STOPPED, Relaxed);
        } else if let Some(delay) = next_write_time.checked_duration_since(Instant::now()) {
            sys::wait_on_word(&FAILURE_STATE, failure_state, delay.min(POLL_INTERVAL));
        } else {
            next_write_time = Instant::now() + WRITE_INTERVAL;
            // A device callback may panic.
            let _ = catch_unwind(AssertUnwindSafe(|| write_if_changed(&mut written_state)));
        }
    }
}

/// The statistics, the step number and the devices. Other parts of a report change only with them.
type ReportedState = (GlobalStats, u64, Vec<(String, DeviceStats)>);

fn write_if_changed(written_state: &mut Option<ReportedState>) {
    if !report_writer::can_write_periodically() {
        return;
    }
    let state = (HEAP.get_stats(), observe::get_step_number(), observe::devices());
    if written_state.as_ref() != Some(&state)
        && report_writer::write_periodic_report(state.2.clone())
    {
        *written_state = Some(state);
    }
}
