//! The bound on peak memory, for a few quick programs. CPU time is checked only in the benchmark.

#![cfg(target_os = "linux")]

use std::process::{Command, Output};

fn run_footprint(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_footprint"));
    command
        .args(["--delay", "0", "--max-timings", "0"])
        .args(arguments.split(' '))
        .output()
        .unwrap()
}

fn assert_within_bounds(programs: &str) {
    let output = run_footprint(programs);
    let table = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{table}{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(table.lines().count(), 2 + programs.split(' ').count());
}

#[test]
fn sparse_programs_need_no_more_memory_than_on_the_system_allocator() {
    assert_within_bounds(
        "capacity-4m capacity-64k hash-maps zeros-512k kv-cache push-to-zeros address-limit",
    );
}

#[test]
fn generated_programs_need_no_more_memory_than_on_the_system_allocator() {
    assert_within_bounds("1003 1008 1018 1028 1041 1048 1102");
}

#[test]
fn an_unknown_program_is_rejected_with_the_valid_names() {
    let output = run_footprint("kv_cache");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains("`kv_cache`") && stderr.contains("kv-cache,")
    );
}
