//! Decides whether a block gets memory that is resident before the program writes it.
//!
//! Recycled memory and huge pages are fast, and are wasted on a block that is written only in part.
//! Such memory is therefore a debt until a sample shows that the program wrote it, or until it is
//! freed. A request may add to the debt while that is within a small global allowance, or within
//! the credit that its [`Kind`] has earned. Other requests get base pages on demand.

use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};

use super::sample::{DENSE_PERCENT, Density, Kind, Sample};
use crate::sync::Lock;
use crate::sys::pages::PageSource;

const MAX_SAMPLES: usize = 192;

/// The most dense results that a kind needs, after sparse ones, before it has credit again.
const MAX_PENALTY: u8 = 16;

/// Returns how many bytes may be unverified without credit.
#[inline]
fn get_allowance(dense_bytes: usize) -> usize {
    (6 << 20) + dense_bytes / 32
}

/// Returns how many allocated bytes one sample of smaller blocks stands for.
#[inline]
pub(super) fn get_sample_interval(dense_bytes: usize) -> usize {
    get_allowance(dense_bytes) / 8
}

/// What pays for a sampled block's resident memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Account {
    Allowance,
    Credit,
    /// Nothing is owed: the block started on fresh pages, and only tests its kind.
    Probe,
    /// As `Probe`, for a block that was predicted read-only.
    ReadOnly,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prediction {
    /// The block may have resident memory.
    Dense(Account),
    /// The block gets base pages on demand. With `is_probe_due` it should be sampled.
    Sparse { is_probe_due: bool },
    /// Zeros that will only be read. The kernel's shared huge zero page serves them.
    ReadOnly,
}

/// These atomics are heuristics and guard no data, so Relaxed is enough. The debts change only
/// under the lock of the samples.
struct KindState {
    debt_bytes: AtomicUsize,
    /// A request is admitted while the debt is below this, so 1 admits one sample at a time.
    credit_bytes: AtomicUsize,
    /// Requests refused since the last dense result.
    refusal_count: AtomicUsize,
    /// Dense results needed before the kind has credit again.
    penalty: AtomicU8,
    /// The percentage of pages that recent probes left unaccessed.
    unused_percent: AtomicU8,
    /// How many more blocks may be predicted read-only. Each read-only result adds one.
    read_only_credit: AtomicU8,
    /// Set when uninitialised blocks are written with zeros, so that fresh pages need canaries too.
    may_write_zeros: AtomicBool,
}

#[derive(Clone)]
struct PendingSample {
    sample: Sample,
    account: Account,
    debt_bytes: usize,
    /// Whether its debt contributed to a refusal. If it then proves dense, the credit was too low.
    has_caused_refusal: bool,
    audit_count: u32,
}

pub(super) struct PendingSamples {
    entries: [PendingSample; MAX_SAMPLES],
    len: usize,
}

impl PendingSamples {
    fn find(&self, is_match: impl Fn(&PendingSample) -> bool) -> Option<usize> {
        self.entries[..self.len].iter().rposition(is_match)
    }
}

pub(super) struct Predictor {
    kinds: [KindState; Kind::COUNT],
    allowance_debt_bytes: AtomicUsize,
    pending: Lock<PendingSamples>,
}

impl Predictor {
    pub(super) const fn new() -> Self {
        const EMPTY: PendingSample = PendingSample {
            sample: Sample::EMPTY,
            account: Account::Allowance,
            debt_bytes: 0,
            has_caused_refusal: false,
            audit_count: 0,
        };
        Self {
            kinds: [const {
                KindState {
                    debt_bytes: AtomicUsize::new(0),
                    credit_bytes: AtomicUsize::new(0),
                    refusal_count: AtomicUsize::new(0),
                    penalty: AtomicU8::new(0),
                    unused_percent: AtomicU8::new(0),
                    read_only_credit: AtomicU8::new(0),
                    may_write_zeros: AtomicBool::new(false),
                }
            }; _],
            allowance_debt_bytes: AtomicUsize::new(0),
            pending: Lock::new(PendingSamples { entries: [EMPTY; _], len: 0 }),
        }
    }

