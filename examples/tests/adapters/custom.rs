//! A storage and an allocator that are implemented outside pool-core, as a user's would be. The
//! methods that no adapter may call panic.

use std::fmt;
use std::future::Ready;

use pool_core::{Disposal, TensorAllocator, TensorStorage};

/// The elements of `values` from `offset`. The host cannot read them if they are device memory.
pub struct VecStorage {
    pub values: Vec<f32>,
    pub offset: usize,
    pub is_device_memory: bool,
}

impl TensorStorage<f32> for VecStorage {
    type Error = String;
    type Download = Ready<Result<Vec<f32>, String>>;

    fn capacity(&self) -> usize {
        self.values.len() - self.offset
    }

    fn download(&self, count: usize) -> Result<Vec<f32>, String> {
        Ok(self.values[self.offset..][..count].to_vec())
    }

    fn shared_access(&self) -> Option<(&[f32], usize)> {
        (!self.is_device_memory).then_some((&self.values, self.offset))
    }

    fn is_in_use(&self) -> bool {
        false
    }

    fn is_device_memory(&self) -> bool {
        self.is_device_memory
    }

    fn reserve(&mut self, _: usize) -> Result<(), String> {
        unreachable!("an adapter called reserve")
    }

    fn upload(&mut self, _: &[f32], _: usize, _: usize) -> Result<(), String> {
        unreachable!("an adapter called upload")
    }

    fn start_download(&self, _: usize) -> Self::Download {
        unreachable!("an adapter called start_download")
    }
}

impl fmt::Display for VecStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements", self.capacity())
    }
}

/// Splits tensors off one arena. Its `busy_bytes` falls only through `release`, never by a drop.
pub struct BumpAllocator {
    arena: &'static mut [f32],
    busy_bytes: usize,
}

impl BumpAllocator {
    pub fn new(len: usize) -> Self {
        Self { arena: vec![f32::NAN; len].leak(), busy_bytes: 0 }
    }
}

type Tensor = &'static mut [f32];

impl TensorAllocator<f32> for BumpAllocator {
    type Tensor = Tensor;
    type Storage = VecStorage;
    type Error = String;

    fn allocate(&mut self, shape: &[usize]) -> Result<Tensor, String> {
        let tensor = self.arena.split_off_mut(..shape.iter().product());
        let tensor = tensor.ok_or_else(|| format!("the arena has no room for {shape:?}"))?;
        self.busy_bytes += size_of_val(tensor);
        Ok(tensor)
    }

    fn release(&mut self, tensor: Tensor) {
        self.busy_bytes -= size_of_val(tensor);
    }

    fn busy_bytes(&self) -> usize {
        self.busy_bytes
    }

    fn free_bytes(&self) -> usize {
        size_of_val(self.arena)
    }

    fn allocate_on(&mut self, _: &[usize], _: VecStorage) -> Result<Tensor, String> {
        unreachable!("an adapter called allocate_on")
    }

    fn alias(&mut self, _: &[usize], _: &Tensor) -> Result<Tensor, String> {
        unreachable!("an adapter called alias")
    }

    fn repin(&mut self, _: &mut Tensor, _: VecStorage, _: Disposal) -> Result<(), String> {
        unreachable!("an adapter called repin")
    }

    fn cast(&mut self, _: &Tensor, _: VecStorage) -> Result<(), String> {
        unreachable!("an adapter called cast")
    }

    fn waive_ownership(&mut self, _: &Tensor) -> Result<VecStorage, String> {
        unreachable!("an adapter called waive_ownership")
    }

    fn adopt(&mut self, _: VecStorage) {
        unreachable!("an adapter called adopt")
    }

    fn reset(&mut self, _: bool) {
        unreachable!("an adapter called reset")
    }
}

impl fmt::Display for BumpAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes busy", self.busy_bytes)
    }
}
