//! Distinguishes a leak from bounded growth, given one origin's live bytes at the end of each tick.
//!
//! A tick is a step, or 250 ms if the program marks no steps. A leak keeps raising the origin's
//! high-water mark. Warm-up raises it a few times, varying batches by at most their range, and a
//! filling queue by at most a multiple of its occupancy. Bounded growth is indistinguishable from a
//! leak while it lasts, so a finding is withdrawn when the growth stalls or the bytes are freed.

pub(super) const TICKS_PER_SECOND: u64 = 4;

/// A leak has at least the increases and the bytes of one of these pairs.
const FAST_THRESHOLD: (u32, usize) = (6, 16 << 20);
const SLOW_THRESHOLD: (u32, usize) = (20, 256 << 10);
/// The first increases may be warm-up, so growth is measured after them.
const WARM_UP_INCREASES: u32 = 2;
/// The growth must exceed this multiple of the largest fall below the high-water mark.
const DROP_FACTOR: usize = 4;
/// The growth must exceed this multiple of the mean queue occupancy.
const QUEUE_FACTOR: u64 = 64;
/// Growth has stalled after this many ticks plus three of its own intervals without an increase.
const STALL_TICKS: u64 = 10;
/// Without steps, shorter growth may be a single forward pass.
const MIN_TIMED_TICKS: u64 = 9 * TICKS_PER_SECOND;
/// Without steps, growth that retains a third of all allocations counts as model loading this long.
const LOADING_TICKS: u64 = 60 * TICKS_PER_SECOND;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) bytes: usize,
    pub(super) blocks: usize,
}

/// The state of the whole process at the end of a tick.
#[derive(Clone, Copy, Default)]
pub(super) struct Tick {
    pub(super) number: u64,
    pub(super) is_step: bool,
    pub(super) allocated_bytes: u64,
    pub(super) busy_bytes: usize,
}

/// A run of increases of the high-water mark, since the last stall.
#[derive(Clone, Copy, Default)]
pub(super) struct GrowthTrend {
    pub(super) start_tick: Tick,
    start_usage: Usage,
    increase_count: u32,
    high_water: Usage,
    high_water_tick: u64,
    /// A decaying maximum of the ticks between increases.
    interval: u64,
    max_drop_bytes: usize,
    /// The sum over freed blocks of size × (lifetime in ticks − 1). By Little's law its mean is
    /// the occupancy of a queue.
    queued_byte_ticks: u64,
    exceeds_thresholds: bool,
    pub(super) has_warned: bool,
}

impl GrowthTrend {
    /// A tick in which `live` did not change may be omitted.
    pub(super) fn add_tick(&mut self, tick: Tick, live: Usage) {
        if live.bytes > self.high_water.bytes {
            let is_first = self.high_water.bytes == 0;
            let gap = if is_first { 0 } else { tick.number.saturating_sub(self.high_water_tick) };
            if is_first || self.has_stalled(tick.number) {
                let max_drop_bytes = self.max_drop_bytes;
                *self = Self { max_drop_bytes, ..Self::default() };
            } else {
                self.increase_count = self.increase_count.saturating_add(1);
            }
            if self.increase_count <= WARM_UP_INCREASES {
                (self.start_tick, self.start_usage) = (tick, live);
            }
            self.interval = gap.max(self.interval - self.interval.div_ceil(4));
            (self.high_water, self.high_water_tick) = (live, tick.number);
        }
        self.max_drop_bytes = self.max_drop_bytes.max(self.high_water.bytes - live.bytes);
        self.exceeds_thresholds = self.check_thresholds(tick);
    }

    /// `allocated_tick` and `tick_number` are the last ticks before the allocation and the free.
    #[inline]
    pub(super) fn add_freed_block(&mut self, size: usize, allocated_tick: u64, tick_number: u64) {
        // The cap limits the weight of a single block that predates the growth.
        let first_tick = self.start_tick.number.saturating_sub(WARM_UP_INCREASES.into());
        let queued_ticks = tick_number.saturating_sub(allocated_tick.max(first_tick) + 1);
        self.queued_byte_ticks =
            self.queued_byte_ticks.saturating_add(queued_ticks.saturating_mul(size as u64));
    }

    pub(super) fn is_leak(&self, tick_number: u64) -> bool {
        self.exceeds_thresholds && !self.has_stalled(tick_number)
    }

    pub(super) fn get_growth(&self) -> Usage {
        Usage {
            bytes: self.high_water.bytes - self.start_usage.bytes,
            blocks: self.high_water.blocks.saturating_sub(self.start_usage.blocks),
        }
    }

    /// Returns the bytes per step, or per second if the ticks are not steps.
    pub(super) fn get_rate(&self) -> u64 {
        let ticks_per_unit = if self.start_tick.is_step { 1 } else { TICKS_PER_SECOND };
        self.get_growth().bytes as u64 * ticks_per_unit / self.get_duration()
    }

    fn get_duration(&self) -> u64 {
        self.high_water_tick.saturating_sub(self.start_tick.number).max(1)
    }

    fn has_stalled(&self, tick_number: u64) -> bool {
        tick_number > self.high_water_tick + STALL_TICKS + 3 * self.interval
    }

