//! Attention from candle's differentiable operations, for devices without a kernel.

use candle_core::{D, DType, Device, Result, Tensor};

use super::scoring::Scoring;
use crate::checkpoint::checkpoint_many;
use crate::ops::operation::{get_composed_chunk_len, select_chunk_rows, widen};

/// The fewest queries in a chunk. Each chunk costs a gradient of every key and value.
const MIN_CHUNK_QUERIES: usize = 32;

/// Checkpoints each chunk of queries, so that only one chunk's scores are alive at a time.
pub(super) fn attend_in_chunks(scoring: &Scoring, inputs: &[&Tensor]) -> Result<Tensor> {
    let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
    let ((batch_size, head_count, query_count, _), key_count) = (query.dims4()?, key.dim(2)?);
    let max_queries = get_composed_chunk_len() / (batch_size * head_count * key_count);
    let chunk_len = select_chunk_rows(query_count, max_queries.max(MIN_CHUNK_QUERIES));
    if chunk_len == query_count {
        return attend(scoring, query, key, value);
    }
    let attend_chunk = |start: usize| {
        let len = chunk_len.min(query_count - start);
        let visible_key_count = match scoring.is_causal {
            true => (start + len + key_count).saturating_sub(query_count),
            false => key_count,
        };
        if visible_key_count == 0 {
            let shape = (batch_size, head_count, len, value.dim(3)?);
            return Tensor::zeros(shape, query.dtype(), query.device());
        }
        let narrow_keys = move |tensor: &Tensor, axis| tensor.narrow(axis, 0, visible_key_count);
        let mask = scoring.mask.as_ref().map(|mask| narrow_keys(&mask.narrow(2, start, len)?, 3));
        let scoring = Scoring { mask: mask.transpose()?, ..scoring.clone() };
        checkpoint_many(&[&query.narrow(2, start, len)?, key, value], move |inputs| {
            attend(&scoring, &inputs[0], &narrow_keys(&inputs[1], 2)?, &narrow_keys(&inputs[2], 2)?)
        })
    };
    let chunks = (0..query_count).step_by(chunk_len).map(attend_chunk);
    Tensor::cat(&chunks.collect::<Result<Vec<_>>>()?, 2)
}

/// Holds all scores at once.
pub(super) fn attend(
    scoring: &Scoring,
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
) -> Result<Tensor> {
    let (batch_size, head_count, query_count, head_dim) = query.dims4()?;
    let (_, kv_head_count, key_count, value_dim) = value.dims4()?;
    // The heads that share a key become rows of one matrix, so the key is not repeated.
    let group_rows = head_count / kv_head_count * query_count;
    let rows = (widen(query)? * scoring.scale)?;
    let rows = rows.reshape((batch_size, kv_head_count, group_rows, head_dim))?;
    let scores = rows.matmul(&widen(key)?.contiguous()?.t()?)?;
    let mut scores = scores.reshape((batch_size, head_count, query_count, key_count))?;
    let dtype = scores.dtype();
    if let Some(softcap) = scoring.softcap {
        scores = ((scores / softcap)?.tanh()? * softcap)?;
    }
    if let Some(mask) = &scoring.mask {
        scores = (scores + mask.to_dtype(dtype)?)?;
    }
    if scoring.is_causal {
        let mask = create_causal_mask(query_count, key_count, dtype, scores.device())?;
        scores = scores.broadcast_add(&mask)?;
    }
    let max = scores.detach().max_keepdim(D::Minus1)?;
    let is_masked = max.eq(f64::NEG_INFINITY)?;
    let powers = scores.broadcast_sub(&is_masked.where_cond(&max.zeros_like()?, &max)?)?.exp()?;
    let sum = (powers.sum_keepdim(D::Minus1)? + is_masked.to_dtype(dtype)?)?;
    let powers = powers.reshape((batch_size, kv_head_count, group_rows, key_count))?;
    let output = powers.matmul(&widen(value)?.contiguous()?)?;
    let output = output.reshape((batch_size, head_count, query_count, value_dim))?;
    output.broadcast_div(&sum)?.to_dtype(query.dtype())
}

/// Zero where a query may attend to a key, and negative infinity elsewhere.
fn create_causal_mask(
    query_count: usize,
    key_count: usize,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let (query_count, key_count) = (query_count as i64, key_count as i64);
    let last_keys = Tensor::arange(key_count - query_count, key_count, device)?.unsqueeze(1)?;
    Tensor::arange(0, key_count, device)?.broadcast_le(&last_keys)?.to_dtype(dtype)?.log()
}
