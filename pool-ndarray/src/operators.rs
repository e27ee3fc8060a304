//! The arithmetic and bitwise operators, for each combination of operands that ndarray accepts.
//!
//! Array operands name the element type `T`, as in `ArrayBase<S, E, T>`, which proves to the
//! compiler that their impls cannot overlap with the impl for a scalar `T`.

#![forbid(unsafe_code)]

use core::ops::{
    Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign, Div, DivAssign,
    Mul, MulAssign, Neg, Not, Rem, RemAssign, Shl, ShlAssign, Shr, ShrAssign, Sub, SubAssign,
};

use ndarray::{ArrayBase, ArrayRef, Data, DataMut, DataOwned, DimMax, Dimension};
use num_complex::Complex;
use pool_core::source::{TensorElement, TensorSource};

use crate::array::PooledArray;
use crate::elementwise::{map_array, zip_arrays, zip_in_place};
use crate::error::unwrap_or_panic;

#[inline]
#[track_caller]
fn map_rented<T: TensorElement, D: Dimension>(
    array: &PooledArray<T, D>,
    f: impl Fn(T) -> T,
) -> PooledArray<T, D> {
    unwrap_or_panic(map_array(array.get_source(), array, move |&value| f(value)))
}

#[inline]
#[track_caller]
fn zip_rented<T: TensorElement, O: Dimension>(
    source: &impl TensorSource,
    left: &ArrayRef<T, impl Dimension>,
    right: &ArrayRef<T, impl Dimension>,
    f: impl Fn(T, T) -> T,
) -> PooledArray<T, O> {
    unwrap_or_panic(zip_arrays(source, left, right, move |&a, &b| f(a, b)))
}

#[inline]
#[track_caller]
fn zip_reusing_left<T: TensorElement, O: Dimension>(
    left: PooledArray<T, impl Dimension>,
    right: &ArrayRef<T, impl Dimension>,
    f: impl Fn(T, T) -> T,
) -> PooledArray<T, O> {
    match zip_in_place(left, right, &f) {
        Ok(output) => output,
        Err(left) => zip_rented(left.get_source(), &left, right, f),
    }
}

#[inline]
#[track_caller]
fn zip_reusing_right<T: TensorElement, O: Dimension>(
    left: &ArrayRef<T, impl Dimension>,
    right: PooledArray<T, impl Dimension>,
    f: impl Fn(T, T) -> T,
) -> PooledArray<T, O> {
    match zip_in_place(right, left, |b, a| f(a, b)) {
        Ok(output) => output,
        Err(right) => zip_rented(right.get_source(), left, &right, f),
    }
}

/// Implements `$trait` for operands of dimensions `D` and `E` and, if given, a storage type `S`.
macro_rules! impl_for_arrays {
    ($trait:ident, $method:ident; $(
        $([$($storage_bound:tt)*])? |$a:ident: $left:ty, $b:ident: $right:ty| -> $output:ty $body:block
    )*) => {$(
        impl<T, D, E $(, S: $($storage_bound)*)?> $trait<$right> for $left
        where
            T: TensorElement + $trait<Output = T>,
            D: Dimension + DimMax<E>,
            E: Dimension,
        {
            type Output = $output;

            #[inline]
            #[track_caller]
            fn $method(self, $b: $right) -> $output {
                let $a = self;
                $body
            }
        }
    )*};
}

/// Implements `$trait` between an array of `$element` and a `$scalar` on its right.
macro_rules! impl_for_right_scalar {
    ($trait:ident, $method:ident, $assign_trait:ident, $assign_method:ident; $element:ty, $scalar:ty) => {
        impl<T, D: Dimension> $trait<$scalar> for PooledArray<$element, D>
        where
            T: Copy,
            $element: TensorElement + $trait<$scalar, Output = $element>,
        {
            type Output = Self;

            #[inline]
            fn $method(self, scalar: $scalar) -> Self {
                self.mapv_into(move |value| value.$method(scalar))
            }
        }

        impl<T, D: Dimension> $trait<$scalar> for &PooledArray<$element, D>
        where
            T: Copy,
            $element: TensorElement + $trait<$scalar, Output = $element>,
        {
            type Output = PooledArray<$element, D>;

            #[inline]
            #[track_caller]
            fn $method(self, scalar: $scalar) -> Self::Output {
                map_rented(self, move |value| value.$method(scalar))
            }
        }

        impl<T, D: Dimension> $assign_trait<$scalar> for PooledArray<$element, D>
        where
            T: Copy,
            $element: TensorElement + $assign_trait<$scalar>,
        {
            #[inline]
            fn $assign_method(&mut self, scalar: $scalar) {
                self.map_inplace(move |value| value.$assign_method(scalar));
            }
        }
    };
}

