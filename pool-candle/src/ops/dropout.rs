//! Dropout whose mask is a hash of a seed and the element index, and so is never stored.

use candle_core::{CpuStorage, Result, Shape, Tensor, bail};

use super::operation::{Backward, Gradients, Operation, apply, widen};
use crate::kernel::{Block, Operand, Real, RowMap};
use crate::random::generate_seed;

/// Zeroes each element with probability `drop_p`, and scales the others by `1 / (1 - drop_p)`.
///
/// Unlike candle's, it draws the same mask when a [`checkpoint`](crate::checkpoint()) recomputes it,
/// and [`set_dropout_seed`](super::set_dropout_seed) makes it reproducible.
pub fn dropout(input: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("dropout: drop_p must be in [0, 1), got {drop_p}");
    }
    if drop_p == 0.0 {
        return Ok(input.clone());
    }
    let probability = f64::from(drop_p);
    let threshold = (probability * (1_u64 << 32) as f64) as u32;
    apply(Dropout { seed: generate_seed(), threshold, scale: 1.0 / (1.0 - probability) }, &[input])
}

struct Dropout {
    seed: u64,
    /// An element is kept if its hash is at least this.
    threshold: u32,
    scale: f64,
}

/// A bijective xorshift-multiply hash, with the constants of MurmurHash3's finaliser.
#[inline(always)]
fn mix_bits(mut bits: u32) -> u32 {
    bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

impl Dropout {
    #[inline(always)]
    fn is_kept(&self, index: usize) -> bool {
        let counter = self.seed.wrapping_add(index as u64);
        mix_bits(mix_bits(counter as u32) ^ (counter >> 32) as u32) >= self.threshold
    }

    fn apply_mask<T: Real>(&self, input: Operand) -> CpuStorage {
        RowMap::over_elements([input]).run::<T>(
            #[inline(always)]
            |Block { first_row, inputs: [input], output, .. }| {
                let scale = T::round_from(self.scale);
                for (index, (output, &value)) in output.iter_mut().zip(input).enumerate() {
                    *output =
                        value * if self.is_kept(first_row + index) { scale } else { T::zero() };
                }
            },
        )
    }
}

impl Operation for Dropout {
    const NAME: &'static str = "dropout";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let input = widen(inputs[0])?;
        let mask = (0..input.elem_count()).map(|index| u8::from(self.is_kept(index))).collect();
        let mask =
            Tensor::from_vec(mask, input.shape(), input.device())?.to_dtype(input.dtype())?;
        (input * (mask * self.scale)?)?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        Ok((self.apply_mask::<T>(inputs[0]), inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        Ok([Some(self.apply_mask::<T>(arguments.gradient)), None, None])
    }
}
