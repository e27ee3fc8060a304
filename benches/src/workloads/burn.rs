//! burn's own layers, unmodified, on shapes that change from step to step.

use std::sync::Mutex;

use anyhow::Result;
use burn::nn::conv::Conv1dConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{EmbeddingConfig, GruConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Int, Tensor, TensorData};
use examples::models::burn::Trainer;
use examples::models::{Optimizer, sample_uniform};
use fastrand::Rng;

use super::{Job, run_on_threads};

const WIDTH: usize = 256;

fn create_encoder(layers: usize, device: &Device) -> TransformerEncoder {
    device.seed(0);
    TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 8, layers).with_dropout(0.0).init(device)
}

fn sample_tensor(shape: [usize; 3], rng: &mut Rng, device: &Device) -> Tensor<3> {
    Tensor::from_data(
        TensorData::new(sample_uniform(rng, shape.iter().product(), 1.0), shape),
        device,
    )
}

/// The mean squared error against a random target.
fn compute_loss(output: Tensor<3>, rng: &mut Rng) -> Tensor<1> {
    let target = sample_tensor(output.dims(), rng, &output.device());
    (output - target).square().mean()
}

fn create_training_context() -> (Device, Rng) {
    let device = Device::flex().autodiff();
    device.seed(0);
    (device, Rng::with_seed(0))
}

pub(super) fn prepare_transformer_training(use_checkpointing: bool) -> Result<Job> {
    const LENGTHS: [usize; 4] = [48, 128, 80, 104];
    let (device, mut rng) = create_training_context();
    let device = if use_checkpointing { device.gradient_checkpointing() } else { device };
    let mut model = Trainer::new(create_encoder(2, &device), Optimizer::Own);
    Job::new(LENGTHS.len(), move |index| {
        let input = sample_tensor([8, LENGTHS[index], WIDTH], &mut rng, &device);
        model.train_step(|model| {
            compute_loss(model.forward(TransformerEncoderInput::new(input)), &mut rng)
        })
    })
}

pub(super) fn prepare_transformer_inference() -> Result<Job> {
    const SHAPES: [(usize, usize); 4] = [(8, 64), (16, 128), (3, 256), (32, 40)];
    let device = Device::flex();
    let model = create_encoder(4, &device);
    let mut rng = Rng::with_seed(0);
    Job::new(SHAPES.len(), move |index| {
        let (batch, len) = SHAPES[index];
        let input =
            TransformerEncoderInput::new(sample_tensor([batch, len, WIDTH], &mut rng, &device));
        Ok(model.forward(input).max().into_scalar())
    })
}

pub(super) fn prepare_gru_training() -> Result<Job> {
    const LENGTHS: [usize; 2] = [23, 41];
    let (device, mut rng) = create_training_context();
    let mut model = Trainer::new(GruConfig::new(75, 180, true).init(&device), Optimizer::Own);
    Job::new(LENGTHS.len(), move |index| {
        let input = sample_tensor([37, LENGTHS[index], 75], &mut rng, &device);
        model.train_step(|gru| compute_loss(gru.forward(input, None), &mut rng))
    })
}

/// Strided convolutions over clips of audio.
pub(super) fn prepare_conv1d_training() -> Result<Job> {
    const LENGTHS: [usize; 2] = [22_051, 9_973];
    let (device, mut rng) = create_training_context();
    let layers = [[1, 24], [24, 40], [40, 56]].map(|[inputs, outputs]| {
        Conv1dConfig::new(inputs, outputs, 5).with_stride(2).init(&device)
    });
    let mut model = Trainer::new(layers, Optimizer::Own);
    Job::new(LENGTHS.len(), move |index| {
        let clips = sample_tensor([7, 1, LENGTHS[index]], &mut rng, &device);
        model.train_step(|layers| {
            compute_loss(layers.iter().fold(clips, |x, layer| relu(layer.forward(x))), &mut rng)
        })
    })
}

/// Three threads train an embedding table each.
pub(super) fn prepare_embedding_threads() -> Result<Job> {
    const ROWS: [usize; 3] = [9_001, 30_011, 70_001];
    let (device, rng) = create_training_context();
    let trainers = ROWS.map(|rows| {
        let table = EmbeddingConfig::new(rows, 44).init(&device);
        // Weights are initialized lazily at their first use, which must not depend on the threads' order.
        table.weight.val();
        Mutex::new((Trainer::new(table, Optimizer::Own), rng.clone()))
    });
    Job::new(1, move |_| {
        run_on_threads(ROWS.len() as u64, |thread| {
            let (model, rng) = &mut *trainers[thread as usize].lock().expect("no step panicked");
            let ids = (0..97 * 31).map(|_| rng.i32(0..ROWS[thread as usize] as i32)).collect();
            let ids = Tensor::<2, Int>::from_data(TensorData::new(ids, [97, 31]), &device);
            model.train_step(|table| compute_loss(table.forward(ids), rng))
        })
    })
}
