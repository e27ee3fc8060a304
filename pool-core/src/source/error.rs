//! The error of a source.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Display;

use crate::Error;
use crate::shape::{check_len, element_count};

/// The reason why no buffer with the requested shape and contents could be created.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BufferError {
    /// The pool is out of memory, the size overflows, or the contents do not match the shape.
    #[error("cannot create a tensor of shape {shape:?}: {cause}")]
    Pool {
        /// The requested dimensions.
        shape: Vec<usize>,
        /// The pool's error.
        cause: Error,
    },
    /// A `TensorAllocator` or a `TensorStorage` failed.
    #[error("cannot create a tensor of shape {shape:?}: {message}")]
    External {
        /// The requested dimensions.
        shape: Vec<usize>,
        /// The message of its error.
        message: String,
    },
}

impl BufferError {
    /// Adds the requested `shape` to `cause`.
    #[cold]
    pub fn new(shape: &[usize], cause: Error) -> Self {
        Self::Pool { shape: shape.into(), cause }
    }

    /// Keeps the variant of this crate's [`Error`], and the message of any other error.
    #[cold]
    pub(super) fn from_external(shape: &[usize], error: impl Display + 'static) -> Self {
        match (&error as &dyn core::any::Any).downcast_ref::<Error>() {
            Some(cause) => Self::new(shape, cause.clone()),
            None => Self::External { shape: shape.into(), message: error.to_string() },
        }
    }
}

/// Returns an error unless `shape` has exactly `len` elements.
#[inline]
pub fn check_element_count<T>(shape: &[usize], len: usize) -> Result<(), BufferError> {
    element_count::<T>(shape)
        .and_then(|expected| check_len(expected, len))
        .map_err(|cause| BufferError::new(shape, cause))
}
