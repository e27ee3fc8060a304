//! Times each workload under each allocator, in paired rounds.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benches::allocators::{ALLOCATORS, AllocatorConfig, POOL, SYSTEM, SelectedAllocator};
use benches::measure::measure_workload;
use benches::report::{Cell, Report, Row};
use benches::round::run_round;
use benches::workloads::{Suite, WORKLOADS, Workload};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use indicatif::{ProgressBar, ProgressStyle};

#[global_allocator]
static ALLOCATOR: SelectedAllocator = SelectedAllocator;

/// Compare the pool with other allocators on ndarray, candle and burn
#[derive(Parser)]
#[command(name = "compare", version)]
struct Args {
    /// Run only the workloads whose names contain one of these
    filter: Vec<String>,
    /// Run only the workloads of these suites
    #[arg(long, value_delimiter = ',')]
    suites: Vec<Suite>,
    /// Run only these beside the system allocator and the pool. The C allocators need `--features peers`.
    /// `pool-report` and `heaptrack` run only when named
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(ALLOCATORS.iter().map(|allocator| allocator.name)))]
    allocators: Vec<String>,
    /// The fewest rounds for a workload. A round has one process for each allocator
    #[arg(long, default_value = "4")]
    runs: NonZeroUsize,
    /// The most rounds for a workload whose intervals are wider than --margin [default: 3 times --runs]
    #[arg(long)]
    max_runs: Option<usize>,
    /// The half-width of the 95% intervals to aim for, in percent
    #[arg(long, default_value = "5")]
    margin: f64,
    /// How long each process measures, after warming up
    #[arg(long, default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,
    /// The directory for compare.md, compare.json and compare.svg
    #[arg(long = "out", value_name = "DIR", default_value = "target/compare")]
    output_directory: PathBuf,
    /// Print the workloads' names and exit
    #[arg(long)]
    list: bool,
    /// Measure this workload in this process, and print the run as JSON
    #[arg(long, hide = true)]
    measure: Option<String>,
    /// With --measure, wait for a line on standard input before each turn
    #[arg(long, hide = true)]
    turns: bool,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(name) = &args.measure {
        let workload = WORKLOADS
            .iter()
            .find(|workload| workload.name == name)
            .with_context(|| format!("no workload is named `{name}`"))?;
        return measure_workload(workload, args.seconds, args.turns);
    }
    let mut workloads = select_workloads(&args.filter)?;
    workloads.retain(|workload| args.suites.is_empty() || args.suites.contains(&workload.suite));
    ensure!(!workloads.is_empty(), "no workload of --suites matches {:?}", args.filter);
    if args.list {
        workloads.iter().for_each(|workload| println!("{}", workload.name));
        return Ok(());
    }
    if !cfg!(feature = "peers") {
        eprintln!("Build with `--features peers` to add mimalloc, jemalloc and snmalloc.");
    }
    fs::create_dir_all(&args.output_directory)
        .with_context(|| format!("cannot create {}", args.output_directory.display()))?;

    let report = compare_allocators(&workloads, &args)?;
    let markdown = report.to_markdown();
    println!("{markdown}");
    for (extension, text) in [
        ("md", markdown),
        ("json", serde_json::to_string_pretty(&report)?),
        ("svg", report.to_svg()?),
    ] {
        let path = args.output_directory.join("compare").with_extension(extension);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("Wrote {}", path.display());
    }
    Ok(())
}

fn select_workloads(filter: &[String]) -> Result<Vec<&'static Workload>> {
    let matches =
        |workload: &Workload, pattern: &String| workload.name.contains(&pattern.to_lowercase());
    for pattern in filter {
        let is_known = WORKLOADS.iter().any(|workload| matches(workload, pattern));
        ensure!(is_known, "no workload's name contains `{pattern}`; --list prints them");
    }
    Ok(WORKLOADS
        .iter()
        .filter(|workload| {
            filter.is_empty() || filter.iter().any(|pattern| matches(workload, pattern))
        })
        .collect())
}

fn compare_allocators(workloads: &[&Workload], args: &Args) -> Result<Report> {
    let is_selected = |allocator: &&AllocatorConfig| {
        (args.allocators.is_empty() && !allocator.is_profiler)
            || [SYSTEM, POOL].contains(&allocator.name)
            || args.allocators.iter().any(|name| name == allocator.name)
    };
    let allocators = Vec::from_iter(ALLOCATORS.iter().filter(is_selected));
    let progress = ProgressBar::new(workloads.len() as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} workloads {msg:50}")?);
    let rows = (progress.wrap_iter(workloads.iter()))
        .map(|workload| measure_row(workload, &allocators, args, &progress))
        .collect::<Result<_>>()?;
    progress.finish_and_clear();
    Ok(Report {
        allocators: allocators.iter().map(|allocator| allocator.name).collect(),
        seconds: args.seconds.as_secs_f64(),
        cores: std::thread::available_parallelism()?.get(),
        rows,
    })
}

fn measure_row(
    workload: &Workload,
    allocators: &[&AllocatorConfig],
    args: &Args,
    progress: &ProgressBar,
) -> Result<Row> {
    let cells = allocators.iter().map(|allocator| Cell { allocator: allocator.name, runs: vec![] });
    let mut row = Row { workload: workload.name, suite: workload.suite, cells: cells.collect() };
    let (min_count, mut rng) = (args.runs.get(), fastrand::Rng::with_seed(0));
    for round in 1..=args.max_runs.unwrap_or(min_count.saturating_mul(3)).max(min_count) {
        progress.set_message(format!("{}, round {round}", workload.name));
        let runs = run_round(workload, allocators, args.seconds, &mut rng)?;
        let expected_bits = runs[0].output_bits.clone();
        for (cell, run) in row.cells.iter_mut().zip(runs) {
            ensure!(
                run.output_bits == expected_bits,
                "{} computed different outputs under {}",
                workload.name,
                cell.allocator
            );
            cell.runs.push(run);
        }
        if round >= min_count && row.is_precise(args.margin / 100.0) {
            break;
        }
    }
    Ok(row)
}
