//! Trains an image classifier with candle.

use clap::Parser;
use examples::models::candle::{CandleClassifier, CandleOptions};
use examples::training::TrainingArgs;

#[cfg(feature = "pool")]
pool_candle::install!();

/// Train an image classifier with candle
#[derive(Parser)]
#[command(name = "train-candle", version)]
struct Args {
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    candle: CandleOptions,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    args.training.train_and_report::<CandleClassifier>(args.candle)
}
