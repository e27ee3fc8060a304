//! Runs ordinary programs on the pool and on the system allocator, and checks the pool's bounds.

#[cfg(target_os = "linux")]
mod child;
#[cfg(target_os = "linux")]
mod comparison;
#[cfg(target_os = "linux")]
mod generator;
#[cfg(target_os = "linux")]
mod programs;

pool_core::install!();

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    comparison::run()
}

#[cfg(not(target_os = "linux"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("this benchmark reads /proc, so it runs only on Linux")
}
