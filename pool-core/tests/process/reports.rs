//! Steps, spans, the leak detector and reports.

use std::fs;

use pool_core::{DeviceStats, global, span, step};
use serde_json::Value;

use crate::isolation::run_isolated;
use crate::{MIB, allocate_block};

fn get_peak_rows() -> Vec<(String, usize)> {
    global::report().at_peak.into_iter().map(|row| (row.span, row.bytes)).collect()
}

#[test]
fn the_step_peak_is_independent_of_reset_peak() {
    run_isolated("", || {
        drop(allocate_block(9 * MIB));
        step();
        let kept = allocate_block(MIB);
        drop(allocate_block(2 * MIB));
        assert_eq!(global::stats().peak_busy_bytes, 9 * MIB);
        global::reset_peak();
        let second = step();
        assert_eq!(
            (second.number, second.peak_busy_bytes, second.kept_bytes),
            (2, 3 * MIB, MIB as i64)
        );
        drop(kept);
        assert_eq!((step().kept_bytes, global::stats().peak_busy_bytes), (-(MIB as i64), MIB));
    });
}

#[test]
fn the_peak_is_attributed_by_span_and_size() {
    run_isolated("", || {
        let _before = allocate_block(MIB / 2);
        assert!(global::report().notes[0].contains("TENSOR_POOL=watch"));
        global::configure("watch".parse().unwrap());
        assert!(global::report().notes[0].starts_with("No span was seen"));
        let outer = span("model");
        let mut grown = allocate_block(MIB);
        grown.reserve_exact(MIB);
        let inner = span("head");
        drop(allocate_block(3 * MIB));
        drop((outer, inner));
        let _after = allocate_block(MIB);
        assert_eq!(
            get_peak_rows(),
            [("model > head".into(), 3 * MIB), ("model".into(), 2 * MIB), (String::new(), MIB / 2)]
        );
        assert!(global::report().alive.iter().any(|row| row.span.is_empty() && row.bytes == MIB));
    });
}

#[test]
#[cfg(feature = "tracing")]
fn tracing_spans_of_one_name_get_numbers_while_they_are_open() {
    use tracing_subscriber::prelude::*;
    run_isolated("watch", || {
        tracing_subscriber::registry().with(pool_core::observe::TracingLayer).init();
        let layers = [(); 2].map(|()| tracing::trace_span!("layer"));
        for _ in 0..3 {
            let _request = tracing::info_span!("request").entered();
            drop([0, 1].map(|index| layers[index].in_scope(|| allocate_block((2 - index) * MIB))));
        }
        assert_eq!(
            get_peak_rows()[..2],
            [("request > layer#0".into(), 2 * MIB), ("request > layer#1".into(), MIB)]
        );
    });
}

#[test]
fn a_leak_is_reported_once_with_its_rate_and_span() {
    let stderr = run_isolated("watch", || {
        let mut kept = Vec::new();
        let _constant_block = (span("logging\n"), allocate_block(2 * MIB)).1;
        for _ in 0..300 {
            let _span = span("logging\n");
            kept.push(allocate_block(64 << 10));
            drop(allocate_block(MIB));
            step();
        }
    });
    if let Some(stderr) = stderr {
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(
            stderr.contains("by 64.0 KiB a step") && stderr.contains("x 64.0 KiB in logging\\n"),
            "{stderr}"
        );
    }
}

#[test]
fn a_fast_leak_that_is_spread_over_many_spans_is_found_at_step_7() {
    run_isolated("watch", || {
        let mut kept = Vec::new();
        for number in 1..=7 {
            kept.extend((0..40).map(|layer| (span(layer.to_string()), allocate_block(MIB / 8)).1));
            step();
            let rate_bytes = global::report().growth.map(|growth| growth.rate_bytes as usize);
            assert_eq!(rate_bytes, (number == 7).then_some(5 * MIB), "step {number}");
        }
    });
}

#[test]
#[cfg(target_os = "linux")]
fn without_steps_a_leak_is_found_over_time() {
    run_isolated("watch", || {
        let log_file = tempfile::NamedTempFile::new().unwrap();
        // SAFETY: both descriptors are open, and standard error stays open.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&log_file), libc::STDERR_FILENO) };
        let mut kept = Vec::new();
        let mut run_workload = || {
            kept.push(allocate_block(32 << 10));
            drop(allocate_block(MIB));
            std::thread::sleep(std::time::Duration::from_millis(50));
        };
        crate::wait_until(
            || global::report().growth.is_some(),
            || (0..20).for_each(|_| run_workload()),
        );
        let growth = global::report().growth.unwrap();
        assert_eq!((growth.unit, *growth.piling_up[0].sizes.end()), ("second", 32 << 10));
        // Another thread prints the warning, possibly after the report has listed the leak.
        let read_warning = || fs::read_to_string(log_file.path()).unwrap();
        crate::wait_until(|| read_warning().ends_with('\n'), &mut run_workload);
        assert!(read_warning().contains("x 32.0 KiB"), "{}", read_warning());
        assert_eq!(
            read_warning().contains("at process::allocate_block"),
            cfg!(feature = "call-stacks")
        );
    });
}

