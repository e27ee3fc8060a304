//! This process's resource usage, and the command that reruns it reproducibly.

use std::process::Command;

/// The cumulative page faults of all threads. `None` outside Linux.
pub fn read_page_faults() -> Option<u64> {
    cfg_select! {
        target_os = "linux" => {
            let stat = procfs::process::Process::myself().ok()?.stat().ok()?;
            Some(stat.minflt + stat.majflt)
        }
        _ => None,
    }
}

/// The page faults since `baseline`, an earlier result of [`read_page_faults`].
pub fn count_page_faults_since(baseline: Option<u64>) -> Option<u64> {
    Some(read_page_faults()? - baseline?)
}

/// The peak resident set size, in MiB. `None` outside Linux.
// Not `getrusage`: its peak survives `exec`, so under `cargo run` it would be cargo's.
pub fn read_peak_rss_mib() -> Option<f64> {
    Some(read_current_and_peak_rss_mib()?[1])
}

/// The current resident set size, in MiB. `None` outside Linux.
pub fn read_rss_mib() -> Option<f64> {
    Some(read_current_and_peak_rss_mib()?[0])
}

fn read_current_and_peak_rss_mib() -> Option<[f64; 2]> {
    cfg_select! {
        target_os = "linux" => {
            let status = procfs::process::Process::myself().ok()?.status().ok()?;
            Some([status.vmrss?, status.vmhwm?].map(|kib| kib as f64 / 1024.0))
        }
        _ => None,
    }
}

/// Builds a command that runs the current executable with explicit thread counts.
///
/// Without them candle queries the core count at each matmul, which dominates a small model's step.
pub fn build_rerun_command() -> std::io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    let core_count = std::thread::available_parallelism()?.to_string();
    for variable in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        if std::env::var_os(variable).is_none() {
            command.env(variable, &core_count);
        }
    }
    Ok(command)
}
