//! The `compare` program, on workloads small enough for a debug build. No test asserts on a duration.

use std::fs;
use std::process::{Command, Output};

fn run_compare(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_compare")).args(args).output().unwrap()
}

#[test]
fn filtered_run_writes_markdown_json_and_a_chart() {
    let directory = tempfile::tempdir().unwrap();
    let output = run_compare(&[
        "tiny",
        "--runs",
        "2",
        "--max-runs",
        "3",
        "--margin",
        "0",
        "--seconds",
        "0",
        "--out",
        directory.path().to_str().unwrap(),
    ]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let read_output = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    for text in ["compare.md", "compare.json"].map(read_output) {
        assert!(
            text.contains("candle-tiny-mlp")
                && text.contains("burn-tiny-mlp")
                && !text.contains("cnn")
        );
    }
    #[cfg(target_os = "linux")]
    assert!(
        ["2 workloads", "system", "pool"].iter().all(|x| read_output("compare.svg").contains(x))
    );
    let json: serde_json::Value = serde_json::from_str(&read_output("compare.json")).unwrap();
    let baseline = &json["rows"][1]["cells"][0];
    assert_eq!(baseline["allocator"], "system");
    assert!((2..=3).contains(&baseline["runs"].as_array().unwrap().len()));
}

#[test]
fn filter_without_a_match_is_an_error() {
    let output = run_compare(&["tiny", "resnet99"]);
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("`resnet99`"));
}
