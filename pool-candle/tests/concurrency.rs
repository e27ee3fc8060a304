//! Threaded kernels must finish beside other threads' locks and loops, and after `fork`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Var};
use candle_nn::Optimizer;
use pool_candle::optim::{AdamW, clip_grad_norm};
use rayon::prelude::*;

/// Only a deadlock reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Steps a variable through `execute` while another thread reads it in parallel iterators.
fn step_during_parallel_reads(execute: fn(&mut (dyn FnMut() + Send))) {
    let var = Var::ones((600, 500), DType::F32, &Device::Cpu).unwrap();
    let mut optimizer = AdamW::new_lr(vec![var.clone()], 1e-3).unwrap();
    let mut gradients = GradStore::default();
    let gradient = var.ones_like().unwrap();
    gradients.insert(&var, gradient.clone());
    let vars = [var.clone()];
    let is_finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_finished.load(Ordering::Relaxed) {
                (0..600).into_par_iter().for_each(|row| {
                    var.get(row).unwrap().to_vec1::<f32>().unwrap();
                    gradient.get(row).unwrap().to_vec1::<f32>().unwrap();
                });
            }
        });
        for step in 1..=40 {
            execute(&mut || {
                clip_grad_norm(&mut gradients, &vars, 1.0 / f64::from(step)).unwrap();
                optimizer.step(&gradients).unwrap();
            });
        }
        is_finished.store(true, Ordering::Relaxed);
    });
}

#[test]
fn clipping_and_adamw_do_not_deadlock_with_parallel_readers() {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        step_during_parallel_reads(|step| step());
        // A worker that waits for other jobs may steal a reader's job while it holds the lock.
        step_during_parallel_reads(|step| rayon::scope(|_| step()));
        sender.send(()).unwrap();
    });
    receiver.recv_timeout(TIMEOUT).expect("the optimizer deadlocked");
}

/// Runs a kernel that is large enough for several tasks.
fn run_threaded_kernel() -> Vec<f32> {
    let input = pool_candle::from_fn(100_000, |index| (index % 7) as f32, &Device::Cpu);
    input.and_then(|input| pool_candle::ops::silu(&input)?.to_vec1()).unwrap()
}

#[test]
fn concurrent_callers_get_the_same_result() {
    let expected = run_threaded_kernel();
    (0..8).into_par_iter().for_each(|_| assert!(run_threaded_kernel() == expected));
}

#[cfg(unix)]
#[test]
fn kernels_run_in_a_forked_child() {
    let expected = run_threaded_kernel();
    // SAFETY: the child takes no lock but the allocator's, which `fork` resets, and ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: neither call has a precondition.
        unsafe {
            libc::alarm(TIMEOUT.as_secs() as u32);
            libc::_exit((run_threaded_kernel() != expected).into());
        }
    }
    let mut status = -1;
    // SAFETY: `status` is valid for writes.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
