//! The explicit pool beside allocators and object pools, and the cost of the pool's other calls.

mod common;

use std::alloc::{Allocator, GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion};
use lockfree_object_pool::LinearObjectPool;
use pool_core::{
    CachingAllocator, GlobalPool, PoolOptions, RegionPool, SharedData, TensorAllocator, TensorPool,
    global,
};

const SIZES: [usize; 5] = [256, 4 << 10, 64 << 10, 1 << 20, 64 << 20];

fn create_large_pool() -> TensorPool {
    let options = PoolOptions::default().with_max_elements_to_pool(usize::MAX);
    TensorPool::with_options(options.with_max_items_per_bucket(10_000))
}

fn allocate_and_free(allocator: &impl GlobalAlloc, size: usize) {
    let layout = Layout::array::<u8>(size).expect("the size is below isize::MAX");
    // SAFETY: the size is not 0, and the block is freed once with its layout.
    unsafe {
        allocator.dealloc(
            black_box(allocator.alloc(layout).as_mut().expect("allocation succeeds")),
            layout,
        )
    };
}

/// Nothing is written, so this times only the allocator.
fn bench_rent_and_return(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rent-and-return");
    let (pool, full_pool) = (create_large_pool(), create_large_pool());
    full_pool
        .warm_up::<u8>(&Vec::from_iter((0..10_000).map(|index| 256 << (index % 5))))
        .expect("allocation succeeds");
    let region = RegionPool::new(Box::leak(Box::new_uninit_slice(80 << 20)));
    for size in SIZES {
        let objects = object_pool::Pool::new(1, || vec![0_u8; size]);
        let lockfree = LinearObjectPool::new(move || vec![0_u8; size], |_| ());
        macro_rules! bench_cases {
            ($($name:literal: $body:expr,)*) => {$(
                group.bench_function(BenchmarkId::new($name, size), |bencher| bencher.iter(|| $body));
            )*};
        }
        bench_cases! {
            "tensor-pool": black_box(pool.rent::<u8>(black_box(size)).as_ptr()),
            "tensor-pool-10000-cached": black_box(full_pool.rent::<u8>(black_box(size)).as_ptr()),
            "object-pool": black_box(objects.try_pull().expect("the pool holds one object").as_ptr()),
            "lockfree-object-pool": black_box(lockfree.pull().as_ptr()),
            "global-pool": allocate_and_free(&GlobalPool::new(), black_box(size)),
            "region-pool": allocate_and_free(&region, black_box(size)),
            "system": allocate_and_free(&System, black_box(size)),
        }
        #[cfg(feature = "peers")]
        bench_cases! { "mimalloc": allocate_and_free(&mimalloc::MiMalloc, black_box(size)), }
    }
}

/// A vector in each `Allocator`: one filled to its capacity, and one that grows by doubling.
fn bench_vectors(criterion: &mut Criterion) {
    fn bench_allocator(criterion: &mut Criterion, name: &str, allocator: impl Allocator) {
        for size in [700, 90_000, 3_100_000, 41_000_000] {
            let fill = |capacity| {
                let mut vector = Vec::with_capacity_in(capacity, &allocator);
                (0..size / 700).for_each(|_| vector.extend_from_slice(&[1_u8; 700]));
                black_box(&vector);
            };
            for (group, capacity) in [("vector-with-capacity", size), ("vector-doubling", 0)] {
                let id = BenchmarkId::new(name, size);
                let mut group = criterion.benchmark_group(group);
                group.bench_function(id, |bencher| bencher.iter(|| fill(black_box(capacity))));
            }
        }
    }
    bench_allocator(criterion, "system", System);
    bench_allocator(criterion, "global-pool", GlobalPool::new());
    bench_allocator(criterion, "tensor-pool", create_large_pool());
    let region = RegionPool::new(Box::leak(Box::new_uninit_slice(160 << 20)));
    bench_allocator(criterion, "region-pool", region);
}

/// Without contention, two threads take the same time per iteration as one.
fn bench_rent_write_and_return(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rent-write-return");
    let pool = create_large_pool();
    for size in [64 << 10, 1 << 20, 16 << 20] {
        let pooled = || black_box(&mut pool.rent::<u8>(size)).fill(1);
        let unpooled = || drop(black_box(vec![1_u8; size]));
        for (name, work) in [("tensor-pool", &pooled as &(dyn Fn() + Sync)), ("system", &unpooled)]
        {
            for thread_count in [1, 2] {
                group.bench_function(
                    BenchmarkId::new(format!("{name}-{thread_count}-threads"), size),
                    |bencher| {
                        bencher.iter_custom(|count| run_on_threads(thread_count, count, work));
                    },
                );
            }
        }
    }
}

