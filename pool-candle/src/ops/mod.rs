//! Operations that are one graph node each, with a fused backward pass.
//!
//! Where candle-nn has the function, this one has its name and signature. candle-nn's fused
//! versions have no backward pass, and its differentiable ones retain up to a dozen temporaries.
//!
//! On the CPU the kernels take `f16`, `bf16`, `f32` and `f64` in any layout, and compute the half
//! types in `f32`. Elsewhere the same result is composed from candle's differentiable operations.
//!
//! ```
//! use candle_core::{Device, Var};
//! use pool_candle::ops;
//!
//! let input = Var::randn(0_f32, 1.0, (1, 4, 16, 8), &Device::Cpu)?;
//! let attended = ops::sdpa(&input, &input, &input, None, true, 8_f32.powf(-0.5), 1.0)?;
//! let gradients = ops::gelu(&attended)?.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&input).unwrap().dims(), [1, 4, 16, 8]);
//! # Ok::<(), candle_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod activation;
mod attention;
mod dropout;
pub(crate) mod linear;
pub(crate) mod norm;
pub(crate) mod operation;
mod rope;
mod softmax;

pub use activation::{gelu, gelu_erf, silu, swiglu, swiglu_split};
pub use attention::sdpa;
pub use dropout::dropout;
pub use norm::{layer_norm, rms_norm};
#[doc(hidden)]
pub use operation::force_composed;
pub use rope::rope;
pub use softmax::softmax_last_dim;

pub use crate::random::set_dropout_seed;
