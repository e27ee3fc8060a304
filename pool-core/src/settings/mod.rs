//! The settings of the process-wide pool.

mod parse;

use core::time::Duration;
use std::path::PathBuf;

pub use parse::BadSetting;
pub(crate) use parse::is_enabled;

/// The settings of the process-wide pool, for [`global::configure`](crate::global::configure).
///
/// Each field's key in `TENSOR_POOL` is given in brackets. The same text can be parsed:
///
/// ```
/// use pool_core::{Settings, global};
///
/// let settings = Settings { budget_bytes: Some(2 << 30), poison: true, ..Settings::default() };
/// assert_eq!("budget=2GiB, poison".parse(), Ok(settings.clone()));
/// global::configure(settings);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// (`cache`) The limit on cached bytes. Unlimited by default.
    pub max_free_bytes: Option<usize>,
    /// (`idle`) The idle time after which the cache is released. An active program releases the
    /// memory that it leaves unused for 1.5 times as long. 3 s by default.
    pub idle_delay: Duration,
    /// (`release_thread`) Whether a background thread releases memory. Without it only `trim`, the
    /// cache limit and the program's own allocations do, and no report is written periodically.
    /// True by default.
    pub release_thread: bool,
    /// (`huge_pages`) Whether fresh memory for dense blocks requests huge pages. True by default.
    pub huge_pages: bool,
    /// (`budget`) An allocation fails if the busy bytes would exceed this limit. Inside a
    /// framework's operation that aborts the process. No budget by default.
    pub budget_bytes: Option<usize>,
    /// (`poison`) Fills freed and uninitialised blocks with NaNs, and aborts when a freed one is
    /// found to have been written. False by default.
    pub poison: bool,
    /// (`watch`) Records sizes, spans and a timeline for [`global::report`](crate::global::report),
    /// and warns if memory keeps growing. False by default. A report implies it.
    pub watch: bool,
    /// (`report`) The destination of a report at process exit and at the first failed allocation.
    /// A file is also replaced every 4 s. None by default.
    pub report: Option<ReportTo>,
}

/// The destination of the report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReportTo {
    /// A short summary on standard error.
    Stderr,
    /// A `.json`, `.html` or `.pb.gz` file. `{pid}` in the path is replaced by the process ID.
    File(PathBuf),
}

impl Settings {
    pub(crate) const DEFAULT: Self = Self {
        max_free_bytes: None,
        idle_delay: Duration::from_secs(3),
        release_thread: true,
        huge_pages: true,
        budget_bytes: None,
        poison: false,
        watch: false,
        report: None,
    };
}

impl Default for Settings {
    fn default() -> Self {
        Self::DEFAULT
    }
}
