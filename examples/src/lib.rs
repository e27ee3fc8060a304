//! The data sets, models and measurement code shared by the example binaries and the benchmarks.

pub mod data;
#[cfg(feature = "candle")]
pub mod device;
#[cfg(feature = "candle")]
pub mod finetune;
#[cfg(feature = "infer")]
pub mod infer;
#[cfg(feature = "burn")]
pub mod learner;
pub mod models;
pub mod report;
#[cfg(feature = "serve")]
pub mod serve;
pub mod training;
pub mod usage;

/// Runs the snippets of the manual.
#[cfg(all(doctest, feature = "burn", feature = "cuda", feature = "ndarray"))]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/adopting.md")]
#[doc = include_str!("../../docs/constructors.md")]
#[doc = include_str!("../../docs/explicit-pool.md")]
#[doc = include_str!("../../docs/finding-a-leak.md")]
#[doc = include_str!("../../docs/gpus.md")]
#[doc = include_str!("../../docs/less-memory.md")]
#[doc = include_str!("../../docs/no-std.md")]
#[doc = include_str!("../../docs/servers.md")]
#[doc = include_str!("../../docs/settings.md")]
#[doc = include_str!("../../pool-burn/README.md")]
#[doc = include_str!("../../pool-candle/README.md")]
#[doc = include_str!("../../pool-core/README.md")]
#[doc = include_str!("../../pool-ndarray/README.md")]
struct Manual;
