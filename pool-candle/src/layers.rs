//! Wrappers that run candle-nn's layers through the fused operations.

#![forbid(unsafe_code)]

use candle_core::{DType, Module, Result, Tensor};

use crate::ops::linear::apply_linear;
use crate::ops::norm::Norm;

macro_rules! define_layer {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);

        impl From<candle_nn::$name> for $name {
            fn from(layer: candle_nn::$name) -> Self {
                Self(layer)
            }
        }

        impl std::ops::Deref for $name {
            type Target = candle_nn::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    };
}

define_layer! {
    /// [`candle_nn::Linear`] as one graph node.
    ///
    /// It retains no product before the bias, transposes no gradient, and computes no gradient for
    /// a frozen weight or a constant input.
    ///
    /// ```
    /// # let vars = candle_nn::VarMap::new();
    /// # let weights = candle_nn::VarBuilder::from_varmap(&vars, candle_core::DType::F32, &candle_core::Device::Cpu);
    /// let layer = pool_candle::Linear::from(candle_nn::linear(784, 512, weights)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Linear
}

define_layer! {
    /// [`candle_nn::LayerNorm`] as one graph node. Unlike candle's fused path, it is differentiable.
    ///
    /// ```
    /// # let vars = candle_nn::VarMap::new();
    /// # let weights = candle_nn::VarBuilder::from_varmap(&vars, candle_core::DType::F32, &candle_core::Device::Cpu);
    /// let layer = pool_candle::LayerNorm::from(candle_nn::layer_norm(512, 1e-5, weights)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    LayerNorm
}

define_layer! {
    /// [`candle_nn::RmsNorm`] as one graph node. Unlike candle's fused path, it is differentiable.
    ///
    /// ```
    /// # let vars = candle_nn::VarMap::new();
    /// # let weights = candle_nn::VarBuilder::from_varmap(&vars, candle_core::DType::F32, &candle_core::Device::Cpu);
    /// let layer = pool_candle::RmsNorm::from(candle_nn::rms_norm(512, 1e-5, weights)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    RmsNorm
}

impl Module for Linear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight();
        // candle's layer also accepts batched weights and any bias that broadcasts.
        let is_broadcast = weight.rank() > 2
            || self.bias().is_some_and(|bias| {
                bias.rank() != 1 || bias.dims() == [1] && weight.dims().first() != Some(&1)
            });
        // For a single row, converting the weight to `f32` costs more than candle's `f16` product.
        let is_f16_decoding = input.dtype() == DType::F16
            && !(input.track_op() || weight.track_op())
            && matches!(input.dims(), [1, _] | [1, 1, _])
            && weight.is_contiguous()
            && input.is_contiguous();
        if is_broadcast || is_f16_decoding {
            self.0.forward(input)
        } else {
            apply_linear(input, self)
        }
    }
}

impl Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let norm = Norm { eps: self.eps(), removes_mean: self.remove_mean() };
        norm.apply(input, self.weight(), self.bias())
    }
}

impl Module for RmsNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Norm { eps: self.eps(), removes_mean: false }.apply(input, self.weight(), None)
    }
}
