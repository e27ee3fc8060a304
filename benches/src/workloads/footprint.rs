//! Patterns that make caching allocators retain too much memory.

use std::collections::VecDeque;
use std::hint::black_box;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache::KvCache;
use fastrand::Rng;
use ndarray::{Array1, Array2, Array3, Axis, concatenate, s};

use super::Job;

const F32_PER_MIB: usize = 1 << 18;

/// Eight caches that grow by concatenation to 12 MiB each, and never request the same size twice.
pub(super) fn prepare_growing_cache() -> Result<Job> {
    let rows = Array2::from_elem((96, 1024), 0.5_f32);
    let mut caches = vec![rows.clone(); 8];
    Job::new(32, move |index| {
        for cache in &mut caches {
            *cache = if index == 0 {
                rows.clone()
            } else {
                concatenate(Axis(0), &[cache.view(), rows.view()])?
            };
        }
        Ok(caches[0][[index, 0]])
    })
}

/// Short-lived activations of 1 to 48 MiB, interleaved with small long-lived results.
pub(super) fn prepare_survivors() -> Result<Job> {
    let mut rng = Rng::with_seed(0);
    let (mut activations, mut survivors) = (vec![Array1::zeros(0); 8], VecDeque::new());
    Job::new(120, move |index| {
        if index == 0 {
            rng = Rng::with_seed(0);
        }
        let activation = Array1::from_elem(rng.usize(F32_PER_MIB..48 * F32_PER_MIB), index as f32);
        survivors.push_front(
            activation.slice(s![..rng.usize(F32_PER_MIB / 64..F32_PER_MIB / 2)]).to_owned(),
        );
        survivors.truncate(100);
        activations[rng.usize(..8)] = activation;
        Ok(survivors[0][0])
    })
}

/// Each request preallocates 24 caches of 16 MiB, and uses the first twentieth of each head.
pub(super) fn prepare_sparse_zeros() -> Result<Job> {
    Job::new(1, |_| {
        let mut caches: Vec<_> = (0..24).map(|_| Array3::<f32>::zeros((8, 8192, 64))).collect();
        for cache in &mut caches {
            cache.slice_mut(s![.., ..400, ..]).fill(1.0);
        }
        Ok(black_box(caches)[0][[0, 0, 0]])
    })
}

/// 256 MiB of tensors, and then as much in small objects.
pub(super) fn prepare_phases() -> Result<Job> {
    Job::new(1, |_| {
        let tensors: Vec<_> =
            (0..32).map(|_| Array1::from_elem(8 * F32_PER_MIB, 1.0_f32)).collect();
        let first = black_box(tensors)[0][0];
        let objects: Vec<_> = (0..1 << 18).map(|_| vec![first; 256]).collect();
        Ok(black_box(objects)[0][0])
    })
}

/// Batches of zeros, in which each item has 20 to 256 of its 256 rows filled.
pub(super) fn prepare_padded_batch() -> Result<Job> {
    let mut rng = Rng::with_seed(0);
    Job::new(8, move |_| {
        let mut batch = Array3::<f32>::zeros((32, 256, 384));
        for mut item in batch.outer_iter_mut() {
            item.slice_mut(s![..rng.usize(20..=256), ..]).fill(1.0);
        }
        Ok(black_box(batch)[[0, 0, 0]])
    })
}

/// candle's `KvCache` for 8 layers of 8 heads of 64: one long prompt, then six live short sessions.
pub(super) fn prepare_kv_cache() -> Result<Job> {
    let run_session = |token_count: usize| -> Result<Vec<KvCache>> {
        let mut caches = vec![KvCache::new(2, 4096); 8];
        for cache in &mut caches {
            let projection = Tensor::ones((1, 8, token_count, 64), DType::F32, &Device::Cpu)?;
            cache.append(&projection, &projection)?;
        }
        Ok(caches)
    };
    Job::new(1, move |_| {
        run_session(520)?;
        let sessions = [48; 6].map(run_session).into_iter().collect::<Result<Vec<_>>>()?;
        Ok(sessions[0][0].current_seq_len() as f32)
    })
}
