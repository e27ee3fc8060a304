//! Memory profiling: spans, steps, the leak detector and reports.
//!
//! With the `watch` or `report` [setting](crate::Settings), each tensor-sized block is recorded with
//! its size, its [`span`] and, with the `call-stacks` feature, its call stack.
//! [`global::report`](crate::global::report) returns the result.

#![forbid(unsafe_code)]

mod call_sites;
mod devices;
#[cfg(unix)]
mod fork;
mod leak_detector;
mod leaks;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod recorder;
mod report;
mod sites;
mod snapshot;
mod spans;
mod stacks;
mod symbols;
mod timeline;
#[cfg(feature = "tracing")]
mod tracing;

pub use devices::{devices, register_device};
#[cfg(unix)]
pub(crate) use fork::*;
pub(crate) use recorder::{
    get_step_number, is_recording, print_leak_warning, record_allocation, record_failure,
    record_free, record_sample, record_step, set_recording,
};
pub use report::{
    BlockCounts, CallSite, CallStack, FailedAllocation, FailureCause, Frame, Growth, Holding,
    Report, Sample, SizeCount, StepStats,
};
pub(crate) use snapshot::Snapshot;
pub use spans::{Span, span};
#[cfg(feature = "tracing")]
pub use tracing::TracingLayer;
