//! Constructors that allocate one buffer and pass it to `Tensor::from_vec`.

#![forbid(unsafe_code)]

use candle_core::{Device, Error, Result, Shape, Tensor, WithDType};
use pool_core::shape::{element_count, for_each_row};
use pool_core::source::{BufferError, check_element_count};

/// A tensor of zeros.
pub fn zeros<T: WithDType>(shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    full(shape, T::zero(), device)
}

/// A tensor filled with `value`. As with `Tensor::full`, the dtype is that of `value`.
pub fn full<T: WithDType>(shape: impl Into<Shape>, value: T, device: &Device) -> Result<Tensor> {
    build_tensor(shape.into(), device, |values, len| values.resize(len, value))
}

/// A copy of `values`.
pub fn from_slice<T: WithDType>(
    shape: impl Into<Shape>,
    values: &[T],
    device: &Device,
) -> Result<Tensor> {
    build_tensor(shape.into(), device, |copy, _| copy.extend_from_slice(values))
}

/// The items of `values`. Their count must equal the element count of `shape`.
pub fn from_iter<T: WithDType>(
    shape: impl Into<Shape>,
    values: impl IntoIterator<Item = T>,
    device: &Device,
) -> Result<Tensor> {
    build_tensor(shape.into(), device, |buffer, len| {
        buffer.extend(values.into_iter().take(len + 1))
    })
}

/// The results of `value` for each index, in row-major order.
pub fn from_fn<T: WithDType>(
    shape: impl Into<Shape>,
    value: impl FnMut(usize) -> T,
    device: &Device,
) -> Result<Tensor> {
    build_tensor(shape.into(), device, |values, len| values.extend((0..len).map(value)))
}

/// The elements that `fill` writes into a zero-initialised buffer.
pub fn fill_with<T: WithDType>(
    shape: impl Into<Shape>,
    fill: impl FnOnce(&mut [T]),
    device: &Device,
) -> Result<Tensor> {
    build_tensor(shape.into(), device, |values, len| {
        values.resize(len, T::zero());
        fill(values);
    })
}

/// A batch of `rows`. The first dimension of `shape` is the row count.
pub fn stack<T: WithDType>(
    shape: impl Into<Shape>,
    rows: impl IntoIterator<Item: AsRef<[T]>>,
    device: &Device,
) -> Result<Tensor> {
    let shape = shape.into();
    let (mut values, _) = allocate_buffer(&shape)?;
    for_each_row(shape.dims(), rows, |row| values.extend_from_slice(row))
        .map_err(|cause| Error::wrap(BufferError::new(shape.dims(), cause)))?;
    Tensor::from_vec(values, shape, device)
}

fn build_tensor<T: WithDType>(
    shape: Shape,
    device: &Device,
    fill: impl FnOnce(&mut Vec<T>, usize),
) -> Result<Tensor> {
    let (mut values, len) = allocate_buffer(&shape)?;
    fill(&mut values, len);
    check_element_count::<T>(shape.dims(), values.len()).map_err(Error::wrap)?;
    Tensor::from_vec(values, shape, device)
}

/// Returns an empty vector with capacity for `shape`, and the element count of `shape`.
pub(crate) fn allocate_buffer<T>(shape: &Shape) -> Result<(Vec<T>, usize)> {
    let (mut values, len) = (Vec::new(), element_count::<T>(shape.dims()).map_err(Error::wrap)?);
    let allocation_error = |_| {
        Error::msg(format!("cannot allocate {} bytes for shape {shape:?}", len * size_of::<T>()))
    };
    values.try_reserve_exact(len).map_err(allocation_error)?;
    Ok((values, len))
}
