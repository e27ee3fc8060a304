//! The kernels' parallel loop, on the threads of candle's elementwise operations.
//!
//! Those threads spin for about half a millisecond after each operation, and `backward` runs one
//! between any two kernels. Threads of another pool would compete with them for the cores.
//!
//! No task of that pool takes a tensor's lock, so a caller may hold such locks. To keep it so, a
//! task here must not call into candle.

#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::utils::barrier_pool;
use pool_core::parallel as fallback;

/// Held while a loop runs on candle's pool, which runs one loop at a time and is not re-entrant.
static POOL_LOCK: Mutex<()> = Mutex::new(());

/// The number of threads to partition work for. It is constant, so that a checkpoint's
/// recomputation rounds as its forward pass did on whichever thread it runs.
pub(crate) fn get_thread_count() -> usize {
    // The first call records the process that owns the pool's threads.
    static THREAD_COUNT: LazyLock<usize> = LazyLock::new(|| {
        fallback::is_forked_child();
        barrier_pool().n_workers() + 1
    });
    *THREAD_COUNT
}

/// Calls `run_task` on each of `tasks`. A panic in a task resumes on the calling thread.
pub(crate) fn for_each<I: ExactSizeIterator + Send>(tasks: I, run_task: impl Fn(I::Item) + Sync) {
    if tasks.len() <= 1 {
        return tasks.for_each(run_task);
    }
    let queue = Mutex::new(tasks);
    let pop_task = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    run_on_all_threads(&|| core::iter::from_fn(pop_task).for_each(&run_task));
}

fn run_on_all_threads(function: &(dyn Fn() + Sync)) {
    // A forked child lacks the pool's threads, and a concurrent caller should not wait for them.
    let Some(guard) = POOL_LOCK.try_lock().ok().filter(|_| !fallback::is_forked_child()) else {
        return fallback::for_each(0..get_thread_count(), |_| function());
    };
    // A panic that unwound through `execute` would poison candle's pool for the whole process.
    let panic_payload = Mutex::new(None);
    barrier_pool().execute(|_| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(function)) {
            *panic_payload.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    });
    drop(guard);
    if let Some(payload) = panic_payload.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_loops_run_each_task_once_after_a_panic() {
        let result = catch_unwind(|| for_each(0..100, |index| panic!("task {index}")));
        assert!(result.is_err());
        let mut run_counts = [[0; 10]; 10];
        for_each(run_counts.iter_mut(), |row| for_each(row.iter_mut(), |count| *count += 1));
        assert_eq!(run_counts, [[1; 10]; 10]);
        barrier_pool().execute(|_| ());
    }
}
