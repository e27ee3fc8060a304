//! The tree of span names, and the span that each thread is in.

use core::cell::{Cell, LazyCell};
use core::fmt;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::alloc::System;
use std::vec::Vec;

use crate::sync::TrackedLock;

/// These limits bound memory: an excess span counts as its parent, and a long name is truncated.
const MAX_SPANS: usize = 4096;
const MAX_DEPTH: usize = 32;
const MAX_NAME_BYTES: usize = 120;

/// An index into the tree. 0 means no span.
pub(super) type SpanId = u16;

struct Node {
    parent: SpanId,
    /// UTF-8.
    name: Vec<u8, System>,
    /// The index among the siblings with the same name.
    ordinal: usize,
    is_name_shared: bool,
    /// The ID of the open `tracing` span that this node represents.
    tracing_id: Option<u64>,
    children: Vec<SpanId, System>,
}

/// It is in memory from the system allocator. An allocation that failed under its lock could not
/// be reported, because a report needs that lock.
pub(super) struct SpanTree(LazyCell<Vec<Node, System>>);

/// Whether spans and allocations are recorded. It guards no data, so Relaxed suffices.
pub(super) static IS_RECORDING: AtomicBool = AtomicBool::new(false);

pub(super) static SPAN_TREE: TrackedLock<SpanTree> =
    TrackedLock::new(SpanTree(LazyCell::new(|| Vec::new_in(System))));

std::thread_local!(pub(super) static CURRENT_SPAN: Cell<SpanId> = const { Cell::new(0) });

/// Labels what this thread allocates until the result is dropped. Spans nest.
///
/// It needs no subscriber, and does nothing without the `watch` or `report` setting.
///
/// ```
/// let _forward = pool_core::span("forward");
/// for layer in 0..3 {
///     let _layer = pool_core::span(format!("layer {layer}"));
/// }
/// ```
pub fn span(name: impl AsRef<str>) -> Span {
    let outer = CURRENT_SPAN.get();
    if IS_RECORDING.load(Relaxed) {
        let name = name.as_ref();
        CURRENT_SPAN.set(SPAN_TREE.lock().get_or_insert_child(outer, name, None));
    }
    Span { outer, not_send: PhantomData }
}

/// The guard of a [`span`].
#[derive(Debug)]
#[must_use = "the span ends when this is dropped"]
pub struct Span {
    outer: SpanId,
    not_send: PhantomData<*const ()>,
}

impl Drop for Span {
    fn drop(&mut self) {
        exit_span(self.outer);
    }
}

/// Exits a span that was entered from `outer`.
pub(super) fn exit_span(outer: SpanId) {
    // A parent's id is below its children's, so this also holds when spans end out of order.
    CURRENT_SPAN.set(CURRENT_SPAN.get().min(outer));
}

impl SpanTree {
    /// Returns the child called `name`. Each `tracing_id` has a separate child until it releases it.
    pub(super) fn get_or_insert_child(
        &mut self,
        parent: SpanId,
        name: &str,
        tracing_id: Option<u64>,
    ) -> SpanId {
        if self.0.is_empty() && self.push_node(0, "", 0, None).is_none() {
            return parent;
        }
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        let siblings = self.get_node(parent).children.iter().copied();
        let same_name_ids = siblings.filter(|&id| self.get_node(id).name == name.as_bytes());
        let find_by_owner = |tracing_id| {
            same_name_ids.clone().find(|&id| self.get_node(id).tracing_id == tracing_id)
        };
        if let Some(id) = find_by_owner(tracing_id).or_else(|| find_by_owner(None)) {
            self.0[usize::from(id)].tracing_id = tracing_id;
            return id;
        }
        if self.0.len() == MAX_SPANS || self.iter_ancestors(parent).count() == MAX_DEPTH {
            return parent;
        }
        let (first, ordinal) = (same_name_ids.clone().next(), same_name_ids.count());
        if self.0[usize::from(parent)].children.try_reserve(1).is_err() {
            return parent;
        }
        let Some(id) = self.push_node(parent, name, ordinal, tracing_id) else { return parent };
        if let Some(first) = first {
            self.0[usize::from(first)].is_name_shared = true;
        }
        self.0[usize::from(parent)].children.push(id);
        id
    }

    #[cfg(feature = "tracing")]
    pub(super) fn release_node(&mut self, id: SpanId, tracing_id: u64) {
        self.0[usize::from(id)].tracing_id.take_if(|&mut current| current == tracing_id);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Formats the names from the outermost span to `id`, separated by ` > `.
    pub(super) fn format_path(&self, id: SpanId) -> impl fmt::Display {
        fmt::from_fn(move |f| self.write_path(id, f))
    }

    fn write_path(&self, id: SpanId, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if id == 0 {
            return Ok(());
        }
        let node = self.get_node(id);
        self.write_path(node.parent, f)?;
        let name = str::from_utf8(&node.name).unwrap_or_default();
        write!(f, "{}{name}", if node.parent == 0 { "" } else { " > " })?;
        if node.is_name_shared { write!(f, "#{}", node.ordinal) } else { Ok(()) }
    }

    /// Returns `None` if memory has run out.
    fn push_node(
        &mut self,
        parent: SpanId,
        name: &str,
        ordinal: usize,
        tracing_id: Option<u64>,
    ) -> Option<SpanId> {
        let mut name_bytes = Vec::new_in(System);
        name_bytes.try_reserve_exact(name.len()).and(self.0.try_reserve(1)).ok()?;
        name_bytes.extend_from_slice(name.as_bytes());
        self.0.push(Node {
            parent,
            name: name_bytes,
            ordinal,
            is_name_shared: ordinal > 0,
            tracing_id,
            children: Vec::new_in(System),
        });
        Some((self.0.len() - 1) as SpanId)
    }

    fn get_node(&self, id: SpanId) -> &Node {
        &self.0[usize::from(id)]
    }

    fn iter_ancestors(&self, id: SpanId) -> impl Iterator<Item = SpanId> {
        core::iter::successors(Some(id), |&id| Some(self.get_node(id).parent))
            .take_while(|&id| id != 0)
    }
}