    /// `dense_bytes` is the size of the live blocks that were predicted dense.
    #[inline]
    pub(super) fn predict(
        &self,
        pages: &impl PageSource,
        kind: Kind,
        size: usize,
        dense_bytes: usize,
    ) -> Prediction {
        let read_only_credit = &self.get_state(kind).read_only_credit;
        if read_only_credit.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
            return Prediction::ReadOnly;
        }
        (self.try_admit(kind, size, dense_bytes))
            .unwrap_or_else(|| self.predict_after_audit(pages, kind, size, dense_bytes))
    }

    /// Whether the kind's recent blocks were dense.
    pub(super) fn has_credit(&self, kind: Kind) -> bool {
        self.get_state(kind).credit_bytes.load(Relaxed) > 0
    }

    pub(super) fn may_write_zeros(&self, kind: Kind) -> bool {
        self.get_state(kind).may_write_zeros.load(Relaxed)
    }

    /// Whether the program reads or writes nearly every page of the kind's blocks.
    pub(super) fn is_fully_accessed(&self, kind: Kind) -> bool {
        self.estimate_resident_bytes(kind, 100) >= DENSE_PERCENT
    }

    /// Estimates how many of `size` bytes on fresh pages become resident.
    pub(super) fn estimate_resident_bytes(&self, kind: Kind, size: usize) -> usize {
        size / 100 * usize::from(100 - self.get_state(kind).unused_percent.load(Relaxed))
    }

    /// Starts tracking a live block. A probe replaces its kind's previous probe.
    pub(super) fn insert(&self, sample: Sample, account: Account, debt_bytes: usize) {
        let mut pending = self.pending.lock();
        let is_replaced = |entry: &PendingSample| {
            entry.account == Account::Probe && entry.sample.kind == sample.kind
        };
        let replaced = (account == Account::Probe).then(|| pending.find(is_replaced));
        let index = replaced.flatten().unwrap_or(pending.len);
        if index < MAX_SAMPLES {
            let debt = self.get_debt(sample.kind, account);
            debt.store(debt.load(Relaxed) + debt_bytes, Relaxed);
            pending.entries[index] = PendingSample {
                sample,
                account,
                debt_bytes,
                has_caused_refusal: false,
                audit_count: 0,
            };
            pending.len = pending.len.max(index + 1);
        }
    }

    /// Stops tracking a block that is being freed, and learns from it.
    ///
    /// # Safety
    ///
    /// The caller owns the block at `address`.
    pub(super) unsafe fn remove(&self, pages: &impl PageSource, address: usize) {
        while let Some(entry) = self.take_entry(address) {
            // Within the allowance a block's density changes no decision, and costs system calls.
            if entry.account == Account::Allowance && !entry.has_caused_refusal {
                continue;
            }
            let mut density = Self::measure(pages, &entry);
            if density == Density::Sparse(100) && entry.sample.kind.is_call_site() {
                // SAFETY: the sample's range is part of the caller's block.
                let is_zeroed = unsafe { pages.is_zeroed(entry.sample.range.clone()) };
                density = if is_zeroed { Density::ReadOnly } else { density };
            }
            self.learn(&entry, density);
        }
    }

    /// Stops tracking a block that is being reallocated to `size`, and learns from it. Returns the
    /// debt that remains, for [`Self::insert_debt`].
    pub(super) fn remove_for_resize(
        &self,
        pages: &impl PageSource,
        address: usize,
        size: usize,
    ) -> usize {
        let mut debt_bytes = 0;
        while let Some(entry) = self.take_entry(address) {
            let density = Self::measure(pages, &entry);
            // The rest of a probe may be written yet.
            if density == Density::Dense || entry.debt_bytes > 0 {
                self.learn(&entry, density);
            }
            if matches!(density, Density::Sparse(_))
                && !entry.sample.is_written_below(pages, address + size)
            {
                debt_bytes += entry.debt_bytes;
            }
        }
        debt_bytes
    }

    /// Charges the allowance until the block at `address` is freed.
    pub(super) fn insert_debt(&self, address: usize, debt_bytes: usize) {
        let sample = Sample { address, ..Sample::EMPTY };
        self.insert(sample, Account::Allowance, debt_bytes);
    }

    #[cfg(unix)]
    pub(super) fn lock_for_fork(&self) -> crate::sync::Guard<'_, PendingSamples> {
        self.pending.lock()
    }

    #[inline]
    fn try_admit(&self, kind: Kind, size: usize, dense_bytes: usize) -> Option<Prediction> {
        if self.allowance_debt_bytes.load(Relaxed) + size <= get_allowance(dense_bytes) {
            return Some(Prediction::Dense(Account::Allowance));
        }
        let state = self.get_state(kind);
        (state.debt_bytes.load(Relaxed) < state.credit_bytes.load(Relaxed))
            .then_some(Prediction::Dense(Account::Credit))
    }

    #[cold]
    fn predict_after_audit(
        &self,
        pages: &impl PageSource,
        kind: Kind,
        size: usize,
        dense_bytes: usize,
    ) -> Prediction {
        // Exponential backoff keeps the audits' cost small for a kind that stays sparse.
        let state = self.get_state(kind);
        let refusal_count = state.refusal_count.fetch_add(1, Relaxed).wrapping_add(1);
        let max_period = if size >= 4 << 20 { 16 } else { 256 };
        if !refusal_count.is_power_of_two() && !refusal_count.is_multiple_of(max_period) {
            return Prediction::Sparse { is_probe_due: false };
        }
        self.audit(pages, kind);
        let admitted = self.try_admit(kind, size, dense_bytes);
        if admitted.is_some() {
            state.refusal_count.store(0, Relaxed);
        }
        admitted.unwrap_or(Prediction::Sparse { is_probe_due: true })
    }

    /// Measures the live samples that affect `kind`, outside the lock, and removes the dense ones.
    fn audit(&self, pages: &impl PageSource, kind: Kind) {
        let mut end = MAX_SAMPLES;
        loop {
            let mut pending = self.pending.lock();
            let is_relevant = |entry: &PendingSample| {
                entry.account == Account::Allowance || entry.sample.kind == kind
            };
            let candidates = &pending.entries[..end.min(pending.len)];
            let Some(index) = candidates.iter().rposition(is_relevant) else { return };
            let entry = pending.entries[index].clone();
            pending.entries[index].has_caused_refusal |= entry.sample.kind == kind;
            pending.entries[index].audit_count = entry.audit_count.wrapping_add(1);
            drop(pending);
            // A sample that stays sparse is measured less and less often.
            if (entry.audit_count % 64).count_ones() <= 1
                && let density @ (Density::Dense | Density::Inconclusive) =
                    Self::measure(pages, &entry)
                && self.take_entry(entry.sample.address).is_some()
            {
                self.learn(&entry, density);
            }
            end = index;
        }
    }

    fn measure(pages: &impl PageSource, entry: &PendingSample) -> Density {
        match entry.account {
            _ if entry.sample.range.is_empty() => Density::Sparse(0),
            Account::Probe | Account::ReadOnly => entry.sample.measure_residency(pages),
            Account::Allowance | Account::Credit => entry.sample.measure_contents(pages),
        }
    }

    fn learn(&self, entry: &PendingSample, density: Density) {
        let state = self.get_state(entry.sample.kind);
        let penalty = state.penalty.load(Relaxed);
        if density != Density::ReadOnly {
            state.read_only_credit.store(0, Relaxed);
        }
        match density {
            Density::Dense => {
                state.refusal_count.store(0, Relaxed);
                state.unused_percent.store(0, Relaxed);
                state.penalty.store(penalty.saturating_sub(1), Relaxed);
                if penalty <= 1 {
                    let credit = state.credit_bytes.load(Relaxed);
                    let raise = match entry.account {
                        // One long-lived sparse block must not block its kind permanently.
                        Account::Probe if credit > 0 => entry.sample.range.len() / 16,
                        _ if entry.has_caused_refusal => entry.debt_bytes,
                        _ => 0,
                    };
                    state.credit_bytes.store(credit.max(1).saturating_add(raise), Relaxed);
                }
            }
            Density::Sparse(percent) => {
                state.credit_bytes.store(0, Relaxed);
                state.may_write_zeros.store(false, Relaxed);
                state.penalty.store((2 * penalty + 2).min(MAX_PENALTY), Relaxed);
                if entry.account == Account::Probe {
                    // The estimate rises at once and falls slowly, which errs towards purging.
                    let previous = state.unused_percent.load(Relaxed);
                    state
                        .unused_percent
                        .store((100 - percent as u8).min(previous / 2 + 50), Relaxed);
                }
            }
            Density::ReadOnly => {
                state.credit_bytes.store(0, Relaxed);
                state.refusal_count.store(0, Relaxed);
                let add_one = |count: u8| count.checked_add(1);
                let _ = state.read_only_credit.try_update(Relaxed, Relaxed, add_one);
            }
            Density::Inconclusive => state.may_write_zeros.store(true, Relaxed),
        }
    }

    fn take_entry(&self, address: usize) -> Option<PendingSample> {
        let mut pending = self.pending.lock();
        let index = pending.find(|entry| entry.sample.address == address)?;
        let last = pending.len - 1;
        pending.entries.swap(index, last);
        pending.len = last;
        let entry = pending.entries[last].clone();
        let debt = self.get_debt(entry.sample.kind, entry.account);
        debt.store(debt.load(Relaxed) - entry.debt_bytes, Relaxed);
        Some(entry)
    }

    fn get_debt(&self, kind: Kind, account: Account) -> &AtomicUsize {
        match account {
            Account::Allowance => &self.allowance_debt_bytes,
            _ => &self.get_state(kind).debt_bytes,
        }
    }

    #[inline]
    fn get_state(&self, kind: Kind) -> &KindState {
        &self.kinds[kind.get_index()]
    }
}
