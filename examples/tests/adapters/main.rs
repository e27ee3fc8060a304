//! The conformance suite: each adapter over each source, without `GlobalPool`.

#![cfg(all(feature = "burn", feature = "candle", feature = "ndarray"))]

mod custom;

use std::sync::Mutex;

use burn::tensor::{bf16, f16};
use custom::{BumpAllocator, VecStorage};
use pool_core::source::SharedAllocator;
use pool_core::{CachingAllocator, PoolOptions, RegionPool, TensorPool};

const REGION_BYTES: usize = 1 << 20;
/// 2^58 bytes of `f32`: a valid size that no allocator can provide.
const HUGE_SHAPE: [usize; 2] = [1 << 28, 1 << 28];

/// A failed allocation empties the shared pool, so it must not run during a warm loop.
static SHARED_POOL_LOCK: Mutex<()> = Mutex::new(());

/// A tensor's shape, its values, and the address of its first element.
type Contents<E> = (Vec<usize>, Vec<E>, usize);

/// Calls a constructor. The adapter's module defines `Shape`, and its last argument is `$last`.
macro_rules! call {
    ([$($last:expr)?] $($constructor:tt).+ ($shape:expr $(, $argument:expr)*)) => {
        $($constructor).+(Shape::from($shape), $($argument,)* $($last)?)
    };
}

/// Checks the contents that each constructor creates for elements of type `E`.
macro_rules! assert_contents {
    ($last:tt, $convert:expr, $zeros:expr $(, $pooled:ident)?) => {{
        let convert: fn(u8) -> E = $convert;
        let (values, shape) = ([1, 2, 3, 4, 5, 6].map(convert), [2, 3]);
        let tensors = [
            call!($last $($pooled.)?from_slice(shape, &values)),
            call!($last $($pooled.)?from_iter(shape, values)),
            call!($last $($pooled.)?from_fn(shape, |index| values[index])),
            call!($last $($pooled.)?fill_with(shape, |output| output.copy_from_slice(&values))),
            call!($last $($pooled.)?stack(shape, values.chunks(3))),
        ];
        for tensor in tensors {
            let (actual_shape, actual_values, _) = read_contents::<E>(tensor.unwrap());
            assert_eq!((actual_shape, actual_values), (shape.into(), values.into()));
        }
        let sevens = call!($last $($pooled.)?full(shape, convert(7)));
        assert_eq!(read_contents::<E>(sevens.unwrap()).1, [convert(7); 6]);
        assert_eq!(read_contents::<E>($zeros.unwrap()).1, [convert(0); 6]);
        assert!(call!($last $($pooled.)?from_slice([0, 3], &values[..0])).is_ok());
    }};
}

/// Checks that each invalid request is an error with the shape and the cause.
macro_rules! assert_errors {
    ($last:tt, $out_of_memory:expr $(, $pooled:ident)?) => {{
        let _guard = SHARED_POOL_LOCK.lock();
        let results = [
            (call!($last $($pooled.)?from_slice([2, 3], &[0_f32; 5])), "[2, 3]: the shape has 6 elements, but 5"),
            (call!($last $($pooled.)?from_iter([2, 3], [0_f32; 5])), "[2, 3]: the shape has 6 elements, but 5"),
            (call!($last $($pooled.)?from_iter([2, 3], std::iter::repeat(0_f32))), "6 elements, but more"),
            (call!($last $($pooled.)?stack([2, 3], [&[0_f32; 4][..], &[0.0; 2]])), "[2, 3]: row 0 has 4"),
            (call!($last $($pooled.)?stack([2, 3], [[0_f32; 3]; 3])), "6 elements, but more"),
            (call!($last $($pooled.)?stack([2, 3], [[0_f32; 3]; 1])), "6 elements, but 3"),
            (call!($last $($pooled.)?full([usize::MAX / 2, 3], 0_f32)), "overflows"),
            (call!($last $($pooled.)?full(HUGE_SHAPE, 0_f32)), $out_of_memory),
        ];
        for (result, expected) in results {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected), "{message:?} does not contain {expected:?}");
        }
    }};
}

