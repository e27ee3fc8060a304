//! The element types of buffers.

// These dependencies only enable their `Pod` implementations.
#[cfg(feature = "half")]
use half as _;
#[cfg(feature = "num-complex")]
use num_complex as _;

/// A type that pooled buffers hold. Every bit pattern is valid, so one type may reuse another's buffer.
///
/// It covers the integers, the floats and every other [`bytemuck::Pod`]: `f16` and `bf16` with the
/// `half` feature, and `Complex` with the `num-complex` feature.
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}
