//! Busy and cached bytes over time, in a fixed number of samples for a run of any length.

use super::report::Sample;

const CAPACITY: usize = 1000;
const FIRST_INTERVAL_MICROS: u64 = 1000;

const EMPTY_SAMPLE: Sample = Sample {
    micros: 0,
    peak_busy_bytes: 0,
    busy_bytes: 0,
    free_bytes: 0,
    steps: 0,
    resident_bytes: None,
};

/// Keeps one sample for each interval, and doubles the interval when it is full.
#[derive(Clone)]
pub(super) struct Timeline {
    samples: [Sample; CAPACITY],
    len: usize,
    interval_shift: u32,
}

impl Timeline {
    pub(super) const fn new() -> Self {
        Self { samples: [EMPTY_SAMPLE; CAPACITY], len: 0, interval_shift: 0 }
    }

    pub(super) fn get_samples(&self) -> &[Sample] {
        &self.samples[..self.len]
    }

    /// Whether a sample at this time would start a new interval.
    pub(super) fn is_due(&self, micros: u64) -> bool {
        let get_interval = |micros| (micros / FIRST_INTERVAL_MICROS) >> self.interval_shift;
        self.get_samples()
            .last()
            .is_none_or(|last| get_interval(last.micros) != get_interval(micros))
    }

    pub(super) fn push(&mut self, sample: Sample) {
        while self.len == CAPACITY {
            self.interval_shift += 1;
            self.len = 0;
            (0..CAPACITY).for_each(|index| self.merge(self.samples[index]));
        }
        self.merge(sample);
    }

    /// Raises the resident bytes of the last sample.
    pub(super) fn add_resident_bytes(&mut self, resident_bytes: Option<usize>) {
        if let Some(last) = self.samples[..self.len].last_mut() {
            last.resident_bytes = last.resident_bytes.max(resident_bytes);
        }
    }

    fn merge(&mut self, mut sample: Sample) {
        if self.is_due(sample.micros) {
            self.len += 1;
        } else {
            let last = self.samples[self.len - 1];
            sample.peak_busy_bytes = sample.peak_busy_bytes.max(last.peak_busy_bytes);
            sample.resident_bytes = sample.resident_bytes.max(last.resident_bytes);
        }
        self.samples[self.len - 1] = sample;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_peak_and_its_whole_time_range() {
        let mut timeline = Timeline::new();
        for step in 0..100_000 {
            let peak_busy_bytes = if step == 12_345 { 9 } else { 1 };
            timeline.push(Sample {
                micros: step * 700,
                peak_busy_bytes,
                steps: step,
                ..EMPTY_SAMPLE
            });
        }
        let samples = timeline.get_samples();
        assert!(samples.len() >= CAPACITY / 2 && samples[0].steps < 500);
        assert_eq!(samples.last().unwrap().steps, 99_999);
        assert_eq!(samples.iter().filter(|sample| sample.peak_busy_bytes == 9).count(), 1);
    }
}
