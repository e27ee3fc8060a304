//! Matrix products whose result is rented.
//!
//! Each passes ndarray a `beta` of zero, so the stale values of the output are not read.

#![forbid(unsafe_code)]

use ndarray::linalg::{Dot, general_mat_mul, general_mat_vec_mul};
use ndarray::{
    ArrayBase, ArrayRef, ArrayRef1, ArrayRef2, ArrayRefD, ArrayView, Data, Dimension, Ix1, Ix2,
    IxDyn, LinalgScalar,
};
use pool_core::source::{TensorElement, TensorSource};

use crate::array::{ArrayResult, PooledArray};
use crate::error::{ArrayError, unwrap_or_panic};

pub(crate) fn multiply_matrices<T: TensorElement + LinalgScalar>(
    source: &impl TensorSource,
    left: &ArrayRef2<T>,
    right: &ArrayRef2<T>,
) -> ArrayResult<T, Ix2> {
    check_shapes(left.shape(), right.shape())?;
    let mut product = PooledArray::rent_stale(source, (left.nrows(), right.ncols()))?;
    general_mat_mul(T::one(), left, right, T::zero(), &mut product);
    Ok(product)
}

fn multiply_matrix_vector<T: TensorElement + LinalgScalar>(
    source: &impl TensorSource,
    matrix: &ArrayRef2<T>,
    vector: &ArrayRef1<T>,
) -> ArrayResult<T, Ix1> {
    check_shapes(matrix.shape(), vector.shape())?;
    let mut product = PooledArray::rent_stale(source, matrix.nrows())?;
    general_mat_vec_mul(T::one(), matrix, vector, T::zero(), &mut product);
    Ok(product)
}

fn multiply_vector_matrix<T: TensorElement + LinalgScalar>(
    source: &impl TensorSource,
    vector: &ArrayRef1<T>,
    matrix: &ArrayRef2<T>,
) -> ArrayResult<T, Ix1> {
    check_shapes(vector.shape(), matrix.shape())?;
    multiply_matrix_vector(source, &matrix.t(), vector)
}

fn multiply_dynamic<T: TensorElement + LinalgScalar>(
    source: &impl TensorSource,
    left: &ArrayRefD<T>,
    right: &ArrayRefD<T>,
) -> ArrayResult<T, IxDyn> {
    fn cast<T, D: Dimension>(array: &ArrayRefD<T>) -> ArrayView<'_, T, D> {
        array.view().into_dimensionality().expect("the number of axes was matched")
    }
    check_shapes(left.shape(), right.shape())?;
    Ok(match (left.ndim(), right.ndim()) {
        (2, 2) => multiply_matrices(source, &cast(left), &cast(right))?.into_dyn(),
        (2, _) => multiply_matrix_vector(source, &cast(left), &cast(right))?.into_dyn(),
        (_, 2) => multiply_vector_matrix(source, &cast(left), &cast(right))?.into_dyn(),
        _ => {
            let product = cast::<T, Ix1>(left).dot(&cast::<T, Ix1>(right));
            PooledArray::rent_with(IxDyn(&[]), |shape| source.rent_full(shape, product))?
        }
    })
}

fn check_shapes(left: &[usize], right: &[usize]) -> Result<(), ArrayError> {
    match (left, right) {
        ([inner] | [_, inner], [other] | [other, _]) if inner == other => Ok(()),
        _ => Err(ArrayError::Dot { left: left.into(), right: right.into() }),
    }
}

/// Lets `dot` take a pooled argument, whose source the product is rented from.
macro_rules! impl_dot {
    ($($left:ty, $right:ty => $output:ty: |$a:ident, $b:ident| $product:expr;)*) => {$(
        impl<T: TensorElement + LinalgScalar> Dot<PooledArray<T, $right>> for ArrayRef<T, $left> {
            type Output = $output;

            #[track_caller]
            fn dot(&self, $b: &PooledArray<T, $right>) -> $output {
                let $a = self;
                $product
            }
        }

        impl<T, S> Dot<PooledArray<T, $right>> for ArrayBase<S, $left>
        where
            T: TensorElement + LinalgScalar,
            S: Data<Elem = T>,
        {
            type Output = $output;

            #[track_caller]
            fn dot(&self, right: &PooledArray<T, $right>) -> $output {
                Dot::dot(&**self, right)
            }
        }
    )*};
}

impl_dot! {
    Ix1, Ix1 => T: |a, b| a.dot(&**b);
    Ix1, Ix2 => PooledArray<T, Ix1>: |a, b| unwrap_or_panic(multiply_vector_matrix(b.get_source(), a, b));
    Ix2, Ix1 => PooledArray<T, Ix1>: |a, b| unwrap_or_panic(multiply_matrix_vector(b.get_source(), a, b));
    Ix2, Ix2 => PooledArray<T, Ix2>: |a, b| unwrap_or_panic(multiply_matrices(b.get_source(), a, b));
    IxDyn, IxDyn => PooledArray<T, IxDyn>: |a, b| unwrap_or_panic(multiply_dynamic(b.get_source(), a, b));
}
