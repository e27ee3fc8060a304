use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pool_core::{Error, SharedData, TensorPool};

use crate::assert_no_leaks;

#[test]
fn no_source_is_copied_and_only_an_owned_one_is_written_in_place() {
    static FLASH: [u16; 4] = [1, 2, 3, 4];
    assert_no_leaks(|| {
        let pool = TensorPool::new();
        let (vector, boxed) = (FLASH.to_vec(), Box::<[u16]>::from(FLASH));
        let lease = pool.try_rent_from_slice(&[4], &FLASH).unwrap();
        for (address, data, is_writable) in [
            (vector.as_ptr(), SharedData::from(vector), true),
            (lease.as_ptr(), lease.freeze(), true),
            (FLASH.as_ptr(), SharedData::from_static(&FLASH), false),
            (boxed.as_ptr(), SharedData::from_owner(boxed), false),
        ] {
            let mut view = data.slice(1, 3).unwrap().slice(1, 2).unwrap();
            assert_eq!(
                (view.as_ptr(), view.offset(), &*view),
                (address.wrapping_add(2), 2, &[3, 4][..])
            );
            assert!(view.get_mut().is_none());
            drop(data);
            view.make_mut()[0] = 9;
            assert_eq!(
                (view.as_ptr() == address.wrapping_add(2), &*view),
                (is_writable, &[9, 4][..])
            );
        }
    });
}

/// A mutable borrow invalidates earlier pointers into an owner, so `get_mut` must derive a new one.
#[test]
fn get_mut_renews_the_pointer_into_a_read_only_owner() {
    /// Returns another of its arrays at each call, which makes the renewal observable.
    struct AlternatingOwner([[u8; 1]; 2], AtomicUsize);
    impl AsRef<[u8]> for AlternatingOwner {
        fn as_ref(&self) -> &[u8] {
            &self.0[self.1.fetch_add(1, Relaxed) % 2]
        }
    }
    let mut data = SharedData::from_owner(AlternatingOwner([[1], [2]], AtomicUsize::new(0)));
    assert_eq!(*data, [1]);
    assert!(data.get_mut().is_none());
    assert_eq!(*data, [2]);
}

#[test]
fn a_write_to_a_shared_lease_goes_to_a_copy_from_its_pool() {
    let pool = TensorPool::new();
    let weights = pool.rent_zeroed::<f32>(100).freeze();
    let mut tuned = weights.slice(10, 20).unwrap();
    tuned.make_mut().fill(1.0);
    assert_eq!((weights[10], tuned[0], pool.stats().busy_bytes), (0.0, 1.0, 480));
    drop((weights, tuned));
    assert_eq!((pool.stats().busy_bytes, pool.stats().pooled_tensor_count), (0, 2));
}

#[test]
fn an_out_of_range_slice_is_an_error_with_its_values() {
    let data = SharedData::from(vec![0_u8; 10]).slice(2, 5).unwrap();
    assert_eq!(data.slice(3, 3).unwrap_err().to_string(), "offset 3 + count 3 exceeds length 5");
    assert!(data.slice(usize::MAX, 2).is_err() && data.slice(5, 0).unwrap().is_empty());
}

#[test]
fn bytes_are_cast_only_with_a_valid_size_and_alignment() {
    let bytes = SharedData::from(vec![1.5_f32, 2.5]).cast::<u8>().unwrap();
    assert_eq!(*bytes.slice(4, 4).unwrap().cast::<f32>().unwrap(), [2.5]);
    for (offset, count) in [(1, 4), (0, 5)] {
        assert!(matches!(
            bytes.slice(offset, count).unwrap().cast::<f32>(),
            Err(Error::Misaligned { .. })
        ));
    }
}

#[test]
#[cfg(feature = "mmap")]
fn a_file_is_mapped_or_named_in_the_error() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("weights.bin");
    // SAFETY: the file is this test's own, and is not changed once it is mapped.
    let map = || unsafe { SharedData::map_file(&path) };
    assert!(map().unwrap_err().to_string().contains("weights.bin"));
    std::fs::write(&path, 7.5_f32.to_ne_bytes()).unwrap();
    assert_eq!(*map().unwrap().cast::<f32>().unwrap(), [7.5]);
}
