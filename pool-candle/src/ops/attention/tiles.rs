//! The CPU kernel of attention. It holds one tile of scores per thread: the forward pass keeps a
//! running softmax, and the backward pass recomputes each tile's probabilities.

use core::ops::Range;

use candle_core::{CpuStorage, DType};

use super::scoring::Scoring;
use crate::kernel::{
    Block, Dense, Matrix, Operand, Product, Real, RowMap, compute_max, exponentiate,
    narrow_storage, parallel, reduce_sum, vectorize,
};
use crate::ops::operation::Gradients;

const TILE_QUERIES: usize = 64;
const TILE_KEYS: usize = 512;
/// The fewest scores that are worth waking a thread for.
const MIN_PARALLEL_SCORES: usize = 1 << 13;

pub(super) struct Tiles<'a, T: Real> {
    scoring: &'a Scoring,
    query: Dense<'a, T>,
    key: Dense<'a, T>,
    value: Dense<'a, T>,
    mask: Option<Operand<'a>>,
    dtype: DType,
    batch_size: usize,
    head_count: usize,
    kv_head_count: usize,
    query_count: usize,
    key_count: usize,
    head_dim: usize,
    value_dim: usize,
}

/// Consecutive queries of one head.
struct QueryTile {
    batch: usize,
    head: usize,
    kv_head: usize,
    queries: Range<usize>,
    /// The index of the first query among those of all batches and heads.
    first_row: usize,
}

/// The buffers of one task.
struct Scratch<T> {
    scores: Vec<T>,
    score_gradients: Vec<T>,
    /// The derivative of the soft cap at each score.
    softcap_slopes: Vec<T>,
    mask_row: Vec<T>,
    /// A query tile's output before it is normalised.
    weighted_sums: Vec<T>,
}

impl<T> Scratch<T> {
    fn new() -> Self {
        let [scores, score_gradients, softcap_slopes, mask_row, weighted_sums] =
            [const { Vec::new() }; 5];
        Self { scores, score_gradients, softcap_slopes, mask_row, weighted_sums }
    }
}

/// Some of the query tiles that share one key and value head. With several tasks per head, each
/// accumulates its own key and value gradients.
struct BackwardTask<'a, T> {
    tiles: Vec<(QueryTile, &'a mut [T])>,
    key_gradient: &'a mut [T],
    value_gradient: &'a mut [T],
}

/// Splits `len` elements off the front of `values`. Unlike `chunks_mut`, it accepts zero.
fn take_front<'a, T>(values: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    values.split_off_mut(..len).expect("the buffer has every tile's elements")
}

/// Adds up the `count` equal parts of `values`.
fn sum_parts<T: Real>(mut values: Vec<T>, count: usize) -> Vec<T> {
    let len = values.len() / count;
    let (total, parts) = values.split_at_mut(len);
    for part in parts.chunks(len.max(1)) {
        total.iter_mut().zip(part).for_each(|(total, &value)| *total += value);
    }
    values.truncate(len);
    values.shrink_to_fit();
    values
}