#[test]
fn a_vector_that_keeps_doubling_is_reported() {
    run_isolated("watch", || {
        let mut log = Vec::new();
        for _ in 0..300 {
            log.extend_from_slice(&allocate_block(64 << 10));
            step();
        }
        let rows = global::report().growth.unwrap().piling_up;
        assert_eq!((rows.len(), rows[0].blocks, *rows[0].sizes.end()), (1, 1, 32 * MIB));
    });
}

#[test]
fn the_summary_distinguishes_sizes_that_round_alike() {
    run_isolated("watch", || {
        drop([20_000, 20_001].map(allocate_block));
        assert!(global::report().to_string().contains("1 x 20001 B, 1 x 20000 B"));
    });
}

#[test]
fn totals_stay_exact_and_the_page_under_2_mb_past_every_limit() {
    run_isolated("watch", || {
        let mut live = Vec::new();
        for index in 0..30_000 {
            let _spans = [index % 70, index % 71, 0]
                .map(|name| span(format!("{name}{}", "<\u{1}".repeat(80))));
            live.push(std::hint::black_box(Vec::<u8>::with_capacity(16_384 + index % 9000)));
            live.truncate(2000);
            step();
        }
        let report = global::report();
        assert_eq!(
            report.at_peak.iter().map(|row| row.bytes).sum::<usize>(),
            report.stats.peak_busy_bytes
        );
        assert_eq!(
            report.sizes.iter().map(|row| row.bytes).sum::<u64>(),
            report.stats.allocated_bytes
        );
        assert!(report.to_html().len() < 2_000_000);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_million_steps_take_no_more_memory_than_a_few() {
    run_isolated("watch", || {
        let measure_rss_after = |steps| {
            for _ in 0..steps {
                drop((span("layer"), Vec::<u8>::with_capacity(64 << 10)));
                step();
            }
            crate::get_status_bytes(|status| status.rssanon)
        };
        let (early, late) = (measure_rss_after(10_000), measure_rss_after(990_000));
        assert!(late < early + MIB / 2, "{early} and then {late}");
        assert_eq!(global::report().steps, 1_000_000);
    });
}

#[test]
fn the_summary_is_printed_at_exit() {
    if let Some(stderr) =
        run_isolated("report", || (0..3).for_each(|_| drop(allocate_block(2 * MIB))))
    {
        for expected in
            ["blocks of 16.0 KiB or more", "peak busy   2.0 MiB", "commonest   3 x 2.0 MiB"]
        {
            assert!(stderr.contains(expected), "{stderr}");
        }
    }
}

#[test]
fn json_is_written_at_exit_under_the_process_id() {
    const NAME: &str = "\"quoted\" \\ </script>\n";
    let directory = tempfile::tempdir().unwrap();
    let run_workload = || {
        let _span = span(NAME);
        global::register_device("gpu", || {
            Some(DeviceStats { busy_bytes: 7, peak_busy_bytes: None, free_bytes: 1 })
        });
        drop(allocate_block(2 * MIB));
    };
    if run_isolated(
        &format!("report={}/run-{{pid}}.json", directory.path().display()),
        run_workload,
    )
    .is_some()
    {
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        assert!(path.file_stem().unwrap().to_str().unwrap()[4..].parse::<u32>().is_ok());
        let json: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        assert!(
            json["format_version"] == 1
                && json["peak_busy_bytes"] == 2 * MIB
                && json["at_peak"][0]["span"] == NAME
        );
        assert!(
            json["devices"][0]["busy_bytes"] == 7
                && json["devices"][0]["peak_busy_bytes"].is_null()
        );
    }
}

#[test]
fn a_path_that_cannot_be_written_prints_a_warning_and_keeps_the_exit_status() {
    if let Some(stderr) =
        run_isolated("report=no-such-directory/run.html", || drop(allocate_block(MIB)))
    {
        assert!(
            stderr.contains("cannot write the report to") && stderr.contains("run.html"),
            "{stderr}"
        );
    }
}

#[test]
#[cfg(feature = "metrics")]
fn a_step_publishes_the_host_and_each_device() {
    run_isolated("", || {
        let prometheus =
            metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
        global::register_device("a\"b", || {
            Some(DeviceStats { busy_bytes: 7, peak_busy_bytes: None, free_bytes: 1 })
        });
        let _live_block = allocate_block(MIB);
        let busy = step().busy_bytes;
        let text = prometheus.render();
        assert!(
            text.contains(&format!("tensor_pool_busy_bytes{{device=\"host\"}} {busy}\n")),
            "{text}"
        );
        assert!(text.contains("tensor_pool_busy_bytes{device=\"a\\\"b\"} 7\n"), "{text}");
    });
}
