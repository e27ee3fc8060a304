//! The command line: runs each program in a child process for each allocator, and prints a table.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Lines};
use std::ops::Range;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde::de::DeserializeOwned;

use crate::child::{self, Residue, Usage};
use crate::generator::Program;
use crate::programs::{self, PROGRAMS};

const MAX_RSS_RATIO: f64 = 1.1;
const RSS_ALLOWANCE_MIB: f64 = 16.0;
const MAX_CPU_RATIO: f64 = 1.25;

/// How many programs may be waiting out their delay while another one runs.
const MAX_WAITING_COUNT: usize = 16;

/// Runs ordinary programs on the pool and on the system allocator, and checks the pool's bounds.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Fixed programs by name, or generated ones by seed. By default, all fixed programs.
    programs: Vec<String>,
    /// Also runs the generated programs with these seeds, as in 0..200.
    #[arg(long, value_parser = parse_range)]
    seeds: Option<Range<u64>>,
    /// Seconds from a program's end to the second reading of its RSS. 0 skips that bound.
    #[arg(long, default_value_t = 8)]
    delay: u64,
    /// A program over the CPU bound is timed up to this often, and the best times are compared.
    /// 0 skips that bound.
    #[arg(long, default_value_t = 5)]
    max_timings: usize,
    /// Prints what each generated program does, and runs nothing.
    #[arg(long)]
    describe: bool,
    /// Runs only the first program, in this process, and prints its measurements as JSON.
    #[arg(long)]
    child: bool,
    /// Gives the child a request every 500 ms during the delay.
    #[arg(long, hide = true)]
    traffic: bool,
}

fn parse_range(text: &str) -> Result<Range<u64>> {
    let (start, end) = text.split_once("..").context("expected START..END")?;
    Ok(start.parse()?..end.parse()?)
}

pub fn run() -> Result<()> {
    let options = Options::parse();
    let mut names = options.programs.clone();
    names.extend(options.seeds.clone().unwrap_or_default().map(|seed| seed.to_string()));
    if names.is_empty() {
        names.extend(PROGRAMS.iter().map(|program| program.name.to_owned()));
    }
    for name in &names {
        let valid_names: Vec<_> = PROGRAMS.iter().map(|program| program.name).collect();
        ensure!(
            name.parse::<u64>().is_ok() || valid_names.contains(&name.as_str()),
            "no program is named `{name}`; expected a seed or one of: {}",
            valid_names.join(", ")
        );
    }
    if options.describe {
        let seeds = names.iter().filter_map(|name| name.parse().ok());
        seeds.for_each(|seed| println!("{seed}: {}", Program::generate(seed)));
        return Ok(());
    }
    if options.child {
        return run_child(&names[0], &options);
    }

    println!(
        "| Program | Peak MiB | Later MiB | CPU ms | Faults | Mappings | Longest wait ms | Over |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let (mut waiting, mut failure_count) = (VecDeque::new(), 0);
    for name in &names {
        waiting.push_back(Comparison::start(name, &options)?);
        if let Some(oldest) =
            (waiting.len() > MAX_WAITING_COUNT).then(|| waiting.pop_front()).flatten()
        {
            failure_count += usize::from(!oldest.finish(&options)?);
        }
    }
    for comparison in waiting {
        failure_count += usize::from(!comparison.finish(&options)?);
    }
    ensure!(failure_count == 0, "{failure_count} of {} programs exceed a bound", names.len());
    Ok(())
}

fn run_child(name: &str, options: &Options) -> Result<()> {
    let delay = Duration::from_secs(options.delay);
    let traffic_interval = options.traffic.then_some(Duration::from_millis(500));
    match programs::find_program(name) {
        Some(program) => {
            child::measure(program.run, delay, program.traffic_interval.or(traffic_interval))
        }
        None => {
            let program = Program::generate(name.parse()?);
            child::measure(|| program.run(), delay, traffic_interval)
        }
    }
}

/// A child process that has finished its program, and is waiting out its delay.
struct Run {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    usage: Usage,
}

impl Run {
    fn start(name: &str, uses_pool: bool, delay: u64, has_traffic: bool) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([name, "--child", "--delay", &delay.to_string()]).stdout(Stdio::piped());
        command
            .args(has_traffic.then_some("--traffic"))
            .envs((!uses_pool).then_some(("TENSOR_POOL", "off")));
        let mut process = command.spawn()?;
        let mut lines =
            BufReader::new(process.stdout.take().context("no pipe to the child")?).lines();
        let usage = read_line(&mut lines)
            .with_context(|| format!("`{name}` failed, uses_pool={uses_pool}"))?;
        Ok(Self { process, lines, usage })
    }

    fn finish(mut self) -> Result<Residue> {
        let residue = read_line(&mut self.lines)?;
        self.process.wait()?;
        Ok(residue)
    }
}

