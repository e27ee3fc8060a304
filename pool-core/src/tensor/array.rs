//! The types that can own the array of a `SharedData`.

#![forbid(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::alloc::Allocator;
use core::any::Any;

use crate::{Element, Error, Lease};

pub(super) trait Array<T>: Any + Send + Sync {
    fn as_slice(&self) -> &[T];

    /// Returns `None` if the elements are read-only.
    fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        None
    }

    /// Rents a writable array of `len` elements from the same pool, if this array has one.
    fn rent_from_same_pool(&self, _len: usize) -> Option<Result<Arc<dyn Array<T>>, Error>> {
        None
    }
}

impl<T: Element> Array<T> for Vec<T> {
    fn as_slice(&self) -> &[T] {
        self
    }

    fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        Some(self)
    }
}

impl<T: Element, A: Allocator + Send + Sync + 'static> Array<T> for Lease<T, A> {
    fn as_slice(&self) -> &[T] {
        self
    }

    fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        Some(self)
    }

    fn rent_from_same_pool(&self, len: usize) -> Option<Result<Arc<dyn Array<T>>, Error>> {
        (!self.is_empty()).then(|| self.rent_sibling(len).map(|lease| Arc::new(lease) as _))
    }
}

pub(super) struct ReadOnly<O>(pub(super) O);

impl<T, O: AsRef<[T]> + Send + Sync + 'static> Array<T> for ReadOnly<O> {
    fn as_slice(&self) -> &[T] {
        self.0.as_ref()
    }
}

/// Takes the buffer out of a `Vec`, or out of a `Lease` of the global allocator.
pub(super) fn take_vec<T: Element>(array: &mut dyn Array<T>) -> Option<Vec<T>> {
    let array: &mut dyn Any = array;
    match array.downcast_mut::<Lease<T>>() {
        Some(lease) => Some(core::mem::take(lease).into_vec()),
        None => array.downcast_mut().map(core::mem::take),
    }
}

pub(super) fn allocate_zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>, Error> {
    let bytes = crate::shape::element_count::<T>(&[len])? * size_of::<T>();
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory {
        bytes,
        busy_bytes: 0,
        free_bytes: 0,
    })
}