/// The tests of one adapter on one source. `$moves_to_vec` says whether a `Vec` can own its buffers.
macro_rules! test_source {
    ($name:ident, $last:tt, $zeros:tt, $with:ident($source:expr), $get_busy_bytes:expr, $out_of_memory:expr, $moves_to_vec:expr) => {
        mod $name {
            use super::*;

            type E = f32;

            #[test]
            fn constructors_write_their_contents() {
                let source = $source;
                let pooled = $with(&source);
                assert_contents!($last, f32::from, call_zeros!($last $zeros pooled), pooled);
                {
                    type E = i16;
                    assert_contents!($last, i16::from, call_zeros!($last $zeros pooled), pooled);
                }
                assert_eq!($get_busy_bytes(&source), 0);
            }

            #[test]
            fn invalid_requests_are_errors_that_name_the_cause() {
                let source = $source;
                let pooled = $with(&source);
                assert_errors!($last, $out_of_memory, pooled);
                assert_eq!($get_busy_bytes(&source), 0);
            }

            #[test]
            fn a_tensor_owns_the_buffer_unless_the_framework_requires_a_vec() {
                let (source, mut address) = ($source, 0);
                let pooled = $with(&source);
                let fill = |output: &mut [f32]| address = output.as_ptr().addr();
                let tensor = call!($last pooled.fill_with([4, 8], fill)).unwrap();
                assert_eq!($get_busy_bytes(&source), if REQUIRES_VEC { 0 } else { 128 });
                let contents = std::thread::spawn(|| read_contents::<E>(tensor)).join().unwrap();
                assert_eq!(contents.2 == address, !REQUIRES_VEC || $moves_to_vec);
                assert_eq!($get_busy_bytes(&source), 0);
            }
        }
    };
}

macro_rules! call_zeros {
    ([$($last:expr)?] [$($generics:tt)*] $($pooled:ident)?) => {
        $($pooled.)?zeros::<$($generics)*>(Shape::from([2, 3]), $($last)?)
    };
}

