//! The command line and the loop of the three trainers.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};

use crate::data::{Dataset, Images};
use crate::models::{Architecture, Classifier, Options};
use crate::report::{ReportArgs, StepRecorder, Summary};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Model {
    /// Two hidden layers of 512
    Mlp,
    /// Two hidden layers of 4096
    Wide,
    /// Two hidden layers of 32
    Tiny,
    /// Two convolutions with max pooling, and a hidden layer of 128
    Cnn,
}

// Not a doc comment, which clap would print in place of each program's own.
#[allow(missing_docs)]
#[derive(Debug, clap::Args)]
pub struct TrainingArgs {
    /// The network to train
    #[arg(long, value_enum, ignore_case = true, default_value = "mlp")]
    model: Model,
    /// Passes over the training images
    #[arg(long, default_value = "3")]
    pub(crate) epochs: NonZeroUsize,
    /// Images per step
    #[arg(long, default_value = "128")]
    pub(crate) batch_size: NonZeroUsize,
    /// Seeds the initial weights, the order of the images and the generated data
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
    /// A directory of MNIST-style IDX files, gzipped or not [default: generated images]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) options: Options,
    #[command(flatten)]
    report: ReportArgs,
}

impl TrainingArgs {
    /// Trains with the framework that implements `C`, and prints the summary.
    pub fn train_and_report<C: Classifier>(
        &self,
        framework_options: C::FrameworkOptions,
    ) -> Result<()> {
        self.report.run_and_report("Losses", || train_model::<C>(self, framework_options))
    }

    pub(crate) fn load_problem(&self) -> Result<(Architecture, Dataset)> {
        let data = match &self.data {
            Some(directory) => Dataset::read_idx(directory)?,
            None => Dataset::generate(self.seed),
        };
        Ok((select_architecture(self.model, &data)?, data))
    }
}

fn train_model<C: Classifier>(
    args: &TrainingArgs,
    framework_options: C::FrameworkOptions,
) -> Result<Summary> {
    let (architecture, data) = args.load_problem()?;
    let mut model = C::new(&architecture, args.seed, args.options, framework_options)?;

    let (epochs, batch_size) = (args.epochs.get(), args.batch_size.get());
    let step_count = data.train.labels.len().div_ceil(batch_size).saturating_mul(epochs);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left {msg}")?;
    let progress = ProgressBar::new(step_count as u64).with_style(style);
    let mut rng = fastrand::Rng::with_seed(args.seed);
    let mut order: Vec<usize> = (0..data.train.labels.len()).collect();
    let mut recorder = StepRecorder::default();
    let mut mean_loss = 0.0;
    for epoch in 1..=epochs {
        rng.shuffle(&mut order);
        mean_loss = 0.0;
        for indices in order.chunks(batch_size) {
            let loss = recorder.time_step(|| model.train_step(data.train.get_batch(indices)))?;
            recorder.record_output(loss);
            mean_loss += f64::from(loss) * indices.len() as f64 / order.len() as f64;
            progress.inc(1);
        }
        progress.set_message(format!("(loss {mean_loss:.4} in epoch {epoch})"));
    }
    progress.finish_and_clear();

    let mut summary = recorder.into_summary()?;
    let accuracy = compute_accuracy(&model, &data.test, batch_size)?;
    summary.results = vec![
        ("Loss in the last epoch".into(), format!("{mean_loss:.4}")),
        ("Test accuracy (%)".into(), format!("{:.2}", 100.0 * accuracy)),
    ];
    Ok(summary)
}

fn select_architecture(model: Model, data: &Dataset) -> Result<Architecture> {
    let (height, width, class_count) = (data.train.height, data.train.width, data.count_classes());
    let create_mlp = |hidden| Ok(Architecture::Mlp([height * width, hidden, hidden, class_count]));
    match model {
        Model::Mlp => create_mlp(512),
        Model::Wide => create_mlp(4096),
        Model::Tiny => create_mlp(32),
        Model::Cnn => Architecture::cnn(height, width, class_count),
    }
}

fn compute_accuracy(model: &impl Classifier, images: &Images, batch_size: usize) -> Result<f64> {
    let all_indices: Vec<usize> = (0..images.labels.len()).collect();
    let mut correct_count = 0;
    for indices in all_indices.chunks(batch_size) {
        let predicted = model.predict_classes(images.get_batch(indices))?;
        let labels = indices.iter().map(|&index| u32::from(images.labels[index]));
        correct_count +=
            labels.zip(predicted).filter(|(label, prediction)| label == prediction).count();
    }
    Ok(correct_count as f64 / all_indices.len() as f64)
}
