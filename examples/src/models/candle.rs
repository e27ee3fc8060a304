//! The classifiers in candle.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Conv2d, Conv2dConfig, Linear, Optimizer, loss};

use super::{Architecture, Classifier, LEARNING_RATE, Options, sample_initial_weights};
use crate::data::Batch;
use crate::device::DeviceKind;

// Not a doc comment, which clap would print in place of the program's own.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct CandleOptions {
    /// Use pool-candle's dense layer, whose backward pass is cheaper
    #[arg(long)]
    pub lean_linear: bool,
    /// The device that runs the model
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub device: DeviceKind,
}

/// A classifier in candle.
pub struct CandleClassifier {
    device: Device,
    image_size: Option<[usize; 2]>,
    convolutions: Vec<Conv2d>,
    dense: Vec<Box<dyn Module>>,
    backward_step: BackwardStep,
    pooled_batches: bool,
}

type BackwardStep = Box<dyn FnMut(&Tensor) -> candle_core::Result<()>>;

fn create_backward_step(mut optimizer: impl Optimizer + 'static) -> BackwardStep {
    Box::new(move |loss| {
        let gradients = {
            let _span = pool_candle::span("backward");
            loss.backward()?
        };
        let _span = pool_candle::span("optimizer");
        optimizer.step(&gradients)
    })
}

impl CandleClassifier {
    fn compute_logits(&self, batch: &Batch) -> Result<Tensor> {
        let _span = pool_candle::span("forward");
        let [row_count, column_count] = batch.get_shape();
        let mut x = if self.pooled_batches {
            pool_candle::fill_with(
                (row_count, column_count),
                |output| batch.write_features(output),
                &self.device,
            )?
        } else {
            Tensor::from_vec(batch.collect_features(), (row_count, column_count), &self.device)?
        };
        if let Some([height, width]) = self.image_size {
            x = x.reshape((row_count, 1, height, width))?;
            for convolution in &self.convolutions {
                x = convolution.forward(&x)?.relu()?.max_pool2d(2)?;
            }
            x = x.flatten_from(1)?;
        }
        for (index, layer) in self.dense.iter().enumerate() {
            x = layer.forward(&if index == 0 { x } else { x.relu()? })?;
        }
        Ok(x)
    }
}

impl Classifier for CandleClassifier {
    type FrameworkOptions = CandleOptions;

    fn new(
        architecture: &Architecture,
        seed: u64,
        options: Options,
        candle_options: CandleOptions,
    ) -> Result<Self> {
        let device = candle_options.device.open_device()?;
        // candle's CPU generator cannot be seeded, so the weights are sampled here.
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut vars = Vec::new();
        let mut create_parameters = |shape: &[usize]| -> Result<(Tensor, Option<Tensor>)> {
            let fan_in = shape[1..].iter().product();
            let values = sample_initial_weights(&mut rng, shape[0] * fan_in, fan_in);
            let weight = Var::from_vec(values, shape, &device)?;
            let bias = Var::zeros(shape[0], DType::F32, &device)?;
            vars.extend([weight.clone(), bias.clone()]);
            Ok((weight.into_inner(), Some(bias.into_inner())))
        };
        let mut convolutions = Vec::new();
        for [inputs, outputs] in architecture.get_convolution_channels() {
            let (weight, bias) = create_parameters(&[outputs, inputs, 3, 3])?;
            convolutions.push(Conv2d::new(
                weight,
                bias,
                Conv2dConfig { padding: 1, ..Default::default() },
            ));
        }
        let mut dense = Vec::<Box<dyn Module>>::new();
        for [inputs, outputs] in architecture.get_dense_shapes() {
            let (weight, bias) = create_parameters(&[outputs, inputs])?;
            let layer = Linear::new(weight, bias);
            dense.push(if candle_options.lean_linear {
                Box::new(pool_candle::Linear::from(layer))
            } else {
                Box::new(layer)
            });
        }
        let backward_step = match options.optimizer {
            super::Optimizer::Own => create_backward_step(AdamW::new_lr(vars, LEARNING_RATE)?),
            super::Optimizer::Fused => {
                create_backward_step(pool_candle::optim::AdamW::new_lr(vars, LEARNING_RATE)?)
            }
        };
        let (image_size, pooled_batches) = (architecture.get_image_size(), options.pooled_batches);
        Ok(Self { device, image_size, convolutions, dense, backward_step, pooled_batches })
    }

    fn train_step(&mut self, batch: Batch) -> Result<f32> {
        let labels = Tensor::new(&batch.labels[..], &self.device)?;
        let loss = loss::cross_entropy(&self.compute_logits(&batch)?, &labels)?;
        (self.backward_step)(&loss)?;
        Ok(loss.to_scalar()?)
    }

    fn predict_classes(&self, batch: Batch) -> Result<Vec<u32>> {
        Ok(self.compute_logits(&batch)?.argmax(1)?.to_vec1()?)
    }
}
