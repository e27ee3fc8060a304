//! Paces the collapse of base pages into huge pages, on the purge thread.

#![forbid(unsafe_code)]

use core::time::Duration;
use std::time::Instant;

use super::HEAP;
use crate::heap::CollapseCursor;
use crate::sys;

/// Collapsing takes at most one part in this many of the program's CPU time.
const CPU_SHARE_DIVISOR: u32 = 16;

/// The most polls between two passes. The wait doubles after each pass that collapses nothing.
const MAX_WAIT_COUNT: u32 = 64;

#[derive(Default)]
pub(super) struct Collapser {
    cursor: CollapseCursor,
    /// The polls to skip after the current pass, and those still to skip.
    wait_count: u32,
    remaining_wait_count: u32,
}

impl Collapser {
    /// Continues the pass, in a poll interval in which the program used `cpu_time` and reused memory.
    pub(super) fn poll(&mut self, cpu_time: Duration, interval: Duration) {
        if self.remaining_wait_count > 0 {
            self.remaining_wait_count -= 1;
            return;
        }
        let deadline = Instant::now() + (cpu_time / CPU_SHARE_DIVISOR).min(interval / 8);
        let is_enabled = sys::are_huge_pages_enabled();
        while Instant::now() < deadline {
            match is_enabled.then(|| HEAP.run_collapse_step(&mut self.cursor)).flatten() {
                Some(true) => self.wait_count = 0,
                Some(false) => {}
                None => {
                    self.cursor = CollapseCursor::default();
                    self.remaining_wait_count = self.wait_count;
                    self.wait_count = (2 * self.wait_count).clamp(1, MAX_WAIT_COUNT);
                    break;
                }
            }
        }
    }
}
