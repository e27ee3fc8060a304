//! Admission control. A failed allocation inside candle aborts the process, so requests reserve
//! their estimated memory before they run.

use std::sync::Mutex;

use anyhow::{Result, ensure};
use axum::http::StatusCode;
use pool_candle::global;
use tokenizers::{Encoding, PaddingParams};

use crate::infer::bert::Embedder;

const MIB: usize = 1 << 20;

/// Covers each thread's matmul scratch buffer, and the request bodies that are being read.
const OVERHEAD_BYTES: usize = 16 * MIB;

pub(super) type HttpError = (StatusCode, String);

pub(super) struct AdmissionController {
    /// The headroom of the idle server. `None` without a budget.
    capacity_bytes: Option<usize>,
    /// The sum of the live reservations, which their requests may not have allocated yet.
    reserved_bytes: Mutex<usize>,
    /// The estimated peak memory per element of a batch's largest activation.
    bytes_per_element: f64,
}

/// Keeps `bytes` reserved until it is dropped.
pub(super) struct Reservation<'a> {
    controller: &'a AdmissionController,
    bytes: usize,
}

/// The element count of the batch's largest activation: the feed-forward layer's or the attention scores.
fn compute_max_activation_len(model: &Embedder, batch: &[Encoding]) -> usize {
    let (config, token_count) = (model.get_config(), batch.first().map_or(0, Encoding::len));
    batch.len()
        * token_count
        * config.intermediate_size.max(config.num_attention_heads * token_count)
}

impl AdmissionController {
    /// Measures one batch of the sequence length at which both activations have the same size.
    pub(super) fn calibrate(model: &Embedder) -> Result<Self> {
        ensure!(
            global::headroom().is_none_or(|headroom| headroom >= 2 * OVERHEAD_BYTES),
            "the budget leaves less than {} MiB after loading the model",
            2 * OVERHEAD_BYTES / MIB
        );
        let config = model.get_config();
        let token_count = (config.intermediate_size / config.num_attention_heads)
            .min(config.max_position_embeddings);
        let probe = model.encode_with_padding(&["a".into()], PaddingParams::fixed(token_count))?;
        model.embed_batch(&probe)?;

        global::reset_peak();
        model.embed_batch(&probe)?;
        let stats = global::stats();
        let measured_bytes_per_element = (stats.peak_busy_bytes - stats.busy_bytes) as f64
            / compute_max_activation_len(model, &probe) as f64;
        Ok(Self {
            capacity_bytes: global::headroom()
                .map(|headroom| headroom.saturating_sub(OVERHEAD_BYTES)),
            reserved_bytes: Mutex::new(0),
            // A small model's probe may have no block that is large enough to be counted.
            bytes_per_element: 1.25 * measured_bytes_per_element.max(16.0),
        })
    }

    pub(super) fn reserve_for_batch(
        &self,
        model: &Embedder,
        batch: &[Encoding],
    ) -> Result<Reservation<'_>, HttpError> {
        self.reserve_bytes(
            (self.bytes_per_element * compute_max_activation_len(model, batch) as f64) as usize,
        )
    }

    pub(super) fn reserve_bytes(&self, bytes: usize) -> Result<Reservation<'_>, HttpError> {
        let (capacity, required_mib) =
            (self.capacity_bytes.unwrap_or(usize::MAX), bytes.div_ceil(MIB));
        if bytes > capacity {
            let message = format!(
                "this request needs {required_mib} MiB, which exceeds the server's capacity of {} MiB",
                capacity / MIB
            );
            return Err((StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let mut reserved_bytes =
            self.reserved_bytes.lock().expect("nothing panics under this lock");
        let available = (capacity - *reserved_bytes).min(global::headroom().unwrap_or(usize::MAX));
        if bytes > available {
            let message = format!(
                "this request needs {required_mib} MiB, and {} MiB are available; retry later",
                available / MIB
            );
            return Err((StatusCode::SERVICE_UNAVAILABLE, message));
        }
        *reserved_bytes += bytes;
        Ok(Reservation { controller: self, bytes })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *self.controller.reserved_bytes.lock().expect("nothing panics under this lock") -=
            self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceeding_available_bytes_returns_503_and_exceeding_capacity_returns_413() {
        let controller = AdmissionController {
            capacity_bytes: Some(100),
            reserved_bytes: Mutex::new(0),
            bytes_per_element: 1.0,
        };
        let get_error_status =
            |bytes| controller.reserve_bytes(bytes).err().map(|(status, _)| status.as_u16());
        let reservation = controller.reserve_bytes(60).ok();
        assert_eq!([40, 41, 101].map(get_error_status), [None, Some(503), Some(413)]);
        drop(reservation);
        assert_eq!(get_error_status(100), None);
    }
}