    fn check_thresholds(&self, tick: Tick) -> bool {
        let (growth, duration) = (self.get_growth(), self.get_duration());
        // A constant number of blocks that are reallocated is not a queue.
        let may_be_queue = growth.blocks > 0
            && growth.bytes as u64 / QUEUE_FACTOR <= self.queued_byte_ticks / duration;
        let retained_bytes = tick.busy_bytes.saturating_sub(self.start_tick.busy_bytes) as u64;
        let may_be_loading = duration < LOADING_TICKS
            && tick.allocated_bytes - self.start_tick.allocated_bytes < 3 * retained_bytes;
        // A retained graph is spread over many origins, each of which may be small.
        let grows_in_every_step = tick.is_step && duration <= u64::from(self.increase_count);
        let is_part_of_fast_leak = grows_in_every_step
            && self.increase_count >= FAST_THRESHOLD.0
            && retained_bytes >= FAST_THRESHOLD.1 as u64;
        let exceeds = |(count, bytes)| self.increase_count >= count && growth.bytes >= bytes;
        (is_part_of_fast_leak || exceeds(FAST_THRESHOLD) || exceeds(SLOW_THRESHOLD))
            && growth.bytes / DROP_FACTOR > self.max_drop_bytes
            && !may_be_queue
            && (tick.is_step || (duration >= MIN_TIMED_TICKS && !may_be_loading))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::vec::Vec;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Returns the steps, counted from 1, at which the finding starts or ends.
    fn find_transitions(
        step_count: u64,
        mut run_step: impl FnMut(u64, &mut GrowthTrend) -> Usage,
    ) -> Vec<u64> {
        let (mut trend, mut transitions) = (GrowthTrend::default(), Vec::new());
        for number in 1..=step_count {
            let live = run_step(number, &mut trend);
            trend.add_tick(Tick { number, is_step: true, ..Tick::default() }, live);
            if trend.is_leak(number) != (transitions.len() % 2 == 1) {
                transitions.push(number);
            }
        }
        transitions
    }

    fn find_in_mib(step_count: u64, mut get_mib: impl FnMut(usize) -> usize) -> Vec<u64> {
        find_transitions(step_count, |step, _| {
            let blocks = get_mib(step as usize);
            Usage { bytes: blocks * MIB, blocks }
        })
    }

    #[test]
    fn a_fast_leak_is_found_at_step_7_and_a_slower_one_later() {
        assert_eq!(find_in_mib(100, |step| 500 + 115 * step), [7]);
        assert_eq!(find_in_mib(100, |step| 50 + step), [19]);
        assert_eq!(find_in_mib(10_000, |step| step / 100), [2000]);
    }

    #[test]
    fn a_slow_leak_is_found_under_varying_batches() {
        let mut rng = fastrand::Rng::with_seed(0);
        assert_eq!(find_in_mib(30_000, |step| step / 100 + rng.usize(..8)).len() % 2, 1);
    }

    #[test]
    fn a_vector_that_keeps_doubling_is_found() {
        let transitions = find_transitions(5000, |step, trend| {
            let bytes = (step as usize * (64 << 10)).next_power_of_two();
            if (step - 1).is_power_of_two() {
                trend.add_freed_block(bytes / 2, step / 2, step - 1);
            }
            Usage { bytes, blocks: 1 }
        });
        assert_eq!(transitions, [257]);
    }

    #[test]
    fn a_finding_is_withdrawn_at_the_bound_and_a_later_leak_is_found() {
        let get_mib = |step: usize| 4 * (step.min(50) + step.saturating_sub(1000));
        assert_eq!(find_in_mib(1100, get_mib), [7, 64, 1007]);
    }

    #[test]
    fn outputs_that_are_freed_each_epoch_are_reported_only_in_the_first() {
        assert_eq!(find_in_mib(10_000, |step| 4 * (step % 100)), [7, 100]);
    }

    #[test]
    fn warm_up_and_varying_batches_are_not_a_leak() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            assert!(
                find_in_mib(20_000, |step| step.min(3) * 100 + rng.usize(..64)).is_empty(),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_prefetch_queue_that_fills_at_any_rate_is_not_a_leak() {
        for fill_rate in [1.02, 1.2, 2.0, 3.5, 8.0, 13.0, 30.0] {
            let (mut queue, mut pending_count) = (VecDeque::new(), 0.0);
            let transitions = find_transitions(20_000, |step, trend| {
                pending_count += fill_rate;
                while pending_count >= 1.0 {
                    pending_count -= 1.0;
                    queue.extend((queue.len() < 100).then_some(step - 1));
                }
                trend.add_freed_block(MIB, queue.pop_front().unwrap(), step - 1);
                Usage { bytes: queue.len() * MIB, blocks: queue.len() }
            });
            assert!(transitions.is_empty(), "fill rate {fill_rate}: {transitions:?}");
        }
    }

    #[test]
    fn without_steps_loading_is_tolerated_for_a_minute() {
        let find_first_tick = |churn_factor: u64| {
            let mut trend = GrowthTrend::default();
            (1..).find(|&number| {
                let (bytes, blocks) = (number as usize * 10 * MIB, number as usize);
                let allocated_bytes = churn_factor * bytes as u64;
                trend.add_tick(
                    Tick { number, is_step: false, allocated_bytes, busy_bytes: bytes },
                    Usage { bytes, blocks },
                );
                trend.is_leak(number)
            })
        };
        assert_eq!(
            [2, 10].map(find_first_tick),
            [Some(3 + LOADING_TICKS), Some(3 + MIN_TIMED_TICKS)]
        );
    }
}
