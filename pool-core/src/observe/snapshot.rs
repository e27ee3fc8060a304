//! Converts the recorder's state into a [`Report`].

use core::cmp::Reverse;
use core::ops::RangeInclusive;
use std::alloc::System;
use std::collections::{BTreeMap, BTreeSet};
use std::format;
use std::string::{String, ToString};
use std::vec::Vec;

use super::call_sites::{build_call_sites, build_stacks, sum_activation_bytes, sum_packing_bytes};
use super::leak_detector::Usage;
use super::leaks::LeakList;
use super::recorder::{RECORDER, RecordedFailure, record_sample};
use super::report::{BlockCounts, FailedAllocation, Growth, Holding, Report, Sample, SizeCount};
use super::sites::Site;
use super::spans::{SPAN_TREE, SpanId};
use super::stacks::{StackId, StackTable};
use super::symbols::{ResolvedStack, load_symbols, resolve_stack};
use crate::stats::ByteCount;
use crate::{DeviceStats, GlobalStats};

/// The limit on a table's rows. One more row sums the rest, so that totals stay exact.
const MAX_ROWS: usize = 400;
const MAX_LEAK_ROWS: usize = 50;
/// A longer span path is truncated in the middle.
const MAX_PATH_BYTES: usize = 300;

/// A copy of the recorder's state. It is in memory from the system allocator, because the global
/// allocator must not be called under the recorder's lock.
pub(crate) struct Snapshot {
    stats: GlobalStats,
    devices: Vec<(String, DeviceStats)>,
    min_tensor_bytes: usize,
    is_enabled: bool,
    /// Each site, with its usage at the peak.
    sites: Vec<(Site, Usage), System>,
    stack_table: StackTable,
    timeline: Vec<Sample, System>,
    leaks: Option<LeakList>,
    peak_busy_bytes: usize,
    peak_span: SpanId,
    step_number: u64,
    failure: Option<RecordedFailure>,
}

type ResolvedStacks = BTreeMap<StackId, ResolvedStack>;

impl Snapshot {
    pub(crate) fn capture(
        stats: GlobalStats,
        devices: Vec<(String, DeviceStats)>,
        min_tensor_bytes: usize,
        is_enabled: bool,
    ) -> Self {
        record_sample(stats.free_bytes);
        let (mut sites, mut timeline) = (Vec::new_in(System), Vec::new_in(System));
        let mut recorder = RECORDER.lock();
        let leaks = recorder.collect_leaks(false);
        let table = &recorder.site_table;
        sites.extend(table.sites.iter().map(|site| (*site, table.get_peak_usage(site))));
        timeline.extend_from_slice(recorder.timeline.get_samples());
        Self {
            stats,
            devices,
            min_tensor_bytes,
            is_enabled,
            peak_busy_bytes: if sites.is_empty() {
                stats.peak_busy_bytes
            } else {
                table.peak_busy_bytes
            },
            peak_span: table.peak_span,
            sites,
            stack_table: recorder.stack_table.clone(),
            timeline,
            leaks,
            step_number: recorder.get_step_number(),
            failure: recorder.failure,
        }
    }

    /// The first call for an address may allocate as much as the binary's debug information.
    pub(crate) fn load_symbols(&self) {
        let ids = self.collect_stack_ids();
        load_symbols(ids.iter().flat_map(|&id| self.stack_table.get_addresses(id)));
    }

