//! The standard traits and conversions that `Array` has.

#![forbid(unsafe_code)]

use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::Deref;

use ndarray::{
    Array, ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, Dimension, IntoNdProducer, iter,
};
use pool_core::source::TensorElement;

use crate::array::PooledArray;
use crate::elementwise::map_array;
use crate::error::unwrap_or_panic;

/// The copy is rented from the same source.
impl<T: TensorElement, D: Dimension> Clone for PooledArray<T, D> {
    #[track_caller]
    fn clone(&self) -> Self {
        unwrap_or_panic(map_array(self.get_source(), self, T::clone))
    }
}

/// As `Array::default`: every axis has length 0.
impl<T: TensorElement + Default, D: Dimension> Default for PooledArray<T, D> {
    fn default() -> Self {
        Array::default(D::default()).into()
    }
}

/// As [`PooledArray::into_array`].
impl<T: TensorElement, D: Dimension> From<PooledArray<T, D>> for Array<T, D> {
    fn from(array: PooledArray<T, D>) -> Self {
        array.into_array()
    }
}

/// Implements the conversions of a shared or mutable reference to a view and to an iterator.
macro_rules! impl_for_reference {
    ($($mutability:ident)?; $view:ident, $create_view:ident, $iterator:ident, $create_iterator:ident) => {
        impl<'a, T: TensorElement, D: Dimension> IntoNdProducer for &'a $($mutability)? PooledArray<T, D> {
            type Item = &'a $($mutability)? T;
            type Dim = D;
            type Output = $view<'a, T, D>;

            fn into_producer(self) -> Self::Output {
                self.$create_view()
            }
        }

        impl<'a, T: TensorElement, D: Dimension> IntoIterator for &'a $($mutability)? PooledArray<T, D> {
            type Item = &'a $($mutability)? T;
            type IntoIter = iter::$iterator<'a, T, D>;

            fn into_iter(self) -> Self::IntoIter {
                self.$create_iterator()
            }
        }

        impl<'a, T: TensorElement, D: Dimension> From<&'a $($mutability)? PooledArray<T, D>> for $view<'a, T, D> {
            fn from(array: &'a $($mutability)? PooledArray<T, D>) -> Self {
                array.$create_view()
            }
        }
    };
}

impl_for_reference!(; ArrayView, view, Iter, iter);
impl_for_reference!(mut; ArrayViewMut, view_mut, IterMut, iter_mut);

impl<T, D, Other> PartialEq<Other> for PooledArray<T, D>
where
    T: TensorElement + PartialEq,
    D: Dimension,
    Other: Deref<Target = ArrayRef<T, D>>,
{
    fn eq(&self, other: &Other) -> bool {
        **self == **other
    }
}

impl<T, D, S> PartialEq<PooledArray<T, D>> for ArrayBase<S, D>
where
    T: TensorElement + PartialEq,
    D: Dimension,
    S: Data<Elem = T>,
{
    fn eq(&self, other: &PooledArray<T, D>) -> bool {
        **self == **other
    }
}

impl<T: TensorElement + Eq, D: Dimension> Eq for PooledArray<T, D> {}

impl<T: TensorElement + Hash, D: Dimension> Hash for PooledArray<T, D> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

macro_rules! impl_formats {
    ($($format:ident),*) => {$(
        impl<T: TensorElement + fmt::$format, D: Dimension> fmt::$format for PooledArray<T, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$format::fmt(&self.view(), f)
            }
        }
    )*};
}

impl_formats!(Debug, Display, LowerExp, UpperExp, LowerHex, Binary);

/// The format is that of `Array`, so each type reads what the other wrote.
#[cfg(feature = "serde")]
impl<T, D> serde::Serialize for PooledArray<T, D>
where
    T: TensorElement + serde::Serialize,
    D: Dimension + serde::Serialize,
{
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.view().serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de, T, D> serde::Deserialize<'de> for PooledArray<T, D>
where
    T: TensorElement + serde::Deserialize<'de>,
    D: Dimension + serde::Deserialize<'de>,
{
    fn deserialize<R: serde::Deserializer<'de>>(deserializer: R) -> Result<Self, R::Error> {
        Array::deserialize(deserializer).map(Self::from)
    }
}
