//! `TensorPool::shared()` over an installed `GlobalPool`.

use pool_core::global::{self, MIN_TENSOR_BYTES};
use pool_core::{Error, TensorPool};

use crate::isolation::run_isolated;
use crate::{MIB, allocate_block};

#[test]
fn a_tensor_sized_buffer_is_cached_only_by_the_global_pool() {
    run_isolated("", || {
        let pool = TensorPool::shared();
        for _ in 0..3 {
            let _lease = pool.try_rent_full(&[MIB], 7_u8).unwrap();
            assert_eq!((pool.stats().busy_bytes, global::stats().busy_bytes), (MIB, MIB));
        }
        let stats = pool.stats();
        assert_eq!((stats.misses, stats.hits, stats.peak_busy_bytes), (1, 2, MIB));
        assert_eq!((stats.free_bytes, stats.refusals, stats.advice), Default::default());

        let miss_count = global::stats().misses;
        pool.recycle(allocate_block(MIB));
        assert_eq!((global::stats().misses, global::stats().busy_bytes), (miss_count, 0));
        assert!(pool.rent::<u8>(MIB).iter().all(|&byte| byte == 0), "heap bytes are not exposed");
    });
}

#[test]
fn a_small_buffer_is_cached_and_is_not_rounded_up_to_tensor_size() {
    run_isolated("", || {
        let pool = TensorPool::shared();
        (0..2).for_each(|_| drop(pool.rent::<u8>(MIN_TENSOR_BYTES - 100)));
        assert_eq!((pool.stats().hits, pool.stats().free_bytes), (1, MIN_TENSOR_BYTES - 1));
        assert_eq!(global::stats().busy_bytes, 0);
    });
}

#[test]
fn a_failed_fill_frees_the_buffer() {
    run_isolated("", || {
        let pool = TensorPool::shared();
        let error = pool.try_rent_from_iter(&[MIB], 0..1000_u32).unwrap_err();
        assert_eq!(error, Error::LengthMismatch { expected: MIB, found: 1000 });
        let values = (0..).map(|index| if index < 1000 { index } else { panic!("expected panic") });
        assert!(
            std::panic::catch_unwind(|| pool.try_rent_from_iter::<u32>(&[MIB], values)).is_err()
        );
        assert_eq!((pool.stats().busy_bytes, pool.stats().free_bytes), (0, 0));
    });
}

#[test]
fn off_disables_the_shared_pool() {
    run_isolated("off", || {
        drop(TensorPool::shared().rent::<u8>(MIB));
        assert_eq!(TensorPool::shared().stats().refusals.disabled, 1);
    });
}

#[test]
fn trim_empties_the_shared_pool_and_no_other() {
    run_isolated("", || {
        let (own, shared) = (TensorPool::new(), TensorPool::shared());
        drop((own.rent::<u8>(MIB), shared.try_rent_full(&[MIB], 1_u32), shared.rent::<u8>(64)));
        assert_eq!((global::stats().busy_bytes, shared.stats().free_bytes), (MIB, 64));
        assert!(global::trim() >= 4 * MIB);
        assert_eq!((own.stats().free_bytes, shared.stats().free_bytes), (MIB, 0));
    });
}
