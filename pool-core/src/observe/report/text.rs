//! The report's text summary.

use core::fmt::{self, Write};
use core::ops::RangeInclusive;
use std::format;
use std::string::ToString;
use std::vec::Vec;

use super::{CallSite, FailedAllocation, FailureCause, Frame, Holding, Report, SizeCount};
use crate::stats::ByteCount;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = &self.stats;
        writeln!(f, "Tensor memory (blocks of {} or more)", ByteCount(self.min_tensor_bytes))?;
        if let Some(failure) = &self.failed_allocation {
            writeln!(f, "  failed      {}", escape_controls(format_failure(failure)))?;
        }
        let prefix = if self.peak_span.is_empty() { "" } else { ", reached in " };
        writeln!(
            f,
            "  peak busy   {}{prefix}{}",
            ByteCount(self.peak_busy_bytes),
            escape_controls(&self.peak_span)
        )?;
        writeln!(
            f,
            "  busy now    {} in {} blocks",
            ByteCount(stats.busy_bytes),
            stats.busy_blocks
        )?;
        writeln!(f, "  cached      {}", ByteCount(stats.free_bytes + stats.shared_free_bytes))?;
        writeln!(
            f,
            "  reuse       {:.1}% of {} allocations",
            self.reuse_percent(),
            stats.hits + stats.misses
        )?;
        let mut sizes: Vec<_> = self.sizes.iter().collect();
        for title in ["commonest", "largest"].into_iter().filter(|_| !self.sizes.is_empty()) {
            sizes.sort_by_key(|row| {
                if title == "largest" { *row.sizes.end() as u64 } else { row.allocations }
            });
            let top = sizes.iter().rev().take(3).map(|row| {
                format!("{} x {}", row.allocations, format_sizes(&row.sizes, &self.sizes))
            });
            writeln!(f, "  {title:11} {}", top.collect::<Vec<_>>().join(", "))?;
        }
        let write_rows = |f: &mut fmt::Formatter<'_>, title: &str, rows: &[Holding]| {
            rows.iter().zip([title, "", ""]).try_for_each(|(row, title)| {
                let span = (!row.span.is_empty()).then_some(&row.span);
                let blocks = format_blocks(row.blocks, &row.sizes, span, &self.sizes);
                let prefix = if row.call_site.is_empty() { "" } else { " at " };
                writeln!(
                    f,
                    "  {title:11} {}: {blocks}{prefix}{}",
                    ByteCount(row.bytes),
                    escape_controls(&row.call_site)
                )
            })
        };
        write_rows(f, "at the peak", &self.at_peak)?;
        write_call_sites(f, "peak sites", &self.call_sites, 5, |site| site.counts.peak_bytes)?;
        let row_count = if self.failed_allocation.is_some() { 5 } else { 2 };
        write_call_sites(f, "live sites", &self.call_sites, row_count, |site| {
            site.counts.live_bytes
        })?;
        if let Some(growth) = &self.growth {
            writeln!(f, "  growing by  {} a {}", ByteCount(growth.rate_bytes), growth.unit)?;
            write_rows(f, "leak sites", &growth.piling_up)?;
        }
        self.devices.iter().try_for_each(|(name, stats)| {
            writeln!(f, "  {:11} {stats}", escape_controls(name).to_string())
        })?;
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

fn format_failure(failure: &FailedAllocation) -> impl fmt::Display {
    let cause = match failure.cause {
        FailureCause::OverBudget => "over budget",
        FailureCause::OutOfMemory => "out of memory",
    };
    fmt::from_fn(move |f| {
        write!(f, "{} ({cause})", ByteCount(failure.size))?;
        let parts = [("in", &failure.span), ("at", &failure.call_site)];
        let mut known_parts = parts.iter().filter(|(_, text)| !text.is_empty());
        known_parts.try_for_each(|(preposition, text)| write!(f, " {preposition} {text}"))
    })
}

fn write_call_sites(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    sites: &[CallSite],
    row_count: usize,
    get_bytes: fn(&CallSite) -> usize,
) -> fmt::Result {
    let mut sites: Vec<_> = sites.iter().filter(|site| get_bytes(site) > 0).collect();
    sites.sort_by_key(|site| core::cmp::Reverse(get_bytes(site)));
    sites.iter().take(row_count).enumerate().try_for_each(|(index, site)| {
        let title = if index == 0 { title } else { "" };
        writeln!(
            f,
            "  {title:11} {}: {}",
            ByteCount(get_bytes(site)),
            format_call_site(site.caller.as_ref(), &site.operation)
        )
    })
}

/// Formats `function (file:line) > operation`, without the parts that are unknown.
pub(in crate::observe) fn format_call_site(
    caller: Option<&Frame>,
    operation: &str,
) -> impl fmt::Display {
    escape_controls(fmt::from_fn(move |f| {
        let Some(Frame { function, file, line }) = caller else {
            return f.write_str(if operation.is_empty() { "(unknown)" } else { operation });
        };
        f.write_str(function)?;
        if let (Some(file), Some(line)) = (file, line) {
            write!(f, " ({file}:{line})")?;
        }
        if operation.is_empty() { Ok(()) } else { write!(f, " > {operation}") }
    }))
}

/// A size that is rounded to the text of another of `all_sizes` is given in bytes.
fn format_sizes(sizes: &RangeInclusive<usize>, all_sizes: &[SizeCount]) -> impl fmt::Display {
    let is_exact =
        |size: usize| (size as u64 * 10).is_multiple_of(1 << (size.max(1).ilog2() / 10 * 10));
    let is_ambiguous = |size: usize| {
        let mut others =
            all_sizes.iter().map(|row| *row.sizes.end()).filter(|&other| other != size);
        others.any(|other| ByteCount(other).to_string() == ByteCount(size).to_string())
    };
    fmt::from_fn(move |f| match (*sizes.start(), *sizes.end()) {
        (min, max) if min != max => write!(f, "{} to {}", ByteCount(min), ByteCount(max)),
        (_, size) if !is_exact(size) && is_ambiguous(size) => write!(f, "{size} B"),
        (_, size) => write!(f, "{}", ByteCount(size)),
    })
}

/// It does not allocate if `all_sizes` is empty.
pub(in crate::observe) fn format_blocks(
    count: usize,
    sizes: &RangeInclusive<usize>,
    span: Option<impl fmt::Display>,
    all_sizes: &[SizeCount],
) -> impl fmt::Display {
    fmt::from_fn(move |f| match &span {
        _ if *sizes.end() == 0 => f.write_str("blocks from before the recording"),
        Some(span) => {
            write!(f, "{count} x {} in {}", format_sizes(sizes, all_sizes), escape_controls(span))
        }
        None => write!(f, "{count} x {}", format_sizes(sizes, all_sizes)),
    })
}

/// Escapes control characters, so that a name cannot alter a terminal or split a log line.
fn escape_controls(text: impl fmt::Display) -> impl fmt::Display {
    struct EscapingWriter<'a, 'b>(&'a mut fmt::Formatter<'b>);
    impl Write for EscapingWriter<'_, '_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|c| {
                if c.is_control() {
                    write!(self.0, "{}", c.escape_debug())
                } else {
                    self.0.write_char(c)
                }
            })
        }
    }
    fmt::from_fn(move |f| write!(EscapingWriter(f), "{text}"))
}
