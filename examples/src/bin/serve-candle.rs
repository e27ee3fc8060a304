//! Serves sentence embeddings within a memory budget.

use clap::Parser;
use examples::device::DeviceKind;
use pool_candle::{Settings, global};

#[cfg(feature = "pool")]
pool_candle::install!();

/// Serve sentence embeddings on the loopback address
///
/// POST {"sentences": ["..."]} to /embed. The status is 503 while concurrent requests occupy the
/// budget, and 413 when the request alone exceeds it. The budget is 1 GiB of host memory;
/// TENSOR_POOL=budget=512M changes it. GET /metrics exports the pool's statistics to Prometheus.
#[derive(Parser)]
#[command(name = "serve-candle", version)]
struct Args {
    /// A Hugging Face model ID, or a directory with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = examples::infer::bert::MINILM)]
    model: String,
    /// The device that runs the model
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    device: DeviceKind,
    /// The TCP port; 0 selects an unused one
    #[arg(long, default_value_t = 8080)]
    port: u16,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    global::configure(Settings { budget_bytes: Some(1 << 30), ..Settings::default() });
    examples::infer::install_tracing_layer();
    examples::serve::run_server(&args.model, &args.device.open_device()?, args.port)
}
