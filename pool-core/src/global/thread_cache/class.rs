//! The size classes of small blocks.

use core::alloc::Layout;

use crate::global::MIN_TENSOR_BYTES;
use crate::size_class::SizeClasses;

/// All alignments up to this share a set of classes: candle and burn free some vectors with another
/// alignment than they were allocated with.
const MIN_ALIGN: usize = 16;
/// Each higher alignment up to this has its own set. Matrix kernels use them for scratch space.
const MAX_ALIGN: usize = 128;

type Classes = SizeClasses<4>;
const UNIT: usize = 8;
const CLASSES_PER_SET: usize = Classes::ceil(MIN_TENSOR_BYTES / UNIT) + 1;
pub(super) const CLASS_COUNT: usize =
    ((MAX_ALIGN / MIN_ALIGN).ilog2() as usize + 1) * CLASSES_PER_SET;

/// The class for each number of units. A load is faster than the arithmetic.
static CLASS_OF_UNITS: [u8; MIN_TENSOR_BYTES / UNIT + 1] = {
    let mut table = [(MIN_ALIGN / UNIT) as u8; MIN_TENSOR_BYTES / UNIT + 1];
    let mut units = MIN_ALIGN / UNIT;
    while units < table.len() {
        table[units] = Classes::ceil(units) as u8;
        units += 1;
    }
    table
};

static CLASS_BYTES: [u32; CLASS_COUNT] = {
    let mut table = [0; CLASS_COUNT];
    let mut class = 0;
    while class < CLASS_COUNT {
        table[class] = (Classes::size(class % CLASSES_PER_SET) * UNIT) as u32;
        class += 1;
    }
    table
};

/// An index below [`CLASS_COUNT`]. No layout maps to a class of fewer than [`MIN_ALIGN`] bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::global) struct Class(usize);

impl Class {
    /// Returns `None` if such blocks are not cached.
    #[inline]
    pub(in crate::global) fn from_layout(layout: Layout) -> Option<Self> {
        (layout.size() < MIN_TENSOR_BYTES && layout.align() <= MAX_ALIGN).then(|| {
            let set_index = match layout.align() {
                ..=MIN_ALIGN => 0,
                align => (align / MIN_ALIGN).trailing_zeros() as usize,
            };
            Self(
                set_index * CLASSES_PER_SET
                    + usize::from(CLASS_OF_UNITS[layout.size().div_ceil(UNIT)]),
            )
        })
    }

    pub(super) fn iter_all() -> impl Iterator<Item = Self> {
        (0..CLASS_COUNT).map(Self)
    }

    #[inline]
    pub(super) fn get_index(self) -> usize {
        // SAFETY: both constructors produce indices below `CLASS_COUNT`.
        unsafe { core::hint::assert_unchecked(self.0 < CLASS_COUNT) };
        self.0
    }

    #[inline]
    pub(super) fn get_layout(self) -> Layout {
        let (size, align) =
            (CLASS_BYTES[self.get_index()], MIN_ALIGN << (self.0 / CLASSES_PER_SET));
        // SAFETY: the alignment is a power of two, and the size is at most `MIN_TENSOR_BYTES`.
        unsafe { Layout::from_size_align_unchecked(size as usize, align) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_layout_fits_its_class() {
        for (size, align) in
            (1..MIN_TENSOR_BYTES).zip([1, 16, 32, 128, 8, 64, 4].into_iter().cycle())
        {
            let class = Class::from_layout(Layout::from_size_align(size, align).unwrap()).unwrap();
            assert!(
                (size..=size + (size / 16).max(MIN_ALIGN)).contains(&class.get_layout().size())
            );
            assert_eq!(class.get_layout().align(), align.max(MIN_ALIGN));
        }
    }
}
