//! Pooled arrays in ordinary ndarray code.

use ndarray::{
    Array, Array1, Array2, ArrayRef2, Axis, ErrorKind, IxDyn, Order, ShapeBuilder, ShapeError, Zip,
    array, azip, s,
};
use pool_ndarray::{
    ArrayError, BufferError, Error, PooledArray, SharedData, TensorPool, with_pool,
};

#[test]
fn functions_zips_and_macros_accept_a_pooled_array() {
    fn trace(matrix: &ArrayRef2<i32>) -> i32 {
        matrix.diag().sum()
    }
    let mut pooled = pool_ndarray::from_iter((2, 2), 1..5).unwrap();
    let copy = pooled.clone();
    azip!((a in &mut pooled, &b in &copy) *a += b);
    Zip::from(&mut pooled).and(&array![[1, 1], [1, 1]]).for_each(|a, b| *a += b);
    assert_eq!((trace(&pooled), &*pooled - &*copy), (12, array![[2, 3], [4, 5]]));
    assert_eq!(pooled.mapv_into(|a| -a), array![[-3, -5], [-7, -9]]);
}

#[test]
fn both_memory_orders_and_dynamic_dimensions_match_ndarray() {
    for is_f in [false, true] {
        let shape = IxDyn(&[2, 3, 4]).set_f(is_f);
        let expected = Array::from_shape_vec(shape.clone(), (0..24).collect()).unwrap();
        let pooled = pool_ndarray::from_iter(shape, 0..24).unwrap();
        let doubled = pool_ndarray::map(&pooled, |a| 2 * a).unwrap();
        assert_eq!(
            (doubled.strides(), doubled.clone().strides()),
            (expected.strides(), expected.strides())
        );
        assert_eq!(doubled, &expected * 2);
        let flat = ((6, 4), if is_f { Order::F } else { Order::C });
        assert_eq!(
            pooled.into_shape_with_order(flat).unwrap(),
            expected.into_shape_with_order(flat).unwrap()
        );
    }
}

#[test]
fn any_slice_becomes_an_ordinary_array_in_the_same_buffer() {
    let expected = Array::from_shape_vec((4, 6), (0..24).collect()).unwrap();
    for slice in
        [s![.., ..], s![1.., 2..5], s![..;-1, 1..;2], s![2..3, ..;-3], s![..2, ..], s![1..1, ..]]
    {
        let pool = TensorPool::new();
        let sliced =
            with_pool(&pool).from_iter((4, 6), 0..24).unwrap().slice_move(slice).reversed_axes();
        let array = sliced.into_array();
        assert_eq!(array, expected.slice(slice).t());
        with_pool(&pool).recycle(array);
        assert_eq!((pool.stats().busy_bytes, pool.stats().free_bytes), (0, 96));
    }
}

#[test]
fn results_ignore_stale_values_in_their_buffer() {
    let pool = TensorPool::new();
    let pooled = with_pool(&pool);
    for inner in [0, 3] {
        drop(pooled.full((2, 2), f32::NAN).unwrap());
        let (left, right) = (Array2::from_elem((2, inner), 1.5_f32), Array2::ones((inner, 2)));
        assert_eq!(pooled.dot(&left, &right).unwrap(), left.dot(&right));
    }
    let matrix = array![[1, 2], [3, 4]];
    assert_eq!(pooled.dot(&matrix, &matrix).unwrap(), matrix.dot(&matrix));
    assert_eq!(
        pooled.zip_with(&matrix, &array![10, 20], |a, b| a + b).unwrap(),
        array![[11, 22], [13, 24]]
    );
    assert!(pooled.zip_with(&matrix, &array![1, 2, 3], |a, b| a + b).is_err());
    assert!(pooled.dot(&matrix, &Array2::zeros((3, 3))).is_err());
    assert_eq!(pool.stats().misses, 1);
}

#[test]
fn only_the_last_owner_recycles_a_shared_array() {
    let (pool, array) = (TensorPool::new(), Array2::<f64>::ones((4, 4)).into_shared());
    assert!(!with_pool(&pool).recycle_arc(array.clone()));
    assert!(with_pool(&pool).recycle_arc(array));
    assert_eq!(pool.stats().free_bytes, 128);
}

#[test]
fn shared_data_is_viewed_without_a_copy() {
    let layer = SharedData::from_static(&[0_u8, 1, 2, 3, 4]).slice(1, 4).unwrap();
    let view = pool_ndarray::view((2, 2), &layer).unwrap();
    assert_eq!((view.as_ptr(), view.sum_axis(Axis(0))), (layer.as_ptr(), array![4, 6]));
    assert!(pool_ndarray::view((1, 3), &layer).is_err());
}

#[test]
fn any_slice_of_an_array_converts_without_a_copy() {
    for slice in [s![.., ..], s![1.., 2..5], s![..;-1, 1..;2], s![2..3, ..;-3], s![1..1, ..]] {
        let array =
            Array::from_shape_fn((4, 6), |(row, column)| 6 * row + column).slice_move(slice);
        let (expected, address) = (array.clone(), array.as_ptr());
        let pooled = PooledArray::from(array);
        assert!(pooled.is_empty() || pooled.as_ptr() == address);
        assert_eq!(&pooled + 1, &expected + 1);
        assert_eq!(expected, Array::from(pooled));
    }
}

