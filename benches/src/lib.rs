//! Workloads, allocators and reports for comparing the pool with its peers.

pub mod allocators;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod clock;
pub mod measure;
mod prefault;
pub mod report;
pub mod round;
pub mod workloads;
