//! Free extents indexed by size, for a best fit in bounded time.

use core::alloc::Allocator;

use super::GRANULE;
use super::extents::{Extent, ExtentId, Extents};
use crate::size_class::SizeClasses;

/// Sixteen bins per doubling reach 2 TiB. The last bin holds all larger extents.
const BIN_COUNT: usize = 512;
const WORD_BITS: usize = u64::BITS as usize;

/// How many extents of the request's own bin are compared. It bounds the time of a search.
const SEARCH_LIMIT: usize = 8;

/// Each bin lists its most recently freed extent first: it is the most likely to be in a CPU cache.
pub(super) struct Bins {
    newest: [Option<ExtentId>; BIN_COUNT],
    /// One bit per bin that has an extent.
    occupied: [u64; BIN_COUNT / WORD_BITS],
    bytes: usize,
}

#[inline]
fn get_bin(len: usize) -> usize {
    SizeClasses::<4>::floor(len / GRANULE).min(BIN_COUNT - 1)
}

impl Bins {
    pub(super) const fn new() -> Self {
        Self { newest: [None; BIN_COUNT], occupied: [0; BIN_COUNT / WORD_BITS], bytes: 0 }
    }

    pub(super) fn get_bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn insert<T>(&mut self, extents: &mut Extents<T, impl Allocator>, id: ExtentId) {
        let extent = &mut extents[id];
        let bin = get_bin(extent.len);
        let older = self.newest[bin].replace(id);
        (extent.newer, extent.older) = (None, older);
        self.bytes += extent.len;
        match older {
            Some(older) => extents[older].newer = Some(id),
            None => self.occupied[bin / WORD_BITS] |= 1 << (bin % WORD_BITS),
        }
    }

    #[inline]
    pub(super) fn remove<T>(&mut self, extents: &mut Extents<T, impl Allocator>, id: ExtentId) {
        let Extent { len, newer, older, .. } = extents[id];
        self.bytes -= len;
        if let Some(older) = older {
            extents[older].newer = newer;
        }
        if let Some(newer) = newer {
            extents[newer].older = older;
            return;
        }
        let bin = get_bin(len);
        self.newest[bin] = older;
        if older.is_none() {
            self.occupied[bin / WORD_BITS] &= !(1 << (bin % WORD_BITS));
        }
    }

    /// The smallest extent that holds `len`, to within one bin.
    #[inline]
    pub(super) fn find_best_fit<T>(
        &self,
        extents: &Extents<T, impl Allocator>,
        len: usize,
    ) -> Option<ExtentId> {
        let bin = get_bin(len);
        let (mut best, mut best_len) = (None, usize::MAX);
        let mut next = self.newest[bin];
        for _ in 0..SEARCH_LIMIT {
            let Some(id) = next else { break };
            let extent = &extents[id];
            if extent.len == len {
                return next;
            }
            if len < extent.len && extent.len < best_len {
                (best, best_len) = (next, extent.len);
            }
            next = extent.older;
        }
        best.or_else(|| self.find_first_from(bin + 1))
    }

    /// The extents of about `len` bytes or more, by ascending bin.
    pub(super) fn iter_ascending<'a, T>(
        &'a self,
        extents: &'a Extents<T, impl Allocator>,
        len: usize,
    ) -> impl Iterator<Item = ExtentId> {
        core::iter::successors(self.find_first_from(get_bin(len)), |&id| {
            extents[id].older.or_else(|| self.find_first_from(get_bin(extents[id].len) + 1))
        })
    }

    pub(super) fn iter_descending<'a, T>(
        &'a self,
        extents: &'a Extents<T, impl Allocator>,
    ) -> impl Iterator<Item = ExtentId> {
        let words = (0..self.occupied.len()).rev().filter(|&word| self.occupied[word] != 0);
        let bins = words.flat_map(|word| self.newest[word * WORD_BITS..][..WORD_BITS].iter().rev());
        bins.flatten().flat_map(|&id| core::iter::successors(Some(id), |&id| extents[id].older))
    }

    #[inline]
    fn find_first_from(&self, bin: usize) -> Option<ExtentId> {
        let mut word = bin / WORD_BITS;
        let mut bits = self.occupied.get(word)? & u64::MAX << (bin % WORD_BITS);
        while bits == 0 {
            word += 1;
            bits = *self.occupied.get(word)?;
        }
        self.newest[word * WORD_BITS + bits.trailing_zeros() as usize]
    }
}
