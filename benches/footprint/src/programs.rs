//! Fixed programs, one for each way in which a caching allocator can do harm.
//!
//! What a program leaks is still live when the RSS is read after the delay.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::iter::repeat_with;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::child::allocate_timed;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub struct FixedProgram {
    pub name: &'static str,
    pub run: fn(),
    /// Overrides the default ratio.
    pub max_rss_ratio: Option<f64>,
    /// Overrides the default traffic during the delay.
    pub traffic_interval: Option<Duration>,
}

const fn define(name: &'static str, run: fn()) -> FixedProgram {
    FixedProgram { name, run, max_rss_ratio: None, traffic_interval: None }
}

pub static PROGRAMS: &[FixedProgram] = &[
    define("capacity-4m", || {
        drop(collect(500, || write_prefix(Vec::with_capacity(4 * MIB), 4 * KIB)))
    }),
    define("capacity-64k", || {
        drop(collect(10_000, || write_prefix(Vec::with_capacity(64 * KIB), 4 * KIB)))
    }),
    define("hash-maps", fill_hash_maps_sparsely),
    define("doubling", || drop(collect(1000, || grow_by_doubling(1100 * KIB)))),
    define("large-requests", serve_large_requests),
    define("zeros-512k", || drop(collect(2000, || write_zeros(512 * KIB, 4 * KIB)))),
    define("kv-cache", fill_kv_caches),
    define("setuid", write_sparse_zeros_after_setuid),
    define("padded", || (0..200).for_each(|_| drop(write_zeros(16 * MIB, 12 * MIB)))),
    define("padded-batch", fill_padded_batches),
    define("push-to-zeros", || black_box(write_zeros(1024 * MIB, 0)).push(1)),
    define("shrink-zeros", shrink_filled_zeros),
    define("aligned-2m", || allocate_aligned(256, 2 * MIB)),
    define("aligned-32", || allocate_aligned(2_000_000, 32)),
    define("holes", || {
        let _survivors = leave_holes(1000, 1500 * KIB, 150 * KIB);
        drop(write_prefix(allocate_timed(1500 * KIB * 1000), 1500 * KIB * 1000));
    }),
    define("holes-kept", || std::mem::forget(leave_holes(1000, 1500 * KIB, 150 * KIB))),
    define("server", || {
        let blocks = collect(3000, || fill_block(200 * KIB));
        std::mem::forget(blocks.into_iter().step_by(8).collect::<Vec<_>>());
    }),
    define("free-800m", || drop(collect(100, || fill_block(8 * MIB)))),
    FixedProgram { max_rss_ratio: Some(1.3), ..define("c-malloc", switch_to_c_malloc) },
    define("parked-threads", park_threads),
    define("small-then-tensors", || {
        collect(256 * KIB, || fill_block(4 * KIB)).into_iter().rev().for_each(drop);
        drop(collect(256, || fill_block(4 * MIB)));
    }),
    define("key-destructors", allocate_in_key_destructors),
    define("survivors", || {
        std::mem::forget(leave_holes(100, 2 * MIB, 16 * KIB));
        pool_core::global::trim();
    }),
    define("address-limit", || {
        let limit = libc::rlimit { rlim_cur: 2 << 30, rlim_max: 2 << 30 };
        // SAFETY: the pointer is to a valid `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        drop([700, 750].map(|mib| write_prefix(Vec::with_capacity(mib * MIB), 64 * MIB)));
    }),
    define("fork", fork_after_reservations),
    define("mlockall", || {
        // SAFETY: `mlockall` has no preconditions.
        assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0, "mlockall needs CAP_IPC_LOCK");
        drop(collect(16, || fill_block(2 * MIB)));
    }),
    FixedProgram {
        traffic_interval: Some(Duration::from_millis(1)),
        ..define("many-holes", || std::mem::forget(leave_holes(30_000, 24 * KIB, 16 * KIB)))
    },
    define("concatenation", grow_by_concatenation),
];

pub fn find_program(name: &str) -> Option<&'static FixedProgram> {
    PROGRAMS.iter().find(|program| program.name == name)
}

fn collect<T>(count: usize, create: impl FnMut() -> T) -> Vec<T> {
    black_box(repeat_with(create).take(count).collect())
}

fn fill_block(len: usize) -> Vec<u8> {
    black_box(vec![1; len])
}

fn write_prefix(mut vector: Vec<u8>, len: usize) -> Vec<u8> {
    vector.resize(len, 1);
    black_box(vector)
}

fn write_zeros(len: usize, written_len: usize) -> Vec<u8> {
    let mut zeros = black_box(vec![0; len]);
    zeros[..written_len].fill(1);
    black_box(zeros)
}

fn grow_by_doubling(len: usize) -> Vec<u8> {
    let mut vector = Vec::new();
    (0..len / KIB).for_each(|_| vector.extend_from_slice(&[1; KIB]));
    vector
}

/// Allocates pairs of blocks, frees the first of each, and returns the second.
fn leave_holes(pair_count: usize, hole_len: usize, survivor_len: usize) -> Vec<Vec<u8>> {
    let pairs = collect(pair_count, || (fill_block(hole_len), fill_block(survivor_len)));
    pairs.into_iter().map(|(_, survivor)| survivor).collect()
}

