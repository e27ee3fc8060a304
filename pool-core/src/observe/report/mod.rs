//! The report as plain data, and its output formats.

mod file;
mod json;
#[cfg(feature = "call-stacks")]
mod pprof;
pub(super) mod text;

use core::ops::RangeInclusive;
use std::string::String;
use std::vec::Vec;

use crate::{DeviceStats, GlobalStats};

/// The statistics of one step, from [`step`](crate::step).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct StepStats {
    /// The step's number, starting at 1.
    pub number: u64,
    /// The maximum of the busy bytes during the step.
    pub peak_busy_bytes: usize,
    /// The total size of the step's allocations.
    pub allocated_bytes: u64,
    /// The change in busy bytes over the step.
    pub kept_bytes: i64,
    /// The busy bytes at the end of the step.
    pub busy_bytes: usize,
}

/// Blocks of one span and size that were live at the same time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// The names of the nested spans, separated by ` > `. Empty outside any span.
    pub span: String,
    /// A single size, unless the limit on distinct sizes was exceeded.
    pub sizes: RangeInclusive<usize>,
    /// The number of blocks.
    pub blocks: usize,
    /// Their total size.
    pub bytes: usize,
    /// In [`Growth::piling_up`], the call site as text. Otherwise empty.
    pub call_site: String,
}

/// A function in a call stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Frame {
    /// The demangled name, without generic arguments.
    pub function: String,
    /// The source file, if the binary has line tables.
    pub file: Option<String>,
    /// The line of the call, if the binary has line tables.
    pub line: Option<u32>,
}

/// The blocks of one call stack or call site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockCounts {
    /// The bytes that were live at the process's peak.
    pub peak_bytes: usize,
    /// The blocks that were live at the process's peak.
    pub peak_blocks: usize,
    /// The bytes that are live now.
    pub live_bytes: usize,
    /// The blocks that are live now.
    pub live_blocks: usize,
    /// The total size of all allocations.
    pub allocated_bytes: u64,
    /// The number of allocations.
    pub allocations: u64,
}

impl BlockCounts {
    pub(super) fn add(&mut self, other: Self) {
        self.peak_bytes += other.peak_bytes;
        self.peak_blocks += other.peak_blocks;
        self.live_bytes += other.live_bytes;
        self.live_blocks += other.live_blocks;
        self.allocated_bytes += other.allocated_bytes;
        self.allocations += other.allocations;
    }
}

/// A call stack, without the frames of std and the allocator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallStack {
    /// Indices into [`Report::frames`], outermost first. Empty if the stack is unknown.
    pub frames: Vec<usize>,
    /// The blocks that it allocated.
    pub counts: BlockCounts,
}

/// A call from the program into its framework, or directly into the allocator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallSite {
    /// The program's innermost frame. `None` on a framework's worker thread, or if it is unknown.
    pub caller: Option<Frame>,
    /// The framework function that it called, such as `Tensor::matmul`. It may be empty.
    pub operation: String,
    /// The blocks that it allocated.
    pub counts: BlockCounts,
}

/// All allocations of one size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizeCount {
    /// A single size, unless the limit on distinct sizes was exceeded.
    pub sizes: RangeInclusive<usize>,
    /// The number of allocations.
    pub allocations: u64,
    /// Their total size.
    pub bytes: u64,
}

/// The state of the pool at the end of a time interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// Microseconds since recording started.
    pub micros: u64,
    /// The maximum of the busy bytes since the previous sample.
    pub peak_busy_bytes: usize,
    /// Bytes in live blocks.
    pub busy_bytes: usize,
    /// Cached bytes.
    pub free_bytes: usize,
    /// The number of the last step that had ended.
    pub steps: u64,
    /// The process's anonymous resident set size. It is read on Linux, at most every 10 ms.
    pub resident_bytes: Option<usize>,
}

/// The growth that the leak detector found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Growth {
    /// The increase in live bytes per [`unit`](Self::unit).
    pub rate_bytes: u64,
    /// `"step"`, or `"second"` if the program marks no steps.
    pub unit: &'static str,
    /// The blocks that accumulated, by span and call stack, largest total first.
    pub piling_up: Vec<Holding>,
}

/// The reason why an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureCause {
    /// It would have exceeded the [budget](crate::Settings::budget_bytes).
    OverBudget,
    /// The operating system refused the memory.
    OutOfMemory,
}

/// An allocation that failed, of any size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedAllocation {
    /// The requested bytes.
    pub size: usize,
    /// The reason for the failure.
    pub cause: FailureCause,
    /// The span of the request. Empty outside any span.
    pub span: String,
    /// The call site as text. Empty if it is unknown.
    pub call_site: String,
}

/// A profile of the tensor-sized blocks. `Display` gives a short summary.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Smaller blocks are not counted.
    pub min_tensor_bytes: usize,
    /// The pool's current statistics.
    pub stats: GlobalStats,
    /// The maximum of the busy bytes. While the pool records, `reset_peak` does not lower it.
    pub peak_busy_bytes: usize,
    /// The span in which the peak was reached. Empty outside any span.
    pub peak_span: String,
    /// The number of the last recorded step.
    pub steps: u64,
    /// The blocks that were live at the peak, largest total first. They sum to `peak_busy_bytes`.
    pub at_peak: Vec<Holding>,
    /// The blocks that are live now, largest total first.
    pub alive: Vec<Holding>,
    /// The allocations by size, largest total first.
    pub sizes: Vec<SizeCount>,
    /// The call sites, by bytes at the peak. It needs the `call-stacks` feature.
    pub call_sites: Vec<CallSite>,
    /// The call stacks, by bytes at the peak. Without the `call-stacks` feature, one empty stack.
    pub stacks: Vec<CallStack>,
    /// The frames that `stacks` refers to.
    pub frames: Vec<Frame>,
    /// At most 1,000 samples over the whole recording.
    pub timeline: Vec<Sample>,
    /// Set if the leak detector found growth that has not ended.
    pub growth: Option<Growth>,
    /// The first allocation that failed during the recording.
    pub failed_allocation: Option<FailedAllocation>,
    /// The registered devices.
    pub devices: Vec<(String, DeviceStats)>,
    /// Advice, and the reason for any missing data.
    pub notes: Vec<String>,
}

impl Report {
    /// The percentage of allocations that were served from cached memory.
    pub fn reuse_percent(&self) -> f64 {
        100.0 * self.stats.hits as f64 / (self.stats.hits + self.stats.misses).max(1) as f64
    }
}
