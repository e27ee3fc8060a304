//! The operators of `PooledArray`, compared with ndarray's.

#![allow(clippy::op_ref, reason = "each combination of values and references is a separate impl")]

use ndarray::{Array, Array2, ArrayD, Axis, IxDyn, ShapeBuilder, array};
use num_complex::Complex;
use pool_ndarray::{PooledArray, TensorPool, with_pool};

/// Returns an array that broadcasts to `shape`, in a random memory order and axis direction.
fn generate_operand(rng: &mut fastrand::Rng, shape: &[usize]) -> ArrayD<i32> {
    let first_axis = rng.usize(..=shape.len()) * rng.usize(..2);
    let lens = shape[first_axis..].iter().map(|&len| if rng.u8(..4) == 0 { 1 } else { len });
    let shape = IxDyn(&Vec::from_iter(lens)).set_f(rng.bool());
    let mut array = Array::from_shape_simple_fn(shape, || rng.i32(1..20));
    if array.ndim() > 0 && rng.u8(..4) == 0 {
        array.invert_axis(Axis(0));
    }
    array
}

macro_rules! assert_all_equal {
    ($expected:expr; $($actual:expr),* $(,)?) => {{
        let expected = $expected;
        $(assert_eq!($actual.view(), expected, stringify!($actual));)*
    }};
}

macro_rules! test_operators {
    ($($name:ident: $op:tt $assign:tt;)*) => {$(
        #[test]
        fn $name() {
            let mut rng = fastrand::Rng::with_seed(0);
            for _ in 0..500 {
                let shape = Vec::from_iter((0..rng.usize(..5)).map(|_| [0, 1, 2, 2, 3, 3, 8][rng.usize(..7)]));
                let [x, y] = [(); 2].map(|()| generate_operand(&mut rng, &shape));
                let [a, b] = [&x, &y].map(|array| || PooledArray::from(array.clone()));
                assert_all_equal!(&x $op &y;
                    &a() $op &b(), &a() $op b(), &a() $op &y, &a() $op &*y, &a() $op y.clone(),
                    a() $op &b(), a() $op b(), a() $op &y, a() $op &*y, a() $op y.view(),
                    &x $op &b(), &x $op b(), &*x $op &b(), &*x $op b(),
                    x.clone() $op &b(), x.clone() $op b(),
                );
                assert_all_equal!(&x $op 3; &a() $op 3, a() $op 3);
                assert_all_equal!(30 $op &y; 30 $op &b(), 30 $op b());

                let full = x.broadcast((&x + &y).raw_dim()).unwrap().to_owned();
                let [mut p, mut q, mut r, mut s] = [(); 4].map(|()| PooledArray::from(full.clone()));
                let (mut t, mut u) = (full.clone(), full.clone());
                p $assign &b();
                q $assign &y;
                r $assign &*y;
                s $assign 3;
                t $assign &b();
                *u $assign &b();
                assert_all_equal!(&full $op &y; p, q, r, t, u);
                assert_all_equal!(&full $op 3; s);
            }
        }
    )*};
}

// One operator of each kind: the macro that implements them is the same for the others.
test_operators! {
    subtraction_matches_ndarray: - -=;
    division_matches_ndarray: / /=;
    left_shift_matches_ndarray: << <<=;
}

#[test]
fn each_operator_applies_its_own_function() {
    let a = pool_ndarray::from_slice(2, &[13, -6]).unwrap();
    let actual =
        [&a + 5, &a * 5, &a % 5, &a & 5, &a | 5, &a ^ 5, &a >> 1, -&a, !&a, -a.clone(), !a];
    let expected = [
        [18, -1],
        [65, -30],
        [3, -1],
        [5, 0],
        [13, -1],
        [8, -1],
        [6, -3],
        [-13, 6],
        [-14, 5],
        [-13, 6],
        [-14, 5],
    ];
    assert_eq!(actual.map(|array| [array[0], array[1]]), expected);
}

#[test]
fn float_and_complex_scalars_work_on_both_sides() {
    let mut a = pool_ndarray::from_slice(2, &[1.0_f32, 4.0]).unwrap();
    a += 1.0;
    assert_eq!(10.0 / &a * 2.0, array![10.0, 4.0]);
    let z = pool_ndarray::full(1, Complex::new(1.0_f64, 2.0)).unwrap();
    assert_eq!(Complex::<f64>::I * (&z * 2.0) + Complex::ONE, array![Complex::new(-3.0, 2.0)]);
}

#[test]
fn an_owned_operand_is_reused_and_other_results_are_rented_from_its_pool() {
    let pool = TensorPool::new();
    let create = |shape: (usize, usize)| with_pool(&pool).full(shape, 1.0_f32).unwrap();
    let (matrix, row) = (create((4, 4)), create((1, 4)));
    let address = matrix.as_ptr();
    let result = row.clone() - (&row + -(matrix * 2.0 + &row));
    assert_eq!((result.as_ptr(), result.view()), (address, Array2::from_elem((4, 4), 3.0).view()));

    let busy_bytes = pool.stats().busy_bytes;
    let _results = (&result + &row, &array![1.0] + &result, create((4, 1)) + &row, &result * 2.0);
    assert_eq!(pool.stats().busy_bytes - busy_bytes, 4 * 64);
}

#[test]
fn a_warm_loop_of_arithmetic_allocates_nothing() {
    let a = pool_ndarray::full((100, 300), 1.0_f32).unwrap();
    let (row, column) = (Array::ones(300), pool_ndarray::full((100, 1), 2.0_f32).unwrap());
    let run_iteration = || {
        let mut sum = (&a + &a) * 2.0 - &row / &column + -&a;
        sum += &(&column * &row);
        let mask = pool_ndarray::zip_with(&column, &sum, |a, b| a < b).unwrap();
        assert_eq!((sum[[99, 299]], mask[[99, 299]]), (4.5, true));
    };
    run_iteration();
    let allocations = allocation_counter::measure(|| (0..10).for_each(|_| run_iteration()));
    assert_eq!(allocations.count_total, 0);
}

#[test]
#[should_panic = "cannot broadcast shapes [2, 3] and [4]"]
fn incompatible_shapes_panic_with_both_shapes() {
    let _ = &Array2::zeros((2, 3)) - pool_ndarray::full(4, 1.0_f32).unwrap();
}
