//! Leases with a shape and initial contents, which the adapters' constructors are built on.
//!
//! Each method writes every element, so a buffer that the pool does not cache is not zeroed first.

use core::alloc::Allocator;
use core::mem::MaybeUninit;

use super::TensorPool;
use super::lease::Lease;
use super::request::Contents;
use crate::shape::{check_len, element_count, for_each_row};
use crate::{Element, Error};

impl<A: Allocator> TensorPool<A> {
    /// Rents a buffer for `shape`, with every element set to `value`.
    #[inline]
    pub fn try_rent_full<T: Element>(
        &self,
        shape: &[usize],
        value: T,
    ) -> Result<Lease<T, A>, Error> {
        let fill = |slots: &mut [MaybeUninit<T>]| {
            slots.fill(MaybeUninit::new(value));
            Ok(())
        };
        // SAFETY: `fill` writes `value` to every slot.
        unsafe { self.rent_with(element_count::<T>(shape)?, fill) }
    }

    /// Rents a buffer with the items of `values`, whose count must match `shape`.
    #[inline]
    pub fn try_rent_from_iter<T: Element>(
        &self,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<Lease<T, A>, Error> {
        let fill = |slots: &mut [MaybeUninit<T>]| {
            let (len, mut values) = (slots.len(), values.into_iter());
            let write = |(slot, value): (&mut MaybeUninit<T>, T)| _ = slot.write(value);
            // The loop is vectorised only if it takes the iterator by value, which rules out the
            // check for excess items.
            let item_count = if values.size_hint() == (len, Some(len)) {
                slots.iter_mut().zip(values).map(write).count()
            } else {
                let written_count = slots.iter_mut().zip(&mut values).map(write).count();
                written_count + usize::from(written_count == len && values.next().is_some())
            };
            check_len(len, item_count)
        };
        // SAFETY: `fill` writes only values, and succeeds only if it counted one for each slot.
        unsafe { self.rent_with(element_count::<T>(shape)?, fill) }
    }

    /// Rents a copy of `values`, whose length must match `shape`.
    #[inline]
    pub fn try_rent_from_slice<T: Element>(
        &self,
        shape: &[usize],
        values: &[T],
    ) -> Result<Lease<T, A>, Error> {
        check_len(element_count::<T>(shape)?, values.len())?;
        let fill = |slots: &mut [MaybeUninit<T>]| {
            slots.write_copy_of_slice(values);
            Ok(())
        };
        // SAFETY: `fill` copies `values` to every slot.
        unsafe { self.rent_with(values.len(), fill) }
    }

    /// Rents the concatenation of `rows`. `shape` is the row count followed by the shape of a row.
    pub fn try_rent_stacked<T: Element>(
        &self,
        shape: &[usize],
        rows: impl IntoIterator<Item: AsRef<[T]>>,
    ) -> Result<Lease<T, A>, Error> {
        let fill = |slots: &mut [MaybeUninit<T>]| {
            let mut offset = 0;
            for_each_row(shape, rows, |row| {
                slots[offset..][..row.len()].write_copy_of_slice(row);
                offset += row.len();
            })?;
            check_len(slots.len(), offset)
        };
        // SAFETY: `fill` copies consecutive rows, and succeeds only if they cover every slot.
        unsafe { self.rent_with(element_count::<T>(shape)?, fill) }
    }

    /// # Safety
    ///
    /// `fill` writes only initialised values, and has written every slot if it returns `Ok`.
    #[inline(always)]
    unsafe fn rent_with<T: Element>(
        &self,
        len: usize,
        fill: impl FnOnce(&mut [MaybeUninit<T>]) -> Result<(), Error>,
    ) -> Result<Lease<T, A>, Error> {
        // SAFETY: the lease is returned only after `fill` has written every element. On an error
        // or a panic it is dropped, which reads nothing.
        let mut lease = unsafe { self.create_lease::<T>(len, Contents::Uninitialized) }?;
        // SAFETY: the lease exclusively owns `len` aligned elements. `fill` deinitialises none.
        fill(unsafe { core::slice::from_raw_parts_mut(lease.as_mut_ptr().cast(), len) })?;
        Ok(lease)
    }
}