    /// A stack is unknown unless its symbols were loaded, for this snapshot or an earlier one.
    pub(crate) fn build_report(&self) -> Report {
        let (mut resolved_stacks, mut has_all_symbols) = (ResolvedStacks::new(), true);
        for id in self.collect_stack_ids() {
            let stack = resolve_stack(self.stack_table.get_addresses(id));
            has_all_symbols &= stack.is_some();
            resolved_stacks.insert(id, stack.unwrap_or_default());
        }
        let stack_counts = self.count_by_stack(&resolved_stacks);
        let (frames, stacks) = build_stacks(&stack_counts);
        let call_sites =
            if frames.is_empty() { Vec::new() } else { build_call_sites(&stack_counts) };
        let mut report = Report {
            min_tensor_bytes: self.min_tensor_bytes,
            stats: self.stats,
            peak_busy_bytes: self.peak_busy_bytes,
            peak_span: format_span(self.peak_span),
            steps: self.step_number,
            at_peak: build_holdings(self.sites.iter().map(|(site, at_peak)| (site, *at_peak))),
            alive: build_holdings(self.sites.iter().map(|(site, _)| (site, site.live))),
            sizes: count_sizes(self.sites.iter().map(|(site, _)| site)),
            call_sites,
            stacks,
            frames,
            timeline: self.timeline.to_vec(),
            growth: self.leaks.as_ref().map(|leaks| build_growth(leaks, &resolved_stacks)),
            failed_allocation: self.failure.map(|failure| FailedAllocation {
                size: failure.size,
                cause: failure.cause,
                span: format_span(failure.origin.span),
                call_site: resolved_stacks[&failure.origin.stack].describe_call_site(),
            }),
            devices: self.devices.clone(),
            notes: Vec::new(),
        };
        report.notes = build_notes(&report, self.is_enabled, has_all_symbols, &stack_counts);
        report
    }

    fn collect_stack_ids(&self) -> BTreeSet<StackId> {
        let mut ids = BTreeSet::from_iter(self.failure.map(|failure| failure.origin.stack));
        ids.extend(self.sites.iter().map(|(site, _)| site.origin.stack));
        ids
    }

    fn count_by_stack<'a>(
        &self,
        stacks: &'a ResolvedStacks,
    ) -> Vec<(&'a ResolvedStack, BlockCounts)> {
        let mut by_stack = BTreeMap::<_, BlockCounts>::new();
        for (site, at_peak) in &self.sites {
            by_stack.entry(site.origin.stack).or_default().add(BlockCounts {
                peak_bytes: at_peak.bytes,
                peak_blocks: at_peak.blocks,
                live_bytes: site.live.bytes,
                live_blocks: site.live.blocks,
                allocated_bytes: site.allocated_bytes,
                allocations: site.allocations,
            });
        }
        by_stack.retain(|_, counts| *counts != BlockCounts::default());
        by_stack.into_iter().map(|(id, counts)| (&stacks[&id], counts)).collect()
    }
}

fn build_growth(list: &LeakList, stacks: &ResolvedStacks) -> Growth {
    let rows = list.leaks.iter().take(MAX_LEAK_ROWS).map(|leak| Holding {
        span: format_span(leak.origin.span),
        sizes: leak.sizes.clone(),
        blocks: leak.growth.blocks.max(1),
        bytes: leak.growth.bytes,
        call_site: stacks[&leak.origin.stack].describe_call_site(),
    });
    Growth { rate_bytes: list.sum_rates(), unit: list.unit, piling_up: rows.collect() }
}

fn build_notes(
    report: &Report,
    is_enabled: bool,
    has_all_symbols: bool,
    stacks: &[(&ResolvedStack, BlockCounts)],
) -> Vec<String> {
    let GlobalStats { hits, misses, free_bytes, busy_bytes, .. } = report.stats;
    if !is_enabled {
        return ["The pool is off, so nothing is counted.".into()].into();
    }
    if hits + misses == 0 && report.failed_allocation.is_none() {
        return ["No tensor-sized block was seen. Is GlobalPool the global allocator?".into()]
            .into();
    }
    let mut notes = Vec::new();
    if report.timeline.is_empty() {
        notes.push(
            "Sizes, spans and the timeline are recorded only with TENSOR_POOL=watch or report."
                .into(),
        );
    } else if SPAN_TREE.lock().is_empty() {
        notes.push(
            "No span was seen, so blocks have no layer. Call span(), or install TracingLayer \
             before the model is loaded, with no filter that drops TRACE spans."
                .into(),
        );
    }
    if !has_all_symbols {
        notes.push(
            "Some call stacks are unknown: there was too little memory to load symbols.".into(),
        );
    } else if cfg!(feature = "call-stacks") && !report.stacks.is_empty() && report.frames.is_empty()
    {
        notes.push("No call stack has symbols. Build the program without `strip`.".into());
    }
    let activation_bytes = sum_activation_bytes(stacks);
    if activation_bytes > report.peak_busy_bytes / 2 {
        notes.push(format!(
            "{} of the peak are activations that are retained for the backward pass. Recompute them \
             with pool_candle::checkpoint, or with burn's gradient_checkpointing.",
            ByteCount(activation_bytes)
        ));
    }
    let packing_bytes = sum_packing_bytes(stacks);
    if packing_bytes > busy_bytes / 2 {
        notes.push(format!(
            "{} of the busy bytes are not a leak: gemm keeps a packing buffer for each thread.",
            ByteCount(packing_bytes)
        ));
    }
    if misses > 1000 && report.reuse_percent() < 50.0 && report.growth.is_none() {
        notes.push(
            "Most allocations needed new pages. If you set cache=, raise it; if the program \
             pauses between bursts, raise idle=."
                .into(),
        );
    }
    if free_bytes > (256 << 20).max(2 * busy_bytes) {
        notes.push(format!(
            "{} is cached. If other programs need it immediately, limit it with cache=SIZE.",
            ByteCount(free_bytes)
        ));
    }
    notes
}