impl<'a, T: Real> Tiles<'a, T> {
    pub fn new(scoring: &'a Scoring, inputs: &[Operand<'a>], mask: Option<Operand<'a>>) -> Self {
        let (query_dims, value_dims) = (inputs[0].dims(), inputs[2].dims());
        Self {
            scoring,
            query: Dense::new(inputs[0]),
            key: Dense::new(inputs[1]),
            value: Dense::new(inputs[2]),
            mask,
            dtype: inputs[0].dtype(),
            batch_size: query_dims[0],
            head_count: query_dims[1],
            kv_head_count: value_dims[1],
            query_count: query_dims[2],
            key_count: value_dims[2],
            head_dim: query_dims[3],
            value_dim: value_dims[3],
        }
    }

    fn get_row_count(&self) -> usize {
        self.batch_size * self.head_count * self.query_count
    }

    fn is_parallel(&self) -> bool {
        self.get_row_count() * self.key_count >= MIN_PARALLEL_SCORES
    }

    /// Every query tile, by batch, head and query.
    fn list_query_tiles(&self) -> impl Iterator<Item = QueryTile> {
        (0..self.batch_size * self.head_count).flat_map(move |index| {
            let (batch, head) = (index / self.head_count, index % self.head_count);
            (0..self.query_count).step_by(TILE_QUERIES).map(move |start| QueryTile {
                batch,
                head,
                kv_head: head / (self.head_count / self.kv_head_count),
                queries: start..self.query_count.min(start + TILE_QUERIES),
                first_row: index * self.query_count + start,
            })
        })
    }

    /// The number of leading keys that the causal mask leaves to `query`.
    #[inline(always)]
    fn count_visible_keys(&self, query: usize) -> usize {
        match self.scoring.is_causal {
            true => (query + 1 + self.key_count).saturating_sub(self.query_count),
            false => self.key_count,
        }
    }

    /// The ranges of keys that some query of `tile` attends to.
    fn list_key_tiles(&self, tile: &QueryTile) -> impl Iterator<Item = Range<usize>> {
        let end = self.count_visible_keys(tile.queries.end - 1);
        (0..end).step_by(TILE_KEYS).map(move |start| start..end.min(start + TILE_KEYS))
    }

    /// The queries of `tile`, and the keys and values at `keys`.
    fn get_matrices(&self, tile: &QueryTile, keys: &Range<usize>) -> [Matrix<'_, T>; 3] {
        [
            self.query.get_matrix(&[tile.batch, tile.head]).slice_rows(tile.queries.clone()),
            self.key.get_matrix(&[tile.batch, tile.kv_head]).slice_rows(keys.clone()),
            self.value.get_matrix(&[tile.batch, tile.kv_head]).slice_rows(keys.clone()),
        ]
    }

    /// Writes the scaled, capped and masked scores to `scratch.scores`.
    fn compute_scores(&self, tile: &QueryTile, keys: &Range<usize>, scratch: &mut Scratch<T>) {
        let Scratch { scores, softcap_slopes, mask_row, .. } = scratch;
        let [query, key, _] = self.get_matrices(tile, keys);
        Product::new_serial(query, key.transpose(), T::round_from(self.scoring.scale))
            .write_to(scores, None);
        vectorize(
            #[inline(always)]
            || {
                if let Some(softcap) = self.scoring.softcap {
                    softcap_slopes.resize(scores.len(), T::zero());
                    for (score, slope) in scores.iter_mut().zip(softcap_slopes) {
                        let tanh = (*score * T::round_from(2.0 / softcap)).sigmoid()
                            * T::round_from(2.0)
                            - T::one();
                        (*score, *slope) = (tanh * T::round_from(softcap), T::one() - tanh * tanh);
                    }
                }
                for (row, scores) in scores.chunks_exact_mut(keys.len()).enumerate() {
                    if let Some(mask) = self.mask {
                        let start = (tile.first_row + row) * self.key_count + keys.start;
                        let mask = mask.read(start..start + keys.len(), mask_row);
                        for (score, &mask) in scores.iter_mut().zip(mask) {
                            *score += mask;
                        }
                    }
                    let end = self.count_visible_keys(tile.queries.start + row);
                    scores[end.clamp(keys.start, keys.end) - keys.start..].fill(T::neg_infinity());
                }
            },
        );
    }

    /// Returns the output as `(batch, queries, heads, value_dim)`, and the row statistics.
    pub fn run_forward(&self) -> (CpuStorage, Vec<T>) {
        let mut output = vec![T::zero(); self.get_row_count() * self.value_dim];
        let mut statistics = vec![T::zero(); self.get_row_count() * 2];
        let (mut output_rest, mut statistics_rest) = (&mut output[..], &mut statistics[..]);
        let mut tiles = Vec::from_iter(self.list_query_tiles().map(|tile| {
            let statistics = take_front(&mut statistics_rest, tile.queries.len() * 2);
            let output_rows = Vec::with_capacity(tile.queries.len());
            (tile, output_rows, statistics)
        }));
        let tiles_per_head = self.query_count.div_ceil(TILE_QUERIES);
        for batch_tiles in tiles.chunks_mut((self.head_count * tiles_per_head).max(1)) {
            for query in 0..self.query_count {
                for head in 0..self.head_count {
                    let output_rows =
                        &mut batch_tiles[head * tiles_per_head + query / TILE_QUERIES].1;
                    output_rows.push(take_front(&mut output_rest, self.value_dim));
                }
            }
        }
        let task_count = if self.is_parallel() { 16 * parallel::get_thread_count() } else { 1 };
        let task_len = tiles.len().div_ceil(task_count).max(1);
        // Later queries see more keys, so starting with them balances the threads.
        parallel::for_each(tiles.chunks_mut(task_len).rev(), |tiles| {
            let mut scratch = Scratch::new();
            for (tile, output, statistics) in tiles {
                self.attend(tile, output, statistics.as_chunks_mut().0, &mut scratch);
            }
        });
        (narrow_storage(output, self.dtype), statistics)
    }

    fn attend(
        &self,
        tile: &QueryTile,
        output_rows: &mut [&mut [T]],
        statistics: &mut [[T; 2]],
        scratch: &mut Scratch<T>,
    ) {
        let value_dim = self.value_dim;
        scratch.weighted_sums.clear();
        scratch.weighted_sums.resize(tile.queries.len() * value_dim, T::zero());
        // The lowest finite value, so that subtracting it from a masked score does not give NaN.
        statistics.fill([T::min_value(), T::zero()]);
        for keys in self.list_key_tiles(tile) {
            self.compute_scores(tile, &keys, scratch);
            vectorize(
                #[inline(always)]
                || {
                    let rows = scratch.scores.chunks_exact_mut(keys.len()).zip(&mut *statistics);
                    for (row, (scores, [max, sum])) in rows.enumerate() {
                        let tile_max = compute_max(scores);
                        if tile_max > *max {
                            let correction = (*max - tile_max).fast_exp();
                            for value in &mut scratch.weighted_sums[row * value_dim..][..value_dim]
                            {
                                *value *= correction;
                            }
                            (*max, *sum) = (tile_max, *sum * correction);
                        }
                        *sum += exponentiate(scores, *max);
                    }
                },
            );
            let powers = Matrix::from_rows(&scratch.scores, tile.queries.len(), keys.len());
            Product::new_serial(powers, self.get_matrices(tile, &keys)[2], T::one())
                .add_to(&mut scratch.weighted_sums);
        }
        for (row, (output, [_, sum])) in output_rows.iter_mut().zip(statistics).enumerate() {
            let scale = if sum.is_zero() { T::zero() } else { sum.recip() };
            for (output, &value) in output.iter_mut().zip(&scratch.weighted_sums[row * value_dim..])
            {
                *output = value * scale;
            }
            *sum = scale;
        }
    }

    /// `output` and its `gradient` are `(batch, heads, queries, value_dim)`.
    pub fn run_backward(&self, output: Operand, gradient: Operand, statistics: &[T]) -> Gradients {
        let row_means = self.compute_row_means(output, gradient);
        let gradient = Dense::new(gradient);
        let group_count = self.batch_size * self.kv_head_count;
        let split_count = self.select_split_count(group_count);
        let allocate = |len| vec![T::zero(); len];
        let mut query_gradient = allocate(self.get_row_count() * self.head_dim);
        let [mut key_gradient, mut value_gradient] = [self.head_dim, self.value_dim]
            .map(|width| allocate(split_count * group_count * self.key_count * width));

        let (mut key_rest, mut value_rest) = (&mut key_gradient[..], &mut value_gradient[..]);
        let mut tasks = Vec::from_iter((0..split_count * group_count).map(|_| BackwardTask {
            tiles: Vec::new(),
            key_gradient: take_front(&mut key_rest, self.key_count * self.head_dim),
            value_gradient: take_front(&mut value_rest, self.key_count * self.value_dim),
        }));
        let mut query_rest = &mut query_gradient[..];
        for (index, tile) in self.list_query_tiles().enumerate() {
            let rows = take_front(&mut query_rest, tile.queries.len() * self.head_dim);
            let group = tile.batch * self.kv_head_count + tile.kv_head;
            tasks[index % split_count * group_count + group].tiles.push((tile, rows));
        }
        let task_len = if self.is_parallel() { 1 } else { tasks.len().max(1) };
        parallel::for_each(tasks.chunks_mut(task_len), |tasks| {
            let mut scratch = Scratch::new();
            for task in tasks {
                self.differentiate(
                    task,
                    &gradient,
                    statistics.as_chunks().0,
                    &row_means,
                    &mut scratch,
                );
            }
        });
        [
            query_gradient,
            sum_parts(key_gradient, split_count),
            sum_parts(value_gradient, split_count),
        ]
        .map(|values| Some(narrow_storage(values, self.dtype)))
    }

    /// The tasks per key and value head: the fewest that keep the threads 85% busy.
    fn select_split_count(&self, group_count: usize) -> usize {
        if !self.is_parallel() {
            return 1;
        }
        let thread_count = parallel::get_thread_count();
        let tile_count =
            self.head_count / self.kv_head_count * self.query_count.div_ceil(TILE_QUERIES);
        let is_balanced = |count: &usize| {
            let task_count = count * group_count;
            100 * task_count >= 85 * task_count.next_multiple_of(thread_count)
        };
        (1..tile_count).find(is_balanced).unwrap_or(tile_count)
    }

    /// For each query, the probability-weighted mean of the gradients of its probabilities. That is
    /// the dot product of its output and its output's gradient.
    fn compute_row_means(&self, output: Operand, gradient: Operand) -> Vec<T> {
        let rows = RowMap::over_rows([output, gradient]);
        let means = RowMap { output_width: 1, output_dtype: T::DTYPE, ..rows }.run::<T>(
            #[inline(always)]
            |Block { inputs: [values, gradient], output, .. }| {
                let rows =
                    values.chunks_exact(self.value_dim).zip(gradient.chunks_exact(self.value_dim));
                for (mean, (values, gradient)) in output.iter_mut().zip(rows) {
                    *mean = reduce_sum(values, gradient, |left, right| left * right);
                }
            },
        );
        T::cpu_storage_data(means).expect("`output_dtype` is the dtype of `T`")
    }

    fn differentiate(
        &self,
        task: &mut BackwardTask<T>,
        gradient: &Dense<T>,
        statistics: &[[T; 2]],
        row_means: &[T],
        scratch: &mut Scratch<T>,
    ) {
        let scale = T::round_from(self.scoring.scale);
        for (tile, query_gradient) in &mut task.tiles {
            let gradient =
                gradient.get_matrix(&[tile.batch, tile.head]).slice_rows(tile.queries.clone());
            for keys in self.list_key_tiles(tile) {
                let [query, key, value] = self.get_matrices(tile, &keys);
                self.compute_scores(tile, &keys, scratch);
                let Scratch { scores, score_gradients, softcap_slopes, .. } = scratch;
                Product::new_serial(gradient, value.transpose(), T::one())
                    .write_to(score_gradients, None);
                vectorize(
                    #[inline(always)]
                    || {
                        let rows = (scores.chunks_exact_mut(keys.len()))
                            .zip(score_gradients.chunks_exact_mut(keys.len()));
                        for (row, (scores, gradients)) in (tile.first_row..).zip(rows) {
                            let ([max, normalizer], mean) = (statistics[row], row_means[row]);
                            for (score, gradient) in scores.iter_mut().zip(gradients) {
                                *score = (*score - max).fast_exp() * normalizer;
                                *gradient = *score * (*gradient - mean);
                            }
                        }
                        for (gradient, &slope) in score_gradients.iter_mut().zip(&*softcap_slopes) {
                            *gradient *= slope;
                        }
                    },
                );
                let [probabilities, score_gradients] = [&*scores, &*score_gradients]
                    .map(|values| Matrix::from_rows(values, tile.queries.len(), keys.len()));
                let key_rows = |width| keys.start * width..keys.end * width;
                Product::new_serial(probabilities.transpose(), gradient, T::one())
                    .add_to(&mut task.value_gradient[key_rows(self.value_dim)]);
                Product::new_serial(score_gradients.transpose(), query, scale)
                    .add_to(&mut task.key_gradient[key_rows(self.head_dim)]);
                Product::new_serial(score_gradients, key, scale).add_to(query_gradient);
            }
        }
    }
}
