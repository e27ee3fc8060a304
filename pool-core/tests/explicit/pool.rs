use std::sync::Barrier;
use std::thread;

use pool_core::{Error, Lease, PoolOptions, TensorPool};

use crate::{assert_no_leaks, checking_allocator};

#[test]
fn nearby_lengths_and_other_types_reuse_a_buffer() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let mut first = pool.rent::<f32>(1000);
        assert!(first.len() == 1000 && first.iter().all(|&value| value == 0.0));
        first.fill(1.5);
        let address = first.as_ptr().addr();
        drop(first);
        let stale = pool.rent_shape::<u32>(&[10, 102]);
        assert_eq!(
            (stale.as_ptr().addr(), stale.len(), stale[0]),
            (address, 1020, 1.5_f32.to_bits())
        );
        drop(stale);
        assert!(pool.rent_zeroed::<i32>(1024).iter().all(|&value| value == 0));
        assert_eq!((pool.stats().hits, pool.stats().misses), (2, 1));
    });
}

#[test]
#[cfg(all(feature = "half", feature = "num-complex"))]
fn half_and_complex_numbers_are_elements() {
    let pool = TensorPool::new();
    drop(pool.rent::<half::f16>(64));
    drop(pool.rent::<half::bf16>(64));
    drop(pool.rent::<f32>(64));
    assert_eq!(pool.rent_zeroed::<num_complex::Complex32>(32).into_vec(), [0.0.into(); 32]);
    assert_eq!(pool.stats().hits, 2);
}

#[test]
fn a_warm_rent_and_return_allocates_nothing() {
    let pool = TensorPool::new();
    pool.warm_up::<f32>(&[64, 5000, 5000]).unwrap();
    let before = checking_allocator::get_allocation_count();
    (0..100).for_each(|_| drop([64, 5000, 5000].map(|len| pool.rent::<f32>(len))));
    assert_eq!(checking_allocator::get_allocation_count(), before);
}

#[test]
fn a_lease_outlives_its_pool_and_the_cached_buffers_do_not() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let mut lease = pool.rent::<u8>(100);
        drop(pool.rent::<u8>(1 << 20));
        let before = checking_allocator::get_live_bytes();
        drop(pool);
        assert!(before - checking_allocator::get_live_bytes() >= 1 << 20);
        lease.fill(7);
        let copy = lease.clone();
        drop(lease);
        assert_eq!(*copy, [7; 100]);
    });
}

#[test]
fn leases_and_the_pool_may_be_dropped_on_any_threads_at_once() {
    for _ in 0..200 {
        let (pool, barrier) = (TensorPool::new(), &Barrier::new(3));
        thread::scope(|scope| {
            for lease in [pool.rent::<f32>(10), pool.rent::<f32>(10)] {
                scope.spawn(move || (barrier.wait(), assert_eq!(lease.clone().len(), 10)));
            }
            barrier.wait();
            drop(pool);
        });
    }
}

#[test]
fn the_limits_hold_under_threads() {
    let options =
        PoolOptions::default().with_max_pool_size_bytes(20_000).with_max_items_per_bucket(3);
    let pool = &TensorPool::with_options(options);
    let (sender, receiver) = std::sync::mpsc::sync_channel::<Lease<u8>>(8);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (mut rng, sender) = (fastrand::Rng::with_seed(seed), sender.clone());
            scope.spawn(move || {
                for _ in 0..1000 {
                    let mut lease = pool.rent::<u8>(1000 << rng.u8(..4));
                    lease.fill(seed as u8);
                    let stats = pool.stats();
                    assert!(
                        stats.free_bytes <= 20_000
                            && stats.pooled_tensor_count <= 3 * stats.tensor_buckets
                    );
                    assert!(stats.busy_bytes <= stats.peak_busy_bytes && lease[999] == seed as u8);
                    if rng.bool() {
                        sender.send(lease).unwrap();
                    }
                }
            });
        }
        drop(sender);
        receiver.into_iter().for_each(drop);
    });
    let stats = pool.stats();
    assert_eq!((stats.busy_bytes, stats.hits + stats.misses), (0, 4000));
}

