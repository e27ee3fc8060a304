//! The constructors, on the shared pool or on a given source.

#![forbid(unsafe_code)]

use core::fmt::Display;

use burn::tensor::TensorCreationOptions;
use pool_core::source::{
    BufferError, TensorBuffer, TensorSource, check_element_count, share_storage,
};
use pool_core::{Allocator, Element, Lease, SharedData, TensorStorage};

use crate::buffer::Buffer;
use crate::error::TensorError;
use crate::storable::Storable;
use crate::target::{TensorResult, into_bytes, rent_as_dtype, resolve_dtype, wrap_bytes};

/// Creates a tensor from `$direct`, the bytes of `$E` values, if that is the dtype of `$options`, and
/// otherwise from `$converted`, a buffer of that dtype's element type `$T`.
macro_rules! create_tensor {
    ($E:ident, $shape:ident, $options:ident, $direct:expr, $T:ident => $converted:expr) => {{
        let options = $options.into();
        let dtype = resolve_dtype::<$E>(&options);
        let bytes = if dtype == $E::dtype() { $direct } else { rent_as_dtype!($E, dtype, $T => $converted) };
        wrap_bytes::<$E, D>($shape, bytes, dtype, options)
    }};
}

pool_core::define_constructors! { source =>
    /// Creates a tensor of zeros. The type argument `E` selects the dtype, unless `options` has one.
    fn zeros[E: Storable, const D: usize](
        shape: [usize; D],
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        let mut options: TensorCreationOptions = options.into();
        options.dtype.get_or_insert(E::dtype());
        create_tensor!(E, shape, options, into_bytes::<E>(source.rent_buffer(&shape, true)?),
            T => source.rent_buffer(&shape, true))
    }

    /// Creates a tensor with every element set to `value`.
    fn full[E: Storable, const D: usize](
        shape: [usize; D],
        value: E,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        create_tensor!(E, shape, options, into_bytes(source.rent_full(&shape, value)?),
            T => source.rent_full(&shape, value.elem()))
    }

    /// Creates a tensor with a copy of `values`.
    fn from_slice[E: Storable, const D: usize](
        shape: [usize; D],
        values: &[E],
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        create_tensor!(E, shape, options, into_bytes(source.rent_from_slice(&shape, values)?),
            T => convert_slice(source, &shape, values))
    }

    /// Creates a tensor with the items of `values`, whose count must match `shape`.
    fn from_iter[E: Storable, const D: usize](
        shape: [usize; D],
        values: impl IntoIterator<Item = E>,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        create_tensor!(E, shape, options, into_bytes(source.rent_from_iter(&shape, values)?),
            T => source.rent_from_iter(&shape, values.into_iter().map(E::elem)))
    }

    /// Creates a tensor with the result of `value` for each flat index, in row-major order.
    fn from_fn[E: Storable, const D: usize](
        shape: [usize; D],
        value: impl FnMut(usize) -> E,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        let mut value = value;
        create_tensor!(E, shape, options, into_bytes(source.rent_from_fn(&shape, value)?),
            T => source.rent_from_fn(&shape, |index| value(index).elem()))
    }

    /// Creates a tensor and passes its elements to `fill`, which should overwrite the stale values.
    /// If `E` is not the tensor's dtype, `fill` receives a zeroed temporary buffer.
    fn fill_with[E: Storable, const D: usize](
        shape: [usize; D],
        fill: impl FnOnce(&mut [E]),
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        create_tensor!(E, shape, options, into_bytes(source.rent_filled(&shape, fill)?), T => {
            // A stale integer could be out of range for `T`.
            let mut values = source.rent_buffer(&shape, true)?;
            fill(&mut values);
            convert_slice(source, &shape, &values)
        })
    }

    /// Creates a batch of `rows`. `shape` is the row count followed by the shape of a row.
    fn stack[E: Storable, const D: usize](
        shape: [usize; D],
        rows: impl IntoIterator<Item: AsRef<[E]>>,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        create_tensor!(E, shape, options, into_bytes(source.rent_stacked(&shape, rows)?),
            T => source.rent_stacked_with(&shape, rows, convert_row))
    }

    /// Creates a tensor over `data`, so that several models can share one set of weights. It rents
    /// a copy on the first write, or at once if `E` is not the tensor's dtype.
    fn from_shared[E: Storable + Element, const D: usize](
        shape: [usize; D],
        data: SharedData<E>,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        check_element_count::<E>(&shape, data.len())?;
        create_tensor!(E, shape, options, Buffer::from_shared(data, source).into_bytes(),
            T => convert_slice(source, &shape, &data))
    }

    /// As [`from_shared`], over the first elements of `storage`. They are downloaded if the host
    /// cannot read them.
    fn from_storage[E: Storable + Element, const D: usize](
        shape: [usize; D],
        storage: impl TensorStorage<E, Error: Display + 'static> + Send + Sync + 'static,
        options: impl Into<TensorCreationOptions>,
    ) -> TensorResult<D, E> {
        WithPool(source).from_shared(shape, share_storage(&shape, storage)?, options)
    }
}

/// Creates a tensor over `lease`, whose length must match `shape`. It is copied only if `E` is not
/// the tensor's dtype.
#[inline]
pub fn from_lease<E: Storable + Element, const D: usize>(
    shape: [usize; D],
    lease: Lease<E, impl Allocator + Send + Sync + 'static>,
    options: impl Into<TensorCreationOptions>,
) -> TensorResult<D, E> {
    check_element_count::<E>(&shape, lease.len())?;
    let buffer = TensorBuffer::from(lease);
    create_tensor!(E, shape, options, into_bytes(buffer), T => convert_slice(&buffer, &shape, &buffer))
}

fn convert_slice<E: Storable, T: Storable>(
    source: &impl TensorSource,
    shape: &[usize],
    values: &[E],
) -> Result<TensorBuffer<T>, BufferError> {
    source.rent_from_iter(shape, values.iter().map(|value| value.elem()))
}

fn convert_row<E: Storable, T: Storable>(output: &mut [T], row: &[E]) {
    output.iter_mut().zip(row).for_each(|(output, value)| *output = value.elem());
}
