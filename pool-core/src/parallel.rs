//! A parallel loop that is safe to run while the caller holds a lock.
//!
//! A rayon iterator waits for queued jobs, and a waiting worker steals unrelated ones. Both
//! deadlock if another job needs a lock that the caller holds. Here the caller runs tasks itself,
//! never steals, and waits only for tasks that have started. The loop therefore also finishes when
//! every worker is blocked.

use std::any::Any;
use std::boxed::Box;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// How long the caller polls for the last tasks before it blocks, which costs a wake-up.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);

/// Calls `run_task` on each of `tasks`, on the calling thread and on idle rayon workers.
///
/// A panic in a task resumes on the calling thread.
pub fn for_each<I: ExactSizeIterator + Send>(tasks: I, run_task: impl Fn(I::Item) + Sync) {
    // A rayon pool that a forked child has created and installed is usable.
    if tasks.len() <= 1 || (is_forked_child() && rayon::current_thread_index().is_none()) {
        return tasks.for_each(run_task);
    }
    let worker_count = tasks.len().min(rayon::current_num_threads()) - 1;
    let queue = Mutex::new(tasks);
    let pop_task = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    run_with_workers(worker_count, &|| core::iter::from_fn(pop_task).for_each(&run_task));
}

/// Whether this process was forked from one that had called this function.
///
/// A forked child has none of its parent's worker threads, and they may have held locks at the fork.
pub fn is_forked_child() -> bool {
    static FIRST_PROCESS_ID: AtomicU32 = AtomicU32::new(0);
    let process_id = std::process::id();
    let first = FIRST_PROCESS_ID.compare_exchange(0, process_id, Relaxed, Relaxed);
    first.is_err_and(|first| first != process_id)
}

struct Job {
    /// A worker holds the read lock while it runs the function. `None` once the caller is done.
    function: RwLock<Option<&'static (dyn Fn() + Sync)>>,
    panic_payload: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job {
    fn run(&self, function: &dyn Fn()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(function)) {
            let previous =
                self.panic_payload.lock().unwrap_or_else(PoisonError::into_inner).replace(payload);
            // Dropping a payload may panic, and this function must not unwind.
            core::mem::forget(previous);
        }
    }

    /// Waits for the workers that are running the function, and keeps the others from starting.
    fn revoke(&self) {
        let start = Instant::now();
        while start.elapsed() < SPIN_TIMEOUT {
            if let Ok(mut function) = self.function.try_write() {
                *function = None;
                return;
            }
            std::thread::yield_now();
        }
        *self.function.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Revokes the job on every exit path, including a panic in `rayon::spawn`.
struct RevokeGuard<'a>(&'a Job);

impl Drop for RevokeGuard<'_> {
    fn drop(&mut self) {
        self.0.revoke();
    }
}

fn run_with_workers(worker_count: usize, function: &(dyn Fn() + Sync)) {
    // SAFETY: the reference must not be used after this call returns. Workers use it only under the
    // read lock, and `guard` replaces it with `None` under the write lock before the return.
    let erased =
        unsafe { core::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(function) };
    let job =
        Arc::new(Job { function: RwLock::new(Some(erased)), panic_payload: Mutex::new(None) });
    let guard = RevokeGuard(&job);
    for _ in 0..worker_count {
        let job = job.clone();
        rayon::spawn(move || {
            if let Ok(function) = job.function.try_read()
                && let Some(function) = *function
            {
                job.run(function);
            }
        });
    }
    job.run(function);
    drop(guard);
    let payload = job.panic_payload.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(payload) = payload {
        resume_unwind(payload);
    }
}

#[cfg(test)]
mod tests {
    use super::for_each;

    #[test]
    fn each_task_runs_once() {
        for task_count in [0, 1, 2, 1000] {
            let mut run_counts = std::vec![0; task_count];
            for_each(run_counts.iter_mut(), |count| *count += 1);
            assert!(run_counts.iter().all(|&count| count == 1));
        }
    }

    #[test]
    #[should_panic = "task 77"]
    fn task_panic_resumes_on_the_caller() {
        for_each(0..100, |index| assert!(index != 77, "task {index}"));
    }
}
