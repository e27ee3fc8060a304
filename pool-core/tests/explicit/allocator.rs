//! One conformance suite for the implementations of `Allocator`, and what is specific to each.

use std::alloc::{AllocError, Allocator, Global, Layout};
use std::cell::Cell;
use std::ptr::NonNull;
use std::thread;

use pool_core::{PoolOptions, TensorPool};

use crate::region::create_region;
use crate::{assert_no_leaks, checking_allocator};

/// Runs random calls of every method, and checks alignment, contents and `get_busy_bytes`.
fn check_conformance(
    allocator: impl Allocator,
    get_busy_bytes: impl Fn(&[Layout]) -> (usize, usize),
) {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut blocks: Vec<(NonNull<u8>, Layout, u8)> = Vec::new();
    for step in 0..3000 {
        let (size, is_zeroed) = (rng.usize(..40_000) >> rng.u8(..17), rng.bool());
        let index = rng.usize(..16);
        let old_block = (index < blocks.len()).then(|| blocks.swap_remove(index));
        let align = old_block.filter(|_| rng.u8(..4) > 0).map(|(_, layout, _)| layout.align());
        let layout = Layout::from_size_align(size, align.unwrap_or(1 << rng.u8(..9))).unwrap();
        // SAFETY: each block is passed once with its current layout to the method for its size
        // change, and only the bytes that were written or zeroed are read.
        unsafe {
            let (result, kept_size, old_value) = match old_block {
                Some((block, old_layout, _)) if rng.u8(..3) == 0 => {
                    allocator.deallocate(block, old_layout);
                    continue;
                }
                Some((block, old_layout, value)) => {
                    let result = match size >= old_layout.size() {
                        true if is_zeroed => allocator.grow_zeroed(block, old_layout, layout),
                        true => allocator.grow(block, old_layout, layout),
                        false => allocator.shrink(block, old_layout, layout),
                    };
                    (result, size.min(old_layout.size()), value)
                }
                None if is_zeroed => (allocator.allocate_zeroed(layout), 0, 0),
                None => (allocator.allocate(layout), 0, 0),
            };
            let block = result.unwrap().cast::<u8>();
            assert!(block.addr().get().is_multiple_of(layout.align()));
            let readable_size = if is_zeroed { size } else { kept_size };
            let (kept, zeroed) =
                std::slice::from_raw_parts(block.as_ptr(), readable_size).split_at(kept_size);
            assert!(kept == vec![old_value; kept_size] && zeroed == vec![0; zeroed.len()]);
            block.write_bytes(step as u8 | 1, size);
            blocks.push((block, layout, step as u8 | 1));
        }
        let (busy_bytes, expected) =
            get_busy_bytes(&Vec::from_iter(blocks.iter().map(|block| block.1)));
        assert_eq!(busy_bytes, expected, "step {step}");
    }
    // SAFETY: each remaining block is live with its layout.
    blocks
        .into_iter()
        .for_each(|(block, layout, _)| unsafe { allocator.deallocate(block, layout) });
}

fn sum_sizes(layouts: &[Layout]) -> usize {
    layouts.iter().map(Layout::size).sum()
}

#[test]
fn tensor_pool_conforms_under_each_limit() {
    let default = PoolOptions::default();
    for options in [
        default,
        default.with_enabled(false),
        default.with_max_elements_to_pool(333),
        default.with_max_pool_size_bytes(9001).with_max_items_per_bucket(1),
    ] {
        assert_no_leaks(|| {
            let pool = TensorPool::with_options(options);
            check_conformance(&pool, |layouts| (pool.stats().busy_bytes, sum_sizes(layouts)));
        });
    }
}

#[test]
fn region_pool_conforms() {
    let region = create_region(2 << 20);
    check_conformance(region, |layouts| (region.stats().busy_bytes, sum_sizes(layouts)));
    assert_eq!(region.stats().busy_blocks, 0);
}

#[test]
#[cfg(feature = "std")]
fn global_pool_conforms() {
    use pool_core::global::{MIN_TENSOR_BYTES, stats};
    check_conformance(pool_core::GlobalPool::new(), |layouts| {
        let tensor_sizes =
            layouts.iter().map(Layout::size).filter(|&size| size >= MIN_TENSOR_BYTES);
        (stats().busy_bytes, tensor_sizes.sum())
    });
}

fn assert_resizes_in_place(allocator: impl Allocator) {
    let mut vector = Vec::<u8, _>::with_capacity_in(1000, allocator);
    vector.resize(970, 7);
    let address = vector.as_ptr();
    vector.reserve_exact(54);
    assert_eq!((vector.as_ptr(), vector.capacity()), (address, 1024));
    vector.shrink_to_fit();
    assert_eq!((vector.as_ptr(), vector.capacity(), vector[969]), (address, 970, 7));
}

