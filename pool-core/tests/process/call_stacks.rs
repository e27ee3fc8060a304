//! Call stacks in reports.

use std::hint::black_box;
use std::io::Read;

use pool_core::observe::Report;
use pool_core::{global, step};

use crate::MIB;
use crate::isolation::run_isolated;

#[inline(never)]
pub fn run_attention() -> Vec<u8> {
    black_box(vec![1; 3 * MIB])
}

#[inline(never)]
pub fn run_feed_forward() -> Vec<u8> {
    black_box(vec![1; MIB])
}

#[inline(never)]
pub fn run_model() {
    drop([run_attention(), run_feed_forward(), run_feed_forward()]);
}

/// Returns each call site's function, without its module, and its bytes at the peak.
fn get_peak_sites(report: &Report) -> Vec<(&str, usize)> {
    let sites = report.call_sites.iter().filter(|site| site.counts.peak_bytes > 0);
    let sites = sites.map(|site| (&site.caller.as_ref().unwrap().function, site.counts.peak_bytes));
    sites.map(|(function, bytes)| (function.rsplit("::").next().unwrap(), bytes)).collect()
}

#[test]
fn the_peak_is_attributed_to_functions_and_symbol_tables_are_excluded() {
    run_isolated("watch", || {
        run_model();
        let expected = [("run_attention", 3 * MIB), ("run_feed_forward", 2 * MIB)];
        for _ in 0..2 {
            let report = global::report();
            assert_eq!(get_peak_sites(&report), expected);
            let frames = report.stacks[0].frames.iter().map(|&index| &report.frames[index]);
            let names: Vec<_> = frames.rev().map(|frame| &frame.function).collect();
            assert!(
                names[0].ends_with("run_attention") && names[1].ends_with("run_model"),
                "{names:?}"
            );
            assert!(
                report
                    .to_string()
                    .contains("peak sites  3.0 MiB: process::call_stacks::run_attention")
            );
        }
        assert_eq!(global::stats().busy_bytes, 0);
    });
}

#[test]
fn a_report_can_be_built_with_no_headroom() {
    run_isolated("watch", || {
        let _block = run_attention();
        global::configure("budget=3100K".parse().unwrap());
        assert_eq!(get_peak_sites(&global::report()), [("run_attention", 3 * MIB)]);
    });
}

#[test]
fn each_leaking_call_site_is_reported_until_it_stops_growing() {
    let stderr = run_isolated("watch", || {
        let (mut cache, mut leaked) = (Vec::new(), Vec::new());
        for number in 1..=100 {
            cache.extend((number <= 20).then(run_attention));
            leaked.extend((number > 60).then(run_feed_forward));
            step();
            let Some(expected) = [(9, "run_attention"), (60, ""), (100, "run_feed_forward")]
                .into_iter()
                .find(|row| row.0 == number)
            else {
                continue;
            };
            let rows = global::report().growth.map(|growth| growth.piling_up).unwrap_or_default();
            assert_eq!(rows.len(), usize::from(!expected.1.is_empty()), "step {number}: {rows:?}");
            assert!(rows.iter().all(|row| row.call_site.contains(expected.1)), "{rows:?}");
        }
    });
    if let Some(stderr) = stderr {
        let lines: Vec<_> = stderr.lines().collect();
        assert!(
            matches!(lines[..], [first, second] if first.contains("x 3.0 MiB at process::call_stacks::run_attention") && second.contains("x 1.0 MiB at process::call_stacks::run_feed_forward")),
            "{stderr}"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn memory_is_bounded_and_totals_are_exact_over_100_000_stacks() {
    /// Allocates from a stack that encodes the low `bit_count` bits of `bits`.
    #[inline(never)]
    fn allocate_from_path<const BIT: u8>(bits: u32, bit_count: u32) {
        match (bit_count, bits & 1) {
            (0, _) => drop(black_box(Vec::<u8>::with_capacity(16 << 10))),
            (_, 0) => allocate_from_path::<0>(bits >> 1, bit_count - 1),
            _ => allocate_from_path::<1>(bits >> 1, bit_count - 1),
        }
        black_box(BIT);
    }

    run_isolated("watch", || {
        let [early_rss, late_rss] = [0..20_000, 20_000..100_000].map(|range| {
            range.for_each(|bits| allocate_from_path::<0>(bits, 17));
            crate::get_status_bytes(|status| status.rssanon)
        });
        assert!(
            late_rss < early_rss + MIB && late_rss < 24 * MIB,
            "{early_rss} and then {late_rss}"
        );
        let report = global::report();
        let allocated_bytes: u64 =
            report.stacks.iter().map(|stack| stack.counts.allocated_bytes).sum();
        assert_eq!(allocated_bytes, report.stats.allocated_bytes);
        assert!(report.to_html().len() < 2_000_000);
    });
}

#[test]
fn stacks_are_captured_during_a_panic_and_at_thread_exit() {
    struct AllocatingGuard;

    impl Drop for AllocatingGuard {
        fn drop(&mut self) {
            std::mem::forget(run_feed_forward());
        }
    }

    thread_local!(static GUARD: AllocatingGuard = const { AllocatingGuard });
    run_isolated("watch", || {
        let thread = std::thread::spawn(|| {
            let _guard = GUARD.with(|_| AllocatingGuard);
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(thread.join().is_err());
        assert_eq!(get_peak_sites(&global::report()), [("run_feed_forward", 2 * MIB)]);
    });
}

#[test]
fn stacks_are_captured_while_a_panic_prints_its_backtrace_and_symbols_load() {
    let variables = [("TENSOR_POOL", "watch"), ("RUST_BACKTRACE", "1")];
    let output = crate::isolation::run_isolated_with(&variables, || {
        let print_backtrace = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            std::mem::forget(run_attention());
            print_backtrace(info);
        }));
        run_model();
        let thread = std::thread::spawn(|| panic!("expected panic"));
        global::report();
        assert!(thread.join().is_err());
        let sites = global::report().call_sites;
        let site = sites.iter().find(|site| site.counts.live_bytes == 3 * MIB).unwrap();
        assert!(site.caller.as_ref().unwrap().function.ends_with("run_attention"));
    });
    if let Some(output) = output {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && stderr.contains("stack backtrace"), "{stderr}");
    }
}

#[test]
fn a_pprof_profile_is_written_at_exit() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("heap.pb.gz");
    if run_isolated(&format!("report={}", path.display()), run_model).is_none() {
        return;
    }
    let mut profile = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(&path).unwrap())
        .read_to_end(&mut profile)
        .unwrap();
    assert!(String::from_utf8_lossy(&profile).contains("run_attention"));

    let Ok(output) = std::process::Command::new("go")
        .env("CGO_ENABLED", "0")
        .args(["tool", "pprof", "-top", "-unit=MB"])
        .arg(&path)
        .output()
    else {
        return crate::isolation::report_skip("there is no Go on PATH to parse the profile");
    };
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    for (size, function) in [("3MB", "run_attention"), ("2MB", "run_feed_forward")] {
        assert!(
            text.lines()
                .any(|line| line.trim_start().starts_with(size) && line.ends_with(function)),
            "{text}"
        );
    }
}