/// The tests of one adapter. `$zeros` holds the generic arguments of its `zeros`.
macro_rules! test_adapter {
    ($last:tt, $zeros:tt, $borrow_storage:expr; $($dtype:ident: $convert:expr),*) => {
        test_source!(explicit_pool, $last, $zeros, with_pool(TensorPool::new()), get_pool_busy_bytes, "cannot allocate 288230376151711744 bytes", true);
        test_source!(region_pool, $last, $zeros, with_pool(create_region_pool()), get_pool_busy_bytes, "cannot allocate 288230376151711744 bytes", false);
        test_source!(caching_allocator, $last, $zeros, with_allocator(SharedAllocator::new(CachingAllocator::<f32>::new())), get_allocator_busy_bytes, "cannot allocate 288230376151711744 bytes", false);
        test_source!(custom_allocator, $last, $zeros, with_allocator(SharedAllocator::new(BumpAllocator::new(1000))), get_allocator_busy_bytes, "the arena has no room for [268435456, 268435456]", false);

        $(#[test]
        fn $dtype() {
            type E = $dtype;
            assert_contents!($last, $convert, call_zeros!($last $zeros));
        })*

        type E = f32;

        #[test]
        fn invalid_requests_are_errors_that_name_the_cause() {
            assert_errors!($last, "cannot allocate 288230376151711744 bytes");
        }

        #[test]
        fn a_lease_of_any_pool_becomes_a_tensor() {
            let (pool, region_pool) = (TensorPool::new(), create_region_pool());
            let lease = pool.try_rent_full(&[6], 7_f32).unwrap();
            let region_lease = region_pool.try_rent_full(&[6], 7_f32).unwrap();
            let (address, region_address) = (lease.as_ptr().addr(), region_lease.as_ptr().addr());
            let contents = read_contents::<E>(call!($last from_lease([2, 3], lease)).unwrap());
            assert_eq!(contents, (vec![2, 3], vec![7.0; 6], address));
            let contents = read_contents::<E>(call!($last from_lease([2, 3], region_lease)).unwrap());
            assert_eq!((contents.1, contents.2 == region_address), (vec![7.0; 6], !REQUIRES_VEC));
            assert!(call!($last from_lease([2, 3], pool.rent::<f32>(7))).is_err());
        }

        #[test]
        fn host_storage_is_shared_and_device_storage_is_downloaded() {
            for is_device_memory in [false, true] {
                let create_storage = || VecStorage { values: vec![9.0, 1.0, 2.0, 3.0], offset: 1, is_device_memory };
                let storage = create_storage();
                let address = storage.values[1..].as_ptr().addr();
                let contents = read_contents::<E>(call!($last from_storage([1, 2], $borrow_storage(storage))).unwrap());
                assert_eq!(contents.1, [1.0, 2.0]);
                assert_eq!(contents.2 == address, !is_device_memory && !REQUIRES_VEC);
                let error = call!($last from_storage([2, 2], $borrow_storage(create_storage()))).unwrap_err();
                assert!(error.to_string().contains("shape [2, 2]"), "{error}");
            }
        }

        #[test]
        fn a_warm_loop_allocates_no_tensor_unless_the_framework_requires_a_vec() {
            let (shape, values) = ([100, 300], vec![1_f32; 30_000]);
            let run_iteration = || drop([
                call!($last full(shape, 1_f32)),
                call!($last from_slice(shape, &values)),
                call!($last from_fn(shape, |index| values[index])),
                call!($last stack(shape, values.chunks(300))),
            ]);
            let _guard = SHARED_POOL_LOCK.lock();
            run_iteration();
            let bytes = allocation_counter::measure(|| (0..10).for_each(|_| run_iteration())).bytes_total;
            assert_eq!(bytes as usize / size_of_val(&*values), if REQUIRES_VEC { 40 } else { 0 });
        }

        /// Each type in the adapter's API or the manual is reachable through the adapter alone.
        #[expect(unused_imports)]
        use adapter::{
            Advice as _, Allocator as _, BadSetting as _, BufferError as _, CachingAllocator as _,
            Error as _, PoolOptions as _, PoolStats as _, RegionPool as _, ReportTo as _,
            SharedAllocator as _, SharedData as _, TensorAllocator as _, TensorStorage as _,
        };
        use adapter::{
            fill_with, from_fn, from_iter, from_lease, from_slice, from_storage, full, stack,
            with_allocator, with_pool, zeros,
        };
    };
}

macro_rules! test_adapters {
    ($($dtype:ident: $convert:expr),*; $($extra_dtype:ident: $extra_convert:expr),*) => {
        mod ndarray_adapter {
            use pool_ndarray as adapter;

            use super::*;

            type Shape = [usize; 2];
            const REQUIRES_VEC: bool = false;

            fn read_contents<E: Copy>(array: impl std::ops::Deref<Target = ndarray::ArrayRef2<E>>) -> Contents<E> {
                (array.shape().into(), array.iter().copied().collect(), array.as_ptr().addr())
            }

            test_adapter!([], [E, _], leak_storage; $($dtype: $convert,)* $($extra_dtype: $extra_convert),*);
        }

        mod burn_adapter {
            use burn::tensor::{Device, Element, Tensor};
            use pool_burn as adapter;

            use super::*;

            type Shape = [usize; 2];
            const REQUIRES_VEC: bool = false;

            fn read_contents<E: adapter::Storable>(tensor: Tensor<2, E::Kind>) -> Contents<E> {
                let (shape, data) = (tensor.dims().into(), tensor.into_data());
                (shape, data.as_slice().unwrap().to_vec(), data.as_bytes().as_ptr().addr())
            }

            test_adapter!([(&Device::flex(), E::dtype())], [E, 2], std::convert::identity; $($dtype: $convert,)* $($extra_dtype: $extra_convert),*);
        }

        mod candle_adapter {
            use candle_core::{Device, Storage, Tensor, WithDType};
            use pool_candle as adapter;

            use super::*;

            type Shape = (usize, usize);
            const REQUIRES_VEC: bool = true;

            fn read_contents<E: WithDType>(tensor: Tensor) -> Contents<E> {
                let (storage, _) = tensor.storage_and_layout();
                let Storage::Cpu(storage) = &*storage else { panic!("the device is the CPU") };
                let values = storage.as_slice::<E>().unwrap();
                (tensor.dims().into(), values.into(), values.as_ptr().addr())
            }

            test_adapter!([&Device::Cpu], [E], leak_storage; $($dtype: $convert),*);
        }
    };
}

