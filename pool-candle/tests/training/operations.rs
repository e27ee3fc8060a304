//! The row-wise and elementwise operations.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::ops as candle_ops;
use fastrand::Rng;
use pool_candle::ops;

use crate::support::*;

const CASE_COUNT: usize = 12;
const EPS: f32 = 1e-3;
/// Enough elements for several blocks and tasks, in rows that do not divide a block.
const THREADED_DIMS: [usize; 2] = [301, 230];

type Unary = fn(&Tensor) -> Result<Tensor>;

/// Each operation with candle's, and the error of candle's, whose GELU gradients have constants of
/// six digits.
const UNARY_OPERATIONS: [(Unary, Unary, f64); 4] = [
    (ops::softmax_last_dim, |input| candle_ops::softmax(input, D::Minus1), 0.0),
    (ops::silu, Tensor::silu, 0.0),
    (ops::gelu, Tensor::gelu, 2e-6),
    (ops::gelu_erf, Tensor::gelu_erf, 2e-6),
];

fn for_each_unary(mut check: impl FnMut(Comparison) -> Result<()>) -> Result<()> {
    UNARY_OPERATIONS.into_iter().try_for_each(|(fused, reference, reference_error)| {
        check(Comparison {
            fused: &|x| fused(&x[0]),
            reference: &|x| reference(&x[0]),
            reference_error,
        })
    })
}

#[test]
fn softmax_and_activations_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    for_each_unary(|comparison| {
        for _ in 0..CASE_COUNT {
            let dims = create_random_dims(rng);
            let input = (create_random(rng, &dims) * 3.0)?;
            comparison.check_all(rng, &[input])?;
        }
        check_empty(comparison.fused, &[&[0, 3]], &[0, 3])?;
        check_empty(comparison.fused, &[&[3, 0]], &[3, 0])?;
        let input = create_random(rng, &THREADED_DIMS);
        comparison.check_dtype(rng, &[input], DType::F32)
    })
}

#[test]
fn large_and_non_finite_inputs_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    let rows =
        [[1e4, -1e4, 9_999.0], [-90.0, 90.0, 0.0], [1.0, f64::NAN, 2.0], [-800.0, -801.0, 1e-30]];
    for dtype in [DType::F32, DType::F64] {
        for_each_unary(|comparison| {
            comparison.check_dtype(rng, &[Tensor::new(&rows, CPU)?], dtype)
        })?;
    }
    let masked = Tensor::new(&[[f32::NEG_INFINITY; 2], [f32::NEG_INFINITY, 3.0]], CPU)?;
    let expected = candle_ops::softmax_last_dim(&masked)?;
    assert_close(&ops::softmax_last_dim(&masked)?, &expected, 0.0, "masked rows");
    Ok(())
}

#[test]
fn swiglu_matches_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let joined = Comparison::new(&|x| ops::swiglu(&x[0]), &|x| candle_ops::swiglu(&x[0]));
    let split = Comparison::new(&|x| ops::swiglu_split(&x[0], &x[1]), &|x| x[0].silu()? * &x[1]);
    for _ in 0..CASE_COUNT {
        let dims = create_random_dims(rng);
        let halves = [create_random(rng, &dims), create_random(rng, &dims)];
        split.check_all(rng, &halves)?;
        joined.check_all(rng, &[Tensor::cat(&halves, D::Minus1)?])?;
    }
    check_empty(joined.fused, &[&[0, 4]], &[0, 2])?;
    check_empty(joined.fused, &[&[4, 0]], &[4, 0])?;
    let input = create_random(rng, &THREADED_DIMS);
    joined.check_dtype(rng, &[input], DType::BF16)
}

#[test]
fn norms_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let layer = Comparison::new(&|x| ops::layer_norm(&x[0], &x[1], &x[2], EPS), &|x| {
        candle_ops::layer_norm_slow(&x[0], &x[1], &x[2], EPS)
    });
    let rms = Comparison::new(&|x| ops::rms_norm(&x[0], &x[1], EPS), &|x| {
        candle_ops::rms_norm_slow(&x[0], &x[1], EPS)
    });
    let create_inputs = |rng: &mut Rng, dims: &[usize]| {
        [dims, &dims[dims.len() - 1..], &dims[dims.len() - 1..]]
            .map(|dims| create_random(rng, dims))
    };
    for _ in 0..CASE_COUNT {
        let dims = create_random_dims(rng);
        let inputs = create_inputs(rng, &dims);
        layer.check_all(rng, &inputs)?;
        rms.check_all(rng, &inputs[..2])?;
    }
    check_empty(layer.fused, &[&[0, 3], &[3], &[3]], &[0, 3])?;
    check_empty(rms.fused, &[&[3, 0], &[0]], &[3, 0])?;
    let mut inputs = create_inputs(rng, &THREADED_DIMS);
    layer.check_dtype(rng, &inputs, DType::F32)?;
    // A variance computed as E[x^2] - E[x]^2 would cancel here.
    inputs[0] = (inputs[0].narrow(0, 0, 3)? + 100.0)?;
    layer.check_dtype(rng, &inputs, DType::F32)
}

