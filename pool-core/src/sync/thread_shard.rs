//! Assigns each thread a shard index, to reduce lock contention.

#[cfg(feature = "std")]
pub(crate) use threaded::{SHARD_COUNT, get_thread_shard};

#[cfg(not(feature = "std"))]
pub(crate) const SHARD_COUNT: usize = 1;

#[cfg(not(feature = "std"))]
pub(crate) fn get_thread_shard() -> usize {
    0
}

#[cfg(feature = "std")]
mod threaded {
    use core::cell::Cell;
    use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    pub(crate) const SHARD_COUNT: usize = 16;

    /// Live threads per shard. The counts guard no data, so Relaxed suffices.
    static THREAD_COUNTS: [AtomicUsize; SHARD_COUNT] = [const { AtomicUsize::new(0) }; SHARD_COUNT];

    /// Separate from `THREAD_SHARD`, so that the fast path need not check whether it has been dropped.
    struct ThreadExitGuard;

    impl Drop for ThreadExitGuard {
        fn drop(&mut self) {
            THREAD_COUNTS[get_thread_shard()].fetch_sub(1, Relaxed);
        }
    }

    std::thread_local! {
        static THREAD_SHARD: Cell<usize> = const { Cell::new(SHARD_COUNT) };
        static EXIT_GUARD: ThreadExitGuard = const { ThreadExitGuard };
    }

    #[inline]
    pub(crate) fn get_thread_shard() -> usize {
        match THREAD_SHARD.get() {
            shard_index @ ..SHARD_COUNT => shard_index,
            _ => assign_shard(),
        }
    }

    /// Selects the shard with the fewest live threads. Ties use the lowest index, so that a new
    /// thread reuses the memory cached by one that has exited.
    #[cold]
    fn assign_shard() -> usize {
        loop {
            let counts = THREAD_COUNTS.iter().map(|count| count.load(Relaxed));
            let (count, shard_index) = counts.zip(0..).min().unwrap_or_default();
            if THREAD_COUNTS[shard_index]
                .compare_exchange(count, count + 1, Relaxed, Relaxed)
                .is_ok()
            {
                THREAD_SHARD.set(shard_index);
                let _ = EXIT_GUARD.try_with(|_| ());
                return shard_index;
            }
        }
    }
}
