//! Sentence embeddings over HTTP, within a memory budget.

mod admission;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use candle_core::Device;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use crate::infer::Loader;
use crate::infer::bert::Embedder;
use admission::{AdmissionController, HttpError};

const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_SENTENCES: usize = 256;
const WORKER_COUNT: usize = 4;

/// Upper bounds on the tokenizer's working memory, given that a token may be a single byte.
const TOKENIZER_BYTES_PER_BYTE: usize = 256;
const TOKENIZER_BYTES_PER_SENTENCE: usize = 64 << 10;

#[derive(Deserialize)]
struct Request {
    sentences: Vec<String>,
}

#[derive(Serialize)]
struct Response {
    embeddings: Vec<Vec<f32>>,
}

struct Server {
    model: Embedder,
    admission: AdmissionController,
}

/// Serves `POST /embed` and `GET /metrics` on the loopback address, and prints that address.
pub fn run_server(model: &str, device: &Device, port: u16) -> Result<()> {
    let model = Embedder::load(model, Loader::Lean, device)?;
    let server = Server { admission: AdmissionController::calibrate(&model)?, model };
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let render_metrics = async move || {
        pool_candle::global::publish_metrics();
        prometheus.render()
    };
    let routes = Router::new()
        .route("/embed", post(handle_embed))
        .route("/metrics", get(render_metrics))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(server));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(WORKER_COUNT)
        .build()?;
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        println!("Listening on http://{}", listener.local_addr()?);
        Ok(axum::serve(listener, routes).await?)
    })
}

async fn handle_embed(
    State(server): State<Arc<Server>>,
    Json(request): Json<Request>,
) -> Result<Json<Response>, HttpError> {
    tokio::task::spawn_blocking(move || server.embed_sentences(&request.sentences).map(Json))
        .await
        .map_err(to_internal_error)?
}

impl Server {
    fn embed_sentences(&self, sentences: &[String]) -> Result<Response, HttpError> {
        if sentences.is_empty() {
            return Ok(Response { embeddings: Vec::new() });
        }
        if sentences.len() > MAX_SENTENCES {
            let message =
                format!("{} sentences exceed the limit of {MAX_SENTENCES}", sentences.len());
            return Err((StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let estimate_tokenizer_bytes = |sentence: &String| {
            TOKENIZER_BYTES_PER_SENTENCE + TOKENIZER_BYTES_PER_BYTE * sentence.len()
        };
        let reservation =
            self.admission.reserve_bytes(sentences.iter().map(estimate_tokenizer_bytes).sum())?;
        let batch = self.model.encode_batch(sentences).map_err(to_internal_error)?;
        drop(reservation);
        let _reservation = self.admission.reserve_for_batch(&self.model, &batch)?;
        Ok(Response {
            embeddings: self
                .model
                .embed_batch(&batch)
                .map_err(to_internal_error)?
                .to_vec2()
                .map_err(to_internal_error)?,
        })
    }
}

fn to_internal_error(error: impl ToString) -> HttpError {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
