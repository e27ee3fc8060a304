//! The fused AdamW, compared with burn's.

#![cfg(feature = "optim")]

use std::sync::{Barrier, mpsc};
use std::time::Duration;

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Module, Param};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::tensor::{DType, Device, Tensor};

const SMALL_SHAPE: [usize; 2] = [7, 9];
/// Large enough for the kernel to split it into several parallel tasks.
const LARGE_SHAPE: [usize; 2] = [600, 500];

#[derive(Module, Debug)]
struct Model {
    weight: Param<Tensor<2>>,
}

fn create_model(shape: [usize; 2], dtype: DType) -> Model {
    let (mut rng, device) = (fastrand::Rng::with_seed(0), Device::flex().autodiff());
    let weight = pool_burn::from_fn(shape, |_| rng.f32() - 0.5, (&device, dtype)).unwrap();
    Model { weight: Param::from_tensor(weight) }
}

fn train_model(mut model: Model, optimizer: &mut ModuleOptimizer, step_count: usize) -> Model {
    for _ in 0..step_count {
        let loss = (model.weight.val().transpose().sin() - 0.9).square().sum();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.01, model, gradients);
    }
    model
}

fn create_gradients(model: &Model) -> GradientsParams {
    let (weight, mut gradients) = (model.weight.val(), GradientsParams::new());
    let options = (&Device::flex(), weight.dtype());
    gradients.register(model.weight.id, pool_burn::full(weight.dims(), 1.0, options).unwrap());
    gradients
}

fn compute_max_difference(a: &Model, b: &Model) -> f32 {
    (a.weight.val() - b.weight.val()).abs().max().into_scalar()
}

#[test]
fn fused_steps_match_burn_and_do_not_change_a_cloned_model() {
    let plain = AdamWConfig::new().with_weight_decay(0.1).with_beta_1(0.8);
    let clipped = plain.clone().with_grad_clipping(Some(GradientClippingConfig::Value(0.3)));
    for config in [plain.clone(), clipped, plain.with_amsgrad(true)] {
        let initial = create_model(SMALL_SHAPE, DType::F32);
        let [expected, fused] = [config.init(), pool_burn::optim::adamw(&config)]
            .map(|mut optimizer| train_model(initial.clone(), &mut optimizer, 100));
        assert!(compute_max_difference(&expected, &fused) < 1e-4);
        assert!(compute_max_difference(&expected, &initial) > 0.3);
        assert_eq!(compute_max_difference(&initial, &create_model(SMALL_SHAPE, DType::F32)), 0.0);
    }
}

/// The comparison above also passes if the fused path falls back to burn's, but this test does not.
#[test]
fn a_fused_step_allocates_no_temporary_tensor() {
    let config = AdamWConfig::new().with_weight_decay(0.1);
    for dtype in [DType::F32, DType::F64] {
        let measure_step = |mut optimizer: ModuleOptimizer| {
            let mut model = create_model([100, 100], dtype);
            let [first, second] = [(); 2].map(|()| create_gradients(&model));
            model = optimizer.step(0.01, model, first);
            allocation_counter::measure(|| drop(optimizer.step(0.01, model, second))).bytes_total
        };
        let parameter_bytes = (100 * 100 * dtype.size()) as u64;
        let [unfused_bytes, fused_bytes] =
            [config.init(), pool_burn::optim::adamw(&config)].map(measure_step);
        assert!(fused_bytes < parameter_bytes / 2, "{dtype:?}: {fused_bytes} bytes");
        assert!(unfused_bytes >= parameter_bytes, "{dtype:?}: {unfused_bytes} bytes");
    }
}

#[test]
fn fused_optimizer_resumes_from_a_record_of_burns() {
    let config = AdamWConfig::new();
    let mut unfused = config.init();
    let halfway = train_model(create_model(SMALL_SHAPE, DType::F32), &mut unfused, 10);
    let mut fused = pool_burn::optim::adamw(&config).load_record(unfused.to_record());
    let resumed = train_model(halfway.clone(), &mut fused, 10);
    assert!(compute_max_difference(&resumed, &train_model(halfway, &mut unfused, 10)) < 1e-5);
}

/// The other worker is blocked until the step ends, and a queued job needs the model's lock. A
/// step that waited for rayon, or stole that job, would deadlock.
#[test]
fn a_step_under_a_lock_finishes_while_rayon_jobs_wait_for_that_lock() {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut optimizer = pool_burn::optim::adamw(&AdamWConfig::new());
        let model = create_model(LARGE_SHAPE, DType::F32);
        let (initial, gradients) = (model.clone(), create_gradients(&model));
        let (slot, has_started) = (std::sync::Mutex::new(Some(model)), Barrier::new(2));
        let workers = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        workers.scope(|scope| {
            let mut guard = slot.lock().unwrap();
            scope.spawn(|_| {
                has_started.wait();
                drop(slot.lock());
            });
            has_started.wait();
            scope.spawn(|_| drop(slot.lock()));
            *guard = guard.take().map(|model| optimizer.step(0.01, model, gradients));
        });
        sender
            .send(compute_max_difference(&initial, &slot.into_inner().unwrap().unwrap()))
            .unwrap();
    });
    let difference = receiver.recv_timeout(Duration::from_secs(60)).expect("the step finishes");
    assert!((difference - 0.01).abs() < 1e-4, "{difference}");
}
