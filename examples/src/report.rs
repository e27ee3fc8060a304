//! Measures a program's steps, and prints them alone or beside a run without the pool.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets};
use serde::{Deserialize, Serialize};

use crate::usage;

/// The flags that select the output format.
#[derive(Clone, Debug, clap::Args)]
pub struct ReportArgs {
    /// Run with the system allocator and then with the pool, and print both side by side
    #[arg(long, conflicts_with = "json")]
    compare: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

impl ReportArgs {
    /// Runs `job` and prints its summary, or runs the whole program twice for `--compare`.
    ///
    /// `output_label` names the job's outputs in the comparison, such as "Losses".
    pub fn run_and_report(
        &self,
        output_label: &str,
        job: impl FnOnce() -> Result<Summary>,
    ) -> Result<()> {
        if self.compare {
            return compare_allocators(output_label);
        }
        let summary = job()?;
        if self.json {
            println!("{}", serde_json::to_string(&summary)?);
            return Ok(());
        }
        println!("{}", tabulate_runs(&[("This run", &summary)]));
        #[cfg(feature = "pool")]
        println!("Pool: {}", pool_core::global::stats());
        Ok(())
    }
}

/// The results and the resource usage of one run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    /// Pairs of a label and a formatted value.
    pub results: Vec<(String, String)>,
    /// The bits of every output, to compare two runs exactly.
    pub output_bits: Vec<u32>,
    /// The duration of the first step, which includes first-touch page faults.
    pub first_step_ms: f64,
    /// The mean duration of the steps after the first.
    pub step_ms: Option<f64>,
    /// The mean page fault count of the steps after the first.
    pub faults_per_step: Option<f64>,
    /// The peak resident set size of the process.
    pub peak_rss_mib: Option<f64>,
}

/// Times steps and collects their outputs.
#[derive(Default)]
pub struct StepRecorder {
    step_times: Vec<Duration>,
    faults_after_first_step: Option<u64>,
    output_bits: Vec<u32>,
}

impl StepRecorder {
    /// Runs and times one step, and marks its end for the memory report.
    pub fn time_step<T>(&mut self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let output = step()?;
        self.step_times.push(start.elapsed());
        pool_core::step();
        if self.step_times.len() == 1 {
            self.faults_after_first_step = usage::read_page_faults();
        }
        Ok(output)
    }

    /// Records a value that must be identical with and without the pool.
    pub fn record_output(&mut self, value: f32) {
        self.output_bits.push(value.to_bits());
    }

    /// Ends the measurement. The caller adds its results.
    pub fn into_summary(self) -> Result<Summary> {
        let faults = usage::count_page_faults_since(self.faults_after_first_step);
        let (first, warm_steps) = self.step_times.split_first().context("no step was recorded")?;
        let per_step =
            |total: f64| (!warm_steps.is_empty()).then(|| total / warm_steps.len() as f64);
        Ok(Summary {
            results: Vec::new(),
            output_bits: self.output_bits,
            first_step_ms: first.as_secs_f64() * 1e3,
            step_ms: per_step(warm_steps.iter().sum::<Duration>().as_secs_f64() * 1e3),
            faults_per_step: faults.and_then(|faults| per_step(faults as f64)),
            peak_rss_mib: usage::read_peak_rss_mib(),
        })
    }
}

fn compare_allocators(output_label: &str) -> Result<()> {
    ensure!(cfg!(feature = "pool"), "--compare needs a build with the `pool` feature");
    let system = run_in_subprocess("the system allocator", "off")?;
    let pool = run_in_subprocess("the pool", "on")?;
    println!("{}", tabulate_runs(&[("System allocator", &system), ("Pool", &pool)]));
    if let (Some(system), Some(pool)) = (system.step_ms, pool.step_ms) {
        println!("Speed-up: {:.2}x", system / pool);
    }
    let is_identical = system.output_bits == pool.output_bits;
    println!("{output_label} identical: {}", if is_identical { "yes" } else { "NO" });
    ensure!(is_identical, "the two runs computed different results");
    Ok(())
}

/// Each run needs a process of its own: `off` is read once, and peak RSS never decreases.
fn run_in_subprocess(allocator: &str, pool_setting: &str) -> Result<Summary> {
    eprintln!("Running with {allocator}");
    let mut settings = OsString::new();
    if let Some(inherited) = std::env::var_os("TENSOR_POOL") {
        settings.extend([inherited, ",".into()]);
    }
    settings.push(pool_setting);
    let output = usage::build_rerun_command()?
        .args(
            std::env::args_os()
                .skip(1)
                .map(|arg| if arg == "--compare" { "--json".into() } else { arg }),
        )
        .env("TENSOR_POOL", settings)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the run with {allocator} failed ({})", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Creates a Markdown table with labels in its first column and right-aligned numbers in the others.
pub fn create_markdown_table(header: impl IntoIterator<Item = impl ToString>) -> Table {
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header(header.into_iter().map(|cell| cell.to_string()));
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

/// Formats `value` with `decimals` decimal digits, or as "n/a".
pub fn format_number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("n/a".into(), |value| format!("{value:.decimals$}"))
}

fn tabulate_runs(runs: &[(&str, &Summary)]) -> Table {
    let mut table =
        create_markdown_table([""].into_iter().chain(runs.iter().map(|(name, _)| *name)));
    let mut add_row = |name: &str, cell: &dyn Fn(&Summary) -> String| {
        table.add_row([name.to_owned()].into_iter().chain(runs.iter().map(|(_, run)| cell(run))));
    };
    for (index, (name, _)) in runs[0].1.results.iter().enumerate() {
        add_row(name, &|run| run.results[index].1.clone());
    }
    add_row("First step (ms)", &|run| format_number(Some(run.first_step_ms), 3));
    add_row("Step time (ms)", &|run| format_number(run.step_ms, 3));
    add_row("Page faults per step", &|run| format_number(run.faults_per_step, 1));
    add_row("Peak RSS (MiB)", &|run| format_number(run.peak_rss_mib, 1));
    table
}
