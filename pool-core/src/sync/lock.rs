//! A spin lock that never allocates, needs no operating system, and can be held across `fork`.

use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(crate) type Guard<'a, T> = SpinMutexGuard<'a, T>;

/// The alignment prevents false sharing between adjacent locks.
#[cfg_attr(feature = "std", repr(align(128)))]
pub(crate) struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Never blocks, so the caller may hold another lock of the same rank.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.0.try_lock()
    }

    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        let mut attempt_count = 0;
        loop {
            back_off(attempt_count);
            attempt_count = attempt_count.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

/// Spins, then yields, then sleeps, so that a preempted or lower-priority holder can run.
fn back_off(attempt_count: u32) {
    match attempt_count {
        #[cfg(all(feature = "std", any(unix, windows)))]
        100..120 => std::thread::yield_now(),
        #[cfg(all(feature = "std", any(unix, windows)))]
        120.. => std::thread::sleep(core::time::Duration::from_micros(50)),
        _ => core::hint::spin_loop(),
    }
}
