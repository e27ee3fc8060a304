//! The pool is process-wide, so a test that reads its statistics runs in a child process.

use std::io::Write;
use std::process::{Command, Output};

const CHILD_VARIABLE: &str = "POOL_TEST_IS_ISOLATED";
const SKIP_PREFIX: &str = "SKIPPED ";

/// Runs `test` in a child process, with `TENSOR_POOL` set to `settings`, and asserts that it passes.
///
/// Returns the child's standard error, or `None` inside the child or if the test was skipped.
pub fn run_isolated(settings: &str, test: impl FnOnce()) -> Option<String> {
    let output = run_isolated_with(&[("TENSOR_POOL", settings)], test)?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "{}\n{stdout}{stderr}",
        output.status
    );
    Some(stderr)
}

/// As [`run_isolated`], with any environment `variables`, for a child that may fail.
pub fn run_isolated_with(variables: &[(&str, &str)], test: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        test();
        return None;
    }
    let mut arguments = get_runner();
    arguments.push(std::env::current_exe().unwrap().to_str().unwrap().into());
    let mut command = Command::new(&arguments[0]);
    command.args(&arguments[1..]).env(CHILD_VARIABLE, "1").envs(variables.iter().copied());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().find_map(|line| line.strip_prefix(SKIP_PREFIX)?.split_once(": ")) {
        Some((_, reason)) if output.status.success() => {
            report_skip(reason);
            None
        }
        _ => Some(output),
    }
}

/// Prints that the current test was skipped, from the parent or the child process.
pub fn report_skip(reason: &str) {
    let line = format!("{SKIP_PREFIX}{}: {reason}\n", std::thread::current().name().unwrap());
    // Unlike `eprintln!`, a direct write is not captured by the test harness.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Reports a skip and returns true if the tests run under qemu-user.
#[cfg(target_os = "linux")]
pub fn skip_if_emulated(reason: &str) -> bool {
    let is_emulated = get_runner().iter().any(|argument| argument.contains("qemu"));
    if is_emulated {
        report_skip(&format!("under qemu-user, {reason}"));
    }
    is_emulated
}

/// Returns the command that Cargo runs test binaries with on this architecture, if any.
fn get_runner() -> Vec<String> {
    let prefix = format!("CARGO_TARGET_{}_", std::env::consts::ARCH.to_uppercase());
    let runner =
        std::env::vars().find(|(name, _)| name.starts_with(&prefix) && name.ends_with("_RUNNER"));
    runner.unwrap_or_default().1.split_whitespace().map(String::from).collect()
}

/// Runs `test` in a forked child, and asserts that it returns true before a timeout.
#[cfg(target_os = "linux")]
pub fn run_in_fork(test: impl FnOnce() -> bool) {
    // SAFETY: the child uses only the pool and the C library, which both support `fork`, and exits
    // without returning to the test harness.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(90);
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
            libc::_exit(i32::from(!result.unwrap_or(false)));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

/// Calls `on_retry` until `is_done` returns true. The timeout only turns a hang into a failure.
#[cfg(target_os = "linux")]
pub fn wait_until(is_done: impl Fn() -> bool, mut on_retry: impl FnMut()) {
    let start = std::time::Instant::now();
    while !is_done() {
        assert!(start.elapsed().as_secs() < 60, "timed out at {}", pool_core::global::stats());
        on_retry();
    }
}
