//! Random programs for any allocator, checked against a record of what should be live.

use core::alloc::{GlobalAlloc, Layout};
use std::collections::BTreeMap;

use fastrand::Rng;

use crate::GlobalStats;
use crate::global::MIN_TENSOR_BYTES;
use crate::heap::LARGE_BYTES;
use crate::sys::pages::get_pointer;

/// The written start of a live block.
#[derive(Clone, Copy)]
struct Contents {
    len: usize,
    byte: u8,
}

/// The live blocks by address.
pub(super) struct Shadow<'a, A: GlobalAlloc> {
    allocator: &'a A,
    live: BTreeMap<usize, (Layout, Contents)>,
    peak: usize,
    rng: Rng,
}

impl<'a, A: GlobalAlloc> Shadow<'a, A> {
    pub(super) fn new(allocator: &'a A, seed: u64) -> Self {
        Self { allocator, live: BTreeMap::new(), peak: 0, rng: Rng::with_seed(seed) }
    }

    /// Allocates, resizes or frees one block, and returns whether that succeeded. A failure must
    /// leave everything unchanged.
    pub(super) fn run_step(&mut self, min_size: usize) -> bool {
        let size = self.draw_size().max(min_size);
        match self.live.keys().nth(self.rng.usize(..40)).copied() {
            None => self.allocate(size),
            Some(address) if self.rng.u8(..3) == 0 => self.resize(address, size),
            Some(address) => {
                self.free(address);
                true
            }
        }
    }

    pub(super) fn assert_counted_by(&self, stats: GlobalStats) {
        assert_eq!(stats.busy_bytes, self.iter_tensor_sizes().sum::<usize>());
        assert_eq!(stats.busy_blocks, self.iter_tensor_sizes().count());
        assert_eq!(stats.peak_busy_bytes, self.peak);
        assert!(stats.busy_bytes + stats.free_bytes <= stats.mapped_bytes);
    }

    fn draw_size(&mut self) -> usize {
        match self.rng.u8(..32) {
            0..4 => MIN_TENSOR_BYTES + self.rng.usize(..5) - 2,
            4..7 => (128 << 10) + self.rng.usize(..5) - 2,
            7 => LARGE_BYTES + self.rng.usize(..5) - 2,
            _ => {
                let limit = 1 << self.rng.u32(3..=24);
                self.rng.usize(1..limit)
            }
        }
    }

    fn allocate(&mut self, size: usize) -> bool {
        let max_align_bits = if self.rng.u8(..8) == 0 { 22 } else { 7 };
        let layout = Layout::from_size_align(size, 1 << self.rng.u32(..=max_align_bits)).unwrap();
        let is_zeroed = self.rng.bool();
        // SAFETY: the size is not 0.
        let block = unsafe {
            if is_zeroed {
                self.allocator.alloc_zeroed(layout)
            } else {
                self.allocator.alloc(layout)
            }
        };
        if !block.is_null() {
            assert!(!is_zeroed || is_filled(block, size, 0), "{layout:?} is not zeroed");
            self.record_block(block, layout);
        }
        !block.is_null()
    }

    fn resize(&mut self, address: usize, size: usize) -> bool {
        let (layout, Contents { len, byte }) = self.live[&address];
        // SAFETY: the block is live with this layout, and the size is not 0.
        let block = unsafe { self.allocator.realloc(get_pointer(address), layout, size) };
        if !block.is_null() {
            assert!(is_filled(block, size.min(len), byte), "{layout:?} lost its contents");
            self.live.remove(&address);
            self.record_block(block, Layout::from_size_align(size, layout.align()).unwrap());
        }
        !block.is_null()
    }

    fn free(&mut self, address: usize) {
        let (layout, Contents { len, byte }) = self.live.remove(&address).unwrap();
        assert!(is_filled(get_pointer(address), len, byte), "{layout:?} was overwritten");
        // SAFETY: the block was live with this layout.
        unsafe { self.allocator.dealloc(get_pointer(address), layout) };
    }

    fn record_block(&mut self, block: *mut u8, layout: Layout) {
        let address = block.expose_provenance();
        let min_align = if layout.size() >= MIN_TENSOR_BYTES { 64 } else { 1 };
        assert!(address.is_multiple_of(layout.align().max(min_align)), "{layout:?} is misaligned");
        if let Some((start, (other, _))) = self.live.range(..address + layout.size()).next_back() {
            assert!(start + other.size() <= address, "{layout:?} overlaps {other:?}");
        }
        let byte = self.rng.u8(1..);
        // Partly written blocks lead the predictor to the sparse shards and direct mappings.
        let len =
            if self.rng.u8(..4) == 0 { self.rng.usize(1..=layout.size()) } else { layout.size() };
        // SAFETY: the block is live, and at least `len` bytes long.
        unsafe { block.write_bytes(byte, len) };
        self.live.insert(address, (layout, Contents { len, byte }));
        self.peak = self.peak.max(self.iter_tensor_sizes().sum());
    }

    fn iter_tensor_sizes(&self) -> impl Iterator<Item = usize> {
        self.live.values().map(|(layout, _)| layout.size()).filter(|&size| size >= MIN_TENSOR_BYTES)
    }
}

impl<A: GlobalAlloc> Drop for Shadow<'_, A> {
    fn drop(&mut self) {
        while let Some(&address) = self.live.keys().next().filter(|_| !std::thread::panicking()) {
            self.free(address);
        }
    }
}

pub(super) fn is_filled(block: *mut u8, len: usize, byte: u8) -> bool {
    // SAFETY: the callers pass the initialised start of a live block.
    let bytes = unsafe { core::slice::from_raw_parts(block, len) };
    bytes[0] == byte && bytes[1..] == bytes[..len - 1]
}
