use std::collections::BTreeMap;

use pool_core::{CachedTensor, CachingAllocator, Disposal, Error, SharedData, TensorAllocator};

use crate::assert_no_leaks;

#[test]
fn the_disposal_decides_whether_a_repinned_buffer_is_cached() {
    for (disposal, free_bytes) in [(Disposal::Cache, 64), (Disposal::Free, 0)] {
        let mut allocator = CachingAllocator::<f32>::new();
        let mut tensor = allocator.allocate(&[16]).unwrap();
        allocator.repin(&mut tensor, vec![1.0; 20].into(), disposal).unwrap();
        assert_eq!((allocator.busy_bytes(), allocator.free_bytes()), (80, free_bytes));
        assert_eq!(allocator.total_bytes(), 80 + free_bytes);
    }
}

#[test]
fn a_waived_buffer_is_cached_only_by_adopt() {
    assert_no_leaks(|| {
        let mut allocator = CachingAllocator::<f32>::new();
        let tensor = allocator.allocate(&[16]).unwrap();
        let address = tensor.data().unwrap().as_ptr();
        let storage = allocator.waive_ownership(&tensor).unwrap();
        allocator.release(tensor);
        assert_eq!(
            (storage.as_ptr(), allocator.total_bytes(), allocator.pool().stats().busy_bytes),
            (address, 0, 0)
        );
        allocator.adopt(storage);
        assert_eq!(allocator.to_string(), "0 B busy, 64 B free, 64 B in all");
        allocator.reset(true);
        assert_eq!(allocator.free_bytes(), 64);
        allocator.reset(false);
        assert_eq!(allocator.free_bytes(), 0);
    });
}

#[test]
fn a_buffer_that_is_too_short_or_being_written_is_an_error() {
    let mut allocator = CachingAllocator::<u8>::new();
    let whole = allocator.allocate(&[4, 4]).unwrap();
    let part = allocator.alias(&[2], &whole).unwrap();
    assert_eq!(
        allocator.alias(&[17], &whole).unwrap_err(),
        Error::OutOfRange { offset: 0, count: 17, len: 16 }
    );
    assert!(allocator.cast(&part, vec![0; 15].into()).is_err());
    assert_eq!(whole.write(|_| part.data().unwrap_err()), Ok(Error::InUse));
    assert_eq!((allocator.busy_bytes(), whole.shape()), (16, &[4, 4][..]));
}

/// The model gives each buffer an ID, a size and a fill value.
#[test]
fn random_programs_agree_with_the_model() {
    for seed in 0..20 {
        assert_no_leaks(|| {
            let (mut rng, mut allocator) =
                (fastrand::Rng::with_seed(seed), CachingAllocator::<u32>::new());
            let mut tensors: Vec<(CachedTensor<u32>, u32)> = Vec::new();
            // Each buffer's value, and its bytes while it counts as busy.
            let mut buffers = BTreeMap::<u32, (u32, usize)>::new();
            for step in 0..500 {
                let index = rng.usize(..12);
                let Some((tensor, buffer)) = tensors.get_mut(index) else {
                    let tensor = allocator.allocate(&[rng.usize(..9), 4]).unwrap();
                    buffers.insert(
                        step,
                        (
                            step,
                            tensor.write(|values| (values.fill(step), 4 * values.len()).1).unwrap(),
                        ),
                    );
                    tensors.push((tensor, step));
                    continue;
                };
                let (len, storage) =
                    (tensor.data().unwrap().len(), SharedData::from(vec![step; 40]));
                match rng.u8(..16) {
                    0..3 => {
                        let alias = (allocator.alias(&[len], tensor).unwrap(), *buffer);
                        tensors.push(alias);
                    }
                    3..5 => {
                        tensor.write(|values| values.fill(step)).unwrap();
                        buffers.get_mut(buffer).unwrap().0 = step;
                    }
                    5 => {
                        allocator
                            .repin(
                                tensor,
                                storage,
                                if rng.bool() { Disposal::Free } else { Disposal::Cache },
                            )
                            .unwrap();
                        *buffer = step;
                        buffers.insert(step, (step, 160));
                    }
                    6 => {
                        allocator.cast(tensor, storage).unwrap();
                        buffers.insert(*buffer, (step, 160));
                    }
                    7 => {
                        allocator.waive_ownership(tensor).unwrap();
                        buffers.get_mut(buffer).unwrap().1 = 0;
                    }
                    8 => {
                        allocator.reset(rng.bool());
                        buffers.values_mut().for_each(|(_, bytes)| *bytes = 0);
                    }
                    _ => allocator.release(tensors.swap_remove(index).0),
                }
                buffers.retain(|id, _| tensors.iter().any(|(_, buffer)| buffer == id));
                assert_eq!(
                    allocator.busy_bytes(),
                    buffers.values().map(|(_, bytes)| bytes).sum::<usize>(),
                    "seed {seed}"
                );
                for (tensor, buffer) in &tensors {
                    assert!(
                        tensor.data().unwrap().iter().all(|&value| value == buffers[buffer].0),
                        "seed {seed}"
                    );
                }
            }
        });
    }
}
