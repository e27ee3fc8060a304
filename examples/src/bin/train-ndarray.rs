//! Trains an image classifier with ndarray.

use clap::Parser;
use examples::models::ndarray::NdarrayClassifier;
use examples::training::TrainingArgs;

#[cfg(feature = "pool")]
pool_ndarray::install!();

/// Train an image classifier with ndarray
#[derive(Parser)]
#[command(name = "train-ndarray", version)]
struct Args {
    #[command(flatten)]
    training: TrainingArgs,
}

fn main() -> anyhow::Result<()> {
    Args::parse().training.train_and_report::<NdarrayClassifier>(())
}