#[test]
fn norm_layers_keep_the_configuration_of_candles() -> Result<()> {
    let rng = &mut Rng::with_seed(5);
    let [input, weight, bias] = [&[3, 5][..], &[5], &[5]]
        .map(|dims| create_random(rng, dims).to_dtype(DType::F32).unwrap());
    for layer in [
        candle_nn::LayerNorm::new(weight.clone(), bias, 0.5),
        candle_nn::LayerNorm::new_no_bias(weight.clone(), 0.5),
        candle_nn::LayerNorm::rms_norm(weight.clone(), 0.5),
    ] {
        let fused = pool_candle::LayerNorm::from(layer.clone());
        assert_close(&fused.forward(&input)?, &layer.forward(&input)?, 1e-6, layer);
    }
    let layer = candle_nn::RmsNorm::new(weight, 0.5);
    let fused = pool_candle::RmsNorm::from(layer.clone());
    assert_close(&fused.forward(&input)?, &layer.forward(&input)?, 1e-6, layer);
    Ok(())
}

#[test]
fn rope_matches_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(6);
    let rope = Comparison::new(&|x| ops::rope(&x[0], &x[1], &x[2]), &|x| {
        candle_nn::rotary_emb::rope_slow(&x[0], &x[1], &x[2])
    });
    for _ in 0..CASE_COUNT {
        let [batch_size, head_count, sequence_len, half] =
            [3, 4, 9, 20].map(|end| rng.usize(1..end));
        let input = create_random(rng, &[batch_size, head_count, sequence_len, 2 * half]);
        let [cos, sin] = [0, 1].map(|_| create_random(rng, &[sequence_len + 2, half]));
        rope.check_all(rng, &[input.clone(), cos.clone(), sin.clone()])?;
        // Only constant tables take the kernel.
        let add_tables = |function: Function, x: &Tensor| {
            function(&[x.clone(), cos.to_dtype(x.dtype())?, sin.to_dtype(x.dtype())?])
        };
        Comparison::new(&|x| add_tables(rope.fused, &x[0]), &|x| add_tables(rope.reference, &x[0]))
            .check_all(rng, std::slice::from_ref(&input))?;

        let [cos, sin] = [0, 1].map(|_| create_random(rng, &[batch_size, sequence_len, half]));
        let expected = candle_nn::rotary_emb::rope(&input, &cos, &sin)?;
        assert_close(&ops::rope(&input, &cos, &sin)?, &expected, 1e-14, "batched tables");
    }
    let table = create_random(rng, &[3, 2]);
    check_empty(&|x| ops::rope(&x[0], &table, &table), &[&[1, 2, 0, 4]], &[1, 2, 0, 4]).map(drop)
}

#[test]
fn dropout_applies_one_mask_to_values_and_gradients_on_both_paths() -> Result<()> {
    let rng = &mut Rng::with_seed(7);
    let drop_elements = |input: &Tensor| {
        ops::set_dropout_seed(3);
        ops::dropout(input, 0.25)
    };
    for _ in 0..CASE_COUNT {
        let dims = create_random_dims(rng);
        let input = create_random(rng, &dims);
        let mask = drop_elements(&input.ones_like()?)?;
        Comparison::new(&|x| drop_elements(&x[0]), &|x| &x[0] * &mask).check_all(rng, &[input])?;
    }
    check_empty(&|x| drop_elements(&x[0]), &[&[0]], &[0]).map(drop)
}

#[test]
fn dropout_masks_are_independent_and_have_the_requested_rate() -> Result<()> {
    ops::set_dropout_seed(0);
    let ones = Tensor::ones(100_000, DType::F64, CPU)?;
    let (first, second) = (ops::dropout(&ones, 0.25)?, ops::dropout(&ones, 0.25)?);
    assert!(read_values(&first).iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
    // The standard deviation of each mean is below 0.003.
    for product in [first.clone(), (&first * second)?, (&first * first.roll(1, 0)?)?] {
        assert!((product.mean_all()?.to_scalar::<f64>()? - 1.0).abs() < 0.012);
    }
    Ok(())
}

#[test]
fn broadcast_and_repeated_inputs_are_read_correctly() -> Result<()> {
    let rng = &mut Rng::with_seed(8);
    for dims in [[1, 19], [5, 1]] {
        let input = create_random(rng, &dims);
        let expand = |x: &[Tensor]| x[0].broadcast_as((2, 5, 19));
        let fused = |x: &[Tensor]| expand(x).and_then(|x| ops::swiglu_split(&x, &x));
        let comparison =
            Comparison::new(&fused, &|x| x[0].broadcast_as((2, 5, 19)).and_then(|x| x.silu()? * x));
        comparison.check_dtype(rng, &[input], DType::F64)?;
    }
    Ok(())
}

#[test]
fn invalid_arguments_are_errors_with_their_values() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    let (input, weight) = (zeros(&[2, 3]), zeros(&[3]));
    assert_error(ops::rms_norm(&input, &zeros(&[4]), EPS), &["rms_norm", "[2, 3]", "[4]"]);
    assert_error(ops::layer_norm(&input, &weight, &zeros(&[1]), EPS), &["bias", "[1]"]);
    assert_error(ops::rms_norm(&input, &weight.to_dtype(DType::F16)?, EPS), &["F32", "F16"]);
    assert_error(ops::softmax_last_dim(&zeros(&[])), &["softmax_last_dim", "scalar"]);
    assert_error(ops::gelu(&input.to_dtype(DType::U32)?), &["gelu", "U32"]);
    assert_error(ops::swiglu(&input), &["[2, 3]", "odd"]);
    assert_error(ops::swiglu_split(&input, &weight), &["[2, 3]", "[3]"]);
    assert_error(ops::rope(&zeros(&[1, 1, 4, 6]), &input, &input), &["[1, 1, 4, 6]", "[2, 3]"]);
    for drop_p in [1.0, -0.5, f32::NAN] {
        assert_error(ops::dropout(&input, drop_p), &["drop_p", &drop_p.to_string()]);
    }
    Ok(())
}
