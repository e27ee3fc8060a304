//! Records the pool's events in the site table, the timeline and the leak detector.
//!
//! It runs inside the global allocator, so it never calls that allocator while it records.

use core::cell::LazyCell;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use std::vec::Vec;

use super::leak_detector::{GrowthTrend, TICKS_PER_SECOND, Tick};
use super::leaks::LeakList;
use super::report::{FailureCause, Sample};
use super::sites::{Origin, SiteId, SiteTable};
use super::spans::{CURRENT_SPAN, IS_RECORDING};
use super::stacks::{MAX_STACK_DEPTH, StackTable};
use super::symbols::{load_symbols, resolve_stack};
use super::timeline::Timeline;
use crate::sync::{Guard, Lock};
use crate::sys::{self, call_stack::capture_stack};

/// While allocations are closer together than this, only one in 16 reads the clock.
const BURST_MICROS: u64 = 200;
/// The minimum time between two reads of the resident set size.
const RSS_INTERVAL_MICROS: u64 = 10_000;
/// The minimum number of ticks between two leak warnings.
const WARNING_INTERVAL_TICKS: u64 = 32;

/// It guards no data, so Relaxed suffices.
static HAS_RECORDED: AtomicBool = AtomicBool::new(false);

pub(super) static RECORDER: Lock<AllocationRecorder> = Lock::new(AllocationRecorder {
    site_table: LazyCell::new(SiteTable::new),
    stack_table: LazyCell::new(StackTable::new),
    timeline: Timeline::new(),
    failure: None,
    unprinted_leaks: None,
    started_at: None,
    last_micros: 0,
    clock_countdown: 0,
    interval_peak_bytes: 0,
    next_rss_micros: 0,
    last_tick: Tick { number: 0, is_step: false, allocated_bytes: 0, busy_bytes: 0 },
    has_new_leak: false,
    next_warning_tick: 0,
});

pub(super) struct AllocationRecorder {
    pub(super) site_table: LazyCell<SiteTable>,
    pub(super) stack_table: LazyCell<StackTable>,
    pub(super) timeline: Timeline,
    pub(super) failure: Option<RecordedFailure>,
    unprinted_leaks: Option<LeakList>,
    started_at: Option<Instant>,
    last_micros: u64,
    /// The number of allocations until the next clock read.
    clock_countdown: u32,
    /// The peak since the last sample.
    interval_peak_bytes: usize,
    next_rss_micros: u64,
    last_tick: Tick,
    has_new_leak: bool,
    next_warning_tick: u64,
}

#[derive(Clone, Copy)]
pub(super) struct RecordedFailure {
    pub(super) origin: Origin,
    pub(super) size: usize,
    pub(super) cause: FailureCause,
}

#[inline]
pub(crate) fn is_recording() -> bool {
    IS_RECORDING.load(Relaxed)
}

pub(crate) fn set_recording(is_enabled: bool, busy_bytes: usize) {
    if is_enabled && !is_recording() {
        let mut recorder = RECORDER.lock();
        recorder.started_at.get_or_insert_with(Instant::now);
        recorder.site_table.start_recording(busy_bytes);
        HAS_RECORDED.store(true, Relaxed);
    }
    IS_RECORDING.store(is_enabled, Relaxed);
}

/// Returns the label to pass to [`record_free`]: the tick number above the site ID. The flag is
/// true if the caller has to call [`print_leak_warning`].
#[inline(never)]
pub(crate) fn record_allocation(
    size: usize,
    get_free_bytes: impl FnOnce() -> usize,
) -> (u64, bool) {
    let mut buffer = [0; MAX_STACK_DEPTH];
    let stack = capture_stack(&mut buffer);
    let mut recorder = RECORDER.lock();
    let (mut has_warning, mut is_sample_due) = (false, false);
    recorder.clock_countdown = recorder.clock_countdown.saturating_sub(1 + (size >> 16) as u32);
    if recorder.clock_countdown == 0 {
        let (before, now) = (recorder.last_micros, recorder.read_clock());
        recorder.clock_countdown = if now - before < BURST_MICROS { 16 } else { 0 };
        is_sample_due = recorder.timeline.is_due(now);
        let tick_number = now * TICKS_PER_SECOND / 1_000_000;
        if !recorder.last_tick.is_step && tick_number > recorder.last_tick.number {
            has_warning = recorder.end_tick(tick_number, false);
        }
    }
    let origin = recorder.intern_origin(stack);
    let site = recorder.site_table.add_block(origin, size);
    let label = recorder.last_tick.number << SiteId::BITS | u64::from(site);
    recorder.interval_peak_bytes = recorder.interval_peak_bytes.max(recorder.site_table.busy_bytes);
    if is_sample_due {
        push_sample(recorder, get_free_bytes());
    } else {
        drop(recorder);
    }
    (label, has_warning)
}

/// `label` is 0 for a block that was not recorded.
#[inline]
pub(crate) fn record_free(size: usize, label: u64) {
    if HAS_RECORDED.load(Relaxed) && (label != 0 || is_recording()) {
        RECORDER.lock().remove_block(size, label);
    }
}

