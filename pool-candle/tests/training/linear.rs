//! Compares `Linear` with `candle_nn::Linear`.

use candle_core::{DType, Module, Result, Tensor};
use fastrand::Rng;
use pool_candle::ops::force_composed;

use crate::support::*;

/// The layer of the weight and the optional bias that follow the input in `inputs`.
pub fn create_layer(inputs: &[Tensor]) -> candle_nn::Linear {
    candle_nn::Linear::new(inputs[1].clone(), inputs.get(2).cloned())
}

fn apply_fused(inputs: &[Tensor]) -> Result<Tensor> {
    pool_candle::Linear::from(create_layer(inputs)).forward(&inputs[0])
}

fn apply_reference(inputs: &[Tensor]) -> Result<Tensor> {
    create_layer(inputs).forward(&inputs[0].unsqueeze(0)?)?.squeeze(0)
}

#[test]
fn outputs_and_gradients_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let comparison = Comparison::new(&apply_fused, &apply_reference);
    for _ in 0..24 {
        let (dims, output_width) = (create_random_dims(rng), rng.usize(1..20));
        let shapes = [&dims[..], &[output_width, dims[dims.len() - 1]], &[output_width]];
        let (inputs, input_count) = (shapes.map(|dims| create_random(rng, dims)), rng.usize(2..=3));
        comparison.check_all(rng, &inputs[..input_count])?;
    }
    // Large enough that threads split the rows, and then the columns.
    for [row_count, output_width] in [[331, 83], [83, 331]] {
        let shapes = [&[row_count, 79][..], &[output_width, 79], &[output_width]];
        let inputs = shapes.map(|dims| create_random(rng, dims));
        comparison.check_dtype(rng, &inputs, DType::F32)?;
    }
    Ok(())
}

#[test]
fn empty_dimensions_are_accepted() -> Result<()> {
    check_empty(&apply_fused, &[&[2, 0, 3], &[4, 3], &[4]], &[2, 0, 4])?;
    check_empty(&apply_fused, &[&[2, 3], &[0, 3], &[0]], &[2, 0])?;
    let output = check_empty(&apply_fused, &[&[2, 0], &[4, 0]], &[2, 4])?;
    assert_eq!(read_values(&output), [0.0; 8]);
    Ok(())
}

#[test]
fn broadcast_bias_matches_candle_and_wrong_width_is_an_error() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    for bias_dims in [&[1][..], &[1, 5], &[3, 1]] {
        let inputs = [&[3, 7][..], &[5, 7], bias_dims].map(|dims| create_random(rng, dims));
        assert_close(&apply_fused(&inputs)?, &apply_reference(&inputs)?, 1e-14, bias_dims);
    }
    let inputs = [[3, 6], [5, 7]].map(|dims| create_random(rng, &dims));
    assert_error(apply_fused(&inputs), &["[3, 6]", "[5, 7]"]);
    Ok(())
}

#[test]
fn gradients_retain_no_graph_and_frozen_weights_get_none() -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let inputs = [[3, 7], [5, 7]].map(|dims| create_var(rng, &dims).into_inner());
    for chunk_len in [None, Some(1)] {
        force_composed(chunk_len);
        let gradients = apply_fused(&inputs)?.sum_all()?.backward()?;
        assert!(inputs.iter().all(|input| !gradients.get(input).unwrap().track_op()));
        let gradients =
            apply_fused(&[inputs[0].clone(), inputs[1].detach()])?.sum_all()?.backward()?;
        assert_eq!(Vec::from_iter(gradients.get_ids()), [&inputs[0].id()]);
    }
    Ok(())
}
