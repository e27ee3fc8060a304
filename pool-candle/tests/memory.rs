//! Peak heap bytes beside candle's. The cases share one test, since the counter is process-wide.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use pool_candle::{checkpoint, loss, ops};

struct CountingAllocator;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every block comes from `System`, and returns to it with the same layout.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc` requires of the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `block` is live and came from `alloc` with `layout`, so it is from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Checks the ratio of the peaks of accumulating `batch_count` backward passes.
fn check_peak_ratio(
    name: &str,
    max_ratio: f64,
    batch_count: usize,
    forward_passes: [&dyn Fn() -> Result<Tensor>; 2],
) {
    let [actual, reference] = forward_passes.map(|forward| {
        let (mut gradients, baseline) = (GradStore::default(), LIVE_BYTES.load(Relaxed));
        PEAK_BYTES.store(baseline, Relaxed);
        for _ in 0..batch_count {
            gradients.extend(forward().unwrap().backward().unwrap()).unwrap();
        }
        (PEAK_BYTES.load(Relaxed) - baseline) as f64
    });
    assert!(actual <= max_ratio * reference, "{name}: {actual} bytes, and {reference} in candle");
}

fn create_var(dims: &[usize]) -> Tensor {
    Var::ones(dims, DType::F32, &Device::Cpu).unwrap().into_inner()
}

#[test]
fn operations_lower_the_peak() -> Result<()> {
    // The matrix kernels allocate a buffer per thread at first use, which must precede the cases.
    rayon::broadcast(|_| create_var(&[40, 40]).matmul(&create_var(&[40, 40])).unwrap());
    create_var(&[40, 40]).matmul(&create_var(&[40, 40]))?;

    let input = create_var(&[4096, 4]);
    let layer = candle_nn::Linear::new(create_var(&[4, 4]), Some(create_var(&[4])));
    let fused = pool_candle::Linear::from(layer.clone());
    let apply_layers =
        |layer: &dyn Module| (0..4).try_fold(input.clone(), |x, _| layer.forward(&x));
    check_peak_ratio("Linear", 0.8, 2, [&|| apply_layers(&fused), &|| apply_layers(&layer)]);

    let apply_block = |input: &Tensor| (0..8).try_fold(input.clone(), |x, _| x.neg());
    let plain = || (0..16).try_fold(input.clone(), |x, _| apply_block(&x));
    let checkpointed = || (0..16).try_fold(input.clone(), |x, _| checkpoint(&x, apply_block));
    check_peak_ratio("checkpoint", 0.25, 1, [&checkpointed, &plain]);

    let head = candle_nn::Linear::new(create_var(&[128, 4]), None);
    let targets = Tensor::zeros(4096, DType::U32, &Device::Cpu)?;
    let plain = || candle_nn::loss::cross_entropy(&head.forward(&input)?, &targets);
    let chunked = || loss::linear_cross_entropy(&input, &head, &targets);
    check_peak_ratio("linear_cross_entropy", 0.1, 1, [&chunked, &plain]);

    let input = create_var(&[1, 1, 768, 2]);
    let plain = || candle_nn::ops::softmax(&input.matmul(&input.t()?)?, D::Minus1)?.matmul(&input);
    let tiled = || ops::sdpa(&input, &input, &input, None, false, 1.0, 1.0);
    check_peak_ratio("sdpa", 0.15, 1, [&tiled, &plain]);
    ops::force_composed(Some(1));
    check_peak_ratio("composed sdpa", 0.15, 1, [&tiled, &plain]);
    Ok(())
}
