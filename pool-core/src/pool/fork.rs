//! Holds the process-wide pool locks across `fork`, so that the child inherits no partial update.

#![forbid(unsafe_code)]

use core::cell::Cell;
use core::mem::ManuallyDrop;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::MutexGuard;

use super::all_shards::AllShardsGuard;
use super::{reclaim_thread, shared, weak};
use crate::sync::{SHARD_COUNT, TrackedGuard};
use crate::sys;

/// In lock order.
type ForkGuards = (
    MutexGuard<'static, ()>,
    TrackedGuard<'static, weak::Registry>,
    Option<AllShardsGuard<'static>>,
);

std::thread_local! {
    /// `ManuallyDrop` avoids a thread-local destructor, whose registration may allocate.
    static GUARDS: Cell<Option<ManuallyDrop<ForkGuards>>> = const { Cell::new(None) };
}

/// Racing threads may each register the handlers, which are idempotent.
pub(crate) fn register_handlers() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Relaxed) {
        sys::register_fork_handlers(prepare_fork, finish_fork, finish_fork_in_child);
        IS_REGISTERED.store(true, Relaxed);
    }
}

/// A handler that is registered later, and so runs earlier, may call this to fix the lock order.
pub(crate) extern "C" fn prepare_fork() {
    let guards = GUARDS.take().unwrap_or_else(|| {
        ManuallyDrop::new((
            reclaim_thread::lock_polling(),
            weak::REGISTRY.lock(),
            shared::SHARED.get().map(|pool| pool.get_store().lock_all_shards(SHARD_COUNT - 1)),
        ))
    });
    GUARDS.set(Some(guards));
}

extern "C" fn finish_fork() {
    drop(GUARDS.take().map(ManuallyDrop::into_inner));
}

extern "C" fn finish_fork_in_child() {
    reclaim_thread::reset_after_fork();
    finish_fork();
}