test_adapters!(
    f64: From::from, f32: From::from, f16: From::from, bf16: From::from,
    i64: From::from, i32: From::from, i16: From::from, u32: From::from, u8: From::from;
    u64: From::from, u16: From::from, i8: u8::cast_signed, bool: |value| value % 2 == 1
);

fn create_region_pool() -> TensorPool<RegionPool> {
    let region = Box::leak(Box::new_uninit_slice(REGION_BYTES));
    TensorPool::with_options_in(PoolOptions::default(), RegionPool::new(region))
}

fn get_pool_busy_bytes(pool: &TensorPool<impl pool_core::Allocator>) -> usize {
    pool.stats().busy_bytes
}

fn get_allocator_busy_bytes(
    allocator: &SharedAllocator<impl pool_core::source::HostAllocator<f32>, f32>,
) -> usize {
    allocator.with_lock(|inner| inner.busy_bytes())
}

fn leak_storage(storage: VecStorage) -> &'static VecStorage {
    Box::leak(Box::new(storage))
}

#[test]
fn operator_results_are_rented_from_the_source_of_their_operand() {
    let (pool, allocator) = (create_region_pool(), SharedAllocator::new(BumpAllocator::new(1000)));
    let in_region = pool_ndarray::with_pool(&pool).full((4, 8), 2_f32).unwrap();
    let in_arena = pool_ndarray::with_allocator(&allocator).full((8, 4), 3_f32).unwrap();
    let results = (&in_region + &in_region, in_region.dot(&in_arena), in_arena.clone());
    assert_eq!((results.0[[3, 7]], results.1[[3, 3]], results.2[[7, 3]]), (4.0, 48.0, 3.0));
    assert_eq!(get_pool_busy_bytes(&pool), 2 * 128);
    assert_eq!(get_allocator_busy_bytes(&allocator), 2 * 128 + 64);
    assert_eq!(results.2.into_array(), in_arena);
}

#[test]
fn burn_writes_in_place_and_rents_copies_from_the_same_allocator() {
    let allocator = SharedAllocator::new(CachingAllocator::<f32>::new());
    let (pooled, device) = (pool_burn::with_allocator(&allocator), burn::tensor::Device::flex());
    let data = (pooled.full([4, 8], 0.5, &device).unwrap() + 1.0).into_data();
    let copy = data.clone();
    assert_eq!(copy.as_slice::<f32>().unwrap(), [1.5; 32]);
    assert_eq!(get_allocator_busy_bytes(&allocator), 2 * 128);
}

#[test]
fn a_buffer_that_is_misaligned_for_the_element_type_is_an_error() {
    let allocator = SharedAllocator::new(BumpAllocator::new(1000));
    let pooled = pool_ndarray::with_allocator(&allocator);
    // Each request advances the arena by 12 bytes, so one of two is misaligned for `f64`.
    let results = [(); 2].map(|()| (pooled.full(1, 0_f32), pooled.full(1, 0_f64)).1);
    let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
    assert!(matches!(&errors[..], [error] if error.to_string().contains("aligned")), "{errors:?}");
    assert_eq!(get_allocator_busy_bytes(&allocator), 0);
}
