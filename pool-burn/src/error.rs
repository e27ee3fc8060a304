//! The error of the constructors.

use alloc::string::ToString;

use burn::tensor::{DType, DataError};
use burn_std::AccessError;
use pool_core::Error;
use pool_core::source::BufferError;

/// The reason why a tensor could not be created. `?` converts it to a [`DataError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The source failed, or the contents do not match the shape.
    #[error(transparent)]
    Buffer(#[from] BufferError),
    /// The requested dtype is of another kind than the values, such as `I32` for floats.
    #[error("cannot create a tensor of dtype {requested:?} from {values:?} values")]
    DTypeMismatch {
        /// The dtype of the values.
        values: DType,
        /// The dtype in the creation options.
        requested: DType,
    },
}

impl From<TensorError> for DataError {
    fn from(error: TensorError) -> Self {
        match error {
            TensorError::Buffer(BufferError::Pool {
                cause: Error::LengthMismatch { expected, found },
                ..
            }) => Self::ElementCountMismatch { expected, actual: found },
            TensorError::DTypeMismatch { values, requested } => {
                Self::UnsupportedConversion { from: values, to: requested }
            }
            // No other variant of `DataError` carries a message.
            other => AccessError::Read(other.to_string()).into(),
        }
    }
}
