//! Prints one run, or runs the program on plain candle and on pool-candle.

use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::report::{Summary, create_markdown_table, format_number};
use crate::usage::build_rerun_command;

/// Reruns the command line with plain candle on the system allocator, and then unchanged.
pub fn compare_backends() -> Result<()> {
    let run_program = |name: &str, is_baseline: bool| -> Result<Summary> {
        eprintln!("Running with {name}");
        let mut command = build_rerun_command()?;
        command.args(std::env::args_os().skip(1).filter(|arg| arg != "--compare")).arg("--json");
        if is_baseline {
            command.args(["--backend", "candle"]).env("TENSOR_POOL", "off");
        }
        let output = command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "the run with {name} failed ({})", output.status);
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let (plain, pooled) = (run_program("plain candle", true)?, run_program("pool-candle", false)?);
    print_runs(&[("Plain candle", &plain), ("pool-candle", &pooled)]);
    let divide = |left: Option<f64>, right: Option<f64>| {
        format_number(left.zip(right).map(|(a, b)| a / b), 2)
    };
    println!("Speed-up: {}", divide(plain.step_ms, pooled.step_ms));
    println!("Share of the peak RSS: {}", divide(pooled.peak_rss_mib, plain.peak_rss_mib));
    println!(
        "Largest relative difference of the losses: {:.1e}",
        compute_loss_difference(&plain, &pooled)
    );
    Ok(())
}

/// The largest relative difference between the losses of two runs at one step.
pub fn compute_loss_difference(expected: &Summary, actual: &Summary) -> f32 {
    let losses = expected.output_bits.iter().zip(&actual.output_bits);
    let differences =
        losses.map(|(&expected, &actual)| f32::from_bits(actual) / f32::from_bits(expected) - 1.0);
    differences.map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

/// Prints one column per run.
pub fn print_runs(runs: &[(&str, &Summary)]) {
    let list_rows = |run: &Summary| {
        let costs = [("Step time (ms)", run.step_ms), ("Peak RSS (MiB)", run.peak_rss_mib)];
        let costs = costs.map(|(label, value)| (label.to_owned(), format_number(value, 1)));
        [&run.results[..], &costs].concat()
    };
    let columns = Vec::from_iter(runs.iter().map(|(_, run)| list_rows(run)));
    let mut table = create_markdown_table([""].into_iter().chain(runs.iter().map(|run| run.0)));
    for (index, (label, _)) in columns[0].iter().enumerate() {
        table.add_row([label].into_iter().chain(columns.iter().map(|column| &column[index].1)));
    }
    println!("{table}");
}
