//! Each constructor gives the dtype that candle's gives for the same arguments.

use candle_core::{DType, Device, Result, Tensor};

#[test]
fn constructors_infer_the_same_dtype_as_candle() -> Result<()> {
    let device = &Device::Cpu;
    for (actual, expected) in [
        (pool_candle::full(2, 0.5, device)?, Tensor::full(0.5, 2, device)?),
        (pool_candle::full(2, 0.5_f32, device)?, Tensor::full(0.5_f32, 2, device)?),
        (pool_candle::full(2, 1, device)?, Tensor::full(1, 2, device)?),
        (pool_candle::zeros::<u8>(2, device)?, Tensor::zeros(2, DType::U8, device)?),
        (pool_candle::from_slice(1, &[0.5], device)?, Tensor::from_slice(&[0.5], 1, device)?),
        (pool_candle::from_iter(1, [7_i64], device)?, Tensor::from_iter([7_i64], device)?),
        (pool_candle::from_fn(1, |_| 0.5, device)?, Tensor::from_iter([0.5], device)?),
        (pool_candle::stack((1, 1), [[0.5]], device)?, Tensor::new(&[[0.5]], device)?),
    ] {
        assert_eq!(actual.dtype(), expected.dtype());
    }
    Ok(())
}
