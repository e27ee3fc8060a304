//! One round: a process for each allocator, taking short turns so that all meet the same noise.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::allocators::AllocatorConfig;
use crate::measure::{Message, Run, Stage};
use crate::prefault::{prefault_free_memory, read_current_and_peak_rss};
use crate::workloads::Workload;

/// Returns a run for each of `allocators`. Only one process is running at any time.
pub fn run_round(
    workload: &Workload,
    allocators: &[&AllocatorConfig],
    window: Duration,
    rng: &mut fastrand::Rng,
) -> Result<Vec<Run>> {
    let mut workers: Vec<Worker> = (allocators.iter())
        .map(|allocator| Worker::spawn(workload, allocator, window))
        .collect::<Result<_>>()?;
    let mut max_peak_rss = 0;
    while let Some(stage) = workers.iter().filter_map(Worker::get_stage).min() {
        let mut due = Vec::from_iter(workers.iter_mut().filter(|x| x.get_stage() == Some(stage)));
        // A turn is affected by the one before it. In the cold pass the baseline goes first, which
        // shows how much memory the others will need, to within a factor of 2.
        rng.shuffle(&mut due[usize::from(stage == Stage::Cold)..]);
        for worker in due {
            let [rss, peak_rss] = read_current_and_peak_rss(worker.process.id());
            let expected_rss = if stage == Stage::Cold { 2 * max_peak_rss } else { peak_rss };
            prefault_free_memory(expected_rss.saturating_sub(rss));
            worker.run_turn()?;
            max_peak_rss = max_peak_rss.max(read_current_and_peak_rss(worker.process.id())[1]);
        }
    }
    Ok(workers.iter().filter_map(Worker::get_run).collect())
}

struct Worker {
    description: String,
    process: Child,
    stdout: BufReader<ChildStdout>,
    stderr: std::fs::File,
    last_message: Message,
}

impl Worker {
    /// Returns once the process has prepared the workload.
    fn spawn(workload: &Workload, allocator: &AllocatorConfig, window: Duration) -> Result<Self> {
        let mut command = examples::usage::build_rerun_command()?;
        command.args(["--measure", workload.name, "--seconds", &window.as_secs_f64().to_string()]);
        allocator.configure_command(command.arg("--turns"))?;
        let stderr = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut process = command.spawn()?;
        let mut worker = Self {
            description: format!("{} under {}", workload.name, allocator.name),
            stdout: BufReader::new(process.stdout.take().context("no pipe to the process")?),
            process,
            stderr,
            last_message: Message::Waiting(Stage::Cold),
        };
        worker.wait_for_message()?;
        Ok(worker)
    }

    fn get_stage(&self) -> Option<Stage> {
        match self.last_message {
            Message::Waiting(stage) => Some(stage),
            Message::Finished(_) => None,
        }
    }

    fn get_run(&self) -> Option<Run> {
        match &self.last_message {
            Message::Waiting(_) => None,
            Message::Finished(run) => Some(run.clone()),
        }
    }

    fn run_turn(&mut self) -> Result<()> {
        self.set_suspended(false);
        writeln!(self.process.stdin.as_ref().context("no pipe to the process")?)?;
        self.wait_for_message()
    }

    fn wait_for_message(&mut self) -> Result<()> {
        let mut line = String::new();
        if self.stdout.read_line(&mut line)? == 0 {
            let status = self.process.wait()?;
            self.stderr.rewind()?;
            self.stderr.read_to_string(&mut line)?;
            bail!("{} failed ({status}): {line}", self.description);
        }
        self.set_suspended(true);
        self.last_message = serde_json::from_str(&line)?;
        Ok(())
    }

    /// A background thread must not do its work in another process's turn.
    fn set_suspended(&self, _is_suspended: bool) {
        #[cfg(unix)]
        // SAFETY: `kill` has no preconditions. The child has not been reaped, so the id is its own.
        unsafe {
            let signal = if _is_suspended { libc::SIGSTOP } else { libc::SIGCONT };
            libc::kill(self.process.id() as libc::pid_t, signal);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
