//! Compares `var_builder` with candle's loader.

use std::collections::HashMap;
use std::fs;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;

pool_candle::install!();

const CPU: &Device = &Device::Cpu;

fn save_tensors(tensors: &[(&str, Tensor)]) -> tempfile::NamedTempFile {
    let file = tempfile::Builder::new().suffix("-weights.safetensors").tempfile().unwrap();
    candle_core::safetensors::save(&HashMap::from_iter(tensors.iter().cloned()), file.path())
        .unwrap();
    file
}

fn read_values(tensor: Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

#[test]
fn every_pair_of_dtypes_loads_as_in_candle() {
    use DType::*;
    let dtypes = [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3];
    let source = pool_candle::from_fn((3, 6001), |index| (index % 200) as f32 / 3.0, CPU).unwrap();
    for stored in dtypes {
        let tensor = source.to_dtype(stored).unwrap();
        let empty = tensor.narrow(0, 0, 0).unwrap();
        let file = save_tensors(&[
            ("scalar", tensor.get(0).unwrap().get(9).unwrap()),
            ("empty", empty),
            ("matrix", tensor),
        ]);
        // candle itself overflows its stack when it converts from `F8E4M3` to `F64`.
        for requested in
            dtypes.into_iter().filter(|&requested| (stored, requested) != (F8E4M3, F64))
        {
            let expected =
                VarBuilder::from_buffered_safetensors(fs::read(&file).unwrap(), requested, CPU)
                    .unwrap();
            let actual = pool_candle::var_builder(&[&file], requested, CPU).unwrap();
            for name in ["scalar", "empty", "matrix"] {
                let (expected, actual) =
                    (expected.get_unchecked(name).unwrap(), actual.get_unchecked(name).unwrap());
                assert_eq!((expected.dtype(), expected.shape()), (actual.dtype(), actual.shape()));
                assert!(
                    read_values(expected) == read_values(actual),
                    "{name} from {stored:?} to {requested:?}"
                );
            }
        }
    }
}

#[test]
fn shards_are_merged_and_errors_name_the_tensor() {
    let shards = [("a", 1.0_f32), ("b", 2.0)]
        .map(|(name, value)| save_tensors(&[(name, Tensor::new(&[value], CPU).unwrap())]));
    let weights = pool_candle::var_builder(&shards, DType::F32, CPU).unwrap();
    assert_eq!(["a", "b"].map(|name| read_values(weights.get(1, name).unwrap())[0]), [1.0, 2.0]);
    assert!(
        !weights.contains_tensor("c")
            && weights.get(1, "c").unwrap_err().to_string().contains("tensor c")
    );
    assert!(weights.get(2, "a").unwrap_err().to_string().contains("shape mismatch for a"));
}

#[test]
fn corrupt_file_error_names_the_file_and_the_cause() {
    let file = save_tensors(&[("w", Tensor::ones(100, DType::F32, CPU).unwrap())]);
    let contents = fs::read(&file).unwrap();
    let opened = pool_candle::var_builder(&[&file], DType::F32, CPU).unwrap();
    let replace_text = |from: &str, to: &str| {
        let offset =
            contents.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        [&contents[..offset], to.as_bytes(), &contents[offset + from.len()..]].concat()
    };
    for (bytes, cause) in [
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "not a safetensors file"),
        ([&contents[..], b"\n"].concat(), "too long"),
        (replace_text("[100]", "[999]"), "malformed"),
        (replace_text("{", "?"), "malformed"),
        (contents[..contents.len() - 1].to_vec(), "truncated"),
        (contents[..20].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
    ] {
        fs::write(&file, bytes).unwrap();
        let message =
            pool_candle::var_builder(&[&file], DType::F32, CPU).err().unwrap().to_string();
        assert!(message.contains("-weights.safetensors") && message.contains(cause), "{message}");
    }
    assert!(opened.get(100, "w").unwrap_err().to_string().contains("-weights.safetensors"));
}

/// Forked processes share each file offset, and inherit none of the thread pool's threads.
#[cfg(unix)]
#[test]
fn forked_processes_load_correct_values_from_one_builder() {
    let tensors = [("small", 40_000_u32), ("other", 50_000), ("large", 1_200_000)]
        .map(|(name, count)| (name, Tensor::arange(count, 2 * count, CPU).unwrap()));
    let file = save_tensors(&tensors);
    let weights = pool_candle::var_builder(&[&file], DType::U32, CPU).unwrap();
    let is_loaded_correctly = |index: usize| {
        let (name, expected) = &tensors[index];
        weights.get_unchecked(name).and_then(|tensor| tensor.to_vec1::<u32>()).ok()
            == expected.to_vec1().ok()
    };
    // Starts the thread pool before the fork.
    assert!(is_loaded_correctly(2));
    let children = [0, 1].map(|index| {
        // SAFETY: the child only loads tensors and calls `_exit`; `alarm` ends it if it blocks.
        let process_id = unsafe { libc::fork() };
        if process_id == 0 {
            // SAFETY: `alarm` has no precondition.
            unsafe { libc::alarm(30) };
            let is_correct = (0..500).all(|_| is_loaded_correctly(index)) && is_loaded_correctly(2);
            // SAFETY: `_exit` has no precondition.
            unsafe { libc::_exit(i32::from(!is_correct)) };
        }
        process_id
    });
    let statuses = children.map(|process_id| {
        let mut status = -1;
        // SAFETY: `status` is valid for writes.
        unsafe { libc::waitpid(process_id, &mut status, 0) };
        status
    });
    assert_eq!(statuses, [0, 0], "256 is a wrong value, and 14 is a timeout");
}
