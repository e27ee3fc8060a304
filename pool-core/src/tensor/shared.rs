//! A reference-counted view of an array.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::alloc::Allocator;
use core::fmt;
use core::future::{Ready, ready};
use core::marker::PhantomData;
use core::ops::{Deref, Range};
use core::ptr::NonNull;

use super::array::{self, Array, ReadOnly};
use super::traits::TensorStorage;
use crate::error::unwrap_or_panic;
use crate::{Element, Error, Lease};

/// A view of one array that many tensors share, such as a model's weights.
///
/// Creating, cloning and slicing it copy nothing. It derefs to `[T]`. A write is in place if this is
/// the only reference to a writable array, and otherwise goes to a copy of the viewed range.
///
/// ```
/// use pool_core::SharedData;
///
/// let weights = SharedData::from(vec![1.0_f32, 2.0, 3.0, 4.0]);
/// let mut bias = weights.slice(2, 2)?;
/// assert_eq!(bias.as_ptr(), weights[2..].as_ptr());
///
/// bias.make_mut()[0] = 0.0;
/// assert_eq!((bias[0], weights[2]), (0.0, 3.0));
/// # Ok::<(), pool_core::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedData<T: Element> {
    /// The whole array. It is valid while `owner` lives and is not borrowed mutably.
    array: NonNull<[T]>,
    /// Lies within `array`.
    range: Range<usize>,
    /// `None` for a `'static` array.
    owner: Option<Arc<dyn Array<T>>>,
}

// SAFETY: it is an `Arc` of a `Send + Sync` owner, and a shared borrow of that owner's elements.
unsafe impl<T: Element> Send for SharedData<T> {}
// SAFETY: a shared reference only reads the elements or clones the `Arc`, and both are `Sync`.
unsafe impl<T: Element> Sync for SharedData<T> {}

impl<T: Element> SharedData<T> {
    /// Creates a read-only view of `array`, which may be in flash memory. It does not allocate.
    pub const fn from_static(array: &'static [T]) -> Self {
        Self { array: NonNull::from_ref(array), range: 0..array.len(), owner: None }
    }

    /// Creates a read-only view of `owner`'s elements. The owner is dropped with the last view.
    pub fn from_owner(owner: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        Self::from_array(Arc::new(ReadOnly(owner)))
    }

    /// Returns a view of `count` elements, starting at `offset` in this view.
    pub fn slice(&self, offset: usize, count: usize) -> Result<Self, Error> {
        let Range { start, end } = check_range(offset, count, self.len())?;
        Ok(Self { range: self.range.start + start..self.range.start + end, ..self.clone() })
    }

    /// Returns the index of this view's first element in its array.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// Reinterprets the bytes as read-only elements of another type.
    pub fn cast<U: Element>(self) -> Result<SharedData<U>, Error> {
        if bytemuck::try_cast_slice::<T, U>(&self).is_err() && !self.is_empty() {
            let (address, bytes) = (self.as_ptr().addr(), size_of_val(&*self));
            return Err(Error::Misaligned { address, bytes, element: core::any::type_name::<U>() });
        }
        Ok(SharedData::from_owner(Cast(self, PhantomData)))
    }

    /// Returns the elements mutably, if this is the only reference to a writable array.
    pub fn get_mut(&mut self) -> Option<&mut [T]> {
        let owner = Arc::get_mut(self.owner.as_mut()?)?;
        let Some(elements) = owner.as_mut_slice() else {
            // The mutable borrow invalidated pointers into an owner that stores its elements inline.
            self.array = owner.as_slice().into();
            return None;
        };
        self.array = elements.into();
        // SAFETY: the pointer has just come from a mutable borrow of the uniquely held owner.
        Some(&mut unsafe { self.array.as_mut() }[self.range.clone()])
    }

    /// Returns the elements mutably, after a copy if necessary. A lease's copy is rented from its pool.
    ///
    /// Panics where [`try_make_mut`](Self::try_make_mut) returns an error.
    #[track_caller]
    pub fn make_mut(&mut self) -> &mut [T] {
        unwrap_or_panic(self.try_make_mut())
    }

    /// [`make_mut`](Self::make_mut) without the panic.
    pub fn try_make_mut(&mut self) -> Result<&mut [T], Error> {
        if self.get_mut().is_none() {
            *self = self.copy_with_len(self.len())?;
        }
        Ok(self.get_mut().expect("a copy has one owner"))
    }

    /// Returns the buffer without a copy, if this is the only view of a `Vec` or a `Lease`, at offset 0.
    pub fn try_into_vec(mut self) -> Result<Vec<T>, Self> {
        let is_at_start = self.range.start == 0 && self.get_mut().is_some();
        let owner = self.owner.as_mut().filter(|_| is_at_start).and_then(Arc::get_mut);
        match owner.and_then(array::take_vec) {
            Some(mut vector) => {
                vector.truncate(self.range.end);
                Ok(vector)
            }
            None => {
                self.get_mut();
                Err(self)
            }
        }
    }