fn read_line<T: DeserializeOwned>(lines: &mut Lines<BufReader<ChildStdout>>) -> Result<T> {
    Ok(serde_json::from_str(&lines.next().context("the child process exited early")??)?)
}

/// The runs of one program. Each array has the pool's first and the system allocator's second.
struct Comparison<'a> {
    name: &'a str,
    runs: Vec<[Run; 2]>,
    cpu_millis: [f64; 2],
}

impl<'a> Comparison<'a> {
    /// A generated program is idle during its delay if its seed is even. A fixed one runs both ways.
    fn start(name: &'a str, options: &Options) -> Result<Self> {
        let traffic_modes = match name.parse::<u64>() {
            Ok(seed) => vec![seed % 2 == 1],
            Err(_) if options.delay == 0 => vec![false],
            Err(_) => vec![false, true],
        };
        let (mut runs, mut cpu_millis) = (Vec::new(), [f64::INFINITY; 2]);
        for index in 0..options.max_timings.max(traffic_modes.len()) {
            let has_traffic = traffic_modes.get(index);
            if has_traffic.is_none() && cpu_millis[0] <= MAX_CPU_RATIO * cpu_millis[1] {
                break;
            }
            let delay = has_traffic.map_or(0, |_| options.delay);
            let start = |uses_pool| Run::start(name, uses_pool, delay, has_traffic == Some(&true));
            let pair = [start(true)?, start(false)?];
            cpu_millis = [0, 1].map(|side| cpu_millis[side].min(pair[side].usage.cpu_millis));
            match has_traffic {
                Some(_) => runs.push(pair),
                None => pair.into_iter().try_for_each(|run| run.finish().map(drop))?,
            }
        }
        Ok(Self { name, runs, cpu_millis })
    }

    /// Prints the row, with the largest value of each side, and returns whether the bounds hold.
    fn finish(self, options: &Options) -> Result<bool> {
        let mut columns = [[0.0_f64; 2]; 5];
        for (side, run) in self.runs.into_iter().flat_map(|pair| pair.into_iter().enumerate()) {
            let Usage { peak_mib, fault_count, .. } = run.usage;
            let Residue { rss_mib, mapping_count, longest_wait_millis } = run.finish()?;
            let values =
                [peak_mib, rss_mib, fault_count as f64, mapping_count as f64, longest_wait_millis];
            columns
                .iter_mut()
                .zip(values)
                .for_each(|(column, value)| column[side] = column[side].max(value));
        }
        let [peak, later, faults, mappings, waits] = columns;
        let ratio = programs::find_program(self.name).and_then(|program| program.max_rss_ratio);
        let is_over = |[pool, system]: [f64; 2]| {
            pool > ratio.unwrap_or(MAX_RSS_RATIO) * system + RSS_ALLOWANCE_MIB
        };
        let checks = [
            ("peak", is_over(peak)),
            ("later", options.delay > 0 && is_over(later)),
            (
                "CPU",
                options.max_timings > 0 && self.cpu_millis[0] > MAX_CPU_RATIO * self.cpu_millis[1],
            ),
        ];
        let exceeded: Vec<_> = checks.iter().filter(|check| check.1).map(|check| check.0).collect();
        let cells = [peak, later, self.cpu_millis, faults, mappings]
            .map(|[pool, system]| format!("{pool:.0} / {system:.0}"));
        println!(
            "| {} | {} | {:.2} / {:.2} | {} |",
            self.name,
            cells.join(" | "),
            waits[0],
            waits[1],
            exceeded.join(", ")
        );
        Ok(exceeded.is_empty())
    }
}
