//! Rented and shared memory as burn's `Bytes`.

use alloc::boxed::Box;
use alloc::string::ToString;
use core::mem::MaybeUninit;
use core::slice;

use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use pool_core::source::{SharedPool, TensorBuffer, TensorSource};
use pool_core::{Element, SharedData};

/// Its drop returns the memory to its source, so it never lets burn detach the memory.
pub(crate) enum Buffer<T: Element, S = SharedPool> {
    Owned(TensorBuffer<T>),
    /// The first write rents a copy from the source.
    Shared(SharedData<T>, S),
}

// `Bytes` is `Send + Sync`, although `AllocationController` does not require either.
impl<T: Element, S: TensorSource + Clone + Send + Sync + 'static> Buffer<T, S> {
    pub(crate) fn from_shared(data: SharedData<T>, source: &S) -> Self {
        Self::Shared(data, source.clone())
    }

    #[inline]
    fn as_slice(&self) -> &[T] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(data, _) => data,
        }
    }

    #[inline]
    pub(crate) fn into_bytes(self) -> Bytes {
        let len = size_of_val(self.as_slice());
        // SAFETY: the controller's memory is `len` initialised bytes.
        unsafe { Bytes::from_controller(Box::new(self), len) }
    }
}

impl<T: Element, S: TensorSource + Clone + Send + Sync + 'static> AllocationController
    for Buffer<T, S>
{
    fn alloc_align(&self) -> usize {
        align_of::<T>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        let elements = self.as_slice();
        // SAFETY: the range is exactly the bytes of `elements`, and has the lifetime of that borrow.
        Ok(unsafe { slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) })
    }

    unsafe fn memory_mut(
        &mut self,
        policy: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        if let Self::Shared(data, source) = self
            && policy.copy_allowed()
            && data.get_mut().is_none()
        {
            let copy = source.rent_from_slice(&[data.len()], data);
            *self = Self::Owned(copy.map_err(|error| AccessError::Read(error.to_string()))?);
        }
        let elements = match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(data, _) => data.get_mut().ok_or(AccessError::WouldCopy)?,
        };
        // SAFETY: the range is exactly the bytes of `elements`. `memory_mut` requires the caller to
        // write only initialised bytes, and any of those are a valid `Element`.
        Ok(unsafe {
            slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements))
        })
    }

    fn duplicate(&self) -> Option<Box<dyn AllocationController>> {
        Some(Box::new(match self {
            Self::Owned(buffer) => {
                Self::Owned(buffer.rent_from_slice(&[buffer.len()], buffer).ok()?)
            }
            Self::Shared(data, source) => Self::from_shared(data.clone(), source),
        }))
    }
}
