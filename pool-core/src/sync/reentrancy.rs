//! Re-entrancy detection for locks whose critical sections allocate.
//!
//! The allocator itself acquires these locks, to reclaim idle buffers or to print a leak warning.
//! It must skip that work when the allocation came from inside such a critical section.

use core::ops::{Deref, DerefMut};

use super::lock::{Guard, Lock};

#[cfg(feature = "std")]
std::thread_local! {
    /// The number of `TrackedLock`s that this thread holds.
    static HELD_COUNT: core::cell::Cell<usize> = const { core::cell::Cell::new(0) };
}

/// A lock that records, per thread, that it is held.
pub(crate) struct TrackedLock<T>(Lock<T>);

pub(crate) struct TrackedGuard<'a, T>(Guard<'a, T>);

impl<T> TrackedLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Lock::new(value))
    }

    pub(crate) fn lock(&self) -> TrackedGuard<'_, T> {
        TrackedGuard::new(self.0.lock())
    }

    /// Returns `None` only if the lock is taken and waiting could deadlock: this thread holds a
    /// `TrackedLock`, or there is no thread-local storage to tell.
    pub(crate) fn lock_unless_reentrant(&self) -> Option<TrackedGuard<'_, T>> {
        #[cfg(feature = "std")]
        if HELD_COUNT.get() == 0 {
            return Some(self.lock());
        }
        self.0.try_lock().map(TrackedGuard::new)
    }
}

impl<'a, T> TrackedGuard<'a, T> {
    fn new(guard: Guard<'a, T>) -> Self {
        #[cfg(feature = "std")]
        HELD_COUNT.set(HELD_COUNT.get() + 1);
        Self(guard)
    }
}

#[cfg(feature = "std")]
impl<T> Drop for TrackedGuard<'_, T> {
    fn drop(&mut self) {
        HELD_COUNT.set(HELD_COUNT.get() - 1);
    }
}

impl<T> Deref for TrackedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for TrackedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(all(test, feature = "std"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_reentrant_caller_skips_a_held_lock() {
        let lock = TrackedLock::new(0);
        std::thread::scope(|scope| {
            let mut guard = lock.lock();
            assert!(lock.lock_unless_reentrant().is_none());
            let waiter = scope.spawn(|| lock.lock_unless_reentrant().map(|guard| *guard));
            std::thread::sleep(core::time::Duration::from_millis(200));
            *guard = 1;
            drop(guard);
            assert_eq!(waiter.join().unwrap(), Some(1));
        });
    }
}
