//! Trains an image classifier with burn.

use std::path::PathBuf;

use clap::Parser;
use examples::models::burn::BurnClassifier;
use examples::training::TrainingArgs;

#[cfg(feature = "pool")]
pool_burn::install!();

/// Train an image classifier with burn
#[derive(Parser)]
#[command(name = "train-burn", version)]
struct Args {
    #[command(flatten)]
    training: TrainingArgs,
    /// Train through burn's Learner, with memory in its dashboard and its logs in this directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["compare", "json"])]
    dashboard: Option<PathBuf>,
    /// The Learner's data loader threads
    #[arg(long, default_value_t = 2, requires = "dashboard")]
    workers: u8,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    match &args.dashboard {
        Some(log_directory) => {
            examples::learner::run_learner(&args.training, log_directory, args.workers.into())
        }
        None => args.training.train_and_report::<BurnClassifier>(()),
    }
}
