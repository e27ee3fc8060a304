//! One bit for each huge page of the address space. Pages 2 TiB apart share a bit.

use core::sync::atomic::AtomicU64;

use super::mapping::HUGE_PAGE_SIZE;

pub(super) struct PageBitmap([AtomicU64; 1 << 14]);

impl PageBitmap {
    pub(super) const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    /// Returns the word and the mask for the huge page that contains `address`.
    pub(super) fn get_bit(&self, address: usize) -> (&AtomicU64, u64) {
        let index = address / HUGE_PAGE_SIZE;
        (&self.0[index / 64 % self.0.len()], 1 << (index % 64))
    }
}
