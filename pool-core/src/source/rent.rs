//! The trait of a source, with one method for each kind of initial contents.

use core::alloc::Allocator;
use core::any::Any;
use core::marker::PhantomData;

use super::buffer::{Owner, TensorBuffer, TensorElement, allows_any_bits};
use super::error::{BufferError, check_element_count};
use crate::shape::{check_len, element_count, for_each_row};
use crate::{Error, Lease, TensorPool};

type BufferResult<T> = Result<TensorBuffer<T>, BufferError>;

/// What the adapters' constructors rent their buffers from.
///
/// To add a source, implement [`TensorAllocator`](crate::TensorAllocator) and wrap it in a
/// [`SharedAllocator`](super::SharedAllocator).
pub trait TensorSource {
    /// Rents a buffer for `shape`. Unless `is_zeroed` is set, it may hold stale values.
    fn rent_buffer<T: TensorElement>(&self, shape: &[usize], is_zeroed: bool) -> BufferResult<T>;

    /// Returns whether this source is [`TensorPool::shared`]. Under `GlobalPool` that pool zeroes
    /// each large buffer unless it writes the contents itself, so the methods below let it.
    #[doc(hidden)]
    #[inline]
    fn is_shared_pool(&self) -> bool {
        false
    }

    /// Rents a buffer with every element set to `value`.
    #[inline]
    fn rent_full<T: TensorElement>(&self, shape: &[usize], value: T) -> BufferResult<T> {
        if self.is_shared_pool() {
            // SAFETY: every element is the bits of `value`.
            return unsafe {
                rent_shared(shape, |pool| pool.try_rent_full(shape, bytemuck::cast(value)))
            };
        }
        let mut buffer = self.rent_buffer(shape, false)?;
        buffer.fill(value);
        Ok(buffer)
    }

