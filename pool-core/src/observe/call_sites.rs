//! Builds a report's call stacks, frames and call sites.

use core::cmp::Reverse;
use std::collections::BTreeMap;
use std::string::String;
use std::vec::Vec;

use super::report::{BlockCounts, CallSite, CallStack, Frame};
use super::symbols::ResolvedStack;

/// The limit on call sites. One more row sums the rest.
const MAX_CALL_SITES: usize = 200;
/// The limit on the estimated JSON size of the stacks and frames. The empty stack sums the rest.
const MAX_STACK_JSON_BYTES: usize = 600_000;

/// Sums the counts of equal keys, and sorts by bytes at the peak, then live, then allocated.
fn merge_counts<K: Ord>(rows: impl Iterator<Item = (K, BlockCounts)>) -> Vec<(K, BlockCounts)> {
    let mut merged = BTreeMap::<_, BlockCounts>::new();
    rows.for_each(|(key, counts)| merged.entry(key).or_default().add(counts));
    let mut rows = Vec::from_iter(merged);
    rows.sort_by_key(|(_, counts)| {
        Reverse((counts.peak_bytes, counts.live_bytes, counts.allocated_bytes))
    });
    rows
}

pub(super) fn build_call_sites(stacks: &[(&ResolvedStack, BlockCounts)]) -> Vec<CallSite> {
    let rows = merge_counts(stacks.iter().map(|(stack, counts)| (stack.find_call_site(), *counts)));
    let mut rows = rows.into_iter().map(|((caller, operation), counts)| CallSite {
        caller: caller.cloned(),
        operation,
        counts,
    });
    let mut call_sites: Vec<_> = rows.by_ref().take(MAX_CALL_SITES).collect();
    call_sites.extend(rows.reduce(|mut sum, row| {
        sum.counts.add(row.counts);
        CallSite { caller: None, operation: String::from("(all others)"), ..sum }
    }));
    call_sites
}

pub(super) fn build_stacks(
    stacks: &[(&ResolvedStack, BlockCounts)],
) -> (Vec<Frame>, Vec<CallStack>) {
    let rows = stacks.iter().map(|(stack, counts)| {
        (Vec::from_iter(stack.0.iter().map(|symbol| &symbol.frame)), *counts)
    });
    let (mut frames, mut indices, mut json_bytes) = (Vec::new(), BTreeMap::new(), 0);
    let rows = merge_counts(rows).into_iter().map(|(mut stack, counts)| {
        if json_bytes > MAX_STACK_JSON_BYTES {
            stack.clear();
        }
        json_bytes += 160 + 6 * stack.len();
        let get_index = |frame| {
            *indices.entry(frame).or_insert_with(|| {
                let frame: Frame = Frame::clone(frame);
                json_bytes +=
                    50 + frame.function.len() + frame.file.as_ref().map_or(0, String::len);
                frames.push(frame);
                frames.len() - 1
            })
        };
        (stack.into_iter().map(get_index).collect(), counts)
    });
    let stacks = merge_counts(rows)
        .into_iter()
        .map(|(frames, counts)| CallStack { frames, counts })
        .collect();
    (frames, stacks)
}

/// Returns the bytes at the peak that a forward pass allocated, or 0 if there was no backward pass.
pub(super) fn sum_activation_bytes(stacks: &[(&ResolvedStack, BlockCounts)]) -> usize {
    let is_activation = |(stack, counts): &&(&ResolvedStack, BlockCounts)| {
        // Weights are allocated once, and activations again in each step.
        counts.allocations >= 2 * counts.peak_blocks as u64
            && !stack.0.is_empty()
            && !["backward", "optim"].iter().any(|text| stack.has_operation(text))
    };
    let is_training = stacks.iter().any(|(stack, _)| stack.has_operation("backward"));
    stacks
        .iter()
        .filter(is_activation)
        .filter(|_| is_training)
        .map(|(_, counts)| counts.peak_bytes)
        .sum()
}

/// Returns the live bytes in the buffers that the `gemm` crate packs its operands into.
pub(super) fn sum_packing_bytes(stacks: &[(&ResolvedStack, BlockCounts)]) -> usize {
    let stacks = stacks.iter().filter(|(stack, _)| stack.has_operation("gemm_basic_generic"));
    stacks.map(|(_, counts)| counts.live_bytes).sum()
}
