//! Spans from the `tracing` crate.

use core::cell::RefCell;
use std::vec::Vec;

use tinyvec::TinyVec;
use tracing_core::Subscriber;
use tracing_core::span::Id;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::recorder::is_recording;
use super::spans::{CURRENT_SPAN, SPAN_TREE, SpanId, exit_span};

/// A `tracing` layer that labels allocations with the spans that are entered, as [`span`](super::span) does.
///
/// Spans of one name under one parent are numbered in the order in which they are first entered.
/// Install it before a model is loaded: candle-transformers creates its spans then, at `TRACE` level.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(pool_core::observe::TracingLayer).init();
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct TracingLayer;

/// The nodes that a `tracing` span holds: one for each parent that it was entered under.
#[derive(Default)]
struct SpanNodes(TinyVec<[(SpanId, SpanId); 2]>);

std::thread_local! {
    /// Each entered span, with the node that the thread was in before it.
    static ENTERED_SPANS: RefCell<Vec<(u64, SpanId)>> = const { RefCell::new(Vec::new()) };
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TracingLayer {
    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = is_recording().then(|| context.span(id)).flatten() else { return };
        let (parent, mut extensions) = (CURRENT_SPAN.get(), span.extensions_mut());
        if extensions.get_mut::<SpanNodes>().is_none() {
            extensions.insert(SpanNodes::default());
        }
        let Some(SpanNodes(nodes)) = extensions.get_mut() else { return };
        let cached_node =
            nodes.iter().find(|(node_parent, _)| *node_parent == parent).map(|(_, node)| *node);
        let node = cached_node.unwrap_or_else(|| {
            let node =
                SPAN_TREE.lock().get_or_insert_child(parent, span.name(), Some(id.into_u64()));
            nodes.push((parent, node));
            node
        });
        if ENTERED_SPANS
            .try_with(|entered| entered.borrow_mut().push((id.into_u64(), parent)))
            .is_ok()
        {
            CURRENT_SPAN.set(node);
        }
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let _ = ENTERED_SPANS.try_with(|entered| {
            let mut entered = entered.borrow_mut();
            if let Some(index) = entered.iter().rposition(|(span, _)| *span == id.into_u64()) {
                exit_span(entered.remove(index).1);
            }
        });
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(SpanNodes(nodes)) =
            context.span(&id).and_then(|span| span.extensions_mut().remove())
        {
            let mut tree = SPAN_TREE.lock();
            nodes.into_iter().for_each(|(_, node)| tree.release_node(node, id.into_u64()));
        }
    }
}
