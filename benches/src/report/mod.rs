//! The results of a comparison, and their summaries.

mod chart;
mod markdown;

use serde::Serialize;
use statistics::{Ratio, compute_median};

use crate::allocators::{POOL, is_peer};
use crate::measure::Run;
use crate::workloads::Suite;

/// The measurements of one comparison.
#[derive(Serialize)]
pub struct Report {
    /// The allocators, in the order of each row's cells. The first is the baseline.
    pub allocators: Vec<&'static str>,
    /// How long each process measured.
    pub seconds: f64,
    /// The number of cores available to each process.
    pub cores: usize,
    /// One per workload.
    pub rows: Vec<Row>,
}

/// One workload under every allocator.
#[derive(Serialize)]
pub struct Row {
    /// The workload's name.
    pub workload: &'static str,
    /// The suite whose geometric mean includes it.
    pub suite: Suite,
    /// One per allocator.
    pub cells: Vec<Cell>,
}

/// One workload under one allocator.
#[derive(Serialize)]
pub struct Cell {
    /// The allocator's name.
    pub allocator: &'static str,
    /// One per round. The runs of a row with the same index are paired.
    pub runs: Vec<Run>,
}

/// Reads one quantity of a run.
type Metric = fn(&Run) -> Option<f64>;

const STEP_MS: Metric = |run| Some(run.step_ms);
const COLD_STEP_MS: Metric = |run| Some(run.cold_step_ms);
const FAULTS_PER_STEP: Metric = |run| run.faults_per_step;
const PEAK_RSS_MIB: Metric = |run| run.peak_rss_mib;

impl Cell {
    fn compute_median(&self, metric: Metric) -> Option<f64> {
        compute_median(self.runs.iter().map(metric))
    }

    /// Estimates this cell's `metric` as a multiple of that of `other`.
    fn compute_ratio(&self, other: &Self, metric: Metric) -> Option<Ratio> {
        let pairs = self.runs.iter().zip(&other.runs);
        Ratio::from_pairs(pairs.filter_map(|(run, other)| metric(run).zip(metric(other))))
    }
}

impl Row {
    /// Whether the pool's speed over each other allocator is known to within `margin`, a fraction.
    /// A large difference needs no more precision than a quarter of itself.
    pub fn is_precise(&self, margin: f64) -> bool {
        self.cells.iter().all(|cell| {
            self.compute_ratio(cell.allocator, POOL, STEP_MS)
                .is_some_and(|ratio| ratio.get_margin() <= margin.max(ratio.value.ln().abs() / 4.0))
        })
    }

    fn find_cell(&self, allocator: &str) -> Option<&Cell> {
        self.cells.iter().find(|cell| cell.allocator == allocator)
    }

    fn compute_ratio(&self, numerator: &str, denominator: &str, metric: Metric) -> Option<Ratio> {
        self.find_cell(numerator)?.compute_ratio(self.find_cell(denominator)?, metric)
    }

    fn find_fastest_peer(&self) -> Option<&Cell> {
        let sum_log_times = |cell: &Cell| cell.runs.iter().map(|run| run.step_ms.ln()).sum::<f64>();
        let peers = self.cells.iter().filter(|cell| is_peer(cell.allocator));
        peers.min_by(|a, b| sum_log_times(a).total_cmp(&sum_log_times(b)))
    }
}

/// The geometric mean over `rows` of one allocator's `metric` as a multiple of another's.
fn compute_mean_ratio(
    rows: &[&Row],
    numerator: &str,
    denominator: &str,
    metric: Metric,
) -> Option<Ratio> {
    let ratios = rows.iter().filter_map(|row| row.compute_ratio(numerator, denominator, metric));
    Ratio::from_geometric_mean(ratios)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pool's step takes 1 ms in each round.
    fn create_row(workload: &'static str, suite: Suite, system_times: &[f64]) -> Row {
        let create_cell = |allocator, times: &[f64]| Cell {
            allocator,
            runs: times.iter().map(|&step_ms| Run { step_ms, ..Run::default() }).collect(),
        };
        let pool_times = vec![1.0; system_times.len()];
        let cells = vec![create_cell("system", system_times), create_cell("pool", &pool_times)];
        Row { workload, suite, cells }
    }

    #[test]
    fn a_row_needs_more_rounds_while_its_interval_is_wide() {
        let is_precise = |times: &[f64]| create_row("a", Suite::Main, times).is_precise(0.05);
        assert!(!is_precise(&[1.0]) && !is_precise(&[0.97, 1.0, 1.03]));
        assert!(is_precise(&[0.97, 1.0, 1.03, 0.97, 1.0, 1.03]) && is_precise(&[3.88, 4.0, 4.12]));
    }

    #[test]
    fn summary_is_the_geometric_mean_of_the_main_suite_and_shows_ties() {
        let rows = vec![
            create_row("burn-a", Suite::Main, &[2.0, 2.0]),
            create_row("candle-b", Suite::Main, &[8.0, 8.0]),
            create_row("burn-c", Suite::Extra, &[1.0, 1.01]),
        ];
        let report = Report { allocators: vec!["system", "pool"], seconds: 1.0, cores: 1, rows };
        let text = report.to_markdown().replace(' ', "");
        assert!(text.contains("|main,2rows|4.00(4.00–4.00)|"), "{text}");
        assert!(text.contains("|burn,1rows|2.00("), "{text}");
        assert!(text.contains("|extra,1rows|tie(0.94–1.07)|"), "{text}");
    }
}
