//! The element types of burn's tensors.

use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Float, Int, bf16, f16};
use pool_core::source::TensorElement;

/// An element type of burn's CPU backend: a float, an integer or `bool`.
pub trait Storable: burn::tensor::Element + TensorElement + sealed::Sealed {
    /// The kind of tensor that holds it.
    type Kind: Basic;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! impl_storable {
    ($($kind:ty: $($element:ty),*;)*) => {$($(
        impl sealed::Sealed for $element {}

        impl Storable for $element {
            type Kind = $kind;
        }
    )*)*};
}

impl_storable! {
    Float: f64, f32, f16, bf16;
    Int: i64, i32, i16, i8, u64, u32, u16, u8;
    Bool: bool;
}
