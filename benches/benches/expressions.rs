//! Array expressions on `PooledArray` and on `Array`, both on the system allocator.

mod common;

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use ndarray::{Array1, Array2, s};

const ROW_COUNT: usize = 16;

/// Times each `$expression` with `$a` and `$b` as ordinary arrays, and as pooled arrays.
macro_rules! bench_expressions {
    ($criterion:expr, $bytes:expr, $arrays:expr, $pooled:expr, |$a:ident, $b:ident| $($name:literal: $expression:expr;)*) => {$(
        let mut group = $criterion.benchmark_group($name);
        bench_expressions!(@one group, "array", $bytes, $arrays, $a, $b, $expression);
        bench_expressions!(@one group, "pooled", $bytes, $pooled, $a, $b, $expression);
        group.finish();
    )*};
    (@one $group:ident, $id:literal, $bytes:expr, $operands:expr, $a:ident, $b:ident, $expression:expr) => {
        $group.bench_function(BenchmarkId::new($id, $bytes), |bencher| {
            bencher.iter(|| {
                #[allow(unused_variables)]
                let [$a, $b] = black_box($operands.each_ref());
                black_box(&$expression);
            });
        });
    };
}

fn bench_size(criterion: &mut Criterion, bytes: usize) {
    let shape = (ROW_COUNT, bytes / size_of::<f32>() / ROW_COUNT);
    let arrays = [1.5_f32, 2.5].map(|value| Array2::from_elem(shape, value));
    let pooled = [1.5_f32, 2.5].map(|value| pool_ndarray::full(shape, value).expect("it fits"));
    let row = &Array1::from_elem(shape.1, 0.5_f32);
    let column = &Array2::from_elem((ROW_COUNT, 1), 0.5_f32);
    let reversed = &arrays[1].slice(s![..;-1, ..]);
    let strided = &arrays[1].slice(s![.., ..;-1]);
    bench_expressions! { criterion, bytes, arrays, pooled, |a, b|
        "add": a + b;
        "scale": a * 2.0;
        "negate": -a;
        "add-row": a + row;
        "add-column": a + column;
        "add-reversed": a + reversed;
        "add-strided": a + strided;
        "chain-of-3": (a + b) * 2.0 - a;
        "two-temporaries": a * a + b * b;
    }
}

fn main() {
    let mut criterion = common::create_quick_criterion();
    for bytes in [1 << 10, 1 << 20, 64 << 20] {
        bench_size(&mut criterion, bytes);
    }
    criterion.final_summary();
}
