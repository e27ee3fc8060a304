//! Both traits, implemented outside the crate for a mock device, and one conformance suite for each trait.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Debug, Display};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use pool_core::{CachingAllocator, Disposal, SharedData, TensorAllocator, TensorStorage};

#[derive(Clone, Default)]
struct DeviceBuffer(Rc<RefCell<Vec<f32>>>);

/// It completes at its third poll.
struct Transfer(u8, Result<Vec<f32>, &'static str>);

impl Future for Transfer {
    type Output = Result<Vec<f32>, &'static str>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0 += 1;
        context.waker().wake_by_ref();
        if self.0 < 3 { Poll::Pending } else { Poll::Ready(self.1.clone()) }
    }
}

impl Display for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} f32 on the device", self.capacity())
    }
}

impl TensorStorage<f32> for DeviceBuffer {
    type Error = &'static str;
    type Download = Transfer;

    fn capacity(&self) -> usize {
        self.0.borrow().len()
    }

    fn reserve(&mut self, count: usize) -> Result<(), Self::Error> {
        let len = count.max(self.capacity());
        self.0.borrow_mut().resize(len, 0.0);
        Ok(())
    }

    fn upload(&mut self, source: &[f32], offset: usize, count: usize) -> Result<(), Self::Error> {
        let source = source.get(offset..offset + count).ok_or("out of range")?;
        self.reserve(count)?;
        self.0.borrow_mut()[..count].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, count: usize) -> Result<Vec<f32>, Self::Error> {
        self.0.borrow().get(..count).map(<[f32]>::to_vec).ok_or("out of range")
    }

    fn start_download(&self, count: usize) -> Transfer {
        Transfer(0, self.download(count))
    }

    fn shared_access(&self) -> Option<(&[f32], usize)> {
        None
    }

    fn is_in_use(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }

    fn is_device_memory(&self) -> bool {
        true
    }
}

/// A tensor is a reference to its buffer.
#[derive(Default)]
struct DeviceAllocator {
    busy: Vec<DeviceBuffer>,
    free_bytes: Cell<usize>,
}

impl Display for DeviceAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} buffers on the device", self.busy.len())
    }
}

impl TensorAllocator<f32> for DeviceAllocator {
    type Tensor = DeviceBuffer;
    type Storage = DeviceBuffer;
    type Error = &'static str;

    fn allocate(&mut self, shape: &[usize]) -> Result<DeviceBuffer, Self::Error> {
        self.allocate_on(shape, create_device_buffer(vec![0.0; shape.iter().product()]))
    }

    fn allocate_on(
        &mut self,
        _: &[usize],
        storage: DeviceBuffer,
    ) -> Result<DeviceBuffer, Self::Error> {
        self.busy.push(storage.clone());
        Ok(storage)
    }

    fn alias(&mut self, _: &[usize], tensor: &DeviceBuffer) -> Result<DeviceBuffer, Self::Error> {
        Ok(tensor.clone())
    }

    fn release(&mut self, tensor: DeviceBuffer) {
        drop(tensor);
        let unused: Vec<_> = self.busy.extract_if(.., |buffer| !buffer.is_in_use()).collect();
        unused.into_iter().for_each(|buffer| self.adopt(buffer));
    }

    fn repin(
        &mut self,
        tensor: &mut DeviceBuffer,
        storage: DeviceBuffer,
        old: Disposal,
    ) -> Result<(), Self::Error> {
        let (old_tensor, cached) =
            (std::mem::replace(tensor, self.allocate_on(&[], storage)?), self.free_bytes());
        self.release(old_tensor);
        if old == Disposal::Free {
            self.free_bytes.set(cached);
        }
        Ok(())
    }

    fn cast(&mut self, tensor: &DeviceBuffer, storage: DeviceBuffer) -> Result<(), Self::Error> {
        tensor.0.swap(&storage.0);
        self.adopt(storage);
        Ok(())
    }

    fn waive_ownership(&mut self, tensor: &DeviceBuffer) -> Result<DeviceBuffer, Self::Error> {
        self.busy.retain(|buffer| !Rc::ptr_eq(&buffer.0, &tensor.0));
        Ok(tensor.clone())
    }

    fn adopt(&mut self, storage: DeviceBuffer) {
        self.free_bytes.update(|bytes| bytes + 4 * storage.capacity());
    }

    fn reset(&mut self, keep_cached_memory: bool) {
        self.busy.clear();
        self.free_bytes.update(|bytes| if keep_cached_memory { bytes } else { 0 });
    }

    fn busy_bytes(&self) -> usize {
        self.busy.iter().map(|buffer| 4 * buffer.capacity()).sum()
    }

    fn free_bytes(&self) -> usize {
        self.free_bytes.get()
    }
}

fn create_device_buffer(values: Vec<f32>) -> DeviceBuffer {
    DeviceBuffer(Rc::new(values.into()))
}

/// Returns how many polls the download took.
fn check_storage<S: TensorStorage<f32, Error: Debug> + Clone>(mut storage: S) -> usize {
    storage.upload(&[9.0, 1.0, 2.0, 3.0], 1, 3).unwrap();
    assert!(storage.upload(&[9.0], 1, 1).is_err() && storage.download(99).is_err());
    storage.reserve(8).unwrap();
    assert_eq!((storage.capacity(), storage.download(3).unwrap()), (8, vec![1.0, 2.0, 3.0]));
    assert_eq!((storage.is_in_use(), storage.clone().is_in_use()), (false, true));
    assert_eq!(storage.shared_access().is_none(), storage.is_device_memory());
    assert!(storage.to_string().starts_with("8 f32"));
    let mut download = pin!(storage.start_download(2));
    for poll_count in 1.. {
        if let Poll::Ready(values) = download.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            assert_eq!(values.unwrap(), [1.0, 2.0]);
            return poll_count;
        }
    }
    unreachable!()
}

fn check_allocator<A: TensorAllocator<f32, Error: Debug>>(
    mut allocator: A,
    storage: fn(Vec<f32>) -> A::Storage,
) {
    let get_bytes = |allocator: &A| (allocator.busy_bytes(), allocator.free_bytes());
    let tensor = allocator.allocate(&[2, 4]).unwrap();
    let mut alias = allocator.alias(&[8], &tensor).unwrap();
    allocator.cast(&tensor, storage(vec![1.0; 16])).unwrap();
    allocator.release(tensor);
    assert_eq!(get_bytes(&allocator), (64, 32));
    allocator.repin(&mut alias, storage(vec![2.0; 8]), Disposal::Cache).unwrap();
    assert_eq!(allocator.waive_ownership(&alias).unwrap().download(1).ok(), Some(vec![2.0]));
    assert_eq!(get_bytes(&allocator), (0, 96));
    allocator.reset(false);
    assert_eq!(allocator.total_bytes(), 0);
}

#[test]
fn the_host_types_conform() {
    assert_eq!(check_storage(SharedData::default()), 1);
    check_allocator(CachingAllocator::new(), SharedData::from);
    let window = SharedData::from(vec![1, 2, 3]).slice(1, 1).unwrap();
    assert_eq!(window.shared_access(), Some((&[1, 2, 3][..], 1)));
}

#[test]
fn a_mock_device_with_asynchronous_downloads_conforms() {
    assert_eq!(check_storage(DeviceBuffer::default()), 3);
    check_allocator(DeviceAllocator::default(), create_device_buffer);
}
