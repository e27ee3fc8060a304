//! The example programs, run as subprocesses.

#[cfg(all(feature = "burn", feature = "ndarray", feature = "serve", feature = "pool"))]
mod flags;
mod idx;
#[cfg(all(feature = "infer", feature = "pool"))]
mod inference;
#[cfg(all(feature = "serve", feature = "pool"))]
mod serving;
#[cfg(all(feature = "serve", feature = "pool", target_os = "linux"))]
mod soak;
#[cfg(feature = "pool")]
mod trainers;

/// Standard output if the program succeeded, or else standard error.
#[cfg(feature = "pool")]
fn run_program(program: &str, args: &[&str]) -> Result<String, String> {
    run_program_with_settings("", program, args).map(|(stdout, _)| stdout)
}

/// As [`run_program`] with `TENSOR_POOL` set to `settings`, with standard error on success too.
#[cfg(feature = "pool")]
fn run_program_with_settings(
    settings: &str,
    program: &str,
    args: &[&str],
) -> Result<(String, String), String> {
    let output = std::process::Command::new(program)
        .args(args)
        .env("TENSOR_POOL", settings)
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok((stdout, stderr)) } else { Err(stderr) }
}
