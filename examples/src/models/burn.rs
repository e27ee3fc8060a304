//! The classifiers in burn.

use anyhow::{Context, Result};
use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor, TensorData};

use super::{Architecture, Classifier, LEARNING_RATE, Optimizer, Options};
use crate::data::Batch;

#[derive(Module, Debug)]
pub(crate) struct Network {
    convolutions: Vec<Conv2d>,
    pool: MaxPool2d,
    dense: Vec<Linear>,
}

impl Network {
    pub(crate) fn new(architecture: &Architecture, seed: u64) -> Self {
        let device = Device::flex().autodiff();
        device.seed(seed);
        let convolution = |channels| {
            Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same).init(&device)
        };
        let dense =
            |[inputs, outputs]: [usize; 2]| LinearConfig::new(inputs, outputs).init(&device);
        Self {
            convolutions: architecture
                .get_convolution_channels()
                .into_iter()
                .map(convolution)
                .collect(),
            pool: MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init(),
            dense: architecture.get_dense_shapes().into_iter().map(dense).collect(),
        }
    }

    /// `image_size` is the height and width of a row, for the convolutions.
    pub(crate) fn forward(&self, mut x: Tensor<2>, image_size: Option<[usize; 2]>) -> Tensor<2> {
        if let Some([height, width]) = image_size.filter(|_| !self.convolutions.is_empty()) {
            let [row_count, _] = x.dims();
            let mut feature_maps = x.reshape([row_count, 1, height, width]);
            for convolution in &self.convolutions {
                feature_maps = self.pool.forward(relu(convolution.forward(feature_maps)));
            }
            x = feature_maps.flatten(1, 3);
        }
        for (index, layer) in self.dense.iter().enumerate() {
            x = layer.forward(if index == 0 { x } else { relu(x) });
        }
        x
    }
}

pub(crate) fn create_adamw(optimizer: Optimizer) -> ModuleOptimizer {
    match optimizer {
        Optimizer::Own => AdamWConfig::new().init(),
        Optimizer::Fused => pool_burn::optim::adamw(&AdamWConfig::new()),
    }
}

/// burn's optimizers consume a module and return the next one. This holds it between steps.
pub struct Trainer<M> {
    module: Option<M>,
    optimizer: ModuleOptimizer,
}

impl<M: Module> Trainer<M> {
    /// Pairs `module` with AdamW.
    pub fn new(module: M, optimizer: Optimizer) -> Self {
        Self { module: Some(module), optimizer: create_adamw(optimizer) }
    }

    /// Takes one step on the loss that `compute_loss` computes, and returns that loss.
    pub fn train_step(&mut self, compute_loss: impl FnOnce(&M) -> Tensor<1>) -> Result<f32> {
        let module = self.module.take().context("an earlier step failed")?;
        let loss = compute_loss(&module);
        let gradients = GradientsParams::from_grads(loss.backward(), &module);
        self.module = Some(self.optimizer.step(LEARNING_RATE, module, gradients));
        Ok(loss.into_scalar())
    }
}

/// A classifier on burn's `flex` backend.
pub struct BurnClassifier {
    image_size: Option<[usize; 2]>,
    network: Trainer<Network>,
    pooled_batches: bool,
}

impl BurnClassifier {
    fn create_features(&self, batch: &Batch, device: &Device) -> Result<Tensor<2>> {
        Ok(if self.pooled_batches {
            pool_burn::fill_with(batch.get_shape(), |output| batch.write_features(output), device)?
        } else {
            Tensor::from_data(TensorData::new(batch.collect_features(), batch.get_shape()), device)
        })
    }
}

impl Classifier for BurnClassifier {
    type FrameworkOptions = ();

    fn new(architecture: &Architecture, seed: u64, options: Options, (): ()) -> Result<Self> {
        let network = Trainer::new(Network::new(architecture, seed), options.optimizer);
        Ok(Self {
            image_size: architecture.get_image_size(),
            network,
            pooled_batches: options.pooled_batches,
        })
    }

    fn train_step(&mut self, batch: Batch) -> Result<f32> {
        let (device, [row_count, _]) = (Device::flex().autodiff(), batch.get_shape());
        let features = self.create_features(&batch, &device)?;
        let labels = Tensor::from_data(TensorData::new(batch.labels, [row_count]), &device);
        let cross_entropy = CrossEntropyLossConfig::new().init(&device);
        self.network.train_step(|network| {
            cross_entropy.forward(network.forward(features, self.image_size), labels)
        })
    }

    fn predict_classes(&self, batch: Batch) -> Result<Vec<u32>> {
        let features = self.create_features(&batch, &Device::flex())?;
        let network = self.network.module.as_ref().context("an earlier step failed")?.valid();
        Ok(network.forward(features, self.image_size).argmax(1).try_into_vec_as()?)
    }
}
