//! Whole training steps: plain candle on three allocators, pool-candle and PyTorch.
//!
//! Each measurement is a process of its own, and the contenders alternate.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use examples::finetune::compare::compute_loss_difference;
use examples::report::{Summary, create_markdown_table, format_number};
use statistics::{Ratio, compute_median};
use training_benches::{WORKLOADS, Workload};

const WORKER: &str = env!("CARGO_BIN_EXE_worker");
const MIMALLOC_WORKER: &str = env!("CARGO_BIN_EXE_worker-mimalloc");
const SYSTEM: (&str, &str) = ("TENSOR_POOL", "off");
const TUNED_GLIBC: (&str, &str) = (
    "GLIBC_TUNABLES",
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:\
     glibc.malloc.top_pad=67108864",
);
/// Five significant digits.
const MAX_LOSS_DIFFERENCE: f32 = 1e-5;

type Environment = &'static [(&'static str, &'static str)];

/// A name, a program, its backend and its environment. The ratios refer to the first three.
const CONTENDERS: [(&str, &str, &str, Environment); 5] = [
    ("candle, system", WORKER, "candle", &[SYSTEM]),
    ("candle, mimalloc", MIMALLOC_WORKER, "candle", &[]),
    ("candle, tuned glibc", WORKER, "candle", &[SYSTEM, TUNED_GLIBC]),
    ("pool-candle", WORKER, "fused", &[]),
    ("pool-candle, checkpointed", WORKER, "checkpointed", &[]),
];

#[derive(Parser)]
struct Args {
    /// The workloads to run [default: all, and long attention]
    #[arg(value_parser = Workload::find)]
    workloads: Vec<Workload>,
    /// Run only long attention
    #[arg(long, conflicts_with = "workloads")]
    attention: bool,
    /// A Python interpreter with torch, to measure PyTorch too
    #[arg(long)]
    python: Option<PathBuf>,
    /// Timed steps per process, after one untimed step
    #[arg(long, default_value = "3")]
    steps: NonZeroUsize,
    /// Processes per contender. Those of one round are paired
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn run_command(command: &mut Command, environment: Environment) -> Result<Summary> {
    // Without these candle queries the core count at each product.
    let thread_count = std::thread::available_parallelism()?.to_string();
    for variable in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS", "OMP_NUM_THREADS"] {
        command.env(variable, &thread_count);
    }
    command.env_remove(SYSTEM.0).env_remove(TUNED_GLIBC.0).envs(environment.iter().copied());
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed ({})", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn compare_steps(args: &Args, workload: &Workload) -> Result<()> {
    let inputs =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}.safetensors", workload.name));
    workload.write_inputs(1 + args.steps.get(), &inputs)?;
    let mut contenders = Vec::from_iter(CONTENDERS.map(|(name, program, backend, environment)| {
        let mut command = Command::new(program);
        command.args(["train", backend, workload.name]).arg(&inputs);
        (name, command, environment, Vec::new())
    }));
    if let Some(python) = &args.python {
        let head_dim = workload.config.hidden_size / workload.config.num_attention_heads;
        let mut command = Command::new(python);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/torch_worker.py"));
        command.arg(&inputs).arg(head_dim.to_string());
        contenders.push(("PyTorch", command, &[], Vec::new()));
    }
    for _ in 0..args.rounds.get() {
        for (_, command, environment, runs) in &mut contenders {
            runs.push(run_command(command, environment)?);
        }
    }
    std::fs::remove_file(inputs)?;

    type Metric = fn(&Summary) -> Option<f64>;
    let (step_ms, peak_mib): (Metric, Metric) = (|run| run.step_ms, |run| run.peak_rss_mib);
    let format_median = |runs: &[Summary], metric: Metric| {
        format_number(compute_median(runs.iter().map(metric)), 0)
    };
    let format_ratio = |indices: [usize; 2], metric: Metric| {
        let [top, bottom] = indices.map(|index| contenders[index].3.iter().filter_map(metric));
        Ratio::from_pairs(top.zip(bottom)).map_or("n/a".into(), |ratio| ratio.to_string())
    };
    let mut table = create_markdown_table([
        workload.name,
        "First step (ms)",
        "Step (ms)",
        "Speed / mimalloc",
        "Speed / tuned glibc",
        "Peak RSS (MiB)",
        "RSS / system",
        "Loss difference",
    ]);
    let mut are_losses_equal = true;
    for (index, (name, _, _, runs)) in contenders.iter().enumerate() {
        let loss_difference = compute_loss_difference(&contenders[0].3[0], &runs[0]);
        are_losses_equal &= loss_difference <= MAX_LOSS_DIFFERENCE;
        table.add_row([
            name.to_string(),
            format_median(runs, |run| Some(run.first_step_ms)),
            format_median(runs, step_ms),
            format_ratio([1, index], step_ms),
            format_ratio([2, index], step_ms),
            format_median(runs, peak_mib),
            format_ratio([index, 0], peak_mib),
            format!("{loss_difference:.0e}"),
        ]);
    }
    println!("{table}\n");
    ensure!(are_losses_equal, "the losses differ by more than {MAX_LOSS_DIFFERENCE:e}");
    Ok(())
}

fn compare_long_attention() -> Result<()> {
    let mut table =
        create_markdown_table(["Attention over 8,192 tokens", "Time (ms)", "Peak RSS (MiB)"]);
    for (name, program, backend, environment) in [CONTENDERS[0], CONTENDERS[3]] {
        let run = run_command(Command::new(program).args(["attend", backend]), environment)?;
        let cells =
            [run.first_step_ms, run.peak_rss_mib.unwrap_or(f64::NAN)].map(|x| format!("{x:.0}"));
        table.add_row([name, &cells[0], &cells[1]]);
    }
    println!("{table}");
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    // `cargo test --all-targets` runs this program without the flag.
    if !args.bench {
        return Ok(());
    }
    let is_default = args.workloads.is_empty() && !args.attention;
    let workloads = if is_default { &WORKLOADS[..] } else { &args.workloads };
    workloads.iter().try_for_each(|workload| compare_steps(&args, workload))?;
    if is_default || args.attention {
        compare_long_attention()?;
    }
    Ok(())
}
