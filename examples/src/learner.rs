//! Training through burn's `Learner`, with memory in its dashboard.

use std::path::Path;

use anyhow::{Context, Result, bail};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::{Dataset, DatasetError};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{Device, Int, Tensor};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use pool_burn::train::{MemoryMetric, PooledBatcher};

use crate::data::Images;
use crate::models::LEARNING_RATE;
use crate::models::burn::{Network, create_adamw};
use crate::training::TrainingArgs;

type Item = (Vec<f32>, i32);
type Batch = (Tensor<3>, Tensor<1, Int>);

impl Dataset<Item> for Images {
    fn get(&self, index: usize) -> Result<Item, DatasetError> {
        Ok((self.get_batch(&[index]).collect_features(), self.labels[index].into()))
    }

    fn len(&self) -> usize {
        self.labels.len()
    }
}

impl InferenceStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, (images, labels): Batch) -> ClassificationOutput {
        let [_, height, width] = images.dims();
        let logits = self.forward(images.flatten(1, 2), Some([height, width]));
        let loss = CrossEntropyLossConfig::new()
            .init(&logits.device())
            .forward(logits.clone(), labels.clone());
        ClassificationOutput::new(loss, logits, labels)
    }
}

impl TrainStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        let gradients = output.loss.backward();
        pool_burn::step();
        TrainOutput::new(self, gradients, output)
    }
}

/// Trains, and writes the `Learner`'s logs to `log_directory`.
pub fn run_learner(args: &TrainingArgs, log_directory: &Path, worker_count: usize) -> Result<()> {
    let (architecture, data) = args.load_problem()?;
    std::fs::create_dir_all(log_directory)
        .with_context(|| format!("cannot create {}", log_directory.display()))?;
    let build_loader = |images: Images, device| {
        DataLoaderBuilder::new(PooledBatcher::<f32, 3>::new([images.height, images.width]))
            .batch_size(args.batch_size.get())
            .shuffle(args.seed)
            .num_workers(worker_count)
            .set_device(device)
            .build(images)
    };
    let loaders = (
        build_loader(data.train, Device::flex().autodiff()),
        build_loader(data.test, Device::flex()),
    );
    let result = SupervisedTraining::new(log_directory, loaders.0, loaders.1)
        .metrics((LossMetric::new(), AccuracyMetric::new()))
        .metric_train_numeric(MemoryMetric::busy())
        .metric_train_numeric(MemoryMetric::peak())
        .metric_train_numeric(MemoryMetric::free())
        .num_epochs(args.epochs.get())
        .summary()
        .launch(Learner::new(
            Network::new(&architecture, args.seed),
            create_adamw(args.options.optimizer),
            LEARNING_RATE,
        ));
    if let Some(error) = result.error {
        bail!("training failed: {error}");
    }
    Ok(())
}
