//! A pool inside one fixed region, for firmware and wasm.

use core::alloc::{Allocator, GlobalAlloc, Layout};
use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use crate::allocator_bridge::forward_to_global_alloc;
use crate::stats::ByteCount;
use crate::sync::Lock;

/// Blocks of up to 2 GiB on a 32-bit target and 4 GiB on a 64-bit one, in size classes 6% apart.
type Tlsf = rlsf::Tlsf<'static, u32, u16, 27, 16>;

/// An allocator inside one fixed region. Allocating and freeing take bounded time, and need no OS.
///
/// It can be the global allocator. As an [`Allocator`] it can back a collection or a
/// [`TensorPool`](crate::TensorPool), and resizes a block in place if the adjacent memory allows.
///
/// ```
/// use core::mem::MaybeUninit;
/// use pool_core::RegionPool;
///
/// static mut REGION: [MaybeUninit<u8>; 1 << 20] = [MaybeUninit::uninit(); 1 << 20];
///
/// #[global_allocator]
/// // SAFETY: this is the only reference to `REGION`.
/// static HEAP: RegionPool = RegionPool::new(unsafe { &mut *&raw mut REGION });
///
/// fn main() {
///     let _activations = vec![0_i8; 96 * 96];
///     assert!(HEAP.stats().high_water_bytes >= 96 * 96);
/// }
/// ```
///
/// If interrupt handlers allocate, enable the `critical-section` feature.
pub struct RegionPool {
    state: Lock<State>,
}

struct State {
    /// The region, until the first allocation inserts it into `tlsf`, which a `const fn` cannot do.
    pending_region: Option<&'static mut [MaybeUninit<u8>]>,
    start_address: usize,
    tlsf: Tlsf,
    stats: RegionStats,
}

/// The statistics of a [`RegionPool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct RegionStats {
    /// The requested bytes of the live blocks.
    pub busy_bytes: usize,
    /// The maximum of `busy_bytes` so far.
    pub peak_busy_bytes: usize,
    /// The region size less `busy_bytes`. It includes block headers and fragmentation.
    pub free_bytes: usize,
    /// The highest end offset of any block so far, including headers and fragmentation.
    /// Size the region at this plus an eighth.
    pub high_water_bytes: usize,
    /// The number of live blocks.
    pub busy_blocks: usize,
    /// The number of failed allocations.
    pub failures: u64,
}

impl RegionPool {
    /// Creates a pool that owns `region`.
    pub const fn new(region: &'static mut [MaybeUninit<u8>]) -> Self {
        let stats = RegionStats {
            busy_bytes: 0,
            peak_busy_bytes: 0,
            free_bytes: region.len(),
            high_water_bytes: 0,
            busy_blocks: 0,
            failures: 0,
        };
        Self {
            state: Lock::new(State {
                pending_region: Some(region),
                start_address: 0,
                tlsf: Tlsf::new(),
                stats,
            }),
        }
    }

    /// Returns the pool's statistics.
    pub fn stats(&self) -> RegionStats {
        self.with_state(|state| state.stats)
    }

    fn with_state<R>(&self, operation: impl FnOnce(&mut State) -> R) -> R {
        #[cfg(feature = "critical-section")]
        return critical_section::with(|_| operation(&mut self.state.lock()));
        #[cfg(not(feature = "critical-section"))]
        operation(&mut self.state.lock())
    }
}

impl State {
    fn allocate(&mut self, layout: Layout) -> *mut u8 {
        if let Some(region) = self.pending_region.take() {
            self.start_address = region.as_ptr().addr();
            self.tlsf.insert_free_block(region);
        }
        let block = self.tlsf.allocate(layout);
        self.stats.busy_blocks += usize::from(block.is_some());
        self.record_result(block, 0, layout.size())
    }

    fn record_result(
        &mut self,
        block: Option<NonNull<u8>>,
        old_size: usize,
        size: usize,
    ) -> *mut u8 {
        let stats = &mut self.stats;
        let Some(block) = block else {
            stats.failures += 1;
            return ptr::null_mut();
        };
        stats.busy_bytes = stats.busy_bytes - old_size + size;
        stats.free_bytes = stats.free_bytes + old_size - size;
        stats.peak_busy_bytes = stats.peak_busy_bytes.max(stats.busy_bytes);
        stats.high_water_bytes =
            stats.high_water_bytes.max(block.addr().get() + size - self.start_address);
        block.as_ptr()
    }
}

// SAFETY: rlsf returns exclusive blocks that fit the layout, from a `'static` region.
unsafe impl GlobalAlloc for RegionPool {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.with_state(|state| state.allocate(layout))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.with_state(|state| {
            // SAFETY: `dealloc` requires a live block of this pool, with the alignment it was allocated with.
            unsafe { state.tlsf.deallocate(NonNull::new_unchecked(block), layout.align()) };
            state.stats.busy_blocks -= 1;
            state.stats.busy_bytes -= layout.size();
            state.stats.free_bytes += layout.size();
        });
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.with_state(|state| {
            // SAFETY: `realloc` requires a live block of this pool, and a `size` valid for its alignment.
            let moved = unsafe {
                let new_layout = Layout::from_size_align_unchecked(size, layout.align());
                state.tlsf.reallocate(NonNull::new_unchecked(block), new_layout)
            };
            state.record_result(moved, layout.size(), size)
        })
    }
}

// SAFETY: blocks come from `GlobalAlloc` and lie in the `'static` region, so moving or dropping the
// pool does not invalidate them.
unsafe impl Allocator for RegionPool {
    forward_to_global_alloc!(core::convert::identity);
}

impl fmt::Debug for RegionPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegionPool").field(&self.stats()).finish()
    }
}

impl fmt::Display for RegionStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} busy in {} blocks (peak {}), {} free, high water {}, {} failures",
            ByteCount(self.busy_bytes),
            self.busy_blocks,
            ByteCount(self.peak_busy_bytes),
            ByteCount(self.free_bytes),
            ByteCount(self.high_water_bytes),
            self.failures,
        )
    }
}
