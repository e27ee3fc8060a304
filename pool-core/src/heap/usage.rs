//! The count of busy bytes, with its peaks and its budget.

#![forbid(unsafe_code)]

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Why an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeapError {
    OverBudget,
    OutOfMemory,
}

/// The counts guard no data, so Relaxed is enough.
#[repr(align(128))]
pub(crate) struct UsageCounter {
    current: AtomicUsize,
    /// The peak since either of the others was last taken, so that an allocation updates only one.
    recent_peak: AtomicUsize,
    peak: AtomicUsize,
    step_peak: AtomicUsize,
    budget: AtomicUsize,
}

impl UsageCounter {
    pub(super) const fn new() -> Self {
        Self {
            current: AtomicUsize::new(0),
            recent_peak: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            step_peak: AtomicUsize::new(0),
            budget: AtomicUsize::new(usize::MAX),
        }
    }

    /// Counts `bytes` more, if the budget allows them and `allocate` finds them.
    #[inline]
    pub(super) fn add<T>(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Option<T>,
    ) -> Result<T, HeapError> {
        // Without a budget the count waits for success: an impossible size must not reach the peak.
        let reserved = self.get_budget().filter(|_| bytes > 0).map(|budget| {
            let add_within_budget =
                |current: usize| current.checked_add(bytes).filter(|&sum| sum <= budget);
            self.current
                .try_update(Relaxed, Relaxed, add_within_budget)
                .map_err(|_| HeapError::OverBudget)
        });
        let reserved = reserved.transpose()?;
        let Some(block) = allocate() else {
            self.subtract(reserved.map_or(0, |_| bytes));
            return Err(HeapError::OutOfMemory);
        };
        let current = reserved.unwrap_or_else(|| self.current.fetch_add(bytes, Relaxed)) + bytes;
        if current > self.recent_peak.load(Relaxed) {
            self.recent_peak.fetch_max(current, Relaxed);
        }
        Ok(block)
    }

    #[inline]
    pub(super) fn subtract(&self, bytes: usize) {
        self.current.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn get_current(&self) -> usize {
        self.current.load(Relaxed)
    }

    pub(crate) fn get_peak(&self) -> usize {
        self.peak.load(Relaxed).max(self.recent_peak.load(Relaxed)).max(self.get_current())
    }

    #[inline]
    pub(crate) fn get_budget(&self) -> Option<usize> {
        Some(self.budget.load(Relaxed)).filter(|&budget| budget != usize::MAX)
    }

    pub(super) fn set_budget(&self, budget: Option<usize>) {
        self.budget.store(budget.unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn reset_peak(&self) {
        self.take_peak(&self.peak, &self.step_peak);
    }

    /// Returns the peak since the last call.
    pub(crate) fn take_step_peak(&self) -> usize {
        self.take_peak(&self.step_peak, &self.peak)
    }

    fn take_peak(&self, peak: &AtomicUsize, other: &AtomicUsize) -> usize {
        let recent = self.recent_peak.swap(self.get_current(), Relaxed);
        other.fetch_max(recent, Relaxed);
        peak.swap(0, Relaxed).max(recent)
    }
}
