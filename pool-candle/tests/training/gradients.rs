//! Gradient accumulation and clipping.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use fastrand::Rng;
use pool_candle::optim::{GradientAccumulator, clip_grad_norm};

use crate::support::*;

fn create_store(entries: &[(&Var, &Tensor)]) -> GradStore {
    let mut gradients = GradStore::default();
    for (var, gradient) in entries {
        gradients.insert(var, (*gradient).clone());
    }
    gradients
}

#[test]
fn mean_of_micro_batches_is_the_gradient_of_the_batch() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let (weight, unused, batch) =
        (create_var(rng, &[3, 2]), create_var(rng, &[1]), create_random(rng, &[8, 3]));
    let compute_loss = |batch: &Tensor| batch.matmul(&weight)?.sqr()?.mean_all();
    let expected = compute_loss(&batch)?.backward()?;
    // A tied weight that is listed twice counts once.
    let mut accumulator = GradientAccumulator::new(vec![weight.clone(), unused, weight.clone()]);
    for _ in 0..2 {
        for micro_batch in batch.chunk(4, 0)? {
            accumulator.backward(&compute_loss(&micro_batch)?)?;
        }
        let actual = accumulator.take_mean()?;
        assert_eq!(Vec::from_iter(actual.get_ids()), [&weight.id()]);
        assert!(!actual.get(&weight).unwrap().track_op());
        assert_close(actual.get(&weight).unwrap(), expected.get(&weight).unwrap(), 1e-14, "mean");
    }
    Ok(())
}

#[test]
fn adding_leaves_the_callers_gradients_unchanged_and_rejects_mismatches() -> Result<()> {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let var = Var::zeros(70_000, dtype, CPU)?;
        let (ones, mut accumulator) =
            (var.ones_like()?, GradientAccumulator::new(vec![var.clone()]));
        for _ in 0..3 {
            accumulator.add(&create_store(&[(&var, &ones)]))?;
        }
        assert_error(
            accumulator.add(&create_store(&[(&var, &ones.narrow(0, 0, 2)?)])),
            &["[2]", "[70000]"],
        );
        assert_eq!(accumulator.batch_count(), 3);
        assert!(read_values(accumulator.take_sum().get(&var).unwrap()) == vec![3.0; 70_000]);
        assert!(read_values(&ones) == vec![1.0; 70_000]);
    }
    Ok(())
}

#[test]
fn clipping_scales_to_the_joint_norm() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    let vars = [create_var(rng, &[300, 301]), create_var(rng, &[2, 3]), create_var(rng, &[0])];
    let originals = [create_random(rng, &[300, 301]), create_random(rng, &[3, 2]).t()?];
    let norm = originals.iter().flat_map(read_values).map(|x| x * x).sum::<f64>().sqrt();
    for max_norm in [2.0 * norm, 0.5] {
        let copies = [originals[0].copy()?, originals[1].copy()?, vars[2].zeros_like()?];
        let mut gradients = create_store(&Vec::from_iter(vars.iter().zip(&copies)));
        assert!((clip_grad_norm(&mut gradients, &vars, max_norm)? - norm).abs() < 1e-9);
        for (var, original) in vars.iter().zip(&originals) {
            let expected = (original * (max_norm / norm).min(1.0))?;
            assert_close(gradients.get(var).unwrap(), &expected, 1e-14, max_norm);
        }
    }
    Ok(())
}

#[test]
fn clipping_scales_shared_storage_once_and_never_a_variable() -> Result<()> {
    let vars = [0, 1, 2, 3].map(|_| Var::new(&[4_f32], CPU).unwrap());
    let shared = Tensor::new(&[4_f32], CPU)?;
    let entries = [&shared, &shared, &shared, vars[0].as_tensor()];
    let mut gradients = create_store(&Vec::from_iter(vars.iter().zip(entries)));
    assert_eq!(clip_grad_norm(&mut gradients, &vars, 2.0)?, 8.0);
    for var in &vars {
        assert_eq!([var, gradients.get(var).unwrap()].map(read_values), [[4.0], [1.0]]);
    }
    Ok(())
}

#[test]
fn clipping_reports_non_finite_norms_and_survives_overflowing_squares() -> Result<()> {
    let vars = [Var::zeros(2, DType::F32, CPU)?];
    let clip = |values: [f32; 2], max_norm| -> Result<_> {
        let mut gradients = create_store(&[(&vars[0], &Tensor::new(&values, CPU)?)]);
        let norm = clip_grad_norm(&mut gradients, &vars, max_norm)?;
        Ok((norm, read_values(gradients.get(&vars[0]).unwrap())[1]))
    };
    assert_eq!(clip([0.0, 2_f32.powi(100)], 1.0)?, (2_f64.powi(100), 1.0));
    assert_eq!(clip([f32::INFINITY, 3.0], 1.0)?, (f64::INFINITY, 3.0));
    assert!(matches!(clip([f32::NAN, 3.0], 1.0)?, (norm, 3.0) if norm.is_nan()));
    assert_error(clip([1.0, 1.0], -1.0), &["max_norm", "-1"]);
    Ok(())
}
