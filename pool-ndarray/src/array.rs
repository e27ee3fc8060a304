//! An array that owns a buffer of a pool or an allocator.

use core::ops::{Deref, DerefMut};

use ndarray::{
    Array, ArrayRef, ArrayViewMut, Axis, Dimension, IntoDimension, IxDyn, RemoveAxis, Shape,
    ShapeArg, ShapeBuilder, ShapeError, Slice, SliceArg, StrideShape,
};
use pool_core::source::{BufferError, TensorBuffer, TensorElement, TensorSource};

use crate::error::ArrayError;

pub(crate) type ArrayResult<T, D> = Result<PooledArray<T, D>, ArrayError>;

/// An owned array that returns its buffer to its pool or allocator when dropped.
///
/// It derefs to [`ArrayRef`], so it has every method of an array that does not consume it. Those
/// that create an array, such as `mapv`, return an ordinary `Array`.
///
/// Operators broadcast as ndarray's do. The result reuses the buffer of an owned operand that has
/// its shape, and is otherwise rented from the source of the first pooled operand. An operator
/// panics if the shapes are incompatible or the source is out of memory.
///
/// ```
/// use ndarray::array;
///
/// let x = pool_ndarray::from_shape_fn((2, 2), |(row, column)| (2 * row + column) as f32)?;
/// let mut y = &x * 2.0 + &array![10.0, 20.0];
/// y -= &x;
/// assert_eq!(y, array![[10.0, 21.0], [12.0, 23.0]]);
/// # Ok::<(), pool_ndarray::ArrayError>(())
/// ```
pub struct PooledArray<T: TensorElement, D> {
    /// Points into `buffer`. It must never be exposed with this lifetime.
    view: ArrayViewMut<'static, T, D>,
    buffer: TensorBuffer<T>,
}

impl<T: TensorElement, D: Dimension> PooledArray<T, D> {
    /// Creates an array over the buffer that `rent` returns for the dimensions of `shape`.
    #[inline(always)]
    pub(crate) fn rent_with(
        shape: impl ShapeBuilder<Dim = D>,
        rent: impl FnOnce(&[usize]) -> Result<TensorBuffer<T>, BufferError>,
    ) -> ArrayResult<T, D> {
        let shape: Shape<D> = shape.into_shape_with_order();
        let mut buffer = rent(shape.raw_dim().slice())?;
        if buffer.is_empty() || size_of::<T>() == 0 {
            return Self::from_parts(shape.clone().into(), buffer, 0)
                .map_err(|_| ArrayError::from_overflow(shape.raw_dim().slice()));
        }
        assert!(shape.raw_dim().size_checked() == Some(buffer.len()));
        // SAFETY: the shape is contiguous, has no axis of length 0, and covers exactly the buffer.
        // The elements do not move with `buffer`, and only this view accesses them until it is
        // dropped or converted.
        let view = unsafe { ArrayViewMut::from_shape_ptr(shape, buffer.as_mut_ptr()) };
        Ok(Self { view, buffer })
    }

    /// Rents an array that may hold stale values.
    #[inline(always)]
    pub(crate) fn rent_stale(
        source: &impl TensorSource,
        shape: impl ShapeBuilder<Dim = D>,
    ) -> ArrayResult<T, D> {
        Self::rent_with(shape, |shape| source.rent_buffer(shape, false))
    }

    /// `offset` is the index in `buffer` of the element with the lowest address.
    fn from_parts(
        shape: StrideShape<D>,
        mut buffer: TensorBuffer<T>,
        offset: usize,
    ) -> Result<Self, ShapeError> {
        let len = buffer.len();
        // SAFETY: the elements do not move with `buffer`, and stay valid until it is dropped or
        // converted. Until then only this view accesses them.
        let elements = unsafe { core::slice::from_raw_parts_mut(buffer.as_mut_ptr(), len) };
        Ok(Self { view: ArrayViewMut::from_shape(shape, &mut elements[offset..])?, buffer })
    }

    /// Returns the source of this array's buffer.
    #[inline]
    pub(crate) fn get_source(&self) -> &impl TensorSource {
        &self.buffer
    }

    /// As [`Array::into_shape_with_order`].
    pub fn into_shape_with_order<E: ShapeArg>(
        self,
        shape: E,
    ) -> Result<PooledArray<T, E::Dim>, ShapeError> {
        Ok(PooledArray { view: self.view.into_shape_with_order(shape)?, buffer: self.buffer })
    }

    /// As [`Array::into_dimensionality`].
    #[inline]
    pub fn into_dimensionality<E: Dimension>(self) -> Result<PooledArray<T, E>, ShapeError> {
        Ok(PooledArray { view: self.view.into_dimensionality()?, buffer: self.buffer })
    }

    /// As [`Array::into_dyn`].
    pub fn into_dyn(self) -> PooledArray<T, IxDyn> {
        PooledArray { view: self.view.into_dyn(), buffer: self.buffer }
    }

