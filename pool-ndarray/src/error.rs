//! The error of the constructors.

use alloc::vec::Vec;

use ndarray::{ErrorKind, ShapeError};
use pool_core::Error;
use pool_core::source::BufferError;

/// The reason why an array could not be created. `?` converts it to a [`ShapeError`], which keeps
/// only its kind.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ArrayError {
    /// The source failed, or the contents do not match the shape.
    #[error(transparent)]
    Buffer(#[from] BufferError),
    /// The operands of an elementwise operation have no common shape.
    #[error("cannot broadcast shapes {left:?} and {right:?} together")]
    Broadcast {
        /// The shape of the left operand.
        left: Vec<usize>,
        /// The shape of the right operand.
        right: Vec<usize>,
    },
    /// The operands of a matrix product are not matrices or vectors with equal inner dimensions.
    #[error("cannot compute the matrix product of shapes {left:?} and {right:?}")]
    Dot {
        /// The shape of the left operand.
        left: Vec<usize>,
        /// The shape of the right operand.
        right: Vec<usize>,
    },
}

impl ArrayError {
    /// ndarray limits the product of the non-zero dimensions, even if the array is empty.
    #[cold]
    pub(crate) fn from_overflow(shape: &[usize]) -> Self {
        BufferError::new(shape, Error::Overflow { shape: shape.into() }).into()
    }
}

impl From<ArrayError> for ShapeError {
    fn from(error: ArrayError) -> Self {
        Self::from_kind(match error {
            ArrayError::Buffer(BufferError::Pool {
                cause: Error::Overflow { .. } | Error::OutOfMemory { .. },
                ..
            }) => ErrorKind::Overflow,
            ArrayError::Buffer(BufferError::External { .. }) => ErrorKind::Unsupported,
            _ => ErrorKind::IncompatibleShape,
        })
    }
}

/// Operators cannot return an error, so they panic with its message, as ndarray's do.
#[inline]
#[track_caller]
pub(crate) fn unwrap_or_panic<T>(result: Result<T, ArrayError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
