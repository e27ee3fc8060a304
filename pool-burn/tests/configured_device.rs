//! A device is configured once per process, so this test has a binary of its own.

use burn::tensor::{DType, Device, FloatDType, IntDType};

#[test]
fn constructors_follow_defaults_that_are_configured_after_a_failed_call() {
    let mut device = Device::flex();
    assert!(pool_burn::from_slice([2], &[0.5_f32], &device).is_err());
    device.configure((FloatDType::F16, IntDType::I64)).unwrap();
    for _ in 0..2 {
        assert_eq!(pool_burn::full([2], 0.5_f32, &device).unwrap().dtype(), DType::F16);
        assert_eq!(pool_burn::full([2], 1_i32, &device).unwrap().dtype(), DType::I64);
    }
}
