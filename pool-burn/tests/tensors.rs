//! Pooled and shared bytes under burn's own operations.

use burn::tensor::{DType, DataError, Device, Int, Tensor, TensorCreationOptions, TensorData};
use pool_burn::{BufferError, Error, SharedData, Storable, TensorError, TensorPool, with_pool};

fn read_values(tensor: Tensor<1>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

#[test]
fn a_lease_backs_a_tensor_without_a_copy_and_is_returned_on_drop() {
    let pool = TensorPool::new();
    let lease = pool.try_rent_full(&[64], 2.0_f64).unwrap();
    let address = lease.as_ptr().cast();
    let data = (pool_burn::from_lease([8, 8], lease, (&Device::flex(), DType::F64)).unwrap() + 1.0)
        .into_data();
    assert_eq!((data.as_bytes().as_ptr(), data.as_slice::<f64>().unwrap()[63]), (address, 3.0));
    let copy = data.clone();
    assert_eq!(pool.stats().busy_bytes, 1024, "the copy is pooled too");
    std::thread::spawn(move || drop((data, copy))).join().unwrap();
    assert_eq!((pool.stats().busy_bytes, pool.stats().free_bytes), (0, 1024));
}

#[test]
fn a_write_to_a_clone_does_not_change_the_original() {
    let pool = TensorPool::new();
    let original = with_pool(&pool).full([4], 1.0_f32, &Device::flex()).unwrap();
    let changed = original.clone().slice_fill(0..1, 9.0);
    assert_eq!(
        (read_values(changed), read_values(original)),
        (vec![9.0, 1.0, 1.0, 1.0], vec![1.0; 4])
    );
    assert_eq!(pool.stats().busy_bytes, 0);
}

#[test]
fn models_share_weights_until_one_writes() {
    static FLASH: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    let (pool, layer) = (TensorPool::new(), SharedData::from_static(&FLASH).slice(2, 4).unwrap());
    let [reader, writer] = [(); 2]
        .map(|()| with_pool(&pool).from_shared([4], layer.clone(), &Device::flex()).unwrap());
    assert_eq!(pool.stats().busy_bytes, 0);
    let written = writer * 2.0;
    assert_eq!(pool.stats().busy_bytes, 16);
    assert_eq!(read_values(written), [6.0, 8.0, 10.0, 12.0]);
    assert_eq!(reader.into_data().as_bytes().as_ptr(), FLASH[2..].as_ptr().cast());
}

#[test]
fn a_bool_tensor_never_exposes_stale_bits() {
    let pool = TensorPool::new();
    drop(pool.try_rent_full(&[3], 7_u8));
    let mask = with_pool(&pool).fill_with([3], |mask| mask[1] = true, &Device::flex()).unwrap();
    assert_eq!(mask.try_into_vec_as::<bool>().unwrap(), [false, true, false]);
}

#[test]
fn a_backend_without_a_pool_has_no_statistics() {
    assert_eq!(
        (
            pool_burn::device::stats(&Device::flex()),
            pool_burn::device::trim(&Device::flex()).unwrap()
        ),
        (None, 0)
    );
}

/// Compares each constructor's dtype and values with those of `Tensor::from_data`.
fn assert_matches_from_data<E: Storable + pool_burn::Element>(
    values: [E; 4],
    options: TensorCreationOptions,
) {
    let (pool, shape, options) = (TensorPool::new(), [2, 2], || options.clone());
    let (pooled, data) = (with_pool(&pool), SharedData::from(values.to_vec()));
    let get_expected = |values: [E; 4]| {
        Tensor::<2, E::Kind>::from_data(TensorData::new(values.to_vec(), shape), options())
    };
    let tensors = [
        pooled.from_slice(shape, &values, options()),
        pooled.from_iter(shape, values, options()),
        pooled.from_fn(shape, |index| values[index], options()),
        pooled.fill_with(shape, |output| output.copy_from_slice(&values), options()),
        pooled.stack(shape, values.chunks(2), options()),
        pooled.from_shared(shape, data.clone(), options()),
        pooled.from_storage(shape, data, options()),
        pool_burn::from_lease(shape, pool.try_rent_from_slice(&shape, &values).unwrap(), options()),
    ];
    for (index, tensor) in tensors.into_iter().enumerate() {
        assert_eq!(tensor.unwrap().into_data(), get_expected(values).into_data(), "tensor {index}");
    }
    let full = pooled.full(shape, values[0], options()).unwrap();
    assert_eq!(pool.stats().busy_bytes, 4 * full.dtype().size());
    assert_eq!(full.into_data(), get_expected([values[0]; 4]).into_data());
}

#[test]
fn constructors_give_the_dtype_and_values_that_burn_gives() {
    let create_options = |dtype| TensorCreationOptions { device: Device::flex(), dtype };
    for dtype in [None, Some(DType::F64), Some(DType::F16), Some(DType::BF16)] {
        assert_matches_from_data([0.1_f64, -2.5, 1e-9, 3.0], create_options(dtype));
    }
    for dtype in [None, Some(DType::I64), Some(DType::U8)] {
        assert_matches_from_data([1_i64, 0, 255, 7], create_options(dtype));
    }
}

#[test]
fn a_tensor_of_an_untyped_literal_is_accepted_by_a_default_layer() {
    let device = Device::flex();
    let input = pool_burn::full([2, 256], 0.5, &device).unwrap();
    assert_eq!(input.matmul(Tensor::ones([256, 1], &device)).sum().into_scalar::<f32>(), 256.0);
    let labels = pool_burn::full([2], 1, &device).unwrap();
    assert_eq!(labels.dtype(), Tensor::<1, Int>::full([2], 1, &device).dtype());
}

#[test]
fn zeros_has_the_dtype_of_its_options_or_else_of_its_type_argument() {
    let device = Device::flex();
    assert_eq!(pool_burn::zeros::<f64, 1>([2], &device).unwrap().dtype(), DType::F64);
    assert_eq!(pool_burn::zeros::<f64, 1>([2], (&device, DType::F16)).unwrap().dtype(), DType::F16);
}

#[cfg(feature = "train")]
#[test]
fn batches_have_the_default_dtypes_unless_others_are_set() {
    use burn::data::dataloader::batcher::Batcher;

    let batcher = pool_burn::train::PooledBatcher::<f64, 2>::new([2]);
    let configured = batcher.clone().with_row_dtype(DType::F64).with_label_dtype(DType::U8);
    for (batcher, expected) in
        [(batcher, (DType::F32, DType::I32)), (configured, (DType::F64, DType::U8))]
    {
        let (rows, labels) = batcher.batch(vec![([0.5; 2], 7_i64)], &Device::flex());
        assert_eq!((rows.dtype(), labels.dtype()), expected);
    }
}

#[test]
fn errors_name_their_cause_and_convert_to_data_error() {
    let (pool, device) = (TensorPool::new(), Device::flex());
    assert!(matches!(
        with_pool(&pool).zeros::<f32, 2>([1 << 30, 1 << 30], &device),
        Err(TensorError::Buffer(BufferError::Pool { cause: Error::OutOfMemory { .. }, .. }))
    ));
    assert!(with_pool(&pool).zeros::<f32, 3>([usize::MAX, 2, 0], &device).is_err());
    let mismatch = pool_burn::full([2], 0.5_f32, (&device, DType::I32)).unwrap_err();
    assert_eq!(mismatch.to_string(), "cannot create a tensor of dtype I32 from F32 values");
    assert!(matches!(
        pool_burn::from_slice([2, 3], &[0.5_f32; 5], &device).map_err(DataError::from),
        Err(DataError::ElementCountMismatch { expected: 6, actual: 5 })
    ));
}
