//! Runs one program in this process, and prints its measurements as two lines of JSON.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

/// The first line, printed when the program has finished.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Usage {
    pub peak_mib: f64,
    pub cpu_millis: f64,
    pub fault_count: u64,
}

/// The second line, printed after the delay.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Residue {
    pub rss_mib: f64,
    pub mapping_count: usize,
    pub longest_wait_millis: f64,
}

static LONGEST_WAIT_NANOS: AtomicU64 = AtomicU64::new(0);

/// Allocates without writing, and records the time that it takes.
pub fn allocate_timed(capacity: usize) -> Vec<u8> {
    let start = Instant::now();
    let vector = black_box(Vec::with_capacity(capacity));
    LONGEST_WAIT_NANOS.fetch_max(start.elapsed().as_nanos() as u64, Relaxed);
    vector
}

/// Runs `program`, and then waits for `delay`, with a 64 KiB request at each `traffic_interval`.
pub fn measure(
    program: impl FnOnce(),
    delay: Duration,
    traffic_interval: Option<Duration>,
) -> Result<()> {
    program();
    // SAFETY: zeros are a valid `rusage`, and the pointer is to one.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let to_millis = |time: libc::timeval| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3;
    let to_mib = |kib: Option<u64>| kib.unwrap_or_default() as f64 / 1024.0;
    let process = Process::myself()?;
    let usage = Usage {
        peak_mib: to_mib(process.status()?.vmhwm),
        cpu_millis: to_millis(usage.ru_utime) + to_millis(usage.ru_stime),
        fault_count: usage.ru_minflt as u64,
    };
    let mapping_count = process.maps()?.len();
    println!("{}", serde_json::to_string(&usage)?);

    let start = Instant::now();
    while let Some(remaining) = delay.checked_sub(start.elapsed()) {
        std::thread::sleep(traffic_interval.map_or(remaining, |interval| interval.min(remaining)));
        if traffic_interval.is_some() {
            black_box(allocate_timed(64 << 10)).resize(64 << 10, 1);
        }
    }
    let residue = Residue {
        rss_mib: to_mib(process.status()?.vmrss),
        mapping_count,
        longest_wait_millis: LONGEST_WAIT_NANOS.load(Relaxed) as f64 / 1e6,
    };
    println!("{}", serde_json::to_string(&residue)?);
    Ok(())
}
