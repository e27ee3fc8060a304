use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::serving::Server;

const MINUTE_COUNT: usize = 15;
const CLIENT_COUNT: u64 = 6;
/// Far below the throughput of any machine that runs the model, so it only detects a stall.
const MIN_SERVED_PER_MINUTE: usize = 10;

/// The measurements of one minute.
#[derive(Clone, Copy, Debug, Default)]
struct MinuteStats {
    max_rss_mib: usize,
    max_mapping_count: usize,
    served_count: usize,
    rejected_count: usize,
}

/// Requires service in every minute, and at most 15% growth from the first third to the last.
fn check_minutes(minutes: &[MinuteStats]) -> Result<()> {
    for (index, minute) in minutes.iter().enumerate() {
        ensure!(
            minute.served_count >= MIN_SERVED_PER_MINUTE,
            "minute {index} served {} requests and rejected {}",
            minute.served_count,
            minute.rejected_count
        );
    }
    let check_growth = |metric: &str, get_value: fn(&MinuteStats) -> usize| {
        let maxima = Vec::from_iter(
            minutes.chunks(MINUTE_COUNT / 3).filter_map(|third| third.iter().map(get_value).max()),
        );
        ensure!(
            maxima[2] <= maxima[0] * 115 / 100,
            "{metric} grew from {} to {}",
            maxima[0],
            maxima[2]
        );
        Ok(())
    };
    check_growth("RSS in MiB", |minute| minute.max_rss_mib)?;
    check_growth("the mapping count", |minute| minute.max_mapping_count)
}

#[test]
fn check_fails_on_growth_and_on_a_minute_of_only_503_responses() {
    let healthy = MinuteStats {
        max_rss_mib: 400,
        max_mapping_count: 100,
        served_count: 500,
        rejected_count: 900,
    };
    let check_last_minute = |last| {
        let mut minutes = [healthy; MINUTE_COUNT];
        minutes[MINUTE_COUNT - 1] = last;
        check_minutes(&minutes).is_ok()
    };
    assert!(check_last_minute(healthy));
    assert!(!check_last_minute(MinuteStats { served_count: 0, ..healthy }));
    assert!(!check_last_minute(MinuteStats { max_rss_mib: 461, ..healthy }));
    assert!(!check_last_minute(MinuteStats { max_mapping_count: 116, ..healthy }));
}

/// Batches of varying size and length, each with the response of a server without the pool.
fn generate_cases() -> Vec<(Vec<String>, String)> {
    let mut rng = fastrand::Rng::with_seed(0);
    let words = ["page ", "fault ", "tensor ", "bread ", "kernel ", "the "];
    let unpooled = Server::start("off", &[]);
    Vec::from_iter((0..100).map(|_| {
        let (batch_size, max_word_count) =
            (1 + (rng.usize(..32) >> rng.u8(..4)), 2 + (rng.usize(..200) >> rng.u8(..3)));
        let mut generate_sentence =
            || (0..rng.usize(1..max_word_count)).map(|_| words[rng.usize(..6)]).collect::<String>();
        let sentences = Vec::from_iter((0..batch_size).map(|_| generate_sentence()));
        let (status, body) = unpooled.post_sentences(&sentences);
        assert_eq!(status, 200);
        (sentences, body)
    }))
}

/// The budget is too small for all clients at once, so some responses are 503.
#[test]
#[ignore = "downloads MiniLM, and takes 15 minutes"]
fn sustained_load_is_served_without_memory_growth() {
    let cases = &generate_cases();
    let server = &Server::start("budget=512M", &[]);
    let process = procfs::process::Process::new(server.process.id() as i32).unwrap();
    let (should_stop, [served_count, rejected_count]) =
        (&AtomicBool::new(false), &[0, 0].map(AtomicUsize::new));
    let measure_minute = |index| {
        let mut minute = MinuteStats::default();
        for _ in 0..60 {
            std::thread::sleep(Duration::from_secs(1));
            // A panic here would leave the clients running. If the server exits, they fail.
            let rss_kib = process.status().ok().and_then(|status| status.vmrss).unwrap_or(0);
            let mapping_count = process.maps().map_or(0, |maps| maps.len());
            minute.max_rss_mib = minute.max_rss_mib.max(rss_kib as usize >> 10);
            minute.max_mapping_count = minute.max_mapping_count.max(mapping_count);
        }
        minute.served_count = served_count.swap(0, Relaxed);
        minute.rejected_count = rejected_count.swap(0, Relaxed);
        println!("minute {index:2}: {minute:?}");
        minute
    };
    let minutes = std::thread::scope(|scope| {
        for mut rng in (0..CLIENT_COUNT).map(fastrand::Rng::with_seed) {
            scope.spawn(move || {
                while !should_stop.load(Relaxed) {
                    let (sentences, expected) = &cases[rng.usize(..cases.len())];
                    let (status, body) = server.post_sentences(sentences);
                    assert!(status == 503 || body == *expected, "{status}: {body:.200}");
                    (if status == 503 { rejected_count } else { served_count })
                        .fetch_add(1, Relaxed);
                }
            });
        }
        let minutes = Vec::from_iter((0..MINUTE_COUNT).map(measure_minute));
        should_stop.store(true, Relaxed);
        minutes
    });
    check_minutes(&minutes).unwrap();
}
