//! Compares `sdpa` with attention over the whole score matrix.

use candle_core::{D, DType, Result, Tensor};
use fastrand::Rng;
use pool_candle::ops::sdpa;

use crate::support::*;

const SCALE: f32 = 0.375;

#[derive(Default)]
struct Case {
    mask: Option<Tensor>,
    is_causal: bool,
    softcap: Option<f32>,
}

impl Case {
    /// A fourth input is a mask that needs a gradient.
    fn apply_fused(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let (mask, softcap) = (inputs.get(3).or(self.mask.as_ref()), self.softcap.unwrap_or(1.0));
        sdpa(&inputs[0], &inputs[1], &inputs[2], mask, self.is_causal, SCALE, softcap)
    }

    fn apply_reference(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let (_, head_count, query_count, _) = inputs[0].dims4()?;
        let (_, kv_head_count, key_count, _) = inputs[1].dims4()?;
        let heads = pool_candle::from_fn(
            head_count,
            |head| (head * kv_head_count / head_count) as u32,
            CPU,
        )?;
        let (key, value) = (inputs[1].index_select(&heads, 1)?, inputs[2].index_select(&heads, 1)?);
        let mut scores = (inputs[0].matmul(&key.t()?)? * f64::from(SCALE))?;
        if let Some(softcap) = self.softcap.map(f64::from) {
            scores = ((scores / softcap)?.tanh()? * softcap)?;
        }
        let get_causal_bias = |index| {
            let is_future = index % key_count + query_count > index / key_count + key_count;
            if self.is_causal && is_future { f64::NEG_INFINITY } else { 0.0 }
        };
        let mut bias = pool_candle::from_fn((query_count, key_count), get_causal_bias, CPU)?;
        if let Some(mask) = inputs.get(3).or(self.mask.as_ref()) {
            bias = bias.broadcast_add(&mask.to_dtype(DType::F64)?)?;
        }
        let has_key = bias.detach().max_keepdim(D::Minus1)?.gt(f64::NEG_INFINITY)?;
        let bias = has_key.broadcast_as(bias.shape())?.where_cond(&bias, &bias.zeros_like()?)?;
        let probabilities = candle_nn::ops::softmax(&scores.broadcast_add(&bias)?, D::Minus1)?;
        probabilities.broadcast_mul(&has_key.to_dtype(DType::F64)?)?.matmul(&value)
    }

    fn run_check(&self, check: impl FnOnce(Comparison) -> Result<()>) -> Result<()> {
        check(Comparison::new(&|x| self.apply_fused(x), &|x| self.apply_reference(x)))
    }
}

fn create_inputs(
    rng: &mut Rng,
    [batch_size, head_count, query_count, key_count]: [usize; 4],
    kv_head_count: usize,
) -> [Tensor; 3] {
    let (head_dim, value_dim) = (rng.usize(1..7), rng.usize(1..7));
    [
        [batch_size, head_count, query_count, head_dim],
        [batch_size, kv_head_count, key_count, head_dim],
        [batch_size, kv_head_count, key_count, value_dim],
    ]
    .map(|dims| create_random(rng, &dims))
}

/// Half of the entries are negative infinity, so short rows are often fully masked.
fn create_mask(rng: &mut Rng, score_dims: [usize; 4]) -> Result<Tensor> {
    let dims = score_dims.map(|size| if rng.u8(0..3) == 0 { 1 } else { size });
    let dims = &dims[rng.usize(0..3)..];
    pool_candle::from_fn(dims, |_| if rng.bool() { f32::NEG_INFINITY } else { rng.f32() }, CPU)
}

#[test]
fn masks_causality_groups_and_softcapping_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..32 {
        let kv_head_count = rng.usize(1..3);
        let dims =
            [rng.usize(1..3), kv_head_count * rng.usize(1..4), rng.usize(1..9), rng.usize(1..9)];
        let mask = rng.bool().then(|| create_mask(rng, dims)).transpose()?;
        let case = Case { mask, is_causal: rng.bool(), softcap: rng.bool().then_some(1.5) };
        let inputs = create_inputs(rng, dims, kv_head_count);
        case.run_check(|comparison| comparison.check_all(rng, &inputs))?;
    }
    Ok(())
}

