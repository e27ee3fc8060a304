//! The driver's pool. The ignored test needs a GPU.

#![cfg(feature = "cuda")]

use pool_candle::cuda::{CudaError, DevicePool, keep_cache};

#[test]
fn a_missing_driver_or_device_is_an_error_that_says_which() {
    let error = keep_cache(9999, 1).unwrap_err();
    let expected = if matches!(error, CudaError::NoDriver(_)) {
        "no CUDA driver"
    } else {
        "no CUDA device 9999"
    };
    assert!(error.to_string().starts_with(expected), "{error}");
    assert!(pool_candle::global::devices().iter().all(|(name, _)| name != "cuda:9999"));
}

#[test]
#[ignore = "needs a GPU"]
fn the_figures_follow_the_allocations_and_trim_returns_the_memory() {
    const BYTES: u64 = 256 << 20;
    let pool = DevicePool::new(0).unwrap();
    let stream = cudarc::driver::CudaContext::new(0).unwrap().default_stream();
    let step = || {
        let block = stream.alloc_zeros::<u8>(BYTES as usize).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(pool.stats().unwrap().busy_bytes, BYTES);
        drop(block);
        stream.synchronize().unwrap();
        pool.stats().unwrap()
    };
    assert_eq!(step().free_bytes, 0);

    keep_cache(0, 2 * BYTES).unwrap();
    let kept = step();
    assert!(
        kept.busy_bytes == 0 && kept.free_bytes >= BYTES && kept.peak_busy_bytes == Some(BYTES)
    );
    assert_eq!(pool_candle::global::report().devices, [("cuda:0".to_owned(), kept)]);

    assert_eq!(pool.trim().unwrap(), kept.free_bytes);
    pool.reset_peak().unwrap();
    assert_eq!(pool.stats().unwrap().to_string(), "0 B busy (peak 0 B), 0 B free");
}
