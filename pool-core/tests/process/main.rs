//! The process-wide pool, installed as the global allocator.

#![cfg(feature = "std")]

#[cfg(feature = "call-stacks")]
mod call_stacks;
#[cfg(target_os = "linux")]
mod crash_reports;
#[cfg(target_os = "linux")]
mod hosts;
mod installed;
mod isolation;
mod page;
#[cfg(target_os = "linux")]
mod page_reuse;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod pressure;
#[cfg(target_os = "linux")]
mod release;
mod reports;
mod settings;
mod shared_pool;
mod stored_report;

#[cfg(target_os = "linux")]
use isolation::wait_until;

pool_core::install!();

const MIB: usize = 1 << 20;

/// Allocates and writes a block of `bytes`.
fn allocate_block(bytes: usize) -> Vec<u8> {
    std::hint::black_box(vec![1; bytes])
}

#[cfg(target_os = "linux")]
fn get_status_bytes(field: fn(procfs::process::Status) -> Option<u64>) -> usize {
    field(procfs::process::Process::myself().unwrap().status().unwrap()).unwrap() as usize * 1024
}