fn fill_hash_maps_sparsely() {
    collect(200, || {
        let mut map = HashMap::<u64, [u64; 7]>::with_capacity(100_000);
        map.extend((0..20).map(|key| (key, [key; 7])));
        map
    });
}

fn serve_large_requests() {
    let (mut rng, mut live) = (Rng::with_seed(0), VecDeque::new());
    for _ in 0..1000 {
        let capacity = rng.usize(64 * MIB..256 * MIB);
        live.truncate(15);
        live.push_front(write_prefix(Vec::with_capacity(capacity), capacity / 32));
    }
}

/// The buffers of candle's `KvCache::new(2, 4096)`, for 8 layers of 8 heads of 64.
fn fill_kv_caches() {
    let run_session = |token_count: usize| {
        collect(2 * 8, || {
            let _projection = black_box(vec![1.0_f32; 8 * token_count * 64]);
            let mut cache = black_box(vec![0.0_f32; 8 * 4096 * 64]);
            cache.chunks_mut(4096 * 64).for_each(|head| head[..token_count * 64].fill(1.0));
            cache
        })
    };
    drop(run_session(520));
    collect(6, || run_session(48));
}

fn write_sparse_zeros_after_setuid() {
    // SAFETY: `setuid` has no preconditions. It fails for a user who is already unprivileged.
    unsafe { libc::setuid(65534) };
    collect(32, || {
        let mut zeros = write_zeros(64 * MIB, 0);
        zeros.iter_mut().step_by(MIB).for_each(|byte| *byte = 1);
        zeros
    });
}

fn fill_padded_batches() {
    let mut rng = Rng::with_seed(0);
    for _ in 0..300 {
        let mut batch = black_box(vec![0.0_f32; 32 * 256 * 384]);
        batch.chunks_mut(256 * 384).for_each(|item| item[..rng.usize(20..=256) * 384].fill(1.0));
        black_box(batch);
    }
}

fn shrink_filled_zeros() {
    let mut zeros = write_zeros(1024 * MIB, 1024 * MIB);
    zeros.truncate(1000 * MIB);
    zeros.shrink_to_fit();
    black_box(zeros);
}

fn allocate_aligned(block_count: usize, size: usize) {
    let layout = Layout::from_size_align(size, size).unwrap();
    // SAFETY: the size is not 0, and each block is checked, written within its size and freed once.
    unsafe {
        let blocks = collect(block_count, || {
            let block = alloc(layout);
            assert!(!block.is_null());
            block.write_bytes(1, size);
            block
        });
        blocks.into_iter().for_each(|block| dealloc(block, layout));
    }
}

fn switch_to_c_malloc() {
    drop(collect(100, || fill_block(8 * MIB)));
    // SAFETY: each block is checked, written within its size and freed once.
    unsafe {
        let blocks = collect(100, || {
            let block = libc::malloc(8 * MIB);
            assert!(!block.is_null());
            black_box(libc::memset(block, 1, 8 * MIB))
        });
        blocks.into_iter().for_each(|block| libc::free(block));
    }
}

fn churn_small_blocks() {
    (0..8).for_each(|_| drop(collect(3 * KIB, || fill_block(KIB))));
}

fn park_threads() {
    for _ in 0..256 {
        let barrier = Arc::new(Barrier::new(2));
        let worker_barrier = barrier.clone();
        thread::spawn(move || {
            churn_small_blocks();
            worker_barrier.wait();
            loop {
                thread::park();
            }
        });
        barrier.wait();
    }
    pool_core::global::trim();
}

fn allocate_in_key_destructors() {
    extern "C" fn run_destructor(_: *mut libc::c_void) {
        churn_small_blocks();
    }
    extern "C" fn set_key(key: *mut libc::c_void) -> *mut libc::c_void {
        // SAFETY: the key was created below, and its value is never dereferenced.
        unsafe { libc::pthread_setspecific(key.addr() as _, std::ptr::dangling()) };
        std::ptr::null_mut()
    }

    // SAFETY: each pointer is to a local of the right type, and each thread is joined once.
    unsafe {
        let (mut key, mut thread) = (0, std::mem::zeroed());
        assert_eq!(libc::pthread_key_create(&mut key, Some(run_destructor)), 0);
        for _ in 0..200 {
            let argument = std::ptr::without_provenance_mut(key as usize);
            assert_eq!(libc::pthread_create(&mut thread, std::ptr::null(), set_key, argument), 0);
            libc::pthread_join(thread, std::ptr::null_mut());
        }
    }
    pool_core::global::trim();
}

fn fork_after_reservations() {
    use procfs::Current;
    let half_of_memory = procfs::Meminfo::current().unwrap().mem_total as usize / 2;
    drop(collect(2, || write_prefix(Vec::with_capacity(half_of_memory), 16 * MIB)));
    // SAFETY: the child only exits.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "fork failed: {}", std::io::Error::last_os_error());
        if child == 0 {
            libc::_exit(0);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
}

/// 24 caches grow to 7.5 MB each, by a new vector at each step.
fn grow_by_concatenation() {
    let (mut caches, row) = (vec![Vec::new(); 24], vec![1_u8; 75_000]);
    for _ in 0..100 {
        caches.iter_mut().for_each(|cache| *cache = black_box([cache.as_slice(), &row].concat()));
    }
}
