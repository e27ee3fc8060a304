//! The training text, and batches of its tokens.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};

/// The most sequences that are held out for validation.
const MAX_VALIDATION_SEQUENCES: usize = 8;

/// Reads a UTF-8 file, without its byte order mark, carriage returns and trailing whitespace.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').trim_end();
    // Valid UTF-8 with NUL bytes is UTF-16 without a byte order mark, or binary.
    ensure!(!text.contains('\0'), "{} contains NUL bytes; save it as UTF-8", path.display());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Generates sentences whose ends follow from their beginnings.
pub fn generate_text(seed: u64) -> String {
    const NOUNS: [&str; 6] = ["pages", "blocks", "threads", "tensors", "buffers", "shards"];
    let mut rng = fastrand::Rng::with_seed(seed);
    let generate_sentence = |_| {
        let (noun, left, right) = (NOUNS[rng.usize(..NOUNS.len())], rng.u8(2..10), rng.u8(2..10));
        format!("{left} {noun} and {right} more {noun} make {} {noun}.\n", left + right)
    };
    (0..8_000).map(generate_sentence).collect()
}

/// Tokens, of which the last tenth at most is held out for validation.
pub struct Corpus {
    training: Vec<u32>,
    validation: Vec<u32>,
    /// A sequence and the target of its last token.
    window_len: usize,
}

impl Corpus {
    /// Fails if `tokens` is too short for a training and a validation sequence.
    pub fn new(mut tokens: Vec<u32>, sequence_len: usize) -> Result<Self> {
        let (token_count, window_len) = (tokens.len(), sequence_len + 1);
        ensure!(
            token_count >= 2 * window_len,
            "the text has {token_count} tokens, and --sequence-len {sequence_len} needs at least {}",
            2 * window_len
        );
        let validation_count = (token_count / 10 / window_len).clamp(1, MAX_VALIDATION_SEQUENCES);
        let validation = tokens.split_off(token_count - validation_count * window_len);
        Ok(Self { training: tokens, validation, window_len })
    }

    /// Draws `batch_size` training windows at random offsets.
    pub fn sample_batch(
        &self,
        rng: &mut fastrand::Rng,
        batch_size: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let last_offset = self.training.len() - self.window_len;
        let windows =
            (0..batch_size).map(|_| &self.training[rng.usize(..=last_offset)..][..self.window_len]);
        Ok(pool_candle::stack((batch_size, self.window_len), windows, device)?)
    }

    /// Returns each validation window as a batch of one.
    pub fn list_validation_batches(&self, device: &Device) -> Result<Vec<Tensor>> {
        let create_batch = |window| Ok(Tensor::from_slice(window, (1, self.window_len), device)?);
        self.validation.chunks(self.window_len).map(create_batch).collect()
    }
}
