//! The report as Markdown tables.

use examples::report::{create_markdown_table, format_number};
use statistics::Ratio;

use super::{
    COLD_STEP_MS, FAULTS_PER_STEP, Metric, PEAK_RSS_MIB, Report, Row, STEP_MS, compute_mean_ratio,
};
use crate::allocators::{POOL, SYSTEM};
use crate::workloads::{CODE_CHANGE_SEPARATOR, Suite};

/// The title of each mean, with the suite and the name prefix of its rows.
const GROUPS: [(&str, Suite, &str); 6] = [
    ("main", Suite::Main, ""),
    ("ndarray", Suite::Main, "ndarray-"),
    ("candle", Suite::Main, "candle-"),
    ("burn", Suite::Main, "burn-"),
    ("extra", Suite::Extra, ""),
    ("held out", Suite::HeldOut, ""),
];

impl Report {
    /// All measurements as Markdown tables.
    pub fn to_markdown(&self) -> String {
        let method = format!(
            "Each process measured for at least {} s, on {} cores. A ratio is the geometric mean of \
             paired rounds, with its 95% interval; it is a tie if that contains 1. Other cells are medians.\n",
            self.seconds, self.cores,
        );
        let format_whole = |value| format_number(value, 0);
        let sections = [
            ("The pool's speed over each allocator, geometric means", self.tabulate_means(STEP_MS)),
            ("The same in the first pass", self.tabulate_means(COLD_STEP_MS)),
            ("Each allocator's peak RSS over the pool's", self.tabulate_means(PEAK_RSS_MIB)),
            ("The pool on each workload", self.tabulate_workloads()),
            ("With a code change, over the unchanged program", self.tabulate_code_changes()),
            ("The pool's speed over each allocator", self.tabulate_speedups()),
            ("Step time once warm, ms", self.tabulate_medians(STEP_MS, format_time)),
            ("Step time in the first pass, ms", self.tabulate_medians(COLD_STEP_MS, format_time)),
            (
                "Page faults per step once warm",
                self.tabulate_medians(FAULTS_PER_STEP, format_whole),
            ),
            ("Peak RSS, MiB", self.tabulate_medians(PEAK_RSS_MIB, format_whole)),
        ];
        sections
            .iter()
            .fold(method, |text, (title, table)| format!("{text}\n## {title}\n\n{table}\n"))
    }

    fn iter_other_allocators(&self) -> impl Iterator<Item = &'static str> {
        self.allocators.iter().copied().filter(|&name| name != POOL)
    }

    fn tabulate_rows(
        &self,
        header: impl IntoIterator<Item = &'static str>,
        format_cells: impl Fn(&Row) -> Option<Vec<String>>,
    ) -> String {
        let format_row = |row: &Row| Some([vec![row.workload.into()], format_cells(row)?].concat());
        let mut table = create_markdown_table(["Workload"].into_iter().chain(header));
        table.add_rows(self.rows.iter().filter_map(format_row)).to_string()
    }

    fn tabulate_medians(&self, metric: Metric, format: fn(Option<f64>) -> String) -> String {
        self.tabulate_rows(self.allocators.clone(), |row| {
            Some(row.cells.iter().map(|cell| format(cell.compute_median(metric))).collect())
        })
    }

    fn tabulate_speedups(&self) -> String {
        self.tabulate_rows(self.iter_other_allocators(), |row| {
            let format_speedup = |other| format_ratio(row.compute_ratio(other, POOL, STEP_MS));
            Some(self.iter_other_allocators().map(format_speedup).collect())
        })
    }

    fn tabulate_means(&self, metric: Metric) -> String {
        let mut table =
            create_markdown_table(["Workloads"].into_iter().chain(self.iter_other_allocators()));
        for (title, suite, prefix) in GROUPS {
            let is_member = |row: &&Row| row.suite == suite && row.workload.starts_with(prefix);
            let rows = Vec::from_iter(self.rows.iter().filter(is_member));
            let format_mean = |other| format_ratio(compute_mean_ratio(&rows, other, POOL, metric));
            if !rows.is_empty() {
                let means = self.iter_other_allocators().map(format_mean);
                table.add_row([format!("{title}, {} rows", rows.len())].into_iter().chain(means));
            }
        }
        table.to_string()
    }

    fn tabulate_workloads(&self) -> String {
        let header = [
            "Rounds",
            "System, ms",
            "Speed over it",
            "In the first pass",
            "Over the best peer",
            "Faults: system / pool",
            "Peak MiB: system / pool",
        ];
        self.tabulate_rows(header, |row| {
            let (system, pool) = (row.find_cell(SYSTEM)?, row.find_cell(POOL)?);
            let peer = row.find_fastest_peer()?;
            let format_both = |metric| {
                [system, pool].map(|cell| format_number(cell.compute_median(metric), 0)).join(" / ")
            };
            Some(vec![
                pool.runs.len().to_string(),
                format_time(system.compute_median(STEP_MS)),
                format_ratio(system.compute_ratio(pool, STEP_MS)),
                format_ratio(system.compute_ratio(pool, COLD_STEP_MS)),
                format!("{} {}", format_ratio(peer.compute_ratio(pool, STEP_MS)), peer.allocator),
                format_both(FAULTS_PER_STEP),
                format_both(PEAK_RSS_MIB),
            ])
        })
    }

    /// The two rows did not take turns, so these intervals are wider.
    fn tabulate_code_changes(&self) -> String {
        let header = ["Speed over the pool", "Over the best peer", "Peak RSS over the system's"];
        self.tabulate_rows(header, |row| {
            let (name, _) = row.workload.split_once(CODE_CHANGE_SEPARATOR)?;
            let unchanged = self.rows.iter().find(|other| other.workload == name)?;
            let changed = row.find_cell(POOL)?;
            let ratios = [
                unchanged.find_cell(POOL)?.compute_ratio(changed, STEP_MS),
                unchanged.find_fastest_peer()?.compute_ratio(changed, STEP_MS),
                changed.compute_ratio(unchanged.find_cell(SYSTEM)?, PEAK_RSS_MIB),
            ];
            Some(ratios.map(format_ratio).into())
        })
    }
}

fn format_ratio(ratio: Option<Ratio>) -> String {
    ratio.map_or("n/a".into(), |ratio| ratio.to_string())
}

/// Formats milliseconds with at least three significant digits.
fn format_time(time: Option<f64>) -> String {
    format_number(time, (2.0 - time.unwrap_or(1.0).log10().floor()).clamp(0.0, 6.0) as usize)
}