#[test]
fn a_buffer_that_one_thread_returned_serves_another() {
    let pool = TensorPool::new();
    drop(pool.rent::<f32>(100));
    thread::scope(|scope| drop(scope.spawn(|| drop(pool.rent::<f32>(100)))));
    assert_eq!((pool.stats().hits, pool.stats().peak_busy_bytes), (1, 400));
}

#[test]
fn vectors_are_converted_without_a_copy() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let mut vector = Vec::with_capacity(1000);
        vector.push(3_u16);
        let address = vector.as_ptr();
        pool.recycle(vector);
        let lease = pool.rent::<u16>(1000);
        assert_eq!((lease.as_ptr(), lease[0], lease[999]), (address, 3, 0));
        pool.recycle(lease.into_vec());
        let mut empty = pool.vec_with_capacity::<i16>(990);
        assert_eq!((empty.as_ptr().cast(), empty.len(), pool.stats().busy_bytes), (address, 0, 0));
        empty.resize(5000, 1);
        assert_eq!(pool.rent_zeroed::<[f32; 3]>(333).into_vec(), [[0.0; 3]; 333]);
    });
}

#[test]
fn empty_and_impossible_requests_leave_the_statistics_unchanged() {
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let _live_lease = pool.rent::<u8>(10);
        let before = pool.stats();
        assert!(
            pool.rent::<f64>(0).is_empty()
                && pool.rent_shape::<f64>(&[usize::MAX, 9, 0]).is_empty()
        );
        assert_eq!(pool.rent::<()>(5).into_vec().len(), 5);
        pool.recycle(Vec::<f32>::new());
        pool.recycle(vec![(); 3]);
        let shape = vec![1 << 30, 1 << 30, 1 << 30];
        assert_eq!(pool.try_rent_shape::<u8>(&shape).unwrap_err(), Error::Overflow { shape });
        assert!(matches!(pool.try_rent::<f32>(usize::MAX / 2), Err(Error::Overflow { .. })));
        let error =
            checking_allocator::run_with_failures(4000, || pool.try_rent::<f32>(1000)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot allocate 4000 bytes; the pool has 10 busy and 0 free"
        );
        assert_eq!(pool.stats(), before);
    });
}

#[test]
fn only_weak_pools_are_reclaimed() {
    let [weak, strong] = [true, false].map(|is_weak| {
        TensorPool::with_options(PoolOptions::default().with_weak_references(is_weak))
    });
    let fail_allocation =
        || drop(checking_allocator::run_with_failures(1 << 20, || strong.try_rent::<u8>(1 << 20)));
    for trigger_reclaim in [&fail_allocation as &dyn Fn(), &|| _ = pool_core::reclaim()] {
        drop((weak.rent::<u8>(64), strong.rent::<u8>(64)));
        trigger_reclaim();
        assert_eq!((weak.stats().free_bytes, strong.stats().free_bytes), (0, 64));
    }
}

#[test]
fn contents_of_the_wrong_length_are_an_error() {
    let pool = TensorPool::new();
    assert_eq!(*pool.try_rent_stacked(&[2, 2], [[1, 2], [3, 4]]).unwrap(), [1, 2, 3, 4]);
    let errors = [
        pool.try_rent_from_iter(&[2, 2], 0..3),
        pool.try_rent_from_iter(&[2, 2], 0..),
        pool.try_rent_from_slice(&[2, 2], &[1]),
        pool.try_rent_stacked(&[2, 2], [&[1, 2][..], &[3]]),
    ];
    for (error, cause) in errors.into_iter().zip(["but 3", "but more", "but 1", "row 1 has 1"]) {
        assert!(error.unwrap_err().to_string().contains(cause));
    }
    assert_eq!(pool.stats().busy_bytes, 0);
}
