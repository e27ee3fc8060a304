//! Random programs against a model of the pool as one list, oldest first.

use pool_core::{Lease, PoolOptions, TensorPool};

#[derive(Default)]
struct Model {
    /// Sizes in bytes.
    cached_sizes: Vec<usize>,
    peak: usize,
    hits: u64,
    evictions: u64,
    bucket_full: u64,
}

fn get_class_size(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(1))
}

impl Model {
    /// Returns the size of the buffer.
    fn rent(&mut self, bytes: usize) -> usize {
        let found = self
            .cached_sizes
            .iter()
            .rposition(|&size| get_class_size(size) == get_class_size(bytes) && size >= bytes);
        self.hits += u64::from(found.is_some());
        found.map_or(get_class_size(bytes), |index| self.cached_sizes.remove(index))
    }

    fn return_buffer(&mut self, size: usize, options: &PoolOptions) {
        let is_same_class = |other: &usize| get_class_size(*other) == get_class_size(size);
        if self.cached_sizes.iter().filter(|other| is_same_class(other)).count()
            == options.max_items_per_bucket
        {
            self.cached_sizes.remove(self.cached_sizes.iter().position(is_same_class).unwrap());
            self.bucket_full += 1;
        }
        self.cached_sizes.push(size);
        while self.cached_sizes.iter().sum::<usize>() > options.max_pool_size_bytes {
            self.cached_sizes.remove(0);
            self.evictions += 1;
        }
    }
}

#[test]
fn random_programs_agree_with_the_model() {
    for seed in 0..30 {
        crate::assert_no_leaks(|| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let options = PoolOptions::default()
                .with_max_pool_size_bytes(rng.usize(2048..20_000))
                .with_max_items_per_bucket(rng.usize(1..6));
            let (pool, mut model) = (TensorPool::with_options(options), Model::default());
            let mut live: Vec<(Lease<u32>, usize, u32)> = Vec::new();
            for step in 1..1000 {
                let len = rng.usize(200..400) >> rng.u8(..3);
                if rng.usize(..24) >= live.len() {
                    let zeroed = rng.bool();
                    let mut lease = if zeroed { pool.rent_zeroed(len) } else { pool.rent(len) };
                    assert!(
                        lease.len() == len
                            && lease.iter().all(|&old| old < if zeroed { 1 } else { step })
                    );
                    lease.fill(step);
                    let size = model.rent(4 * len);
                    assert!(size <= 4 * len + len / 2, "more than 12.5% is wasted");
                    live.push((lease, size, step));
                } else {
                    let (lease, size, value) = live.swap_remove(rng.usize(..live.len()));
                    assert!(lease.iter().all(|&element| element == value));
                    match rng.u8(..40) {
                        0 => assert_eq!(pool.clear(), model.cached_sizes.drain(..).sum::<usize>()),
                        1..4 => {
                            pool.recycle(vec![0_u32; len]);
                            model.return_buffer(4 * len, &options);
                        }
                        _ => {}
                    }
                    if rng.bool() {
                        pool.recycle(lease.into_vec())
                    } else {
                        drop(lease)
                    }
                    model.return_buffer(size, &options);
                }
                let (stats, busy) =
                    (pool.stats(), live.iter().map(|(lease, ..)| 4 * lease.len()).sum::<usize>());
                model.peak = model.peak.max(busy);
                let buckets: std::collections::BTreeSet<_> =
                    model.cached_sizes.iter().map(|&size| get_class_size(size)).collect();
                assert_eq!(
                    (
                        stats.busy_bytes,
                        stats.peak_busy_bytes,
                        stats.free_bytes,
                        stats.pooled_tensor_count,
                        stats.tensor_buckets
                    ),
                    (
                        busy,
                        model.peak,
                        model.cached_sizes.iter().sum::<usize>(),
                        model.cached_sizes.len(),
                        buckets.len()
                    ),
                    "seed {seed}, step {step}"
                );
                assert_eq!(
                    (stats.hits, stats.evictions, stats.refusals.bucket_full),
                    (model.hits, model.evictions, model.bucket_full)
                );
            }
        });
    }
}