fn run_on_threads(thread_count: usize, count: u64, work: &(dyn Fn() + Sync)) -> Duration {
    let start = Instant::now();
    std::thread::scope(|scope| {
        (0..thread_count).for_each(|_| drop(scope.spawn(|| (0..count).for_each(|_| work()))))
    });
    start.elapsed()
}

/// One block of random size is freed and reallocated, among many live ones.
fn bench_among_live_blocks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("among-live-blocks");
    let (pool, mut rng) = (GlobalPool::new(), fastrand::Rng::with_seed(0));
    for count in [100, 1000, 10_000] {
        let mut sizes = rng.fork();
        let mut allocate = || {
            let layout = Layout::array::<u8>(sizes.usize(16 << 10..256 << 10))
                .expect("the size is below isize::MAX");
            // SAFETY: the size is not 0.
            (unsafe { pool.alloc(layout) }, layout)
        };
        // SAFETY: each block is freed once, with its layout.
        let free = |(block, layout)| unsafe { pool.dealloc(block, layout) };
        let mut live: Vec<_> = (0..count).map(|_| allocate()).collect();
        let mut replace = || free(std::mem::replace(&mut live[rng.usize(..count)], allocate()));
        // Warm-up: the arena grows until its fragmentation reaches a steady state.
        (0..100 * count).for_each(|_| replace());
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(&mut replace)
        });
        live.into_iter().for_each(free);
    }
}

fn bench_other_calls(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("calls");
    let (mut allocator, weights) =
        (CachingAllocator::<f32>::new(), SharedData::from(vec![0.0_f32; 1 << 20]));
    let pool = allocator.pool().clone();
    let arc = std::sync::Arc::<[f32]>::from(&*weights);
    group.bench_function("caching-allocate", |bencher| {
        bencher.iter(|| allocator.allocate(&[64, 1024]))
    });
    group.bench_function("shared-data-slice", |bencher| {
        bencher.iter(|| weights.slice(black_box(64), 1024))
    });
    group.bench_function("arc-clone", |bencher| bencher.iter(|| arc.clone()));
    group.bench_function("pool-stats", |bencher| bencher.iter(|| pool.stats()));
    group.bench_function("global-stats", |bencher| bencher.iter(global::stats));
    group.bench_function("step", |bencher| bencher.iter(pool_core::step));
    group.bench_function("trim-64-mib", |bencher| {
        let dirty_pages = || {
            let layout = Layout::new::<[u8; 64 << 20]>();
            // SAFETY: the block is written within its size, and freed once with its layout.
            unsafe {
                let block = GlobalPool::new().alloc(layout);
                block.write_bytes(1, layout.size());
                GlobalPool::new().dealloc(block, layout);
            }
        };
        bencher.iter_batched(dirty_pages, |()| global::trim(), criterion::BatchSize::PerIteration);
    });
    global::configure("watch".parse().expect("`watch` is a valid setting"));
    group.bench_function("recorded-block", |bencher| {
        bencher.iter(|| allocate_and_free(&GlobalPool::new(), 64 << 10))
    });
    group.bench_function("span", |bencher| bencher.iter(|| drop(pool_core::span("layer"))));
}

/// A report of a run with one live block in each of `span_count` spans, written in each format.
fn bench_reports(criterion: &mut Criterion) {
    global::configure("report".parse().expect("`report` is a valid setting"));
    let directory = tempfile::tempdir().expect("the temporary directory is writable");
    let mut group = criterion.benchmark_group("write-report");
    for span_count in [30, 3000] {
        let allocate_in_span = |index: usize| {
            let _span = pool_core::span(format!("layer{index}"));
            Vec::<u8, _>::with_capacity_in((64 << 10) + 64 * index, GlobalPool::new())
        };
        let _blocks = Vec::from_iter((0..span_count).map(allocate_in_span));
        for name in ["run.json", "run.html", "run.pb.gz"] {
            let path = directory.path().join(name);
            group.bench_function(BenchmarkId::new(name, span_count), |bencher| {
                bencher.iter(|| global::report().write(&path).expect("the file is writable"))
            });
        }
    }
}

fn main() {
    let mut criterion = common::create_quick_criterion();
    for bench in [
        bench_rent_and_return,
        bench_vectors,
        bench_rent_write_and_return,
        bench_among_live_blocks,
        bench_other_calls,
        bench_reports,
    ] {
        bench(&mut criterion);
    }
    criterion.final_summary();
}
