//! Moves memory that is fully resident on base pages to huge pages.
//!
//! The first blocks of each kind, and memory that was purged and reused, are on base pages. Once
//! all of a huge page's range is resident, collapsing it costs no memory and saves TLB misses.

#![forbid(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::sample::Kind;
use super::shard::BlockRecord;
use super::{FIRST_SPARSE_SHARD, Heap};
use crate::arena::get_whole_pages;
use crate::sys::pages::PageSource;

/// How many extents one step examines under a shard's lock.
const MAX_STEP_EXTENTS: usize = 256;

/// The position of a pass over the dense shards.
#[derive(Default)]
pub(crate) struct CollapseCursor {
    shard_index: usize,
    record_index: usize,
    /// The huge pages that start in the current extent, and have not been examined.
    pages: Range<usize>,
}

impl<P: PageSource> Heap<P> {
    /// Collapses one huge page at most. Returns whether it did, or `None` at the end of the pass.
    pub(crate) fn run_collapse_step(&self, cursor: &mut CollapseCursor) -> Option<bool> {
        // A collapse would copy the pages that a parent and its children share.
        if !self.uses_huge_pages.load(Relaxed) || self.has_forked.load(Relaxed) {
            return None;
        }
        let page_size = P::HUGE_PAGE_SIZE?;
        if cursor.pages.is_empty() {
            self.advance_cursor(cursor, page_size)?;
            return Some(false);
        }
        let page = cursor.pages.start;
        cursor.pages.start += page_size;
        Some(self.pages.collapse_if_resident(page))
    }

    fn advance_cursor(&self, cursor: &mut CollapseCursor, page_size: usize) -> Option<()> {
        let shard = self.shards[..FIRST_SPARSE_SHARD].get(cursor.shard_index)?;
        let shard = shard.is_used().then(|| shard.lock());
        for _ in 0..MAX_STEP_EXTENTS {
            let extent =
                shard.as_ref().and_then(|shard| shard.arena.get_extent(cursor.record_index));
            let Some((range, record)) = extent else {
                (cursor.shard_index, cursor.record_index) = (cursor.shard_index + 1, 0);
                break;
            };
            cursor.record_index += 1;
            cursor.pages = select_pages(range, record, page_size);
            if !cursor.pages.is_empty() {
                break;
            }
        }
        Some(())
    }
}

/// `record` is `None` for a free extent.
fn select_pages(
    range: Range<usize>,
    record: Option<BlockRecord>,
    page_size: usize,
) -> Range<usize> {
    match record.filter(|record| record.is_direct) {
        // Zeros that were only read count as resident, and take no memory.
        Some(record) if record.kind.is_zeroed() || record.kind == Kind::GROWTH => 0..0,
        Some(_) => get_whole_pages(&range, page_size),
        None => range.start.next_multiple_of(page_size)..range.end,
    }
}