#[test]
fn from_shape_fn_passes_indices_in_both_memory_orders() {
    for is_f in [false, true] {
        let (shape, value) = ((2, 3, 4).set_f(is_f), |(a, b, c)| 100 * a + 10 * b + c);
        let (pooled, expected) = (
            pool_ndarray::from_shape_fn(shape, value).unwrap(),
            Array::from_shape_fn(shape, value),
        );
        assert_eq!((pooled.strides(), pooled.view()), (expected.strides(), expected.view()));
    }
    let dynamic = pool_ndarray::from_shape_fn(vec![2, 2], |index| index[0] - index[1] / 2).unwrap();
    assert_eq!(dynamic, array![[0, 0], [1, 1]].into_dyn());
}

#[test]
fn a_mutable_reference_iterates_in_logical_order() {
    let mut array = pool_ndarray::zeros((2, 2).f()).unwrap();
    let mut count = 0;
    for element in &mut array {
        count += 1;
        *element = count;
    }
    assert_eq!(array, array![[1, 2], [3, 4]]);
}

#[test]
fn bool_arrays_never_expose_stale_bits() {
    let pool = TensorPool::new();
    drop(with_pool(&pool).full(3, 7_u8));
    let mask = with_pool(&pool).fill_with(3, |mask| mask[1] = true).unwrap();
    assert_eq!((mask.mapv(u8::from), pool.stats().hits), (array![0, 1, 0], 1));
    let is_positive = pool_ndarray::map(&array![-1.0, 2.0, 3.0], |&value| value > 0.0).unwrap();
    assert_eq!((!&mask & is_positive).into_array(), array![false, false, true]);
}

#[test]
fn dot_with_a_pooled_argument_matches_ndarray_and_is_rented() {
    let pool = TensorPool::new();
    let matrix = array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let vector = array![1.0, -1.0, 2.0];
    let a = with_pool(&pool).map(&matrix, f64::clone).unwrap();
    let transposed = a.clone().reversed_axes();
    let v = with_pool(&pool).map(&vector, f64::clone).unwrap();
    drop([4, 2, 2].map(|len| with_pool(&pool).full(len, f64::NAN)));
    let busy_bytes = pool.stats().busy_bytes;

    let products = (a.dot(&transposed), matrix.dot(&v), v.dot(&transposed));
    assert_eq!(pool.stats().busy_bytes - busy_bytes, 8 * (4 + 2 + 2));
    assert_eq!(products.0, matrix.dot(&matrix.t()));
    assert_eq!([products.1, products.2], [array![5.0, 11.0], array![5.0, 11.0]]);
    assert_eq!(v.dot(&v), 6.0);
    let ordinary: Array1<f64> = a.dot(&vector);
    assert_eq!(ordinary, array![5.0, 11.0]);

    let (a, transposed, v) = (a.into_dyn(), transposed.into_dyn(), v.into_dyn());
    for (left, right) in [(&a, &transposed), (&a, &v), (&v, &transposed), (&v, &v)] {
        assert_eq!(
            ndarray::linalg::Dot::dot(&**left, right),
            ndarray::linalg::Dot::dot(&**left, &**right)
        );
    }
}

#[test]
fn errors_name_their_cause_and_convert_to_shape_error() {
    let (matrix, pool) = (Array2::<f32>::zeros((2, 3)), TensorPool::new());
    let out_of_memory = with_pool(&pool).zeros::<f32, _>((1 << 30, 1 << 30)).unwrap_err();
    assert!(matches!(
        out_of_memory,
        ArrayError::Buffer(BufferError::Pool { cause: Error::OutOfMemory { .. }, .. })
    ));
    for (error, message, kind) in [
        (out_of_memory, "cannot allocate 4611686018427387904 bytes", ErrorKind::Overflow),
        (
            pool_ndarray::zeros::<u8, _>((0, usize::MAX)).unwrap_err(),
            "overflows",
            ErrorKind::Overflow,
        ),
        (
            pool_ndarray::zip_with(&matrix, &array![1.0, 2.0], |a, b| a + b).unwrap_err(),
            "cannot broadcast shapes [2, 3] and [2]",
            ErrorKind::IncompatibleShape,
        ),
        (
            pool_ndarray::dot(&matrix, &matrix).unwrap_err(),
            "matrix product of shapes [2, 3] and [2, 3]",
            ErrorKind::IncompatibleShape,
        ),
    ] {
        assert!(error.to_string().contains(message), "{error}");
        assert_eq!(ShapeError::from(error).kind(), kind);
    }
}

#[test]
fn a_literal_has_the_element_type_that_ndarray_infers() {
    let (pooled, expected) = (pool_ndarray::full(1, 0.5).unwrap(), Array::from_elem(1, 0.5));
    assert_eq!(std::any::type_name_of_val(&pooled[0]), std::any::type_name_of_val(&expected[0]));
}

#[cfg(feature = "serde")]
#[test]
fn serde_uses_the_format_of_array() {
    let pooled = pool_ndarray::from_iter((2, 3).f(), 0..6).unwrap();
    let json = serde_json::to_string(&pooled).unwrap();
    assert_eq!(json, serde_json::to_string(&array![[0, 2, 4], [1, 3, 5]]).unwrap());
    assert_eq!(serde_json::from_str::<PooledArray<i32, ndarray::Ix2>>(&json).unwrap(), pooled);
}
