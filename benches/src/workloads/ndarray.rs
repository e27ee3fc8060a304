//! Array expressions in their idiomatic form, with a temporary for each operator.

use std::ops::Range;
use std::sync::mpsc;

use anyhow::Result;
use examples::models::sample_uniform;
use fastrand::Rng;
use ndarray::{Array2, ArrayView2, Axis, s};

use super::{Job, run_on_threads};

fn sample_square_matrix(side: usize, seed: u64) -> Result<Array2<f32>> {
    Ok(Array2::from_shape_vec(
        (side, side),
        sample_uniform(&mut Rng::with_seed(seed), side * side, 1.0),
    )?)
}

fn evaluate_expression(a: ArrayView2<f32>, b: ArrayView2<f32>) -> f32 {
    let sum = &a + &b;
    let product = &a * &b;
    let blend = &sum * 0.5 - &product;
    let activation = blend.mapv(|value| value.max(0.0));
    activation[[a.nrows() / 2, a.ncols() / 2]] + blend[[0, 0]]
}

pub(super) fn prepare_expression(side: usize) -> Result<Job> {
    let (a, b) = (sample_square_matrix(side, 0)?, sample_square_matrix(side, 1)?);
    Job::new(1, move |_| Ok(evaluate_expression(a.view(), b.view())))
}

/// One explicit step of the heat equation.
#[allow(clippy::reversed_empty_ranges, reason = "in `s!`, -1 counts from the end")]
pub(super) fn prepare_stencil(side: usize) -> Result<Job> {
    let mut heat = sample_square_matrix(side, 0)?.mapv(f64::from);
    Job::new(1, move |_| {
        let centre = heat.slice(s![1..-1, 1..-1]);
        let neighbours = &heat.slice(s![..-2, 1..-1])
            + &heat.slice(s![2.., 1..-1])
            + heat.slice(s![1..-1, ..-2])
            + heat.slice(s![1..-1, 2..]);
        let next = &centre + &((neighbours - &centre * 4.0) * 0.1);
        heat.slice_mut(s![1..-1, 1..-1]).assign(&next);
        Ok(heat[[side / 2, side / 2]] as f32)
    })
}

/// Four short-lived threads, each evaluating `count` expressions on squares of random `sides`.
pub(super) fn prepare_threads(sides: Range<usize>, count: usize) -> Result<Job> {
    let (a, b) = (sample_square_matrix(sides.end, 0)?, sample_square_matrix(sides.end, 1)?);
    Job::new(1, move |_| {
        run_on_threads(4, |thread| {
            let mut rng = Rng::with_seed(thread);
            let sides = std::iter::repeat_with(|| rng.usize(sides.clone())).take(count);
            Ok(sides
                .map(|side| {
                    evaluate_expression(a.slice(s![..side, ..side]), b.slice(s![..side, ..side]))
                })
                .sum())
        })
    })
}

/// A loader thread makes batches of varying size, and this thread uses and frees them.
pub(super) fn prepare_pipeline() -> Result<Job> {
    let images = sample_square_matrix(784, 0)?;
    let (sender, batches) = mpsc::sync_channel(4);
    std::thread::spawn(move || {
        let mut rng = Rng::with_seed(0);
        while sender.send(&images.slice(s![..rng.usize(8..512), ..]) * 0.5).is_ok() {}
    });
    Job::new(64, move |_| {
        let batch = batches.recv()?;
        Ok(evaluate_expression(batch.view(), batch.view()))
    })
}

/// One head of self-attention over sequences of several lengths.
pub(super) fn prepare_attention() -> Result<Job> {
    const LENGTHS: [usize; 3] = [1531, 613, 2207];
    let tokens = sample_square_matrix(LENGTHS[2], 0)?.slice(s![.., ..40]).to_owned();
    Job::new(LENGTHS.len(), move |index| {
        let tokens = tokens.slice(s![..LENGTHS[index], ..]);
        let scores = tokens.dot(&tokens.t()) / 40_f32.sqrt();
        let weights = scores.exp();
        let weights = &weights / &weights.sum_axis(Axis(1)).insert_axis(Axis(1));
        Ok(weights.dot(&tokens)[[0, 0]])
    })
}
