//! AdamW's update in one pass with no temporaries: the kernel behind the adapters' optimizers.

#![forbid(unsafe_code)]

use core::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use crate::{Element, parallel};

/// The element count of one task. A smaller parameter is updated on the calling thread.
const CHUNK_LEN: usize = 1 << 16;

/// The hyperparameters of one update.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first moment.
    pub beta1: f64,
    /// The decay of the second moment.
    pub beta2: f64,
    /// Added to the square root of the second moment.
    pub eps: f64,
    /// The weight decay, which is decoupled from the gradient.
    pub weight_decay: f64,
    /// The step number, from 1, for the bias correction.
    pub time: usize,
}

/// A type that parameters are stored in.
pub trait Float: Element {
    /// The type that the arithmetic and the moments are in: `f32`, or `f64` for `f64`.
    type Wide: Wide;
    /// Converts to the arithmetic type, exactly.
    fn widen(self) -> Self::Wide;
    /// Rounds to the nearest value.
    fn narrow(wide: Self::Wide) -> Self;
}

/// `f32` or `f64`.
pub trait Wide:
    Element + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// Rounds to the nearest value.
    fn from_f64(value: f64) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// Replaces a subnormal number with zero. Under zero gradients the moments decay into
    /// subnormals, on which arithmetic is many times slower on some processors.
    fn flush_subnormal(self) -> Self;
}

macro_rules! impl_wide {
    ($($float:ty),*) => {$(
        impl Wide for $float {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                <$float>::sqrt(self)
            }

            #[inline(always)]
            fn flush_subnormal(self) -> Self {
                if self.abs() < Self::MIN_POSITIVE { 0.0 } else { self }
            }
        }
    )*};
}
impl_wide!(f32, f64);

macro_rules! impl_float {
    ($($float:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Float for $float {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    )*};
}
impl_float! {
    f32: f32, core::convert::identity;
    f64: f64, core::convert::identity;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
}

impl Update {
    /// Updates `parameter` and its two moments from `gradient`. The caller may hold locks that
    /// rayon's workers are waiting for.
    ///
    /// # Panics
    ///
    /// If the four slices differ in length.
    pub fn apply<T: Float>(
        &self,
        parameter: &mut [T],
        gradient: &[T],
        first_moment: &mut [T::Wide],
        second_moment: &mut [T::Wide],
    ) {
        assert_eq!([gradient.len(), first_moment.len(), second_moment.len()], [parameter.len(); 3]);
        let moments = first_moment.chunks_mut(CHUNK_LEN).zip(second_moment.chunks_mut(CHUNK_LEN));
        let chunks = parameter.chunks_mut(CHUNK_LEN).zip(gradient.chunks(CHUNK_LEN)).zip(moments);
        parallel::for_each(chunks, |((parameter, gradient), (first_moment, second_moment))| {
            // pulp compiles the closure once per instruction set, and LLVM vectorises the loop.
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || self.update_chunk(parameter, gradient, first_moment, second_moment),
            );
        });
    }

    /// The bias corrections of the first and second moments: `1 / (1 - beta^time)`.
    #[inline]
    pub fn compute_bias_corrections(&self) -> [f64; 2] {
        [self.beta1, self.beta2].map(|beta| 1.0 / (1.0 - beta.powf(self.time as f64)))
    }

    #[inline(always)]
    fn update_chunk<T: Float>(
        &self,
        parameter: &mut [T],
        gradient: &[T],
        first_moment: &mut [T::Wide],
        second_moment: &mut [T::Wide],
    ) {
        let Self { lr, beta1, beta2, eps, weight_decay, .. } = *self;
        let [correction1, correction2] = self.compute_bias_corrections();
        let [beta1, complement1, beta2, complement2] =
            [beta1, 1.0 - beta1, beta2, 1.0 - beta2].map(T::Wide::from_f64);
        let [correction2, eps, decay_factor, step_size] =
            [correction2, eps, 1.0 - lr * weight_decay, lr * correction1].map(T::Wide::from_f64);
        let moments = first_moment.iter_mut().zip(second_moment);
        for ((value, gradient), (first, second)) in parameter.iter_mut().zip(gradient).zip(moments)
        {
            let gradient = gradient.widen();
            let mean = *first * beta1 + gradient * complement1;
            let mean_square = *second * beta2 + gradient * gradient * complement2;
            let denominator = (mean_square * correction2).sqrt() + eps;
            *value = T::narrow(value.widen() * decay_factor - step_size * mean / denominator);
            (*first, *second) = (mean.flush_subnormal(), mean_square.flush_subnormal());
        }
    }
}