#[test]
fn sequences_of_several_tiles_and_chunks_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    for (dims, is_causal) in
        [([1, 2, 70, 530], true), ([1, 1, 67, 515], false), ([2, 1, 150, 60], true)]
    {
        let case = Case { mask: Some(create_mask(rng, dims)?), is_causal, softcap: None };
        let inputs = create_inputs(rng, dims, 1);
        for chunk_len in [None, Some(1)] {
            pool_candle::ops::force_composed(chunk_len);
            case.run_check(|comparison| comparison.check_dtype(rng, &inputs, DType::F32))?;
        }
    }
    Ok(())
}

#[test]
fn learned_mask_gets_its_gradient() -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let [query, key, value] = create_inputs(rng, [2, 2, 5, 6], 1);
    let inputs = [query, key, value, create_random(rng, &[2, 5, 6])];
    Case { is_causal: true, ..Case::default() }
        .run_check(|comparison| comparison.check_all(rng, &inputs))
}

#[test]
fn large_scores_and_nan_match_candle() -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let [query, key, value] = create_inputs(rng, [1, 2, 3, 5], 2);
    let factors = Tensor::new(&[1e4, f64::NAN], CPU)?.reshape((2, 1, 1))?;
    let inputs = [query.broadcast_mul(&factors)?, key, value];
    Case::default().run_check(|comparison| comparison.check_dtype(rng, &inputs, DType::F64))
}

#[test]
fn merging_the_heads_of_the_result_needs_no_copy() -> Result<()> {
    let inputs = create_inputs(&mut Rng::with_seed(5), [2, 3, 4, 5], 1);
    assert!(Case::default().apply_fused(&inputs)?.transpose(1, 2)?.is_contiguous());
    Ok(())
}

#[test]
fn empty_dimensions_are_accepted() -> Result<()> {
    let attend = |x: &[Tensor]| Case { is_causal: true, ..Case::default() }.apply_fused(x);
    check_empty(&attend, &[&[0, 2, 3, 4], &[0, 1, 5, 4], &[0, 1, 5, 6]], &[0, 2, 3, 6])?;
    check_empty(&attend, &[&[1, 2, 0, 4], &[1, 1, 5, 4], &[1, 1, 5, 6]], &[1, 2, 0, 6])?;
    check_empty(&attend, &[&[1, 2, 3, 0], &[1, 1, 5, 0], &[1, 1, 5, 6]], &[1, 2, 3, 6])?;
    check_empty(&attend, &[&[1, 2, 3, 4], &[1, 1, 5, 4], &[1, 1, 5, 0]], &[1, 2, 3, 0])?;
    check_empty(&attend, &[&[1, 0, 3, 4], &[1, 0, 5, 4], &[1, 0, 5, 6]], &[1, 0, 3, 6])?;
    let output =
        check_empty(&attend, &[&[1, 1, 2, 4], &[1, 1, 0, 4], &[1, 1, 0, 3]], &[1, 1, 2, 3])?;
    assert_eq!(read_values(&output), [0.0; 6]);
    Ok(())
}

#[test]
fn invalid_arguments_are_errors_with_their_values() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    let (query, key) = (zeros(&[1, 3, 4, 8]), zeros(&[1, 2, 4, 8]));
    assert_error(
        sdpa(&query, &key, &key, None, false, 1.0, 1.0),
        &["[1, 3, 4, 8]", "[1, 2, 4, 8]"],
    );
    let attend = |mask: &Tensor, softcap| sdpa(&key, &key, &key, Some(mask), false, 1.0, softcap);
    assert_error(attend(&zeros(&[4, 5]), 1.0), &["[4, 5]", "[1, 2, 4, 4]"]);
    assert_error(attend(&zeros(&[4, 4]).to_dtype(DType::U8)?, 1.0), &["mask", "U8"]);
    assert_error(attend(&zeros(&[4, 4]), 0.0), &["softcapping", "got 0"]);
    Ok(())
}
