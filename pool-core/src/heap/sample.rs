//! Measures whether the program has written a block, from a few of its pages.

use core::ops::Range;

use crate::sys::pages::{PageSource, get_pointer};

/// The value of a sampled word in recycled memory, until the program overwrites it.
const CANARY: u32 = 0xA5C3_96E1;

/// Sampled words are a multiple of this from the start, where a loop over pages also writes.
const STRIDE: usize = 4 << 10;

/// A block is dense if at least this percentage of its pages is written.
pub(super) const DENSE_PERCENT: usize = 94;

/// The requests that share a prediction: an index below [`Kind::COUNT`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Kind(u8);

impl Kind {
    pub(super) const COUNT: usize = 256;
    /// The added part of a reallocated block. A vector that grows enters a new size class each time.
    pub(super) const GROWTH: Self = Self(0);
    const FIRST_ZEROED: u8 = 64;
    const FIRST_BY_STACK_DEPTH: u8 = 128;

    /// One kind for each power of two, zeroed or not.
    ///
    /// Large zeroed blocks also differ by stack depth, a cheap stand-in for the call site: candle
    /// adds each gradient, a dense matrix product, to zeros of the same size that it never writes.
    #[inline(always)]
    pub(super) fn from_request(size: usize, is_zeroed: bool) -> Self {
        let class = size.ilog2() as u8;
        if !is_zeroed || size < 4 << 20 {
            return Self(class + if is_zeroed { Self::FIRST_ZEROED } else { 0 });
        }
        let local = 0_u8;
        // The offset within a page is the same on each thread.
        let depth = core::ptr::from_ref(&local).addr() % STRIDE / 16;
        Self(Self::FIRST_BY_STACK_DEPTH + ((depth + 37 * usize::from(class)) % 127) as u8)
    }

    #[inline]
    pub(super) fn get_index(self) -> usize {
        self.0.into()
    }

    /// Whether the kind is specific enough to be predicted read-only.
    pub(super) fn is_call_site(self) -> bool {
        self.0 >= Self::FIRST_BY_STACK_DEPTH
    }

    pub(super) fn is_zeroed(self) -> bool {
        self.0 >= Self::FIRST_ZEROED
    }
}

/// What a sample shows about its block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Density {
    Dense,
    /// With the percentage of pages that were accessed, or 0 if they were resident beforehand.
    Sparse(usize),
    /// Every page was accessed, and the block still holds only zeros.
    ReadOnly,
    /// Fresh pages of an uninitialised block are resident and zero: the program may have written zeros.
    Inconclusive,
}

/// The part of a live block that a measurement covers.
#[derive(Clone)]
pub(super) struct Sample {
    /// The block's address, which identifies the sample.
    pub(super) address: usize,
    pub(super) kind: Kind,
    pub(super) range: Range<usize>,
    /// The part of the block that was zero when allocated. Sampled words outside it hold [`CANARY`].
    pub(super) zeroed_range: Range<usize>,
}

impl Sample {
    pub(super) const EMPTY: Self =
        Self { address: 0, kind: Kind::GROWTH, range: 0..0, zeroed_range: 0..0 };

    /// Returns a sample of `block` from the offset `start` on. `None` if that is under a page.
    pub(super) fn new(
        kind: Kind,
        block: Range<usize>,
        start: usize,
        zeroed_range: Range<usize>,
    ) -> Option<Self> {
        let range = block.start + start.next_multiple_of(STRIDE)..block.end;
        let zeroed_range = if kind.is_zeroed() { block.clone() } else { zeroed_range };
        (range.len() >= STRIDE).then_some(Self { address: block.start, kind, range, zeroed_range })
    }

    /// # Safety
    ///
    /// The caller owns `range`, whose contents outside `zeroed_range` are uninitialised.
    pub(super) unsafe fn write_canaries(&self) {
        for address in self.iter_words().filter(|address| !self.zeroed_range.contains(address)) {
            // SAFETY: the word is in `range`, and aligned because the block is.
            unsafe { get_pointer(address).cast::<u32>().write(CANARY) };
        }
    }

    /// Measures a block that was resident before the program wrote it, by its contents.
    pub(super) fn measure_contents(&self, pages: &impl PageSource) -> Density {
        let mut unwritten = self.iter_words().filter(|&address| self.is_unwritten(pages, address));
        match unwritten.nth(self.get_word_count() * (100 - DENSE_PERCENT) / 100) {
            None => Density::Dense,
            Some(address)
                if self.zeroed_range.contains(&address)
                    && !self.kind.is_zeroed()
                    && pages.measure_residency(self.range.clone()) >= DENSE_PERCENT =>
            {
                Density::Inconclusive
            }
            Some(_) => Density::Sparse(0),
        }
    }

    /// Measures a block that started on fresh base pages, by which of them are resident.
    pub(super) fn measure_residency(&self, pages: &impl PageSource) -> Density {
        match pages.measure_residency(self.range.clone()) {
            percent @ ..DENSE_PERCENT => Density::Sparse(percent),
            // A read makes the shared zero page resident.
            _ if self.kind.is_zeroed() && self.measure_contents(pages) != Density::Dense => {
                Density::Sparse(100)
            }
            _ => Density::Dense,
        }
    }

    /// Whether some sampled words are below `end`, and the program has written all of those.
    pub(super) fn is_written_below(&self, pages: &impl PageSource, end: usize) -> bool {
        let mut words =
            self.iter_words().filter(|&address| address < end.min(self.range.end)).peekable();
        words.peek().is_some() && !words.any(|address| self.is_unwritten(pages, address))
    }

    fn is_unwritten(&self, pages: &impl PageSource, address: usize) -> bool {
        if self.zeroed_range.contains(&address) {
            // One zero proves little, so more words of its page are compared.
            (0..8).all(|index| pages.compare_word(address + index * 516, 0))
        } else {
            pages.compare_word(address, CANARY)
        }
    }

    fn get_word_count(&self) -> usize {
        (self.range.len() >> 19).clamp(4, 32)
    }

    /// One word from each equal part, starting near the end, which a partly filled vector leaves
    /// unwritten. The others are at pseudo-random pages, to stay out of phase with a tensor's strides.
    fn iter_words(&self) -> impl Iterator<Item = usize> {
        let last_page = self.range.len() / STRIDE * 31 / 32;
        let part_pages = (last_page / self.get_word_count()).max(1);
        (0..self.get_word_count()).map(move |index| {
            let hash = ((index * (self.address >> 6 | 1)) as u32).wrapping_mul(0x9E37_79B9) >> 8;
            let distance = index * part_pages + hash as usize % part_pages;
            self.range.start + last_page.saturating_sub(distance) * STRIDE
        })
    }
}