    /// Whether dropping the array returns it to a pool.
    pub(super) fn is_leased(&self) -> bool {
        self.owner.as_deref().is_some_and(|owner| (owner as &dyn core::any::Any).is::<Lease<T>>())
    }

    fn from_array(owner: Arc<dyn Array<T>>) -> Self {
        let array = NonNull::from_ref(owner.as_slice());
        Self { array, range: 0..array.len(), owner: Some(owner) }
    }

    /// Copies the elements to a uniquely owned array, zero-padded to `len`.
    fn copy_with_len(&self, len: usize) -> Result<Self, Error> {
        let pooled = self.owner.as_ref().and_then(|owner| owner.rent_from_same_pool(len));
        let mut copy = Self::from_array(
            pooled.unwrap_or_else(|| Ok(Arc::new(array::allocate_zeroed_vec(len)?)))?,
        );
        let (copied, padding) =
            copy.get_mut().expect("a new array has one owner").split_at_mut(self.len());
        copied.copy_from_slice(self);
        padding.fill(T::zeroed());
        Ok(copy)
    }

    #[inline]
    fn get_whole_array(&self) -> &[T] {
        // SAFETY: `self` keeps the owner alive. Only `get_mut` and `try_into_vec` borrow it mutably,
        // which requires the only reference, and they renew the pointer.
        unsafe { self.array.as_ref() }
    }
}

#[cfg(feature = "mmap")]
impl SharedData<u8> {
    /// Maps a whole file as a read-only view. Pages are read on first access.
    ///
    /// # Safety
    ///
    /// No process modifies or truncates the file while any view of it is live.
    pub unsafe fn map_file(path: impl AsRef<std::path::Path>) -> std::io::Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller guarantees that the file is not modified while it is mapped.
        let mapping =
            std::fs::File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        mapping.map(Self::from_owner).map_err(|error| {
            std::io::Error::new(
                error.kind(),
                alloc::format!("cannot map {}: {error}", path.display()),
            )
        })
    }
}

struct Cast<T: Element, U>(SharedData<T>, PhantomData<U>);

impl<T: Element, U: Element> AsRef<[U]> for Cast<T, U> {
    fn as_ref(&self) -> &[U] {
        bytemuck::try_cast_slice(&self.0).unwrap_or_default()
    }
}

pub(super) fn check_range(offset: usize, count: usize, len: usize) -> Result<Range<usize>, Error> {
    let end = offset.checked_add(count).filter(|&end| end <= len);
    end.map(|end| offset..end).ok_or(Error::OutOfRange { offset, count, len })
}

impl<T: Element, A: Allocator + Send + Sync + 'static> Lease<T, A> {
    /// Shares the buffer, which returns to its pool when the last view is dropped.
    pub fn freeze(self) -> SharedData<T> {
        SharedData::from_array(Arc::new(self))
    }
}

impl<T: Element> TensorStorage<T> for SharedData<T> {
    type Error = Error;
    type Download = Ready<Result<Vec<T>, Error>>;

    fn capacity(&self) -> usize {
        self.len()
    }

    fn reserve(&mut self, count: usize) -> Result<(), Error> {
        if count > self.len() {
            *self = self.copy_with_len(count)?;
        }
        Ok(())
    }

    fn upload(&mut self, source: &[T], offset: usize, count: usize) -> Result<(), Error> {
        let source = &source[check_range(offset, count, source.len())?];
        self.reserve(count)?;
        self.try_make_mut()?[..count].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, count: usize) -> Result<Vec<T>, Error> {
        Ok(self[check_range(0, count, self.len())?].to_vec())
    }

    fn start_download(&self, count: usize) -> Self::Download {
        ready(self.download(count))
    }

    fn shared_access(&self) -> Option<(&[T], usize)> {
        Some((self.get_whole_array(), self.offset()))
    }

    fn is_in_use(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| Arc::strong_count(owner) > 1)
    }

    fn is_device_memory(&self) -> bool {
        false
    }
}

impl<T: Element> Deref for SharedData<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.get_whole_array()[self.range.clone()]
    }
}

impl<T: Element> AsRef<[T]> for SharedData<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> Default for SharedData<T> {
    fn default() -> Self {
        Self::from_static(&[])
    }
}

impl<T: Element> From<Vec<T>> for SharedData<T> {
    fn from(vector: Vec<T>) -> Self {
        Self::from_array(Arc::new(vector))
    }
}

impl<T: Element> From<&'static [T]> for SharedData<T> {
    fn from(array: &'static [T]) -> Self {
        Self::from_static(array)
    }
}

impl<T: Element, A: Allocator + Send + Sync + 'static> From<Lease<T, A>> for SharedData<T> {
    fn from(lease: Lease<T, A>) -> Self {
        lease.freeze()
    }
}

impl<T: Element> fmt::Display for SharedData<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = core::any::type_name::<T>();
        write!(f, "{} {element} at offset {} of {}", self.len(), self.offset(), self.array.len())
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedData<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