/// The orphan rule requires an impl for each scalar type on the left.
macro_rules! impl_for_left_scalars {
    ($trait:ident, $method:ident; $($scalar:ty),*) => {$(
        impl<D: Dimension> $trait<PooledArray<$scalar, D>> for $scalar {
            type Output = PooledArray<$scalar, D>;

            #[inline]
            fn $method(self, array: PooledArray<$scalar, D>) -> Self::Output {
                array.mapv_into(move |value| self.$method(value))
            }
        }

        impl<D: Dimension> $trait<&PooledArray<$scalar, D>> for $scalar {
            type Output = PooledArray<$scalar, D>;

            #[inline]
            #[track_caller]
            fn $method(self, array: &PooledArray<$scalar, D>) -> Self::Output {
                map_rented(array, move |value| self.$method(value))
            }
        }
    )*};
}

macro_rules! impl_assign_for_arrays {
    ($trait:ident, $method:ident; $($([$($storage_bound:tt)*])? ($left:ty, $right:ty))*) => {$(
        impl<T, D, E $(, S: $($storage_bound)*)?> $trait<&$right> for $left
        where
            T: TensorElement + $trait,
            D: Dimension,
            E: Dimension,
        {
            #[inline]
            #[track_caller]
            fn $method(&mut self, right: &$right) {
                self.zip_mut_with(right, |a, &b| a.$method(b));
            }
        }
    )*};
}

type Broadcast<T, D, E> = PooledArray<T, <D as DimMax<E>>::Output>;

