use pool_core::{Error, PoolOptions, RegionPool, TensorPool};

pub fn create_region(len: usize) -> &'static RegionPool {
    Box::leak(Box::new(RegionPool::new(Box::leak(Box::new_uninit_slice(len)))))
}

/// Returns whether every allocation succeeded.
fn run_program(region: &'static RegionPool, seed: u64) -> bool {
    let pool = TensorPool::with_options_in(PoolOptions::default().with_enabled(false), region);
    let (mut rng, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
    for step in 0..500_u32 {
        if rng.usize(..16) < live.len() {
            let (lease, value): (pool_core::Lease<u32, _>, u32) =
                live.swap_remove(rng.usize(..live.len()));
            assert!(lease.iter().all(|&element| element == value));
        } else {
            let Ok(lease) = pool.try_rent_full(&[rng.usize(1..2000)], step) else { return false };
            live.push((lease, step));
        }
        assert_eq!(region.stats().busy_bytes, pool.stats().busy_bytes);
        assert_eq!(
            (region.stats().busy_blocks, region.stats().peak_busy_bytes),
            (live.len(), pool.stats().peak_busy_bytes)
        );
    }
    true
}

#[test]
fn the_high_water_mark_plus_an_eighth_is_a_sufficient_size() {
    for seed in 0..20 {
        let large_region = create_region(1 << 20);
        assert!(run_program(large_region, seed));
        let stats = large_region.stats();
        assert!(stats.free_bytes == 1 << 20 && stats.peak_busy_bytes < stats.high_water_bytes);
        assert!(run_program(create_region(stats.high_water_bytes * 9 / 8), seed), "seed {seed}");
        assert!(!run_program(create_region(stats.peak_busy_bytes), seed));
    }
}

#[test]
fn a_full_region_is_an_error_and_recovers() {
    let region = create_region(4096);
    let pool = TensorPool::with_options_in(PoolOptions::default(), region);
    let live_data = pool.rent::<u8>(3000).freeze();
    assert!(matches!(pool.try_rent::<u8>(3000), Err(Error::OutOfMemory { bytes: 3000, .. })));
    assert!(region.stats().failures > 0);
    drop(live_data);
    assert!(pool.try_rent::<u8>(3000).is_ok());
    drop(pool);
    assert_eq!(region.stats().busy_blocks, 0);
    assert!(
        TensorPool::with_options_in(PoolOptions::default(), create_region(0))
            .try_rent::<u8>(1)
            .is_err()
    );
}
