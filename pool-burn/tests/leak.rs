//! The leak detector on a real leak: outputs of an autodiff forward pass, kept without `backward`.

#![cfg(feature = "optim")]

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use pool_burn::{global, span};

pool_burn::install!();

fn evaluate_model(model: &Linear, device: &Device) {
    let mut scores = Vec::new();
    for _ in 0..60 {
        let _evaluation = span("evaluation");
        scores.push(model.forward(Tensor::<2>::ones([64, 4], device)).square().mean());
        pool_burn::step();
    }
}

#[test]
fn outputs_kept_without_backward_are_found_and_named() {
    global::configure("watch".parse().unwrap());
    let device = Device::flex().autodiff();
    let model = LinearConfig::new(4, 128).init(&device);
    evaluate_model(&model.valid(), &Device::flex());
    assert_eq!(global::report().growth, None);

    evaluate_model(&model, &device);
    let growth = global::report().growth.unwrap();
    assert_eq!(
        (&*growth.piling_up[0].span, *growth.piling_up[0].sizes.end()),
        ("evaluation", 64 * 128 * 4)
    );
}
