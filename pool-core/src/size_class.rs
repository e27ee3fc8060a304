//! Size classes that are exact for small numbers and keep a fixed relative step above them.

/// Classes with `2^BITS` steps per doubling, so adjacent classes differ by at most `2^-BITS`.
pub(crate) struct SizeClasses<const BITS: u32>;

impl<const BITS: u32> SizeClasses<BITS> {
    /// The largest class whose size is at most `size`.
    #[inline]
    pub(crate) const fn floor(size: usize) -> usize {
        let shift = (size | 1 << BITS).ilog2() - BITS;
        ((shift as usize) << BITS) + (size >> shift)
    }

    /// The smallest class whose size is at least `size`, which must not be 0.
    #[inline]
    pub(crate) const fn ceil(size: usize) -> usize {
        Self::floor(size - 1) + 1
    }

    #[inline]
    pub(crate) const fn size(class: usize) -> usize {
        let shift = (class >> BITS).saturating_sub(1);
        (class - (shift << BITS)) << shift
    }
}

#[cfg(test)]
mod tests {
    type Eighths = super::SizeClasses<3>;

    #[test]
    fn floor_and_ceil_bracket_a_size_with_bounded_waste() {
        for size in (1..5000).chain([1 << 30, (1 << 30) + 1, isize::MAX as usize]) {
            let (floor, ceil) = (Eighths::floor(size), Eighths::ceil(size));
            assert!(Eighths::size(floor) <= size && size < Eighths::size(floor + 1));
            assert!(Eighths::size(ceil - 1) < size && size <= Eighths::size(ceil));
            assert!(Eighths::size(ceil) - size <= size / 8);
        }
    }
}
