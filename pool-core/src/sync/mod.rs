//! The crate's locks, and the assignment of threads to shards.

mod lock;
mod reentrancy;
mod thread_shard;

pub(crate) use lock::{Guard, Lock};
pub(crate) use reentrancy::{TrackedGuard, TrackedLock};
pub(crate) use thread_shard::{SHARD_COUNT, get_thread_shard};
