//! AdamW in one fused pass.

#![forbid(unsafe_code)]

use burn::optim::{
    AdamWConfig, AdamWState, AdaptiveMomentumState, LearningRate, ModuleOptimizer, Optimizer,
};
use burn::tensor::{DType, Device, Element, Tensor};
use pool_core::adamw::{Float, Update};

/// Replaces `config.init()` with the same optimizer, which updates each parameter in one pass.
///
/// Its state is burn's, so either optimizer loads the other's checkpoints. It fuses `f32` and `f64`
/// on `flex`. Other dtypes and devices, AMSGrad and cautious decay use burn's implementation.
///
/// ```
/// let optimizer = pool_burn::optim::adamw(&burn::optim::AdamWConfig::new().with_weight_decay(0.01));
/// ```
pub fn adamw(config: &AdamWConfig) -> ModuleOptimizer {
    let unfused = config.init();
    let Some(update) = read_hyperparameters(config) else { return unfused };
    let fused = ModuleOptimizer::from(FusedAdamW { update, fallback: config.build() });
    match unfused.grad_clipping() {
        Some(clipping) => fused.with_grad_clipping(clipping.clone()),
        None => fused,
    }
}

/// Reads the serialised configuration, because its fields are private. Returns `None` if it enables
/// an option that the kernel lacks.
fn read_hyperparameters(config: &AdamWConfig) -> Option<Update> {
    let fields = serde_json::to_value(config).ok()?;
    let is_supported = ["amsgrad", "cautious_weight_decay"].iter().all(|&key| fields[key] == false);
    let [beta1, beta2, eps, weight_decay] = ["beta_1", "beta_2", "epsilon", "weight_decay"]
        .map(|key| fields[key].as_f64().filter(|_| is_supported));
    Some(Update {
        lr: 0.0,
        beta1: beta1?,
        beta2: beta2?,
        eps: eps?,
        weight_decay: weight_decay?,
        time: 0,
    })
}

#[derive(Clone)]
struct FusedAdamW {
    update: Update,
    fallback: burn::optim::AdamW,
}

impl Optimizer for FusedAdamW {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        lr: LearningRate,
        tensor: Tensor<D>,
        grad: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        let moments =
            state.iter().flat_map(|state| [&state.momentum.moment_1, &state.momentum.moment_2]);
        let is_uniform = moments
            .chain([&grad])
            .all(|other| (other.dtype(), other.dims()) == (tensor.dtype(), tensor.dims()));
        let update = Update { lr, ..self.update };
        match tensor.dtype() {
            DType::F32 if is_uniform && tensor.device() == Device::flex() => {
                apply_fused_update::<f32, D>(update, tensor, grad, state)
            }
            DType::F64 if is_uniform && tensor.device() == Device::flex() => {
                apply_fused_update::<f64, D>(update, tensor, grad, state)
            }
            _ => self.fallback.step(lr, tensor, grad, state),
        }
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        burn::optim::AdamW::to_device(state, device)
    }
}

/// A tensor with one owner converts to `TensorData` and back without a copy. The kernel therefore
/// runs on owned data, with no lock held.
fn apply_fused_update<T: Float<Wide = T> + Element, const D: usize>(
    update: Update,
    tensor: Tensor<D>,
    grad: Tensor<D>,
    state: Option<AdamWState<D>>,
) -> (Tensor<D>, Option<AdamWState<D>>) {
    let (time, first_moment, second_moment) = match state {
        Some(AdamWState { momentum }) => (momentum.time + 1, momentum.moment_1, momentum.moment_2),
        None => (1, tensor.zeros_like(), tensor.zeros_like()),
    };
    let (device, grad) = (tensor.device(), grad.into_data());
    let mut data = [tensor, first_moment, second_moment].map(Tensor::into_data);
    let [values, first_moment, second_moment] =
        data.each_mut().map(|data| data.as_mut_slice::<T>().expect("the dtype was checked"));
    Update { time, ..update }.apply(
        values,
        grad.as_slice().expect("the dtype was checked"),
        first_moment,
        second_moment,
    );
    let [tensor, moment_1, moment_2] =
        data.map(|data| Tensor::from_data(data, (&device, T::dtype())));
    (
        tensor,
        Some(AdamWState {
            momentum: AdaptiveMomentumState { time, moment_1, moment_2, max_moment_2: None },
        }),
    )
}
