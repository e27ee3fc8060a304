//! The report's JSON.
//!
//! It does not use serde_json. Linking that adds `PartialEq<Value>` to every number, and then a
//! program's `assert_eq!(shape, &[])` no longer compiles.

use nojson::{DisplayJson, array, object};

use super::{BlockCounts, FailureCause, Frame, Holding, Report};

/// Incremented when a key is removed or changes its meaning, but not when one is added.
const FORMAT_VERSION: u32 = 1;

macro_rules! members {
    ($($key:literal: $value:expr),* $(,)?) => {
        object(move |members| {
            $(members.member($key, &$value)?;)*
            Ok(())
        })
    };
}

fn serialize_rows<'a, T, Row: DisplayJson>(
    items: &'a [T],
    row: impl Fn(&'a T) -> Row,
) -> impl DisplayJson {
    array(move |array| array.elements(items.iter().map(&row)))
}

fn serialize_holdings(items: &[Holding]) -> impl DisplayJson {
    serialize_rows(items, |row| {
        members! {
            "span": row.span, "min_size": row.sizes.start(), "max_size": row.sizes.end(),
            "blocks": row.blocks, "bytes": row.bytes, "call_site": row.call_site,
        }
    })
}

fn serialize_frame(frame: &Frame) -> impl DisplayJson {
    members! { "function": frame.function, "file": frame.file, "line": frame.line }
}

fn serialize_counts(counts: &BlockCounts) -> impl DisplayJson {
    members! {
        "peak_bytes": counts.peak_bytes, "peak_blocks": counts.peak_blocks,
        "live_bytes": counts.live_bytes, "live_blocks": counts.live_blocks,
        "allocated_bytes": counts.allocated_bytes, "allocations": counts.allocations,
    }
}

pub(super) fn serialize_report(report: &Report) -> impl DisplayJson + core::fmt::Display {
    members! {
        "format_version": FORMAT_VERSION,
        "min_tensor_bytes": report.min_tensor_bytes,
        "peak_busy_bytes": report.peak_busy_bytes,
        "peak_span": report.peak_span,
        "busy_bytes": report.stats.busy_bytes,
        "free_bytes": report.stats.free_bytes,
        "shared_free_bytes": report.stats.shared_free_bytes,
        "allocated_bytes": report.stats.allocated_bytes,
        "hits": report.stats.hits,
        "misses": report.stats.misses,
        "steps": report.steps,
        "at_peak": serialize_holdings(&report.at_peak),
        "alive": serialize_holdings(&report.alive),
        "sizes": serialize_rows(&report.sizes, |row| members! {
            "min_size": row.sizes.start(), "max_size": row.sizes.end(),
            "allocations": row.allocations, "bytes": row.bytes,
        }),
        "call_sites": serialize_rows(&report.call_sites, |row| members! {
            "caller": row.caller.as_ref().map(serialize_frame), "operation": row.operation,
            "counts": serialize_counts(&row.counts),
        }),
        "stacks": serialize_rows(&report.stacks, |row| members! {
            "frames": row.frames, "counts": serialize_counts(&row.counts),
        }),
        "frames": serialize_rows(&report.frames, serialize_frame),
        "timeline": serialize_rows(&report.timeline, |sample| members! {
            "micros": sample.micros, "peak_busy_bytes": sample.peak_busy_bytes,
            "busy_bytes": sample.busy_bytes, "free_bytes": sample.free_bytes, "steps": sample.steps,
            "resident_bytes": sample.resident_bytes,
        }),
        "growth": report.growth.as_ref().map(|growth| members! {
            "rate_bytes": growth.rate_bytes, "unit": growth.unit,
            "piling_up": serialize_holdings(&growth.piling_up),
        }),
        "failed_allocation": report.failed_allocation.as_ref().map(|failure| members! {
            "size": failure.size, "span": failure.span, "call_site": failure.call_site,
            "cause": match failure.cause {
                FailureCause::OverBudget => "over_budget",
                FailureCause::OutOfMemory => "out_of_memory",
            },
        }),
        "devices": serialize_rows(&report.devices, |(name, stats)| members! {
            "name": name, "busy_bytes": stats.busy_bytes,
            "peak_busy_bytes": stats.peak_busy_bytes, "free_bytes": stats.free_bytes,
        }),
        "notes": report.notes,
    }
}
