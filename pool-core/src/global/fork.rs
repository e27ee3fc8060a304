//! Holds every lock across `fork`, so that the child inherits no partial update.

use core::cell::Cell;
use core::mem::ManuallyDrop;
use std::sync::MutexGuard;

use super::config::{self, Config};
use super::report_writer::{self, ReportWriter};
use super::{HEAP, purge_thread, report_thread, uncounted};
use crate::sync::Guard;
use crate::{heap, observe, pool, sys};

/// In lock order: code that holds one of these may acquire any later one. The locks of
/// `pool::fork`, which releases them itself, rank between the registries and the recorder.
type ForkGuards = (
    MutexGuard<'static, Config>,
    MutexGuard<'static, ReportWriter>,
    observe::RegistryForkGuard,
    observe::RecorderForkGuard,
    heap::ForkGuard<'static>,
    Guard<'static, uncounted::BlockTable>,
);

std::thread_local! {
    /// `ManuallyDrop` avoids a thread-local destructor, whose registration may allocate.
    static GUARDS: Cell<Option<ManuallyDrop<ForkGuards>>> = const { Cell::new(None) };
}

/// Racing threads may each call this: the handlers are idempotent.
pub(super) fn register_handlers() {
    pool::fork::register_handlers();
    sys::register_fork_handlers(prepare_fork, finish_fork, finish_fork_in_child);
}

extern "C" fn prepare_fork() {
    let guards = GUARDS.take().unwrap_or_else(|| {
        // Free pages shared with a child would be copied and split when the parent reuses them.
        HEAP.trim();
        let (config, writer) = (config::lock_config(), report_writer::lock_writer());
        let registries = observe::lock_registries();
        pool::fork::prepare_fork();
        let (recorder, heap) = (observe::lock_recorder(), HEAP.lock_for_fork());
        ManuallyDrop::new((config, writer, registries, recorder, heap, uncounted::BLOCKS.lock()))
    });
    GUARDS.set(Some(guards));
}

extern "C" fn finish_fork() {
    drop(GUARDS.take().map(ManuallyDrop::into_inner));
}

extern "C" fn finish_fork_in_child() {
    purge_thread::reset();
    report_thread::reset_after_fork();
    finish_fork();
}
