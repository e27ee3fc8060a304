//! The leak detector's findings, and the warning about new ones.

use core::cmp::Reverse;
use core::ops::RangeInclusive;
use std::alloc::System;
use std::io::{Cursor, Write};
use std::string::String;
use std::vec::Vec;

use super::leak_detector::{Tick, Usage};
use super::report::text::format_blocks;
use super::sites::{Origin, SiteTable};
use super::spans::SPAN_TREE;
use crate::stats::ByteCount;

/// The number of origins that a warning names.
const MAX_WARNING_ORIGINS: usize = 3;

pub(super) struct Leak {
    pub(super) origin: Origin,
    pub(super) sizes: RangeInclusive<usize>,
    start_tick: Tick,
    pub(super) growth: Usage,
    pub(super) rate_bytes: u64,
}

/// Origins that are leaking, largest growth first. It is in memory from the system allocator.
pub(super) struct LeakList {
    pub(super) leaks: Vec<Leak, System>,
    pub(super) unit: &'static str,
}

impl LeakList {
    /// With `is_warning`, lists only the origins that have had no warning, and marks them.
    pub(super) fn collect(table: &mut SiteTable, tick: Tick, is_warning: bool) -> Option<Self> {
        let mut leaks = Vec::new_in(System);
        for state in table.origins.iter_mut().filter(|state| state.trend.is_leak(tick.number)) {
            if !is_warning || !core::mem::replace(&mut state.trend.has_warned, true) {
                let (growth, rate_bytes) = (state.trend.get_growth(), state.trend.get_rate());
                leaks.try_reserve(1).ok()?;
                leaks.push(Leak {
                    origin: state.origin,
                    sizes: 0..=0,
                    start_tick: state.trend.start_tick,
                    growth,
                    rate_bytes,
                });
            }
        }
        leaks.sort_unstable_by_key(|leak| (Reverse(leak.growth.bytes), leak.origin));
        leaks
            .iter_mut()
            .for_each(|leak| leak.sizes = table.find_size_range(leak.origin, leak.start_tick));
        (!leaks.is_empty())
            .then_some(Self { leaks, unit: if tick.is_step { "step" } else { "second" } })
    }

    pub(super) fn sum_rates(&self) -> u64 {
        self.leaks.iter().map(|leak| leak.rate_bytes).sum()
    }

    /// Yields the leaks that a warning names.
    pub(super) fn iter_largest(&self) -> impl Iterator<Item = &Leak> + Clone {
        self.leaks.iter().take(MAX_WARNING_ORIGINS)
    }

    /// Prints one line, without allocating. `call_sites` follows [`Self::iter_largest`], or is empty.
    pub(super) fn print_warning(&self, call_sites: &[String]) {
        // The text is buffered so that the system call runs without the lock. It may be truncated.
        let mut text = Cursor::new([0; 900]);
        // The allocator may have been entered under a lock that ranks after the tree's.
        let tree = SPAN_TREE.lock_unless_reentrant();
        for (index, leak) in self.iter_largest().enumerate() {
            let span = tree
                .as_ref()
                .filter(|_| leak.origin.span != 0)
                .map(|tree| tree.format_path(leak.origin.span));
            let blocks = format_blocks(leak.growth.blocks.max(1), &leak.sizes, span, &[]);
            let _ = write!(text, "{}{blocks}", if index == 0 { "" } else { "; " });
            if let Some(call_site) = call_sites.get(index).filter(|text| !text.is_empty()) {
                let _ = write!(text, " at {call_site}");
            }
        }
        drop(tree);
        let text = text.get_ref()[..text.position() as usize]
            .utf8_chunks()
            .next()
            .map_or("", |chunk| chunk.valid());
        let (rate, unit) = (ByteCount(self.sum_rates()), self.unit);
        let total = ByteCount(self.leaks.iter().map(|leak| leak.growth.bytes).sum::<usize>());
        crate::sys::print_warning(format_args!(
            "memory keeps growing, by {rate} a {unit} ({total} so far). Accumulating: {text}"
        ));
    }
}
