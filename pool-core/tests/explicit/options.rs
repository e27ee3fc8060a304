use pool_core::{PoolOptions, TensorPool};

/// Rents all of `lens` at once and returns them, for five rounds.
fn run_rounds(options: PoolOptions, lens: &[usize]) -> pool_core::PoolStats {
    let pool = TensorPool::with_options(options);
    (0..5).for_each(|_| drop(lens.iter().map(|&len| pool.rent::<u8>(len)).collect::<Vec<_>>()));
    pool.stats()
}

#[test]
fn a_disabled_pool_always_allocates() {
    let stats = run_rounds(PoolOptions::default().with_enabled(false), &[100]);
    assert_eq!((stats.misses, stats.refusals.disabled, stats.free_bytes), (5, 5, 0));
}

#[test]
fn the_limit_on_elements_is_inclusive() {
    let options = PoolOptions::default().with_max_elements_to_pool(1000);
    assert_eq!(run_rounds(options, &[1000]).hits, 4);
    assert_eq!(run_rounds(options, &[1001]).refusals.too_many_elements, 5);
    let pool = TensorPool::with_options(options);
    pool.recycle(pool.rent::<f32>(1000).into_vec());
    pool.recycle(vec![0_f32; 1001]);
    assert_eq!(pool.stats().free_bytes, 4000);
}

#[test]
fn utilization_is_a_percentage_and_zero_for_a_limit_of_zero() {
    let run_with_limit =
        |bytes| run_rounds(PoolOptions::default().with_max_pool_size_bytes(bytes), &[1024]);
    assert_eq!(
        (run_with_limit(4096).utilization_percent(), run_with_limit(0).utilization_percent()),
        (25.0, 0.0)
    );
    assert_eq!(PoolOptions::default().max_pool_size_mib(), 256);
}

#[test]
fn applying_the_advice_eliminates_the_misses() {
    let default = PoolOptions::default();
    for (options, lens, option) in [
        (default, &[64; 25][..], "max_items_per_bucket to 25"),
        (default.with_max_elements_to_pool(10), &[64], "max_elements_to_pool to 64"),
        (default.with_max_pool_size_bytes(100), &[128], "max_pool_size_bytes to 128"),
        (default.with_max_pool_size_bytes(1000), &[512, 256, 640, 128], "max_pool_size_bytes"),
    ] {
        let stats = run_rounds(options, lens);
        assert!(stats.to_string().contains(&format!("raise {option}")), "{stats}");
        let advised = PoolOptions {
            max_pool_size_bytes: stats
                .advice
                .max_pool_size_bytes
                .unwrap_or(options.max_pool_size_bytes),
            max_items_per_bucket: stats
                .advice
                .max_items_per_bucket
                .unwrap_or(options.max_items_per_bucket),
            max_elements_to_pool: stats
                .advice
                .max_elements_to_pool
                .unwrap_or(options.max_elements_to_pool),
            ..options
        };
        let stats = run_rounds(advised, lens);
        assert!(
            stats.misses == lens.len() as u64 && !stats.to_string().contains("raise"),
            "{stats}"
        );
    }
}

#[test]
fn the_shared_pool_can_cache_a_real_batch() {
    let (options, batch) = (TensorPool::shared().options(), 128 * 3 * 224 * 224);
    assert!(batch <= options.max_elements_to_pool && 8 * 4 * batch <= options.max_pool_size_bytes);
}

#[test]
#[cfg(feature = "serde")]
fn missing_keys_take_their_defaults_and_an_unknown_one_is_named() {
    let read = serde_json::from_str::<PoolOptions>;
    assert_eq!(read(r#"{"enabled": false}"#).unwrap(), PoolOptions::default().with_enabled(false));
    assert!(read(r#"{"max_size": 1}"#).unwrap_err().to_string().contains("`max_size`"));
}

/// Release 0.1.0 wrote both files.
#[test]
#[cfg(feature = "serde")]
fn stored_version_1_options_are_read_completely() {
    let stored = [include_str!("options-v1.json"), include_str!("options-v1-custom.json")]
        .map(|text| serde_json::from_str::<PoolOptions>(text).unwrap());
    let custom = PoolOptions {
        enabled: false,
        max_pool_size_bytes: 1000,
        max_items_per_bucket: 3,
        max_elements_to_pool: 500,
        use_weak_references: true,
    };
    assert_eq!(stored, [PoolOptions::default(), custom]);
}