#[test]
fn a_vector_is_resized_in_place() {
    assert_resizes_in_place(TensorPool::new());
    assert_resizes_in_place(create_region(4096));
    let uncached = PoolOptions::default().with_max_elements_to_pool(10);
    assert_resizes_in_place(TensorPool::with_options_in(uncached, create_region(4096)));
}

#[test]
fn repeated_growth_allocates_nothing_once_warm() {
    let pool = TensorPool::new();
    let grow_vector = || {
        (0..10_000_u32).fold(Vec::new_in(&pool), |mut vector, value| {
            vector.push(value);
            vector
        })
    };
    drop(grow_vector());
    let allocation_count = checking_allocator::get_allocation_count();
    assert_eq!(grow_vector()[9999], 9999);
    assert_eq!(checking_allocator::get_allocation_count(), allocation_count);
}

#[test]
fn a_lease_never_exposes_the_bytes_of_a_block() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let vector = Vec::<u32, _>::with_capacity_in(1000, &pool);
        let address = vector.as_ptr();
        drop(vector);
        drop(pool.rent::<u32>(970));
        let lease = pool.rent::<u32>(1024);
        assert_eq!((lease.as_ptr(), &*lease), (address, &[0; 1024][..]));
        drop(lease);
        let vector = Vec::<f32, _>::with_capacity_in(990, &pool);
        assert_eq!(vector.as_ptr().cast(), address);
    });
}

#[test]
fn a_block_does_not_reuse_a_recycled_vector_of_another_size() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        pool.recycle(vec![0_u8; 1000]);
        drop(Vec::<u8, _>::with_capacity_in(990, &pool));
        assert_eq!((pool.stats().hits, pool.clear()), (0, 2024));
    });
}

#[test]
fn a_block_may_be_freed_on_another_thread() {
    let pool = TensorPool::new();
    let vector = Vec::<u8, _>::with_capacity_in(5000, pool.clone());
    thread::scope(|scope| {
        scope.spawn(|| {
            let _lease = pool.rent::<u8>(8000);
            drop(vector);
            assert_eq!(pool.stats().busy_bytes, 8000);
        });
    });
    assert_eq!((pool.stats().busy_bytes, pool.stats().peak_busy_bytes), (0, 13_000));
}

#[test]
fn a_failed_resize_keeps_the_block_and_the_statistics() {
    for options in [PoolOptions::default(), PoolOptions::default().with_enabled(false)] {
        let pool = TensorPool::with_options_in(options, create_region(4096));
        let mut vector = Vec::new_in(&pool);
        vector.resize(1000, 7_u8);
        assert!(vector.try_reserve(5000).is_err() && vector.try_reserve(usize::MAX / 4).is_err());
        assert_eq!((vector[999], pool.stats().busy_bytes), (7, 1000));
    }
}

/// An allocator that is not `Sync`.
#[derive(Default)]
struct LocalAllocator {
    block_count: Cell<usize>,
}

// SAFETY: every call is forwarded to `Global`.
unsafe impl Allocator for LocalAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.block_count.update(|count| count + 1);
        Global.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        self.block_count.update(|count| count - 1);
        // SAFETY: `deallocate` requires a live block of this allocator, which came from `Global`.
        unsafe { Global.deallocate(block, layout) }
    }
}

#[test]
fn the_upstream_may_be_borrowed_and_not_thread_safe() {
    let upstream = LocalAllocator::default();
    let options = PoolOptions::default().with_weak_references(true);
    let pool = TensorPool::with_options_in(options, &upstream as &dyn Allocator);
    let lease = pool.rent::<f32>(100);
    drop(pool.rent::<f32>(100));
    assert_eq!(upstream.block_count.get(), 2);
    pool_core::reclaim();
    assert_eq!((pool.stats().free_bytes, upstream.block_count.get()), (0, 1));
    drop((pool, lease));
    assert_eq!(upstream.block_count.get(), 0);
}

#[test]
fn reclaim_frees_a_registered_pool_immediately() {
    let (options, region) =
        (PoolOptions::default().with_weak_references(true), create_region(4096));
    let pool = TensorPool::with_options_in(options, region).register_for_reclaim();
    drop(pool.rent::<u8>(100));
    pool_core::reclaim();
    // Another test's concurrent `reclaim` may have removed the buffer and not yet freed it.
    assert!((0..1_000_000).any(|_| (thread::yield_now(), region.stats().busy_blocks == 0).1));
}
