//! The leak detector on a real leak: losses stored without `detach` retain their graphs.

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use pool_candle::{global, span};

pool_candle::install!();

fn train_model(prepare_loss: fn(Tensor) -> Tensor) -> Result<()> {
    let vars = VarMap::new();
    let model = candle_nn::linear(
        4,
        128,
        VarBuilder::from_varmap(&vars, candle_core::DType::F32, &Device::Cpu),
    )?;
    let mut optimizer = candle_nn::AdamW::new_lr(vars.all_vars(), 1e-3)?;
    let batch = pool_candle::full((64, 4), 0.5_f32, &Device::Cpu)?;
    let mut losses = Vec::new();
    for _ in 0..60 {
        let loss = {
            let _forward = span("forward");
            model.forward(&batch)?.sqr()?.mean_all()?
        };
        optimizer.backward_step(&loss)?;
        losses.push(prepare_loss(loss));
        pool_candle::step();
    }
    Ok(())
}

#[test]
fn losses_stored_without_detach_are_reported_with_their_span() -> Result<()> {
    global::configure("watch".parse().unwrap());
    train_model(|loss| loss.detach())?;
    assert_eq!(global::report().growth, None);

    train_model(|loss| loss)?;
    let growth = global::report().growth.unwrap();
    let activation_bytes = 64 * 128 * 4;
    assert_eq!((growth.unit, growth.rate_bytes), ("step", 3 * activation_bytes as u64));
    assert_eq!(
        (&*growth.piling_up[0].span, *growth.piling_up[0].sizes.end()),
        ("forward", activation_bytes)
    );
    Ok(())
}
