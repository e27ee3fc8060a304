//! The thread that purges cached memory in the background. It exits when the program is idle.

use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use core::time::Duration;
use std::time::Instant;

use super::HEAP;
use super::collapser::Collapser;
use super::rss_limit::{RssLimit, is_heap_large};
use crate::{GlobalStats, Settings, pool, sys};

/// How often the thread checks for idleness, memory pressure and decay.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// This many cached bytes in one shard start the thread, and so many make it watch the RSS.
const START_BYTES: usize = 512 << 10;
const WATCH_BYTES: usize = 6 << 20;

const STOPPED: u32 = 0;
const RUNNING: u32 = 1;
/// Running, with a request that it has not yet seen.
const NOTIFIED: u32 = 2;
/// The system refused a thread. The next `configure` or `fork` tries again.
const FAILED: u32 = 3;

/// Relaxed is enough. The thread resets these two before it locks each shard to trim it, and a free
/// loads them after it has held that lock: either the trim sees the block, or the free sees the reset.
static STATE: AtomicU32 = AtomicU32::new(STOPPED);
/// A free that leaves at least this many cached bytes in its shard notifies the thread.
static NOTIFY_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static IDLE_MILLIS: AtomicU64 = AtomicU64::new(0);

pub(super) fn configure(settings: &Settings) {
    IDLE_MILLIS.store(settings.idle_delay.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
    IS_ENABLED.store(settings.release_thread, Relaxed);
    let _ = STATE.compare_exchange(FAILED, STOPPED, Relaxed, Relaxed);
    NOTIFY_BYTES.store(START_BYTES, Relaxed);
    start_if_needed(HEAP.get_free_bytes());
}

/// Records that there is no purge thread: it has finished, or this is a forked child.
pub(super) fn reset() {
    STATE.store(STOPPED, Relaxed);
    NOTIFY_BYTES.store(START_BYTES, Relaxed);
}

/// Starts or wakes the thread if `free_bytes` call for it. No lock of the heap may be held.
#[inline]
pub(super) fn start_if_needed(free_bytes: usize) {
    if free_bytes >= NOTIFY_BYTES.load(Relaxed) {
        notify_of_free(free_bytes);
    }
}

/// Hands the heap's deferred work to the thread, or does it here if there can be none.
#[inline]
pub(super) fn submit_deferred_work() {
    if HEAP.has_deferred_work() && !notify() {
        run_deferred_work();
    }
}

#[cold]
fn notify_of_free(free_bytes: usize) {
    // `usize::MAX` stands for an unknown size, which needs a thread but does not wake one.
    if free_bytes != usize::MAX || STATE.load(Relaxed) == STOPPED {
        NOTIFY_BYTES.store(usize::MAX, Relaxed);
        notify();
    }
}

/// Starts or wakes the thread, and returns whether there is one.
#[cold]
fn notify() -> bool {
    if !IS_ENABLED.load(Relaxed) {
        return false;
    }
    let set_notified = |state| matches!(state, STOPPED | RUNNING).then_some(NOTIFIED);
    match STATE.try_update(Relaxed, Relaxed, set_notified) {
        Ok(STOPPED) if !sys::spawn_thread(run) => STATE.store(FAILED, Relaxed),
        Ok(RUNNING) => sys::wake_waiter(&STATE),
        _ => {}
    }
    STATE.load(Relaxed) != FAILED
}

fn run_deferred_work() {
    let work = HEAP.take_deferred_work();
    HEAP.purge(work.purge_bytes);
    if work.is_system_trim_due {
        sys::trim_system_allocator();
    }
}

fn run() {
    let (mut poller, mut rss_limit) = (Poller::new(), RssLimit::default());
    while IS_ENABLED.load(Relaxed) {
        let was_notified = STATE.swap(RUNNING, Relaxed) == NOTIFIED;
        run_deferred_work();
        if poller.activity.time.elapsed() >= POLL_INTERVAL && poller.poll() == Status::Idle {
            reset();
            super::trim();
            return;
        }
        rss_limit.enforce();
        // Ignoring frees for one interval after a notification bounds the rate of wake-ups.
        let is_watching = was_notified || HEAP.get_purgeable_bytes() > 0;
        NOTIFY_BYTES.store(if is_watching { usize::MAX } else { WATCH_BYTES }, Relaxed);
        let timeout = rss_limit.get_interval().filter(|_| is_watching).unwrap_or(POLL_INTERVAL);
        sys::wait_on_word(&STATE, RUNNING, timeout.min(POLL_INTERVAL));
    }
    reset();
    start_if_needed(HEAP.get_free_bytes());
}

#[derive(PartialEq, Eq)]
enum Status {
    Active,
    /// The program has been idle for the whole of the `idle` setting.
    Idle,
}

/// The checks that run once in each [`POLL_INTERVAL`].
struct Poller {
    activity: Activity,
    last_active_time: Instant,
    last_decay_time: Instant,
    collapser: Collapser,
}

impl Poller {
    fn new() -> Self {
        let activity = Activity::measure();
        let (now, collapser) = (activity.time, Collapser::default());
        Self { activity, last_active_time: now, last_decay_time: now, collapser }
    }

    fn poll(&mut self) -> Status {
        let idle_delay = Duration::from_millis(IDLE_MILLIS.load(Relaxed));
        let previous = core::mem::replace(&mut self.activity, Activity::measure());
        let now = self.activity.time;
        if !self.activity.is_idle_since(&previous) {
            self.last_active_time = now;
        } else if now - self.last_active_time >= idle_delay && IS_ENABLED.load(Relaxed) {
            return Status::Idle;
        }
        if is_heap_large() && sys::is_under_memory_pressure() {
            pool::weak::reclaim();
            HEAP.purge(usize::MAX);
        }
        if now - self.last_decay_time >= (idle_delay / 2).max(3 * POLL_INTERVAL) {
            self.last_decay_time = now;
            HEAP.decay();
        }
        if is_heap_large() && self.activity.hit_count > previous.hit_count {
            let cpu_time = self.activity.cpu_time.saturating_sub(previous.cpu_time);
            self.collapser.poll(cpu_time, POLL_INTERVAL);
        }
        Status::Active
    }
}

struct Activity {
    time: Instant,
    cpu_time: Duration,
    hit_count: u64,
    miss_count: u64,
}

impl Activity {
    fn measure() -> Self {
        let GlobalStats { hits: hit_count, misses: miss_count, .. } = HEAP.get_stats();
        Self { time: Instant::now(), cpu_time: sys::get_cpu_time(), hit_count, miss_count }
    }

    /// One long matrix product allocates nothing, so the CPU must be nearly idle too.
    fn is_idle_since(&self, previous: &Self) -> bool {
        let cpu_time = self.cpu_time.saturating_sub(previous.cpu_time);
        (self.hit_count, self.miss_count) == (previous.hit_count, previous.miss_count)
            && cpu_time <= (self.time - previous.time) / 10
    }
}
