//! Times one workload in this process, in turns that [`crate::round`] grants.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use examples::usage;
use serde::{Deserialize, Serialize};

use crate::workloads::{Job, Workload};

/// A turn ends with the first step that ends after this long.
const TURN_LENGTH: Duration = Duration::from_millis(30);

/// The fewest steps that are timed after the warm-up.
const MIN_TIMED_STEP_COUNT: usize = 4;

/// The measurements of one process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// The mean step time of the first pass, which includes first-touch page faults.
    pub cold_step_ms: f64,
    /// The mean step time after the warm-up.
    pub step_ms: f64,
    /// The mean page fault count after the warm-up.
    pub faults_per_step: Option<f64>,
    /// The peak resident set size of the process, including setup.
    pub peak_rss_mib: Option<f64>,
    /// The bits of the first pass's outputs, which every allocator must agree on.
    pub output_bits: Vec<u32>,
}

/// The parts of a run, in order. All processes of a round finish one before any starts the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stage {
    Cold,
    WarmUp,
    Timed,
}

/// The line of JSON that a process prints at the end of each turn.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The process waits for a line on standard input.
    Waiting(Stage),
    Finished(Run),
}

/// Runs a cold pass, warms up for half of `window`, measures for `window`, and prints the run.
///
/// Each stage is a whole number of passes, and at least one. Without `takes_turns` it never waits.
pub fn measure_workload(workload: &Workload, window: Duration, takes_turns: bool) -> Result<()> {
    let job = (workload.prepare)()?;
    let mut output_bits = Vec::with_capacity(job.steps_per_pass);
    let mut timer = StageTimer { job, takes_turns };
    let record_output = |output: f32| output_bits.push(output.to_bits());
    let (cold_step_ms, _) = timer.run_stage(Stage::Cold, Duration::ZERO, record_output)?;
    timer.run_stage(Stage::WarmUp, window / 2, drop)?;
    let faults_before = usage::read_page_faults();
    let (step_ms, step_count) = timer.run_stage(Stage::Timed, window, drop)?;
    print_message(&Message::Finished(Run {
        cold_step_ms,
        step_ms,
        faults_per_step: usage::count_page_faults_since(faults_before)
            .map(|faults| faults as f64 / step_count as f64),
        peak_rss_mib: usage::read_peak_rss_mib(),
        output_bits,
    }))
}

struct StageTimer {
    job: Job,
    takes_turns: bool,
}

impl StageTimer {
    /// Returns the mean step time in milliseconds, and the number of steps.
    fn run_stage(
        &mut self,
        stage: Stage,
        duration: Duration,
        mut on_output: impl FnMut(f32),
    ) -> Result<(f64, usize)> {
        let job = &mut self.job;
        let min_step_count = if stage == Stage::Timed { MIN_TIMED_STEP_COUNT } else { 1 };
        let (mut step_count, mut total_time) = (0, Duration::ZERO);
        loop {
            if self.takes_turns {
                wait_for_turn(stage)?;
            }
            let (start, mut turn_time) = (Instant::now(), Duration::ZERO);
            while turn_time < TURN_LENGTH {
                on_output(black_box((job.step)(step_count % job.steps_per_pass)?));
                (step_count, turn_time) = (step_count + 1, start.elapsed());
                let time = total_time + turn_time;
                if step_count >= min_step_count
                    && step_count % job.steps_per_pass == 0
                    && time >= duration
                {
                    return Ok((time.as_secs_f64() * 1e3 / step_count as f64, step_count));
                }
            }
            total_time += turn_time;
        }
    }
}

fn wait_for_turn(stage: Stage) -> Result<()> {
    let wait = || {
        print_message(&Message::Waiting(stage))?;
        ensure!(std::io::stdin().read_line(&mut String::new())? > 0, "standard input was closed");
        Ok(())
    };
    cfg_select! {
        all(target_os = "linux", target_pointer_width = "64") => crate::clock::run_with_clock_stopped(wait),
        _ => wait(),
    }
}

fn print_message(message: &Message) -> Result<()> {
    println!("{}", serde_json::to_string(message)?);
    Ok(())
}
