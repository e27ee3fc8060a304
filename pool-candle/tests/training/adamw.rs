//! Compares the fused AdamW with `candle_nn::AdamW`.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use pool_candle::optim::AdamW;

fn create_random_tensor(shape: (usize, usize), seed: u64, dtype: DType) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    pool_candle::from_fn(shape, |_| rng.f32() - 0.5, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

/// One variable gets transposed gradients, one gets them at every third step, and one never.
fn run_steps<O: Optimizer<Config = ParamsAdamW>>(
    shape: (usize, usize),
    dtype: DType,
    step_count: u64,
) -> Tensor {
    let vars =
        [0, 1, 2].map(|seed| Var::from_tensor(&create_random_tensor(shape, seed, dtype)).unwrap());
    let mut optimizer =
        O::new(vars.to_vec(), ParamsAdamW { lr: 0.01, ..ParamsAdamW::default() }).unwrap();
    for step in 0..step_count {
        let mut gradients = GradStore::default();
        gradients.insert(
            &vars[0],
            create_random_tensor((shape.1, shape.0), 10 + step / 8, dtype).t().unwrap(),
        );
        if step % 3 == 0 {
            gradients.insert(
                &vars[1],
                create_random_tensor((shape.0 + 1, shape.1), step, dtype)
                    .narrow(0, 1, shape.0)
                    .unwrap(),
            );
        }
        optimizer.step(&gradients).unwrap();
        optimizer.set_learning_rate(optimizer.learning_rate() * 0.995);
    }
    Tensor::stack(&vars.map(Var::into_inner), 0).unwrap().to_dtype(DType::F64).unwrap()
}

fn compute_max_difference(a: &Tensor, b: &Tensor) -> f64 {
    (a - b).unwrap().abs().unwrap().max_all().unwrap().to_scalar().unwrap()
}

#[test]
fn updates_match_candle_within_rounding_over_100_steps() {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F64, 1e-13)] {
        let expected = run_steps::<candle_nn::AdamW>((13, 7), dtype, 100);
        assert!(
            compute_max_difference(&expected, &run_steps::<AdamW>((13, 7), dtype, 100)) < tolerance
        );
        assert!(compute_max_difference(&expected, &run_steps::<AdamW>((13, 7), dtype, 0)) > 0.2);
    }
}

/// In these types candle's moments underflow or stop decaying, so its `f32` run is the reference.
#[test]
fn half_floats_follow_the_f32_result() {
    let reference = run_steps::<candle_nn::AdamW>((13, 7), DType::F32, 100);
    for (dtype, tolerance) in [(DType::F16, 0.01), (DType::BF16, 0.06)] {
        let difference =
            compute_max_difference(&reference, &run_steps::<AdamW>((13, 7), dtype, 100));
        assert!(difference < tolerance, "{dtype:?} differs by {difference}");
    }
}

#[test]
fn multithreaded_update_matches_candle() {
    let [expected, fused] = [run_steps::<candle_nn::AdamW>, run_steps::<AdamW>]
        .map(|run_steps| run_steps((401, 353), DType::F32, 2));
    assert!(compute_max_difference(&expected, &fused) < 1e-6);
}

#[test]
fn mismatched_gradient_is_an_error_and_leaves_the_variable_unchanged() {
    let var = Var::ones((2, 3), DType::F32, &Device::Cpu).unwrap();
    let counter = Var::ones(2, DType::U32, &Device::Cpu).unwrap();
    let mut optimizer = AdamW::new_lr(vec![var.clone(), counter], 0.1).unwrap();
    for gradient in
        [create_random_tensor((3, 2), 0, DType::F32), create_random_tensor((2, 3), 0, DType::F64)]
    {
        let mut gradients = GradStore::default();
        gradients.insert(&var, gradient);
        assert!(optimizer.step(&gradients).is_err());
    }
    assert_eq!(var.to_vec2::<f32>().unwrap(), [[1.0; 3]; 2]);
}

#[test]
fn gradient_that_shares_the_variables_storage_matches_candle() {
    fn step_once<O: Optimizer<Config = ParamsAdamW>>(view: fn(&Var) -> Tensor) -> Tensor {
        let var = Var::from_tensor(&create_random_tensor((5, 5), 0, DType::F64)).unwrap();
        let mut gradients = GradStore::default();
        gradients.insert(&var, view(&var));
        O::new(vec![var.clone()], ParamsAdamW::default()).unwrap().step(&gradients).unwrap();
        var.into_inner()
    }
    for view in [Var::as_detached_tensor, |var: &Var| var.t().unwrap()] {
        let expected = step_once::<candle_nn::AdamW>(view);
        assert!(compute_max_difference(&expected, &step_once::<AdamW>(view)) < 1e-14);
    }
}
