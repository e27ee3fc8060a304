//! Trains or fine-tunes a Llama language model with pool-candle's operations.

use clap::Parser;

#[cfg(feature = "pool")]
pool_candle::install!();

fn main() -> anyhow::Result<()> {
    examples::finetune::Args::parse().run_and_report()
}
