//! The errors of the explicit pool and its storage types.

use alloc::vec::Vec;

/// The reason why a request failed. A failed request changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The size of the shape in bytes exceeds `isize::MAX`.
    #[error("the size of shape {shape:?} overflows the address space")]
    Overflow {
        /// The requested dimensions, or the requested length.
        shape: Vec<usize>,
    },
    /// The upstream allocator failed.
    #[error("cannot allocate {bytes} bytes; the pool has {busy_bytes} busy and {free_bytes} free")]
    OutOfMemory {
        /// The requested size.
        bytes: usize,
        /// The pool's bytes in live leases.
        busy_bytes: usize,
        /// The pool's bytes in cached buffers.
        free_bytes: usize,
    },
    /// A range does not lie within its array.
    #[error("offset {offset} + count {count} exceeds length {len}")]
    OutOfRange {
        /// The index of the range's first element.
        offset: usize,
        /// The length of the range.
        count: usize,
        /// The length of the array.
        len: usize,
    },
    /// The number of elements does not match the shape.
    #[error(
        "the shape has {expected} elements, but {} were given",
        if .found > .expected { &"more" as &dyn core::fmt::Display } else { .found }
    )]
    LengthMismatch {
        /// The element count of the shape.
        expected: usize,
        /// The element count of the input. For an iterator that is too long, `expected + 1`.
        found: usize,
    },
    /// The length of one row of a batch does not match the shape.
    #[error("row {row} has {found} elements, expected {expected}")]
    RowMismatch {
        /// The index of the row.
        row: usize,
        /// The row length of the shape.
        expected: usize,
        /// The length of the row.
        found: usize,
    },
    /// The address or the size of a byte range is invalid for the element type.
    #[error(
        "cannot cast {bytes} bytes at {address:#x} to {element}: the address must be aligned, and \
         the size a multiple of the element size"
    )]
    Misaligned {
        /// The address of the first byte.
        address: usize,
        /// The size of the range.
        bytes: usize,
        /// The name of the element type.
        element: &'static str,
    },
    /// A tensor's buffer is being written, through the tensor or through an alias.
    #[error("the tensor's buffer is being written")]
    InUse,
}

/// Panics with the error's message, at the location of the public method's caller.
#[inline]
#[track_caller]
pub(crate) fn unwrap_or_panic<T>(result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
