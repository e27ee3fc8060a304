//! Runs candle-transformers' BERT and Llama, unmodified.

use clap::{Parser, Subcommand};
use examples::infer::{bert, llama};

#[cfg(feature = "pool")]
pool_candle::install!();

/// Run a pretrained model with candle
#[derive(Parser)]
#[command(name = "infer-candle", version, propagate_version = true)]
struct Args {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Embed sentences with a BERT model, and find each one's nearest neighbour
    #[command(visible_alias = "embed")]
    Bert(bert::Args),
    /// Continue a prompt with a Llama model
    #[command(visible_alias = "generate")]
    Llama(llama::Args),
}

fn main() -> anyhow::Result<()> {
    examples::infer::install_tracing_layer();
    match Args::parse().task {
        Task::Bert(args) => args.report.run_and_report("Embeddings", || bert::run_embedding(&args)),
        Task::Llama(args) => args.report.run_and_report("Logits", || llama::run_generation(&args)),
    }
}
