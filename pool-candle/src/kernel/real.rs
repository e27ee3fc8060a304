//! Branch-free scalar functions and reductions, written so that LLVM vectorises them.
//!
//! Nothing here uses `mul_add`, which is a library call on processors without FMA.

#![forbid(unsafe_code)]

use core::f64::consts::{LN_2, LOG2_E};

use candle_core::WithDType;

/// The type that a kernel computes in: `f32` or `f64`.
pub(crate) trait Real: WithDType + num_traits::Float + bytemuck::Pod {
    /// Rounds `value` to this type.
    fn round_from(value: f64) -> Self;

    /// `e^self` within 2 ulp. Results near the ends of the exponent range become 0 or infinity.
    fn fast_exp(self) -> Self;

    /// The error function.
    fn erf(self) -> Self;

    /// The logistic function.
    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::one() / (Self::one() + (-self).fast_exp())
    }
}

/// The Taylor coefficients of `e^x`: `1 / n!`.
const EXP_COEFFICIENTS: [f64; 14] = {
    let (mut coefficients, mut degree) = ([1.0; 14], 1);
    while degree < coefficients.len() {
        coefficients[degree] = coefficients[degree - 1] / degree as f64;
        degree += 1;
    }
    coefficients
};

/// `ln 2` to 9 bits, so that its product with an exponent is exact.
const LN_2_HIGH: f64 = 355.0 / 512.0;
/// `ln 2 - LN_2_HIGH`, beyond the precision of `LN_2`.
const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;

macro_rules! impl_real {
    ($float:ty, exp_degree: $degree:literal, erf: $erf:path) => {
        impl Real for $float {
            #[inline(always)]
            fn round_from(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn fast_exp(self) -> Self {
                const MANTISSA_BITS: u32 = <$float>::MANTISSA_DIGITS - 1;
                const LIMIT: $float = ((<$float>::MAX_EXP - 3) as f64 * LN_2) as $float;
                // Adding this rounds to an integer, and leaves that integer in the low bits.
                const ROUNDER: $float = (3_u64 << (MANTISSA_BITS - 1)) as $float;

                let shifted = self * Self::round_from(LOG2_E) + ROUNDER;
                let exponent = shifted - ROUNDER;
                let reduced = self
                    - exponent * Self::round_from(LN_2_HIGH)
                    - exponent * Self::round_from(LN_2_LOW);
                let mut series = Self::round_from(EXP_COEFFICIENTS[$degree]);
                let mut degree = $degree;
                while degree > 0 {
                    degree -= 1;
                    series = series * reduced + Self::round_from(EXP_COEFFICIENTS[degree]);
                }
                let power_bits =
                    (shifted.to_bits() << MANTISSA_BITS).wrapping_add(Self::to_bits(1.0));
                let power = if self < -LIMIT { 0.0 } else { Self::from_bits(power_bits) };
                let series = if self < -LIMIT { 0.0 } else { series };
                if self > LIMIT { Self::INFINITY } else { series * power }
            }

            #[inline(always)]
            fn erf(self) -> Self {
                $erf(self)
            }
        }
    };
}
impl_real!(f32, exp_degree: 7, erf: approximate_erf);
impl_real!(f64, exp_degree: 13, erf: candle_core::cpu::erf::erf_f64);

/// Formula 7.1.26 of Abramowitz and Stegun. The absolute error is below 6e-7 in `f32`.
#[inline(always)]
fn approximate_erf(value: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * value.abs());
    let series =
        (((1.061_405_4 * t - 1.453_152) * t + 1.421_413_8) * t - 0.284_496_72) * t + 0.254_829_6;
    (1.0 - series * t * (-value * value).fast_exp()).copysign(value)
}

/// Independent accumulators. They fix the order of a reduction on every instruction set.
const LANE_COUNT: usize = 16;

#[inline(always)]
fn reduce<T: Real>(
    left: &[T],
    right: &[T],
    identity: T,
    map: impl Fn(T, T) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let (left_chunks, left_tail) = left.as_chunks::<LANE_COUNT>();
    let (right_chunks, right_tail) = right[..left.len()].as_chunks::<LANE_COUNT>();
    let mut lanes = [identity; LANE_COUNT];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANE_COUNT {
            lanes[lane] = combine(lanes[lane], map(left[lane], right[lane]));
        }
    }
    // Without this barrier LLVM derives the loop's vector width from the scalar code below.
    let lanes = core::hint::black_box(lanes);
    let mut quarters = [identity; 4];
    for lane in 0..4 {
        let (low, high) =
            (combine(lanes[lane], lanes[lane + 4]), combine(lanes[lane + 8], lanes[lane + 12]));
        quarters[lane] = combine(low, high);
    }
    let mut total = combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3]));
    for (&left, &right) in left_tail.iter().zip(right_tail) {
        total = combine(total, map(left, right));
    }
    total
}

/// Writes `map` of the pairs of `left` and `right` to `output`. On short rows, whole lanes are
/// faster than LLVM's unrolled loop with its alias checks.
#[inline(always)]
pub(crate) fn map_pairs<T: Real>(
    output: &mut [T],
    left: &[T],
    right: &[T],
    map: impl Fn(T, T) -> T,
) {
    let (left_chunks, left_tail) = left[..output.len()].as_chunks::<LANE_COUNT>();
    let (right_chunks, right_tail) = right[..output.len()].as_chunks::<LANE_COUNT>();
    let (chunks, tail) = output.as_chunks_mut::<LANE_COUNT>();
    for ((output, left), right) in chunks.iter_mut().zip(left_chunks).zip(right_chunks) {
        let mut lanes = *left;
        for lane in 0..LANE_COUNT {
            lanes[lane] = map(lanes[lane], right[lane]);
        }
        *output = lanes;
    }
    for ((output, &left), &right) in tail.iter_mut().zip(left_tail).zip(right_tail) {
        *output = map(left, right);
    }
}

/// The sum of `map` over the pairs of `left` and `right`.
#[inline(always)]
pub(crate) fn reduce_sum<T: Real>(left: &[T], right: &[T], map: impl Fn(T, T) -> T) -> T {
    reduce(left, right, T::zero(), map, |sum, value| sum + value)
}

#[inline(always)]
pub(crate) fn compute_sum<T: Real>(values: &[T]) -> T {
    reduce_sum(values, values, |value, _| value)
}

/// Ignores NaN. The maximum of no values is negative infinity.
#[inline(always)]
pub(crate) fn compute_max<T: Real>(values: &[T]) -> T {
    let select_max = |max, value| if value > max { value } else { max };
    reduce(values, values, T::neg_infinity(), |value, _| value, select_max)
}

/// Replaces each value with `e^(value - shift)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate<T: Real>(values: &mut [T], shift: T) -> T {
    for value in &mut *values {
        *value = (*value - shift).fast_exp();
    }
    compute_sum(values)
}
