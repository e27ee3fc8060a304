//! Elementwise operations whose result is rented, or overwrites an operand.

#![forbid(unsafe_code)]

use ndarray::{ArrayRef, ArrayView, Dimension, ShapeBuilder, Zip};
use pool_core::source::{TensorElement, TensorSource};

use crate::array::{ArrayResult, PooledArray};
use crate::error::ArrayError;

/// A shorter row is not worth the setup of a vectorised loop.
const MIN_VECTORISED_LEN: usize = 8;

/// Rents the result of `f` for each element. It is column-major if `array` is.
#[inline]
pub(crate) fn map_array<A, T: TensorElement, D: Dimension>(
    source: &impl TensorSource,
    array: &ArrayRef<A, D>,
    mut f: impl FnMut(&A) -> T,
) -> ArrayResult<T, D> {
    if let Some(values) = array.as_slice() {
        let rent = |shape: &[usize]| source.rent_from_iter(shape, values.iter().map(f));
        return PooledArray::rent_with(array.raw_dim(), rent);
    }
    let mut output =
        PooledArray::rent_stale(source, array.raw_dim().set_f(is_column_major(array)))?;
    Zip::from(&mut *output).and(array).for_each(|output, value| *output = f(value));
    Ok(output)
}

/// Rents the result of `f` for each pair of elements, with both operands broadcast.
#[inline]
pub(crate) fn zip_arrays<A, B, T: TensorElement, O: Dimension>(
    source: &impl TensorSource,
    left: &ArrayRef<A, impl Dimension>,
    right: &ArrayRef<B, impl Dimension>,
    mut f: impl FnMut(&A, &B) -> T,
) -> ArrayResult<T, O> {
    let shape: O = broadcast_shapes(left.shape(), right.shape())?;
    let len = shape.size_checked();
    let left_values = left.as_slice().filter(|values| Some(values.len()) == len);
    let right_values = right.as_slice().filter(|values| Some(values.len()) == len);
    if let (Some(left), Some(right)) = (left_values, right_values) {
        let values = left.iter().zip(right).map(|(a, b)| f(a, b));
        return PooledArray::rent_with(shape, |shape| source.rent_from_iter(shape, values));
    }
    if let Some(left) = left_values
        && let Some(right) = Repeated::new(right, shape.slice())
    {
        let fill = |output: &mut [T]| right.zip_into(output, left, f);
        return PooledArray::rent_with(shape, |shape| source.rent_filled(shape, fill));
    }
    if let Some(right) = right_values
        && let Some(left) = Repeated::new(left, shape.slice())
    {
        let fill = |output: &mut [T]| left.zip_into(output, right, |b, a| f(a, b));
        return PooledArray::rent_with(shape, |shape| source.rent_filled(shape, fill));
    }
    let (left, right) = (broadcast_view(left, &shape)?, broadcast_view(right, &shape)?);
    let is_f = left_values.is_none()
        && (is_column_major(&left) || (right_values.is_none() && is_column_major(&right)));
    let mut output = PooledArray::rent_stale(source, shape.set_f(is_f))?;
    if !is_f && has_long_contiguous_rows(&left) && has_long_contiguous_rows(&right) {
        // `Zip` vectorises only if every operand is contiguous, which a row is.
        Zip::from(output.rows_mut()).and(left.rows()).and(right.rows()).for_each(|output, a, b| {
            let slices = output.into_slice().zip(a.to_slice().zip(b.to_slice()));
            let (output, (a, b)) = slices.expect("the last axis has stride 1");
            zip_slices(output, a, b, &mut f);
        });
    } else {
        Zip::from(&mut *output).and(left).and(right).for_each(|output, a, b| *output = f(a, b));
    }
    Ok(output)
}

/// Overwrites `array` with `f(its element, the element of other)`. Returns it unchanged as the
/// error if the result has another shape.
#[inline]
pub(crate) fn zip_in_place<T: TensorElement, D: Dimension, O: Dimension>(
    mut array: PooledArray<T, D>,
    other: &ArrayRef<T, impl Dimension>,
    f: impl Fn(T, T) -> T,
) -> Result<PooledArray<T, O>, PooledArray<T, D>> {
    let mut axis_lens = array.shape().iter().rev().zip(other.shape().iter().rev());
    if other.ndim() > array.ndim() || axis_lens.any(|(len, other)| other != len && *other != 1) {
        return Err(array);
    }
    array.zip_mut_with(other, |a, &b| *a = f(*a, b));
    Ok(array.into_dimensionality().expect("the result has the shape of the array"))
}