    /// Rents a copy of `values`, whose length must match `shape`.
    #[inline]
    fn rent_from_slice<T: TensorElement>(&self, shape: &[usize], values: &[T]) -> BufferResult<T> {
        if self.is_shared_pool() {
            let bits = bytemuck::cast_slice(values);
            // SAFETY: the elements are the bits of `values`.
            return unsafe { rent_shared(shape, |pool| pool.try_rent_from_slice(shape, bits)) };
        }
        check_element_count::<T>(shape, values.len())?;
        let mut buffer = self.rent_buffer(shape, false)?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// Rents a buffer with the items of `values`, whose count must match `shape`.
    #[inline]
    fn rent_from_iter<T: TensorElement>(
        &self,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> BufferResult<T> {
        let mut values = values.into_iter();
        if self.is_shared_pool() {
            let bits = values.map(bytemuck::cast);
            // SAFETY: the pool returns a lease only if every element is the bits of an item.
            return unsafe { rent_shared(shape, |pool| pool.try_rent_from_iter(shape, bits)) };
        }
        let mut buffer = self.rent_buffer(shape, false)?;
        let (len, write) = (buffer.len(), |(slot, value): (&mut T, T)| *slot = value);
        // Only a loop that consumes the iterator is vectorised.
        let item_count = if values.size_hint() == (len, Some(len)) {
            buffer.iter_mut().zip(values).map(write).count()
        } else {
            match buffer.iter_mut().zip(&mut values).map(write).count() {
                count if count == len => len + values.take(1).count(),
                count => count,
            }
        };
        check_len(len, item_count).map_err(|cause| BufferError::new(shape, cause))?;
        Ok(buffer)
    }

    /// Rents a buffer with the result of `value` for each index.
    #[inline]
    fn rent_from_fn<T: TensorElement>(
        &self,
        shape: &[usize],
        value: impl FnMut(usize) -> T,
    ) -> BufferResult<T> {
        let len = element_count::<T>(shape).map_err(|cause| BufferError::new(shape, cause))?;
        self.rent_from_iter(shape, (0..len).map(value))
    }

    /// Rents a buffer and passes it to `fill`, which should overwrite its stale values.
    #[inline(always)]
    fn rent_filled<T: TensorElement>(
        &self,
        shape: &[usize],
        fill: impl FnOnce(&mut [T]),
    ) -> BufferResult<T> {
        let mut buffer = self.rent_buffer(shape, false)?;
        fill(&mut buffer);
        Ok(buffer)
    }

    /// Rents the concatenation of `rows`. `shape` is the row count followed by the shape of a row.
    #[inline]
    fn rent_stacked<T: TensorElement>(
        &self,
        shape: &[usize],
        rows: impl IntoIterator<Item: AsRef<[T]>>,
    ) -> BufferResult<T> {
        if self.is_shared_pool() {
            let rows = rows.into_iter().map(|row| RowBits(row, PhantomData));
            // SAFETY: the pool returns a lease only if the bits of the rows cover every element.
            return unsafe { rent_shared(shape, |pool| pool.try_rent_stacked(shape, rows)) };
        }
        self.rent_stacked_with(shape, rows, <[T]>::copy_from_slice)
    }

    /// As [`rent_stacked`](Self::rent_stacked), with `write_row` converting each row into a
    /// destination of the same length.
    #[inline]
    fn rent_stacked_with<T: TensorElement, U>(
        &self,
        shape: &[usize],
        rows: impl IntoIterator<Item: AsRef<[U]>>,
        write_row: impl Fn(&mut [T], &[U]),
    ) -> BufferResult<T> {
        let (mut buffer, mut offset) = (self.rent_buffer(shape, false)?, 0);
        for_each_row(shape, rows, |row| {
            write_row(&mut buffer[offset..][..row.len()], row);
            offset += row.len();
        })
        .map_err(|cause| BufferError::new(shape, cause))?;
        Ok(buffer)
    }
}

/// [`TensorPool::shared`] as a source, which the adapters' free functions use.
#[derive(Clone, Copy, Debug)]
pub struct SharedPool;

impl TensorSource for SharedPool {
    #[inline(always)]
    fn rent_buffer<T: TensorElement>(&self, shape: &[usize], is_zeroed: bool) -> BufferResult<T> {
        // SAFETY: `rent_valid_bits` returns valid values of `T`.
        unsafe { rent_shared(shape, |pool| rent_valid_bits::<T, _>(pool, shape, is_zeroed)) }
    }

    #[inline]
    fn is_shared_pool(&self) -> bool {
        true
    }
}

impl<A: Allocator + Send + Sync + 'static> TensorSource for TensorPool<A> {
    #[inline(always)]
    fn rent_buffer<T: TensorElement>(&self, shape: &[usize], is_zeroed: bool) -> BufferResult<T> {
        let lease = rent_valid_bits::<T, A>(self, shape, is_zeroed)
            .map_err(|cause| BufferError::new(shape, cause))?;
        // SAFETY: `rent_valid_bits` returns valid values of `T`.
        Ok(unsafe { TensorBuffer::from_bits_in(lease) })
    }
}

/// A buffer rents from its own source. [`TensorPool::shared`] serves the requests of an empty
/// buffer, of a former `Vec`, and for another element type than that of a pool's lease.
impl<U: TensorElement> TensorSource for TensorBuffer<U> {
    #[inline(always)]
    fn rent_buffer<T: TensorElement>(&self, shape: &[usize], is_zeroed: bool) -> BufferResult<T> {
        match &self.owner {
            _ if self.is_shared_pool() => {}
            Owner::Erased(owner) => {
                let rent = |element_size| owner.rent_sibling(shape, element_size);
                return TensorBuffer::from_erased(shape, is_zeroed, rent);
            }
            Owner::Lease(lease)
                if let Some(lease) = (lease as &dyn Any).downcast_ref::<Lease<T::Bits>>() =>
            {
                let mut sibling = element_count::<T>(shape)
                    .and_then(|len| lease.rent_sibling(len))
                    .map_err(|cause| BufferError::new(shape, cause))?;
                if is_zeroed || !allows_any_bits::<T>() {
                    bytemuck::fill_zeroes(&mut sibling);
                }
                // SAFETY: the elements are zeros, or `T` allows any bits.
                return Ok(unsafe { TensorBuffer::from_bits(sibling, Owner::Lease) });
            }
            _ => {}
        }
        SharedPool.rent_buffer(shape, is_zeroed)
    }

    #[inline]
    fn is_shared_pool(&self) -> bool {
        matches!(self.owner, Owner::SharedLease(_) | Owner::Vec(_)) || self.is_empty()
    }
}

/// Rents zeros, or stale values if `is_zeroed` is false and they are valid values of `T`.
#[inline(always)]
fn rent_valid_bits<T: TensorElement, A: Allocator>(
    pool: &TensorPool<A>,
    shape: &[usize],
    is_zeroed: bool,
) -> Result<Lease<T::Bits, A>, Error> {
    let len = element_count::<T>(shape)?;
    if is_zeroed || !allows_any_bits::<T>() {
        pool.try_rent_zeroed(len)
    } else {
        pool.try_rent(len)
    }
}

/// # Safety
///
/// The lease that `rent` returns holds valid values of `T`.
#[inline(always)]
unsafe fn rent_shared<T: TensorElement>(
    shape: &[usize],
    rent: impl FnOnce(&TensorPool) -> Result<Lease<T::Bits>, Error>,
) -> BufferResult<T> {
    let lease = rent(TensorPool::shared()).map_err(|cause| BufferError::new(shape, cause))?;
    // SAFETY: the lease holds valid values of `T`, as this function requires.
    Ok(unsafe { TensorBuffer::from_bits(lease, Owner::SharedLease) })
}

struct RowBits<R, T>(R, PhantomData<T>);

impl<R: AsRef<[T]>, T: TensorElement> AsRef<[T::Bits]> for RowBits<R, T> {
    fn as_ref(&self) -> &[T::Bits] {
        bytemuck::cast_slice(self.0.as_ref())
    }
}