/// Records that this thread's allocation of `size` bytes has failed.
pub(crate) fn record_failure(size: usize, cause: FailureCause) {
    let mut buffer = [0; MAX_STACK_DEPTH];
    let stack = capture_stack(&mut buffer);
    let mut recorder = RECORDER.lock();
    let origin = recorder.intern_origin(stack);
    recorder.failure = Some(RecordedFailure { origin, size, cause });
}

/// Returns the number of the last recorded step, or 0.
pub(crate) fn get_step_number() -> u64 {
    RECORDER.lock().get_step_number()
}

/// Returns true if the caller has to call [`print_leak_warning`].
pub(crate) fn record_step(number: u64, free_bytes: usize) -> bool {
    let Some(mut recorder) = is_recording().then(|| RECORDER.lock()) else { return false };
    if !recorder.last_tick.is_step {
        recorder
            .site_table
            .origins
            .iter_mut()
            .for_each(|state| state.trend = GrowthTrend::default());
        recorder.next_warning_tick = 0;
    }
    let number = number.max(recorder.get_step_number());
    let has_warning = recorder.end_tick(number, true);
    recorder.read_clock();
    push_sample(recorder, free_bytes);
    has_warning
}

/// Prints the new leaks. It allocates and loads symbols only `with_call_sites`.
pub(crate) fn print_leak_warning(with_call_sites: bool) {
    let Some(leaks) = RECORDER.lock().unprinted_leaks.take() else { return };
    let mut call_sites = Vec::new();
    if with_call_sites {
        let stack_table = RECORDER.lock().stack_table.clone();
        let stacks = leaks.iter_largest().map(|leak| stack_table.get_addresses(leak.origin.stack));
        load_symbols(stacks.clone().flatten());
        call_sites.extend(
            stacks.map(|stack| resolve_stack(stack).unwrap_or_default().describe_call_site()),
        );
    }
    leaks.print_warning(&call_sites);
}

/// Adds the current state to the timeline.
pub(crate) fn record_sample(free_bytes: usize) {
    if is_recording() {
        let mut recorder = RECORDER.lock();
        recorder.read_clock();
        push_sample(recorder, free_bytes);
    }
}

/// Releases the lock, because reading the resident set size makes system calls.
fn push_sample(mut recorder: Guard<'_, AllocationRecorder>, free_bytes: usize) {
    let busy_bytes = recorder.site_table.busy_bytes;
    let peak_busy_bytes =
        core::mem::replace(&mut recorder.interval_peak_bytes, busy_bytes).max(busy_bytes);
    let (micros, steps) = (recorder.last_micros, recorder.get_step_number());
    recorder.timeline.push(Sample {
        micros,
        peak_busy_bytes,
        busy_bytes,
        free_bytes,
        steps,
        resident_bytes: None,
    });
    if micros >= recorder.next_rss_micros {
        recorder.next_rss_micros = micros + RSS_INTERVAL_MICROS;
        drop(recorder);
        let resident_bytes = sys::read_anonymous_bytes();
        RECORDER.lock().timeline.add_resident_bytes(resident_bytes);
    }
}

impl AllocationRecorder {
    /// Returns the number of the last recorded step, or 0.
    pub(super) fn get_step_number(&self) -> u64 {
        if self.last_tick.is_step { self.last_tick.number } else { 0 }
    }

    pub(super) fn collect_leaks(&mut self, is_warning: bool) -> Option<LeakList> {
        LeakList::collect(&mut self.site_table, self.last_tick, is_warning)
    }

    #[inline]
    fn intern_origin(&mut self, stack: &[usize]) -> Origin {
        Origin { span: CURRENT_SPAN.get(), stack: self.stack_table.intern_stack(stack) }
    }

    fn read_clock(&mut self) -> u64 {
        self.last_micros = self.started_at.map_or(0, |start| start.elapsed().as_micros() as u64);
        self.last_micros
    }

    fn remove_block(&mut self, size: usize, label: u64) {
        let trend = self.site_table.remove_block(label as SiteId, size);
        trend.add_freed_block(size, label >> SiteId::BITS, self.last_tick.number);
    }

    /// Returns true if there are leaks that need a warning.
    fn end_tick(&mut self, number: u64, is_step: bool) -> bool {
        let (allocated_bytes, busy_bytes) =
            (self.site_table.allocated_bytes, self.site_table.busy_bytes);
        self.last_tick = Tick { number, is_step, allocated_bytes, busy_bytes };
        self.has_new_leak |= self.site_table.end_tick(self.last_tick);
        if !self.has_new_leak || number < self.next_warning_tick {
            return false;
        }
        (self.has_new_leak, self.next_warning_tick) = (false, number + WARNING_INTERVAL_TICKS);
        self.unprinted_leaks = self.collect_leaks(true);
        self.unprinted_leaks.is_some()
    }
}