/// Sums the sites that differ only in their call stack.
fn build_holdings<'a>(sites: impl Iterator<Item = (&'a Site, Usage)>) -> Vec<Holding> {
    let mut merged = BTreeMap::<_, Usage>::new();
    for (site, usage) in sites.filter(|(_, usage)| usage.bytes > 0) {
        let sum = merged.entry((site.origin.span, site.min_size, site.max_size)).or_default();
        *sum = Usage { bytes: sum.bytes + usage.bytes, blocks: sum.blocks + usage.blocks };
    }
    let mut rows = Vec::from_iter(merged);
    rows.sort_by_key(|(_, usage)| Reverse(usage.bytes));
    let mut rows =
        rows.into_iter().map(|((span, min_size, max_size), Usage { bytes, blocks })| Holding {
            span: format_span(span),
            sizes: min_size..=max_size,
            blocks,
            bytes,
            call_site: String::new(),
        });
    let mut table: Vec<_> = rows.by_ref().take(MAX_ROWS).collect();
    table.extend(rows.reduce(|sum, row| Holding {
        span: "(all others)".into(),
        sizes: merge_ranges(&sum.sizes, &row.sizes),
        blocks: sum.blocks + row.blocks,
        bytes: sum.bytes + row.bytes,
        ..sum
    }));
    table
}

fn count_sizes<'a>(sites: impl Iterator<Item = &'a Site>) -> Vec<SizeCount> {
    let mut by_size = BTreeMap::<_, (u64, u64)>::new();
    for site in sites.filter(|site| site.allocations > 0) {
        let (allocations, bytes) = by_size.entry((site.min_size, site.max_size)).or_default();
        *allocations += site.allocations;
        *bytes += site.allocated_bytes;
    }
    let build_row =
        |((min, max), (allocations, bytes))| SizeCount { sizes: min..=max, allocations, bytes };
    let mut table: Vec<_> = by_size.into_iter().map(build_row).collect();
    table.sort_by_key(|row| Reverse(row.bytes));
    let rest = table.split_off(table.len().min(MAX_ROWS)).into_iter();
    table.extend(rest.reduce(|sum, row| SizeCount {
        sizes: merge_ranges(&sum.sizes, &row.sizes),
        allocations: sum.allocations + row.allocations,
        bytes: sum.bytes + row.bytes,
    }));
    table
}

fn merge_ranges(a: &RangeInclusive<usize>, b: &RangeInclusive<usize>) -> RangeInclusive<usize> {
    *a.start().min(b.start())..=*a.end().max(b.end())
}

fn format_span(span: SpanId) -> String {
    let mut path = SPAN_TREE.lock().format_path(span).to_string();
    // The page escapes each of these characters as six bytes.
    let has_escapes = path.contains(|character: char| character.is_control() || character == '<');
    let max_bytes = if has_escapes { MAX_PATH_BYTES / 2 } else { MAX_PATH_BYTES };
    if path.len() > max_bytes {
        let half = max_bytes / 2;
        let middle = path.floor_char_boundary(half)..path.ceil_char_boundary(path.len() - half);
        path.replace_range(middle, "…");
    }
    path
}