    /// As [`Array::slice_move`]. The whole buffer stays rented.
    pub fn slice_move<I: SliceArg<D>>(self, info: I) -> PooledArray<T, I::OutDim> {
        PooledArray { view: self.view.slice_move(info), buffer: self.buffer }
    }

    /// As [`Array::slice_axis_move`]. The whole buffer stays rented.
    #[must_use]
    pub fn slice_axis_move(self, axis: Axis, indices: Slice) -> Self {
        Self { view: self.view.slice_axis_move(axis, indices), buffer: self.buffer }
    }

    /// As [`Array::index_axis_move`]. The whole buffer stays rented.
    pub fn index_axis_move(self, axis: Axis, index: usize) -> PooledArray<T, D::Smaller>
    where
        D: RemoveAxis,
    {
        PooledArray { view: self.view.index_axis_move(axis, index), buffer: self.buffer }
    }

    /// As [`Array::insert_axis`].
    pub fn insert_axis(self, axis: Axis) -> PooledArray<T, D::Larger> {
        PooledArray { view: self.view.insert_axis(axis), buffer: self.buffer }
    }

    /// As [`Array::remove_axis`].
    pub fn remove_axis(self, axis: Axis) -> PooledArray<T, D::Smaller>
    where
        D: RemoveAxis,
    {
        self.index_axis_move(axis, 0)
    }

    /// As [`Array::permuted_axes`].
    #[must_use]
    pub fn permuted_axes(self, axes: impl IntoDimension<Dim = D>) -> Self {
        Self { view: self.view.permuted_axes(axes), buffer: self.buffer }
    }

    /// As [`Array::reversed_axes`].
    #[must_use]
    pub fn reversed_axes(self) -> Self {
        Self { view: self.view.reversed_axes(), buffer: self.buffer }
    }

    /// As [`Array::mapv_into`].
    #[inline]
    #[must_use]
    pub fn mapv_into(mut self, f: impl FnMut(T) -> T) -> Self {
        self.mapv_inplace(f);
        self
    }

    /// Converts to an ordinary array. The buffer of a pool over the global allocator leaves the
    /// pool without a copy, and [`recycle`](crate::recycle) returns it. Other buffers are copied.
    pub fn into_array(mut self) -> Array<T, D> {
        if self.is_empty() || size_of::<T>() == 0 {
            return self.view.to_owned();
        }
        let (shape, lowest, extent) = describe_layout(&self);
        let offset = (lowest - self.buffer.as_mut_ptr().addr()) / size_of::<T>();
        let mut elements = self.buffer.into_vec();
        // ndarray can only create an owned array that starts at the start of its vector.
        if offset > 0 {
            elements.copy_within(offset..offset + extent, 0);
        }
        elements.truncate(extent);
        Array::from_shape_vec(shape, elements).expect("the strides are those of a mutable view")
    }
}

/// Takes the array's buffer without a copy. It is freed, not cached, on drop, and results of
/// operators are rented from the shared pool.
impl<T: TensorElement, D: Dimension> From<Array<T, D>> for PooledArray<T, D> {
    fn from(array: Array<T, D>) -> Self {
        let parts = if array.is_empty() || size_of::<T>() == 0 {
            (array.raw_dim().into(), array.into_raw_vec_and_offset().0, 0)
        } else {
            let (shape, lowest, _) = describe_layout(&array);
            let elements = array.into_raw_vec_and_offset().0;
            let offset = (lowest - elements.as_ptr().addr()) / size_of::<T>();
            (shape, elements, offset)
        };
        Self::from_parts(parts.0, parts.1.into(), parts.2)
            .expect("the strides are those of an owned array")
    }
}

/// Returns the shape and strides of a non-empty `array`, the lowest address of an element, and the
/// number of elements from that address to the highest one.
fn describe_layout<T, D: Dimension>(array: &ArrayRef<T, D>) -> (StrideShape<D>, usize, usize) {
    let (dim, mut strides) = (array.raw_dim(), array.raw_dim());
    let (mut lowest, mut extent) = (array.as_ptr(), 1);
    for (axis, &stride) in array.strides().iter().enumerate() {
        strides[axis] = stride.cast_unsigned();
        lowest = lowest.wrapping_offset(stride.min(0) * (dim[axis] - 1).cast_signed());
        extent += stride.unsigned_abs() * (dim[axis] - 1);
    }
    (dim.strides(strides), lowest.addr(), extent)
}

impl<T: TensorElement, D> Deref for PooledArray<T, D> {
    type Target = ArrayRef<T, D>;

    #[inline]
    fn deref(&self) -> &ArrayRef<T, D> {
        &self.view
    }
}

// `ArrayRef` is unsized, so it cannot be swapped for one that points elsewhere.
impl<T: TensorElement, D: Dimension> DerefMut for PooledArray<T, D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut ArrayRef<T, D> {
        &mut self.view
    }
}
