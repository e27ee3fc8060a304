//! Applies settings.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use super::{HEAP, purge_thread, report_thread, report_writer};
use crate::{ReportTo, Settings, observe, pool, sys};

pub(super) struct Config {
    /// The value of `TENSOR_POOL` at initialisation. It overrides `configure`, key by key.
    environment_value: Vec<u8>,
    pub(super) settings: Settings,
    is_enabled: bool,
}

/// A blocking mutex, because applying settings makes system calls.
static CONFIG: Mutex<Config> = Mutex::new(Config {
    environment_value: Vec::new(),
    settings: Settings::DEFAULT,
    is_enabled: true,
});

pub(super) fn lock_config() -> MutexGuard<'static, Config> {
    CONFIG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Applies `TENSOR_POOL`, and prints a warning for each invalid setting.
pub(super) fn load_environment(is_enabled: bool) {
    let mut config = lock_config();
    config.is_enabled = is_enabled;
    config.environment_value = sys::read_settings_variable();
    config.apply(Settings::default());
}

/// Runs `allocate` with the heap's budget suspended.
pub(super) fn with_budget_suspended<R>(allocate: impl FnOnce() -> R) -> R {
    let config = lock_config();
    HEAP.configure(&Settings { budget_bytes: None, report: None, ..config.settings });
    let result = allocate();
    HEAP.configure(&config.settings);
    result
}

impl Config {
    pub(super) fn apply(&mut self, mut settings: Settings) {
        settings.apply(&self.environment_value, drop);
        if let Some(ReportTo::File(path)) = &mut settings.report {
            // The program may change its working directory before it exits.
            *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
        }
        if settings.report != self.settings.report {
            report_writer::set_target(settings.report.clone(), self.is_enabled);
        }
        report_thread::configure(&settings);
        HEAP.configure(&settings);
        purge_thread::configure(&settings);
        pool::policy::configure(&settings, self.is_enabled);
        observe::set_recording(
            settings.watch || settings.report.is_some(),
            HEAP.usage.get_current(),
        );
        self.settings = settings;
    }
}
