//! What the CPU kernels share: access to tensor storage, scalar functions, row loops and matrix
//! products.
//!
//! A kernel is generic over [`Real`]. `f16` and `bf16` are converted to `f32` as they are read, and
//! rounded once as they are written.

mod matrix;
mod operand;
pub(crate) mod parallel;
mod real;
mod rows;

pub(crate) use matrix::{Matrix, Product};
pub(crate) use operand::{Operand, get_storage_address, read_operands, write_in_place};
pub(crate) use real::{Real, compute_max, compute_sum, exponentiate, map_pairs, reduce_sum};
pub(crate) use rows::{Block, Dense, RowMap, narrow_storage};

use candle_core::{DType, Tensor};

/// Whether the CPU kernels support the device and the dtype of `tensor`.
pub(crate) fn has_cpu_kernel(tensor: &Tensor) -> bool {
    tensor.device().is_cpu()
        && matches!(tensor.dtype(), DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// The dtype that arithmetic on `dtype` is done in.
pub(crate) fn get_compute_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Runs `function` compiled for the processor's widest instruction set. Only inlined code is
/// affected, so `function` and its callees must be `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorize<R>(function: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(function)
}
