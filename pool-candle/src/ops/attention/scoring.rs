//! The settings that both forms of attention share.

use candle_core::Tensor;

/// How the products of queries and keys become scores.
#[derive(Clone)]
pub(super) struct Scoring {
    /// Broadcast to the shape of the scores.
    pub mask: Option<Tensor>,
    pub is_causal: bool,
    pub scale: f64,
    pub softcap: Option<f64>,
}