macro_rules! impl_binary_operators {
    ($($trait:ident, $method:ident, $assign_trait:ident, $assign_method:ident $(, $scalar:ty)*;)*) => {$(
        impl_for_arrays! { $trait, $method;
            |a: &PooledArray<T, D>, b: &PooledArray<T, E>| -> Broadcast<T, D, E> { zip_rented(a.get_source(), a, b, T::$method) }
            |a: &PooledArray<T, D>, b: &ArrayRef<T, E>| -> Broadcast<T, D, E> { zip_rented(a.get_source(), a, b, T::$method) }
            |a: &ArrayRef<T, D>, b: &PooledArray<T, E>| -> Broadcast<T, D, E> { zip_rented(b.get_source(), a, b, T::$method) }
            [Data<Elem = T>] |a: &PooledArray<T, D>, b: &ArrayBase<S, E, T>| -> Broadcast<T, D, E> { zip_rented(a.get_source(), a, b, T::$method) }
            [Data<Elem = T>] |a: &ArrayBase<S, D, T>, b: &PooledArray<T, E>| -> Broadcast<T, D, E> { zip_rented(b.get_source(), a, b, T::$method) }

            |a: PooledArray<T, D>, b: &PooledArray<T, E>| -> Broadcast<T, D, E> { zip_reusing_left(a, b, T::$method) }
            |a: PooledArray<T, D>, b: &ArrayRef<T, E>| -> Broadcast<T, D, E> { zip_reusing_left(a, b, T::$method) }
            [Data<Elem = T>] |a: PooledArray<T, D>, b: &ArrayBase<S, E, T>| -> Broadcast<T, D, E> { zip_reusing_left(a, b, T::$method) }
            [Data<Elem = T>] |a: PooledArray<T, D>, b: ArrayBase<S, E, T>| -> Broadcast<T, D, E> { zip_reusing_left(a, &b, T::$method) }

            |a: &PooledArray<T, D>, b: PooledArray<T, E>| -> Broadcast<T, D, E> { zip_reusing_right(a, b, T::$method) }
            |a: &ArrayRef<T, D>, b: PooledArray<T, E>| -> Broadcast<T, D, E> { zip_reusing_right(a, b, T::$method) }
            [Data<Elem = T>] |a: &ArrayBase<S, D, T>, b: PooledArray<T, E>| -> Broadcast<T, D, E> { zip_reusing_right(a, b, T::$method) }

            |a: PooledArray<T, D>, b: PooledArray<T, E>| -> Broadcast<T, D, E> {
                match zip_in_place(a, &b, T::$method) {
                    Ok(output) => output,
                    Err(a) => zip_reusing_right(&a, b, T::$method),
                }
            }

            // The owned operand is an ordinary array, so ndarray reuses it and the result is one too.
            [DataOwned<Elem = T> + DataMut] |a: ArrayBase<S, D, T>, b: &PooledArray<T, E>| -> ArrayBase<S, <D as DimMax<E>>::Output> { a.$method(&**b) }
            [DataOwned<Elem = T> + DataMut] |a: ArrayBase<S, D, T>, b: PooledArray<T, E>| -> ArrayBase<S, <D as DimMax<E>>::Output> { a.$method(&*b) }
            [DataOwned<Elem = T> + DataMut] |a: &PooledArray<T, E>, b: ArrayBase<S, D, T>| -> ArrayBase<S, <D as DimMax<E>>::Output> { (&**a).$method(b) }
        }
        impl_assign_for_arrays! { $assign_trait, $assign_method;
            (PooledArray<T, D>, PooledArray<T, E>)
            (PooledArray<T, D>, ArrayRef<T, E>)
            (ArrayRef<T, D>, PooledArray<T, E>)
            [Data<Elem = T>] (PooledArray<T, D>, ArrayBase<S, E, T>)
            [DataMut<Elem = T>] (ArrayBase<S, D, T>, PooledArray<T, E>)
        }
        impl_for_right_scalar!($trait, $method, $assign_trait, $assign_method; T, T);
        impl_for_left_scalars!($trait, $method; i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize $(, $scalar)*);
    )*};
}

impl_binary_operators! {
    Add, add, AddAssign, add_assign, f32, f64, Complex<f32>, Complex<f64>;
    Sub, sub, SubAssign, sub_assign, f32, f64, Complex<f32>, Complex<f64>;
    Mul, mul, MulAssign, mul_assign, f32, f64, Complex<f32>, Complex<f64>;
    Div, div, DivAssign, div_assign, f32, f64, Complex<f32>, Complex<f64>;
    Rem, rem, RemAssign, rem_assign, f32, f64;
    BitAnd, bitand, BitAndAssign, bitand_assign, bool;
    BitOr, bitor, BitOrAssign, bitor_assign, bool;
    BitXor, bitxor, BitXorAssign, bitxor_assign, bool;
    Shl, shl, ShlAssign, shl_assign;
    Shr, shr, ShrAssign, shr_assign;
}

impl_for_right_scalar!(Add, add, AddAssign, add_assign; Complex<T>, T);
impl_for_right_scalar!(Sub, sub, SubAssign, sub_assign; Complex<T>, T);
impl_for_right_scalar!(Mul, mul, MulAssign, mul_assign; Complex<T>, T);
impl_for_right_scalar!(Div, div, DivAssign, div_assign; Complex<T>, T);

macro_rules! impl_unary_operators {
    ($($trait:ident, $method:ident;)*) => {$(
        impl<T: TensorElement + $trait<Output = T>, D: Dimension> $trait for PooledArray<T, D> {
            type Output = Self;

            #[inline]
            fn $method(self) -> Self {
                self.mapv_into(T::$method)
            }
        }

        impl<T: TensorElement + $trait<Output = T>, D: Dimension> $trait for &PooledArray<T, D> {
            type Output = PooledArray<T, D>;

            #[inline]
            #[track_caller]
            fn $method(self) -> Self::Output {
                map_rented(self, T::$method)
            }
        }
    )*};
}

impl_unary_operators! {
    Neg, neg;
    Not, not;
}
