//! Compares both losses with `candle_nn::loss::cross_entropy`.

use candle_core::{DType, Module, Result, Tensor};
use fastrand::Rng;
use pool_candle::loss::{cross_entropy, linear_cross_entropy};

use crate::linear::create_layer;
use crate::support::*;

/// One target in eight is ignored.
fn create_targets(rng: &mut Rng, dims: &[usize], class_count: usize) -> Result<Tensor> {
    let create_target =
        |_| if rng.u8(0..8) == 0 { u32::MAX } else { rng.u32(..class_count as u32) };
    pool_candle::from_fn(dims, create_target, CPU)
}

fn check_cross_entropy(
    targets: &Tensor,
    check: impl FnOnce(Comparison) -> Result<()>,
) -> Result<()> {
    check(Comparison::new(&|x| cross_entropy(&x[0], targets), &|x| {
        candle_nn::loss::cross_entropy(&x[0], targets)
    }))
}

fn check_linear_cross_entropy(
    targets: &Tensor,
    check: impl FnOnce(Comparison) -> Result<()>,
) -> Result<()> {
    check(Comparison::new(&|x| linear_cross_entropy(&x[0], &create_layer(x), targets), &|x| {
        let logits = create_layer(x).forward(&x[0].reshape((targets.elem_count(), ()))?)?;
        candle_nn::loss::cross_entropy(&logits, &targets.flatten_all()?)
    }))
}

#[test]
fn cross_entropy_matches_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..16 {
        let dims = [rng.usize(1..9), rng.usize(1..40)];
        let (logits, targets) =
            (create_random(rng, &dims), create_targets(rng, &dims[..1], dims[1])?);
        check_cross_entropy(&targets, |comparison| comparison.check_all(rng, &[logits]))?;
    }
    let (logits, targets) = (create_random(rng, &[301, 230]), create_targets(rng, &[301], 230)?);
    check_cross_entropy(&targets, |comparison| comparison.check_dtype(rng, &[logits], DType::F32))
}

#[test]
fn large_masked_and_nan_logits_match_candle() -> Result<()> {
    let (rng, targets) = (&mut Rng::with_seed(2), Tensor::new(&[1_i64, 2], CPU)?);
    for row in [[1e4, -1e4, 0.0], [f64::NEG_INFINITY, 1.0, 2.0], [0.0, 1.0, f64::NAN]] {
        let logits = Tensor::new(&[row, [3e4, 3e4, 3e4]], CPU)?;
        check_cross_entropy(&targets, |comparison| {
            comparison.check_dtype(rng, &[logits], DType::F32)
        })?;
    }
    Ok(())
}

#[test]
fn linear_cross_entropy_matches_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..16 {
        let (dims, class_count) = (create_random_dims(rng), rng.usize(1..40));
        let (&width, row_dims) = dims.split_last().unwrap();
        let shapes = [&dims[..], &[class_count, width], &[class_count]];
        let (inputs, input_count) =
            (shapes.map(|dims| (create_random(rng, dims) * 0.5).unwrap()), rng.usize(2..=3));
        let targets = create_targets(rng, row_dims, class_count)?;
        check_linear_cross_entropy(&targets, |comparison| {
            comparison.check_all(rng, &inputs[..input_count])
        })?;
    }
    Ok(())
}

#[test]
fn several_chunks_of_rows_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let inputs = [&[1_101, 3][..], &[11, 3], &[11]].map(|dims| create_random(rng, dims));
    let targets = create_targets(rng, &[1_101], 11)?;
    check_linear_cross_entropy(&targets, |comparison| comparison.check_all(rng, &inputs))
}

#[test]
fn second_backward_pass_gives_the_same_gradients() -> Result<()> {
    let rng = &mut Rng::with_seed(5);
    let inputs = [[4, 3], [6, 3]].map(|dims| create_var(rng, &dims).into_inner());
    let loss =
        linear_cross_entropy(&inputs[0], &create_layer(&inputs), &create_targets(rng, &[4], 6)?)?;
    let (first, second) = (loss.backward()?, loss.backward()?);
    for input in &inputs {
        assert_close(second.get(input).unwrap(), first.get(input).unwrap(), 0.0, input.shape());
    }
    Ok(())
}

#[test]
fn mean_of_no_rows_is_nan() -> Result<()> {
    let targets = Tensor::zeros(0, DType::U32, CPU)?;
    let plain = check_empty(&|x| cross_entropy(&x[0], &targets), &[&[0, 3]], &[])?;
    let compute_loss = |x: &[Tensor]| linear_cross_entropy(&x[0], &create_layer(x), &targets);
    let linear = check_empty(&compute_loss, &[&[0, 3], &[5, 3]], &[])?;
    assert!(read_values(&plain)[0].is_nan() && read_values(&linear)[0].is_nan());
    Ok(())
}

#[test]
fn invalid_targets_are_errors_with_their_values() -> Result<()> {
    let logits = Tensor::zeros((2, 5), DType::F32, CPU)?;
    let head = candle_nn::Linear::new(Tensor::zeros((5, 5), DType::F32, CPU)?, None);
    for (targets, expected_parts) in [
        (Tensor::new(&[0_u32, 5], CPU)?, ["target 5 at index 1", "0..5"]),
        (Tensor::new(&[-100_i64, 0], CPU)?, ["target -100 at index 0", "0..5"]),
        (Tensor::new(&[0_u32; 3], CPU)?, ["[2]", "[3]"]),
        (Tensor::new(&[0_f32; 2], CPU)?, ["integer", "F32"]),
    ] {
        assert_error(cross_entropy(&logits, &targets), &expected_parts);
        assert_error(linear_cross_entropy(&logits, &head, &targets), &expected_parts);
    }
    Ok(())
}
