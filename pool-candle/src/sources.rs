//! The constructors on a pool, an allocator or a storage.
//!
//! candle's CPU storage is a `Vec`, which only memory of the global allocator can become.

#![forbid(unsafe_code)]

use std::fmt::Display;

use candle_core::{Device, Error, Result, Shape, Tensor, WithDType};
use pool_core::source::{
    BufferError, TensorBuffer, TensorSource, check_element_count, read_storage,
};
use pool_core::{Allocator, Element, Lease, TensorStorage};

pool_core::define_with_pool!();

/// The buffer of a `TensorPool` over the global allocator moves into the tensor, and does not
/// return to the pool. The buffer of any other source is copied, and returns at once.
#[allow(clippy::wrong_self_convention, reason = "the names are the free functions'")]
impl<S: TensorSource> WithPool<'_, S> {
    /// As [`zeros`](crate::zeros), on this source.
    pub fn zeros<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor::<T>(shape.into(), device, |shape| self.0.rent_buffer(shape, true))
    }

    /// As [`full`](crate::full), on this source.
    pub fn full<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        value: T,
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_full(shape, value))
    }

    /// As [`from_slice`](crate::from_slice), on this source.
    pub fn from_slice<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        values: &[T],
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_from_slice(shape, values))
    }

    /// As [`from_iter`](crate::from_iter), on this source.
    pub fn from_iter<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        values: impl IntoIterator<Item = T>,
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_from_iter(shape, values))
    }

    /// As [`from_fn`](crate::from_fn), on this source.
    pub fn from_fn<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        value: impl FnMut(usize) -> T,
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_from_fn(shape, value))
    }

    /// As [`fill_with`](crate::fill_with), on this source. `fill` should overwrite the stale values.
    pub fn fill_with<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        fill: impl FnOnce(&mut [T]),
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_filled(shape, fill))
    }

    /// As [`stack`](crate::stack), on this source.
    pub fn stack<T: WithDType + Element>(
        self,
        shape: impl Into<Shape>,
        rows: impl IntoIterator<Item: AsRef<[T]>>,
        device: &Device,
    ) -> Result<Tensor> {
        create_tensor(shape.into(), device, |shape| self.0.rent_stacked(shape, rows))
    }
}

/// Creates a tensor from `lease`, whose length must match `shape`.
///
/// A buffer of the global allocator moves into the tensor, and does not return to its pool. Any
/// other buffer is copied.
pub fn from_lease<T: WithDType + Element>(
    shape: impl Into<Shape>,
    lease: Lease<T, impl Allocator + Send + Sync + 'static>,
    device: &Device,
) -> Result<Tensor> {
    create_tensor(shape.into(), device, |shape| {
        check_element_count::<T>(shape, lease.len()).map(|()| lease.into())
    })
}

/// Creates a tensor with a copy of the first elements of `storage`.
pub fn from_storage<T: WithDType>(
    shape: impl Into<Shape>,
    storage: &impl TensorStorage<T, Error: Display + 'static>,
    device: &Device,
) -> Result<Tensor> {
    let shape = shape.into();
    let elements = read_storage(shape.dims(), storage).map_err(Error::wrap)?;
    Tensor::from_vec(elements.into_owned(), shape, device)
}

fn create_tensor<T: WithDType + Element>(
    shape: Shape,
    device: &Device,
    rent: impl FnOnce(&[usize]) -> std::result::Result<TensorBuffer<T>, BufferError>,
) -> Result<Tensor> {
    let buffer = rent(shape.dims()).map_err(Error::wrap)?;
    Tensor::from_vec(buffer.into_vec(), shape, device)
}
