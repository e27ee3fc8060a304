//! The records that tile each region, stored outside the memory that they describe.

use alloc::vec::Vec;
use core::alloc::Allocator;
use core::num::NonZeroU32;
use core::ops::{Index, IndexMut, Range};

/// The index of a record, plus 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExtentId(pub(crate) NonZeroU32);

impl ExtentId {
    /// Every id fits in this many bits, so a page map entry has space for a shard index too.
    pub(crate) const BITS: u32 = 26;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Busy,
    /// Free, and may hold old values. It is normally resident.
    Dirty,
    /// Free, and reads as zeros: never used, or purged since.
    Clean,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Extent<T> {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) state: State,
    /// The neighbours by address, within one region.
    pub(super) below: Option<ExtentId>,
    pub(super) above: Option<ExtentId>,
    /// The neighbours in a free extent's bin. `older` also links the vacant records.
    pub(super) newer: Option<ExtentId>,
    pub(super) older: Option<ExtentId>,
    pub(super) metadata: T,
}

impl<T> Extent<T> {
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// Storage for an arena's records. The caller allocates it, so no arena operation allocates.
pub(crate) struct RecordBuffer<T, A: Allocator>(Vec<Extent<T>, A>);

impl<T, A: Allocator> RecordBuffer<T, A> {
    /// Returns `None` if `allocator` fails, or if the ids would exceed [`ExtentId::BITS`].
    pub(crate) fn with_capacity_in(capacity: usize, allocator: A) -> Option<Self> {
        let mut records = Vec::new_in(allocator);
        (capacity < 1 << ExtentId::BITS && records.try_reserve_exact(capacity).is_ok())
            .then_some(Self(records))
    }
}

pub(super) struct Extents<T, A: Allocator> {
    records: Vec<Extent<T>, A>,
    first_vacant: Option<ExtentId>,
    used_count: usize,
    /// The highest extent of the region that grows.
    pub(super) top: Option<ExtentId>,
}

impl<T: Copy + Default, A: Allocator> Extents<T, A> {
    pub(super) fn new_in(allocator: A) -> Self {
        Self { records: Vec::new_in(allocator), first_vacant: None, used_count: 0, top: None }
    }

    pub(super) fn get_capacity(&self) -> usize {
        self.records.capacity()
    }

    #[inline]
    pub(super) fn count_spare(&self) -> usize {
        self.records.capacity() - self.used_count
    }

    /// Moves the records into `buffer` if it is larger, and returns the buffer that is left over.
    pub(super) fn swap_buffer(&mut self, mut buffer: RecordBuffer<T, A>) -> RecordBuffer<T, A> {
        if buffer.0.capacity() > self.records.capacity() {
            buffer.0.extend_from_slice(&self.records);
            core::mem::swap(&mut buffer.0, &mut self.records);
        }
        buffer
    }

    /// Adds a busy extent just above `below`, which is the highest of its region.
    pub(super) fn append(&mut self, below: Option<ExtentId>, range: Range<usize>) -> ExtentId {
        let id = self.insert(Extent {
            start: range.start,
            len: range.len(),
            state: State::Busy,
            below,
            above: None,
            newer: None,
            older: None,
            metadata: T::default(),
        });
        if let Some(below) = below {
            self[below].above = Some(id);
        }
        id
    }

    /// Shortens `id` to `len` and returns the rest, in the same state.
    #[inline]
    pub(super) fn split(&mut self, id: ExtentId, len: usize) -> ExtentId {
        let whole = self[id];
        let rest = self.insert(Extent {
            start: whole.start + len,
            len: whole.len - len,
            below: Some(id),
            ..whole
        });
        self[id].len = len;
        self[id].above = Some(rest);
        self.replace_below(whole.above, id, Some(rest));
        rest
    }

    /// Extends `id` over `upper`, the extent just above it. The lower one keeps its id.
    #[inline]
    pub(super) fn coalesce(&mut self, id: ExtentId, upper: ExtentId) {
        let Extent { len, above, .. } = self[upper];
        self[id].len += len;
        self[id].above = above;
        self.replace_below(above, upper, Some(id));
        self.vacate(upper);
    }

    /// Deletes an extent. Those below and above it become separate regions.
    pub(super) fn detach(&mut self, id: ExtentId) {
        let Extent { below, above, .. } = self[id];
        if let Some(below) = below {
            self[below].above = None;
        }
        self.replace_below(above, id, below.filter(|_| above.is_none()));
        self.vacate(id);
    }

    /// Returns the record at `index`. A vacant one has a length of 0.
    pub(super) fn get_record(&self, index: usize) -> Option<&Extent<T>> {
        self.records.get(index)
    }

    /// Iterates from `first` to the end of its region.
    pub(super) fn iter_upwards(&self, first: ExtentId) -> impl Iterator<Item = ExtentId> {
        core::iter::successors(Some(first), |&id| self[id].above)
    }

    /// Updates the link that led down to `old`: that of `above`, or else `top`.
    #[inline]
    fn replace_below(&mut self, above: Option<ExtentId>, old: ExtentId, new: Option<ExtentId>) {
        match above {
            Some(above) => self[above].below = new,
            None if self.top == Some(old) => self.top = new,
            None => {}
        }
    }

    #[inline]
    fn vacate(&mut self, id: ExtentId) {
        self.used_count -= 1;
        self[id].len = 0;
        self[id].older = self.first_vacant.replace(id);
    }

    #[inline]
    fn insert(&mut self, extent: Extent<T>) -> ExtentId {
        debug_assert!(self.count_spare() > 0);
        self.used_count += 1;
        if let Some(id) = self.first_vacant {
            self.first_vacant = self[id].older;
            self[id] = extent;
            return id;
        }
        let id = ExtentId(NonZeroU32::MIN.saturating_add(self.records.len() as u32));
        self.records.push(extent);
        id
    }
}

impl<T, A: Allocator> Index<ExtentId> for Extents<T, A> {
    type Output = Extent<T>;

    #[inline]
    fn index(&self, id: ExtentId) -> &Extent<T> {
        &self.records[id.0.get() as usize - 1]
    }
}

impl<T, A: Allocator> IndexMut<ExtentId> for Extents<T, A> {
    #[inline]
    fn index_mut(&mut self, id: ExtentId) -> &mut Extent<T> {
        &mut self.records[id.0.get() as usize - 1]
    }
}
