//! Validation of lengths against a shape, for the pool and for adapters.

use crate::Error;

/// Returns the product of `shape`, or an error if that many `T` exceed `isize::MAX` bytes.
#[inline]
pub fn element_count<T>(shape: &[usize]) -> Result<usize, Error> {
    let count = shape.iter().fold(1_usize, |count, &dimension| count.saturating_mul(dimension));
    if count <= isize::MAX as usize / size_of::<T>().max(1) {
        Ok(count)
    } else {
        Err(Error::Overflow { shape: shape.into() })
    }
}

/// Returns an error unless `found` equals `expected`.
#[inline]
pub fn check_len(expected: usize, found: usize) -> Result<(), Error> {
    if found == expected { Ok(()) } else { Err(Error::LengthMismatch { expected, found }) }
}

/// Calls `visit` for each row, and validates the row count and lengths against `shape`, whose
/// first dimension is the row count.
pub fn for_each_row<T>(
    shape: &[usize],
    rows: impl IntoIterator<Item: AsRef<[T]>>,
    mut visit: impl FnMut(&[T]),
) -> Result<(), Error> {
    let (&row_count, row_shape) = shape.split_first().unwrap_or((&1, &[]));
    let (expected, mut rows) = (element_count::<T>(row_shape)?, rows.into_iter());
    let mut visited_count = 0;
    for (row, values) in rows.by_ref().take(row_count).enumerate() {
        match values.as_ref() {
            values if values.len() == expected => visit(values),
            values => return Err(Error::RowMismatch { row, expected, found: values.len() }),
        }
        visited_count += 1;
    }
    let found_count =
        visited_count + usize::from(visited_count == row_count && rows.next().is_some());
    check_len(row_count.saturating_mul(expected), found_count.saturating_mul(expected))
}