/// A contiguous operand that is broadcast along only leading or only trailing axes, such as a bias
/// or the row sums of a softmax. Slices avoid the cost that `Zip` has for each row.
enum Repeated<'a, B> {
    /// The whole slice repeats.
    Row(&'a [B]),
    /// Each element repeats.
    Column(&'a [B]),
}

impl<'a, B> Repeated<'a, B> {
    /// `array` broadcasts to `shape`.
    #[inline]
    fn new(array: &'a ArrayRef<B, impl Dimension>, shape: &[usize]) -> Option<Self> {
        let values = array.as_slice().filter(|_| !shape.contains(&0))?;
        let (lens, first_axis) = (array.shape(), shape.len() - array.ndim());
        let Some(first) = lens.iter().position(|&len| len != 1) else {
            return Some(Self::Column(values));
        };
        let last = lens.iter().rposition(|&len| len != 1)?;
        // The array's axes are at most as long as the shape's, so equal products mean equal axes.
        let matches_axes = |lens: &[usize]| lens.iter().product::<usize>() == values.len();
        if matches_axes(&shape[first_axis + first..]) {
            Some(Self::Row(values))
        } else {
            matches_axes(&shape[..=first_axis + last]).then_some(Self::Column(values))
        }
    }

    /// `output` and `full` are not empty, and have the broadcast shape in row-major order.
    #[inline]
    fn zip_into<A, T>(self, output: &mut [T], full: &[A], mut f: impl FnMut(&A, &B) -> T) {
        let row_len = match self {
            Self::Row(row) => row.len(),
            Self::Column(column) => full.len() / column.len(),
        };
        let rows = output.chunks_exact_mut(row_len).zip(full.chunks_exact(row_len));
        match self {
            Self::Row(row) => rows.for_each(|(output, full)| zip_slices(output, full, row, &mut f)),
            Self::Column(column) => rows.zip(column).for_each(|((output, full), b)| {
                output.iter_mut().zip(full).for_each(|(output, a)| *output = f(a, b));
            }),
        }
    }
}

#[inline]
fn zip_slices<A, B, T>(output: &mut [T], left: &[A], right: &[B], mut f: impl FnMut(&A, &B) -> T) {
    output.iter_mut().zip(left).zip(right).for_each(|((output, a), b)| *output = f(a, b));
}

#[inline]
fn has_long_contiguous_rows<A>(array: &ArrayRef<A, impl Dimension>) -> bool {
    array.strides().last() == Some(&1) && array.shape().last() >= Some(&MIN_VECTORISED_LEN)
}

/// Aligns the shapes at their last axes. A missing axis or one of length 1 takes the other length.
#[inline]
fn broadcast_shapes<O: Dimension>(left: &[usize], right: &[usize]) -> Result<O, ArrayError> {
    let mut shape = O::zeros(left.len().max(right.len()));
    let (mut left_lens, mut right_lens) = (left.iter().rev(), right.iter().rev());
    for len in shape.slice_mut().iter_mut().rev() {
        *len = match (*left_lens.next().unwrap_or(&1), *right_lens.next().unwrap_or(&1)) {
            (len, 1) | (1, len) => len,
            (left_len, right_len) if left_len == right_len => left_len,
            _ => return Err(ArrayError::Broadcast { left: left.into(), right: right.into() }),
        };
    }
    Ok(shape)
}

#[inline]
fn broadcast_view<'a, A, O: Dimension>(
    array: &'a ArrayRef<A, impl Dimension>,
    shape: &O,
) -> Result<ArrayView<'a, A, O>, ArrayError> {
    // `broadcast` validates the strides again, which an array of the same shape does not need.
    let view = if array.shape().iter().eq(shape.slice()) {
        array.view().into_dimensionality().ok()
    } else {
        array.broadcast(shape.clone())
    };
    view.ok_or_else(|| ArrayError::from_overflow(shape.slice()))
}

fn is_column_major<A, D: Dimension>(array: &ArrayRef<A, D>) -> bool {
    !array.is_standard_layout() && array.t().is_standard_layout()
}
