//! The constructors, on the shared pool or on a given source.

#![forbid(unsafe_code)]

use alloc::borrow::Cow;
use core::fmt::Display;

use ndarray::{
    ArcArray, Array, ArrayRef, ArrayRef2, ArrayView, CowArray, DimMax, Dimension, IntoDimension,
    Ix2, LinalgScalar, ShapeBuilder,
};
use pool_core::source::{TensorElement, TensorSource, check_element_count, read_storage};
use pool_core::{Allocator, Element, Lease, SharedData, TensorPool, TensorStorage};

use crate::array::{ArrayResult, PooledArray};
use crate::dot::multiply_matrices;
use crate::elementwise::{map_array, zip_arrays};
use crate::error::ArrayError;

pool_core::define_constructors! { source =>
    /// Creates an array of zeros.
    fn zeros[T: TensorElement, Sh: ShapeBuilder](shape: Sh) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_buffer(shape, true))
    }

    /// Creates an array with every element set to `value`.
    fn full[T: TensorElement, Sh: ShapeBuilder](shape: Sh, value: T) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_full(shape, value))
    }

    /// Creates an array with a copy of `values`, in memory order.
    fn from_slice[T: TensorElement, Sh: ShapeBuilder](
        shape: Sh,
        values: &[T],
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_from_slice(shape, values))
    }

    /// Creates an array with the items of `values`, in memory order. Their count must match `shape`.
    fn from_iter[T: TensorElement, Sh: ShapeBuilder](
        shape: Sh,
        values: impl IntoIterator<Item = T>,
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_from_iter(shape, values))
    }

    /// Creates an array with the result of `value` for each flat index, in memory order.
    fn from_fn[T: TensorElement, Sh: ShapeBuilder](
        shape: Sh,
        value: impl FnMut(usize) -> T,
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_from_fn(shape, value))
    }

    /// As [`Array::from_shape_fn`]: `value` receives each index, such as `(row, column)`.
    fn from_shape_fn[T: TensorElement, Sh: ShapeBuilder](
        shape: Sh,
        value: impl FnMut(<Sh::Dim as Dimension>::Pattern) -> T,
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_stale(source, shape).map(|array| fill_by_index(array, value))
    }

    /// Creates an array and passes its elements to `fill`, which should overwrite the stale values.
    fn fill_with[T: TensorElement, Sh: ShapeBuilder](
        shape: Sh,
        fill: impl FnOnce(&mut [T]),
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_filled(shape, fill))
    }

    /// Creates a batch of `rows`. `shape` is the row count followed by the shape of a row.
    fn stack[T: TensorElement, Sh: IntoDimension](
        shape: Sh,
        rows: impl IntoIterator<Item: AsRef<[T]>>,
    ) -> ArrayResult<T, Sh::Dim> {
        PooledArray::rent_with(shape, |shape| source.rent_stacked(shape, rows))
    }

    /// Creates an array with the result of `f` for each element. It is column-major if `array` is.
    fn map[A, T: TensorElement, D: Dimension](
        array: &ArrayRef<A, D>,
        f: impl FnMut(&A) -> T,
    ) -> ArrayResult<T, D> {
        map_array(source, array, f)
    }

    /// Creates an array with the result of `f` for each pair of elements. Both sides are broadcast.
    fn zip_with[A, B, T: TensorElement, D: Dimension + DimMax<E>, E: Dimension](
        left: &ArrayRef<A, D>,
        right: &ArrayRef<B, E>,
        f: impl FnMut(&A, &B) -> T,
    ) -> ArrayResult<T, <D as DimMax<E>>::Output> {
        zip_arrays(source, left, right, f)
    }

    /// Computes the matrix product. ndarray's multiplication still allocates its own scratch space.
    fn dot[T: TensorElement + LinalgScalar](
        left: &ArrayRef2<T>,
        right: &ArrayRef2<T>,
    ) -> ArrayResult<T, Ix2> {
        multiply_matrices(source, left, right)
    }
}

impl WithPool<'_> {
    /// As [`recycle`], on this pool.
    pub fn recycle<T: Element, D: Dimension>(self, array: Array<T, D>) {
        self.0.recycle(array.into_raw_vec_and_offset().0);
    }

    /// As [`recycle_arc`], on this pool.
    pub fn recycle_arc<T: Element, D: Dimension>(self, array: ArcArray<T, D>) -> bool {
        array.try_into_owned_nocopy().map(|array| self.recycle(array)).is_ok()
    }
}

/// Moves the buffer of an ordinary array into the pool.
pub fn recycle<T: Element, D: Dimension>(array: Array<T, D>) {
    with_pool(TensorPool::shared()).recycle(array);
}

/// Moves the buffer into the pool if `array` is its only owner, and returns whether it was.
pub fn recycle_arc<T: Element, D: Dimension>(array: ArcArray<T, D>) -> bool {
    with_pool(TensorPool::shared()).recycle_arc(array)
}

/// Creates an array over `lease`, without a copy. Its length must match `shape`.
#[inline]
pub fn from_lease<T: Element, Sh: ShapeBuilder>(
    shape: Sh,
    lease: Lease<T, impl Allocator + Send + Sync + 'static>,
) -> ArrayResult<T, Sh::Dim> {
    PooledArray::rent_with(shape, |shape| {
        check_element_count::<T>(shape, lease.len()).map(|()| lease.into())
    })
}

/// Creates a view of `data`, such as one layer's weights. Its length must match `shape`.
pub fn view<T: Element, Sh: ShapeBuilder>(
    shape: Sh,
    data: &SharedData<T>,
) -> Result<ArrayView<'_, T, Sh::Dim>, ArrayError> {
    let shape = shape.into_shape_with_order();
    let dim = shape.raw_dim().clone();
    check_element_count::<T>(dim.slice(), data.len())?;
    ArrayView::from_shape(shape, data).map_err(|_| ArrayError::from_overflow(dim.slice()))
}

/// Creates an array of the first elements of `storage`. It is a view if the host can read them,
/// and a downloaded copy otherwise. A write to a view copies it first.
pub fn from_storage<T: Clone, Sh: ShapeBuilder>(
    shape: Sh,
    storage: &impl TensorStorage<T, Error: Display + 'static>,
) -> Result<CowArray<'_, T, Sh::Dim>, ArrayError> {
    let shape = shape.into_shape_with_order();
    let dim = shape.raw_dim().clone();
    match read_storage(dim.slice(), storage)? {
        Cow::Borrowed(elements) => ArrayView::from_shape(shape, elements).map(CowArray::from),
        Cow::Owned(elements) => Array::from_shape_vec(shape, elements).map(CowArray::from),
    }
    .map_err(|_| ArrayError::from_overflow(dim.slice()))
}

#[inline]
fn fill_by_index<T: TensorElement, D: Dimension>(
    mut array: PooledArray<T, D>,
    mut value: impl FnMut(D::Pattern) -> T,
) -> PooledArray<T, D> {
    let indices = ndarray::indices(array.raw_dim());
    match array.as_slice_mut() {
        // `fold` runs the last axis in a tight loop, which `next` cannot.
        Some(elements) => {
            _ = indices.into_iter().fold(0, |offset, index| {
                elements[offset] = value(index);
                offset + 1
            })
        }
        None => array.indexed_iter_mut().for_each(|(index, element)| *element = value(index)),
    }
    array
}
