//! Writes the report that the `report` setting requests: periodically, at a failure and at exit.

use std::path::Path;
use std::string::{String, ToString};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use super::reporting::{REPORT_BYTES, build_report, capture_snapshot};
use super::uncounted::run_uncounted;
use crate::observe::{self, Report};
use crate::sys::{self, address_space, call_stack};
use crate::{DeviceStats, ReportTo};

/// A larger binary has its symbols loaded only if the process has address space to spare.
const MAX_RESERVE_BYTES: usize = 64 << 20;

pub(super) struct ReportWriter {
    target: Option<ReportTo>,
    /// The process that set `target`. `Some` once the exit handler is registered.
    owner_pid: Option<u32>,
    is_pool_enabled: bool,
}

/// It is held from a snapshot until its file is in place, so an older report never replaces a
/// newer one. Device callbacks run outside it, because they may wait for a thread whose
/// allocation has failed, or call `configure`.
static WRITER: Mutex<ReportWriter> =
    Mutex::new(ReportWriter { target: None, owner_pid: None, is_pool_enabled: true });

pub(super) fn lock_writer() -> MutexGuard<'static, ReportWriter> {
    WRITER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn set_target(target: Option<ReportTo>, is_pool_enabled: bool) {
    if let Some(ReportTo::File(path)) = &target
        && let Some(directory) = path.parent()
        && let Err(error) = sys::check_directory_writable(directory)
    {
        sys::print_warning(format_args!(
            "cannot write the report to directory {}: {error}",
            directory.display()
        ));
    }
    if target.is_some() && is_pool_enabled {
        let bytes = REPORT_BYTES + call_stack::estimate_symbol_bytes();
        address_space::acquire_reserve(bytes.min(MAX_RESERVE_BYTES));
    }
    let owner_pid = Some(std::process::id());
    let writer = ReportWriter { target, owner_pid, is_pool_enabled };
    let previous = core::mem::replace(&mut *lock_writer(), writer);
    if previous.owner_pid.is_none() {
        sys::register_exit_handler(write_exit_report);
    }
}

/// Whether there is a file to replace, and the memory for it. A pipe would get every version.
pub(super) fn can_write_periodically() -> bool {
    let is_replaceable = |path: &Path| path.metadata().ok().is_none_or(|file| file.is_file());
    address_space::is_available(REPORT_BYTES)
        && lock_writer().get_path().is_some_and(is_replaceable)
}

/// Returns false if the file was not replaced. Only the report at exit prints the cause.
pub(super) fn write_periodic_report(devices: Vec<(String, DeviceStats)>) -> bool {
    let writer = lock_writer();
    let Some(path) = writer.get_path() else { return false };
    build_report(writer.is_pool_enabled, devices).write(path).is_ok()
}

/// It omits the devices, whose callbacks may need a lock that the failing thread holds.
pub(super) fn write_failure_report() {
    let writer = lock_writer();
    if writer.target.is_none() {
        return;
    }
    let snapshot = capture_snapshot(writer.is_pool_enabled, Vec::new());
    // Loading symbols takes far more memory than the rest, and may end the process.
    if let Some(path) = writer.get_path() {
        let _ = snapshot.build_report().write(path);
    }
    snapshot.load_symbols();
    let report = snapshot.build_report();
    writer.write_file(&report);
    print_summary(&report);
}

extern "C" fn write_exit_report() {
    if !lock_writer().has_exit_report() {
        return;
    }
    address_space::release_reserve();
    run_uncounted(|| {
        let devices = observe::devices();
        let mut writer = lock_writer();
        let report = build_report(writer.is_pool_enabled, devices);
        writer.write_file(&report);
        // The report thread must not start another file while the process exits.
        if writer.target.take() == Some(ReportTo::Stderr) {
            print_summary(&report);
        }
    });
}

fn print_summary(report: &Report) {
    sys::write_stderr(report.to_string().as_bytes());
}

impl ReportWriter {
    /// False in a forked child.
    fn is_owner(&self) -> bool {
        self.owner_pid == Some(std::process::id())
    }

    fn has_exit_report(&self) -> bool {
        self.get_path().is_some() || (self.target.is_some() && self.is_owner())
    }

    fn get_path(&self) -> Option<&Path> {
        let Some(ReportTo::File(path)) = &self.target else { return None };
        // Without `{pid}`, a forked child would overwrite its parent's file.
        (self.is_owner() || path.to_str().is_some_and(|path| path.contains("{pid}")))
            .then_some(path)
    }

    fn write_file(&self, report: &Report) {
        if let Some(Err(error)) = self.get_path().map(|path| report.write(path)) {
            sys::print_warning(format_args!("{error}"));
        }
    }
}
