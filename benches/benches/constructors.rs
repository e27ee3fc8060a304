//! Each adapter's constructors beside the framework's own: construction, a first write, and the drop.
//!
//! It runs on the system allocator. candle's constructors recycle only through `GlobalPool`, so
//! `BENCH_ALLOCATOR=pool` measures them with recycling.

mod common;

use std::hint::black_box;

use benches::allocators::SelectedAllocator;
use burn::tensor::{Device, Tensor, TensorData};
use candle_core::{CpuStorage, DType, InplaceOp1, Layout};
use criterion::{BenchmarkId, Criterion};
use ndarray::{Array, Array2, ArrayView1, Axis};

#[global_allocator]
static ALLOCATOR: SelectedAllocator = SelectedAllocator;

const ROW_COUNT: usize = 4;
const CPU: &candle_core::Device = &candle_core::Device::Cpu;

/// Times `$native` and `$pooled`, each passed through `$write`.
macro_rules! bench_pairs {
    ($criterion:expr, $framework:literal, $bytes:expr, $write:expr; $($constructor:literal: $native:expr, $pooled:expr;)*) => {$(
        let mut group = $criterion.benchmark_group(concat!($framework, "-", $constructor));
        group.bench_function(BenchmarkId::new("own", $bytes), |bencher| bencher.iter(|| drop(black_box($write($native)))));
        group.bench_function(BenchmarkId::new("pooled", $bytes), |bencher| {
            bencher.iter(|| drop(black_box($write($pooled.expect("the length matches the shape")))));
        });
        group.finish();
    )*};
}

fn increment_elements(values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value += 1.0);
}

fn create_filled_vec(len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    black_box(&mut values).fill(2.0);
    values
}

fn bench_ndarray(criterion: &mut Criterion, source: &[f32]) {
    fn write<A: std::ops::DerefMut<Target = ndarray::ArrayRef2<f32>>>(mut array: A) -> A {
        increment_elements(black_box(&mut array).as_slice_mut().expect("it is contiguous"));
        array
    }
    let (len, shape) = (source.len(), (ROW_COUNT, source.len() / ROW_COUNT));
    let from_vec =
        |values| Array::from_shape_vec(shape, values).expect("the length matches the shape");
    let rows: Vec<_> = source.chunks(shape.1).map(ArrayView1::from).collect();
    bench_pairs! { criterion, "ndarray", 4 * len, write;
        "zeros": Array2::zeros(shape), pool_ndarray::zeros(shape);
        "full": Array::from_elem(shape, 2.0), pool_ndarray::full(shape, 2.0);
        "from-slice": from_vec(source.to_vec()), pool_ndarray::from_slice(shape, source);
        "from-iter": from_vec(source.iter().map(|a| -a).collect()), pool_ndarray::from_iter(shape, source.iter().map(|a| -a));
        "from-fn": from_vec((0..len).map(|i| i as u16 as f32).collect()), pool_ndarray::from_fn(shape, |i| i as u16 as f32);
        "fill-with": from_vec(create_filled_vec(len)), pool_ndarray::fill_with(shape, |output| output.fill(2.0));
        "stack": ndarray::stack(Axis(0), &rows).expect("the rows have equal lengths"), pool_ndarray::stack(shape, source.chunks(shape.1));
    }
}

fn bench_candle(criterion: &mut Criterion, source: &[f32]) {
    use candle_core::Tensor;
    struct Increment;
    impl InplaceOp1 for Increment {
        fn name(&self) -> &'static str {
            "increment"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            let CpuStorage::F32(values) = storage else { candle_core::bail!("not f32") };
            increment_elements(values);
            Ok(())
        }
    }
    let write =
        |tensor: Tensor| tensor.inplace_op1(&Increment).map(|()| tensor).expect("it is f32");
    let unwrap =
        |result: candle_core::Result<Tensor>| result.expect("the length matches the shape");
    let (len, shape) = (source.len(), (ROW_COUNT, source.len() / ROW_COUNT));
    bench_pairs! { criterion, "candle", 4 * len, write;
        "zeros": unwrap(Tensor::zeros(shape, DType::F32, CPU)), pool_candle::zeros::<f32>(shape, CPU);
        "full": unwrap(Tensor::full(2_f32, shape, CPU).and_then(|full| full.contiguous())), pool_candle::full(shape, 2_f32, CPU);
        "from-slice": unwrap(Tensor::from_slice(source, shape, CPU)), pool_candle::from_slice(shape, source, CPU);
        "from-iter": unwrap(Tensor::from_vec(source.iter().map(|a| -a).collect(), shape, CPU)), pool_candle::from_iter(shape, source.iter().map(|a| -a), CPU);
        "from-fn": unwrap(Tensor::from_vec((0..len).map(|i| i as u16 as f32).collect(), shape, CPU)), pool_candle::from_fn(shape, |i| i as u16 as f32, CPU);
        "fill-with": unwrap(Tensor::from_vec(create_filled_vec(len), shape, CPU)), pool_candle::fill_with(shape, |output| output.fill(2_f32), CPU);
        "stack": unwrap(Tensor::new(source.chunks(shape.1).collect::<Vec<_>>(), CPU)), pool_candle::stack(shape, source.chunks(shape.1), CPU);
    }
}

fn bench_burn(criterion: &mut Criterion, source: &[f32]) {
    let write = |tensor: Tensor<2>| tensor + 1.0;
    let (len, shape, device) =
        (source.len(), [ROW_COUNT, source.len() / ROW_COUNT], &Device::flex());
    let from_vec = |values: Vec<f32>| Tensor::from_data(TensorData::new(values, shape), device);
    bench_pairs! { criterion, "burn", 4 * len, write;
        "zeros": Tensor::zeros(shape, device), pool_burn::zeros::<f32, 2>(shape, device);
        "full": Tensor::full(shape, 2.0, device), pool_burn::full(shape, 2_f32, device);
        "from-slice": from_vec(source.to_vec()), pool_burn::from_slice(shape, source, device);
        "from-iter": from_vec(source.iter().map(|a| -a).collect()), pool_burn::from_iter(shape, source.iter().map(|a| -a), device);
        "from-fn": from_vec((0..len).map(|i| i as u16 as f32).collect()), pool_burn::from_fn(shape, |i| i as u16 as f32, device);
        "fill-with": from_vec(create_filled_vec(len)), pool_burn::fill_with(shape, |output| output.fill(2_f32), device);
        "stack": from_vec(source.chunks(shape[1]).collect::<Vec<_>>().concat()), pool_burn::stack(shape, source.chunks(shape[1]), device);
    }
}

fn main() {
    let mut criterion = common::create_quick_criterion();
    for bytes in [1 << 10, 1 << 20, 64 << 20, 256 << 20] {
        let source = vec![0.5; bytes / 4];
        for bench in [bench_ndarray, bench_candle, bench_burn] {
            bench(&mut criterion, &source);
        }
    }
    criterion.final_summary();
}
