//! The elements of a `TensorStorage`, without a copy if the host can read them.

#![forbid(unsafe_code)]

use alloc::borrow::Cow;
use core::fmt::Display;
use core::marker::PhantomData;

use super::error::BufferError;
use crate::shape::{check_len, element_count};
use crate::{Element, Error, SharedData, TensorStorage};

/// Returns the first elements of `storage`, as many as `shape` has. They are borrowed if the host
/// can read them, and downloaded otherwise.
pub fn read_storage<'a, T: Clone>(
    shape: &[usize],
    storage: &'a impl TensorStorage<T, Error: Display + 'static>,
) -> Result<Cow<'a, [T]>, BufferError> {
    let add_shape = |cause| BufferError::new(shape, cause);
    let (count, len) = (element_count::<T>(shape).map_err(add_shape)?, storage.capacity());
    if count > len {
        return Err(add_shape(Error::OutOfRange { offset: 0, count, len }));
    }
    if let Some(elements) = get_host_elements(storage, count) {
        return Ok(Cow::Borrowed(elements));
    }
    let elements =
        storage.download(count).map_err(|error| BufferError::from_external(shape, error))?;
    check_len(count, elements.len()).map_err(add_shape)?;
    Ok(Cow::Owned(elements))
}

/// As [`read_storage`], for a result that owns `storage` and drops it with the last reference.
pub fn share_storage<T: Element>(
    shape: &[usize],
    storage: impl TensorStorage<T, Error: Display + 'static> + Send + Sync + 'static,
) -> Result<SharedData<T>, BufferError> {
    let count = match read_storage(shape, &storage)? {
        Cow::Borrowed(elements) => elements.len(),
        Cow::Owned(elements) => return Ok(elements.into()),
    };
    Ok(SharedData::from_owner(HostStorage { storage, count, elements: PhantomData }))
}

fn get_host_elements<T>(storage: &impl TensorStorage<T>, count: usize) -> Option<&[T]> {
    let (array, offset) = storage.shared_access()?;
    array.get(offset..)?.get(..count)
}

struct HostStorage<S, T> {
    storage: S,
    count: usize,
    elements: PhantomData<T>,
}

impl<S: TensorStorage<T>, T> AsRef<[T]> for HostStorage<S, T> {
    fn as_ref(&self) -> &[T] {
        get_host_elements(&self.storage, self.count).unwrap_or_default()
    }
}
