//! Reads a safetensors file a chunk at a time, directly into each tensor's final buffer.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Error, Result, Shape, Storage, Tensor, Var, WithDType, bail};
use half::{bf16, f16};
use pool_core::parallel;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use crate::construct::allocate_buffer;

/// The element count of a chunk, which is read and converted within a core's cache.
const CHUNK_LEN: usize = 1 << 14;

/// The output size of a task. Two threads that fault in one huge page would both clear it.
const TASK_BYTES: usize = 2 << 20;

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors file whose header matches its length. Errors do not include `path`.
pub(crate) struct TensorFile {
    pub path: PathBuf,
    file: File,
    header: Metadata,
    data_offset: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let (len, mut prefix) = (file.metadata()?.len(), [0; 8]);
        if len < 8 {
            bail!("the file is truncated: it has {len} bytes, too few for a safetensors header");
        }
        read_exact_at(&file, &mut prefix, 0)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER_BYTES {
            bail!("this is not a safetensors file: it starts with \"{}\"", prefix.escape_ascii());
        }
        let data_offset = 8 + header_len;
        if len < data_offset {
            bail!("the file is truncated: it has {len} bytes, and its header needs {data_offset}");
        }
        let mut header = vec![0; header_len as usize];
        read_exact_at(&file, &mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| Error::msg(format!("the header is malformed: {error}")))?;
        let expected = data_offset.saturating_add(header.data_len() as u64);
        if len != expected {
            let is_incomplete = |name: &String| {
                header.info(name).is_some_and(|info| info.data_offsets.1 as u64 > len - data_offset)
            };
            let cause = match header.offset_keys().into_iter().find(is_incomplete) {
                Some(name) => format!("truncated in tensor {name}"),
                None => "too long".into(),
            };
            bail!("the file is {cause}: it has {len} bytes, and its header describes {expected}");
        }
        Ok(Self { path: path.into(), file, header, data_offset })
    }

    pub fn list_names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn get_metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    fn get_info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| Error::CannotFindTensor { path: name.into() }.bt())
    }

    pub fn get_dims(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.get_info(name)?.shape)
    }

    pub fn get_dtype(&self, name: &str) -> Result<DType> {
        self.get_info(name)?.dtype.try_into()
    }

    /// Loads tensor `name` on the CPU in `dtype`.
    pub fn load_tensor(&self, name: &str, dtype: DType, is_variable: bool) -> Result<Tensor> {
        let info = self.get_info(name)?;
        match dtype {
            DType::U8 => self.load_as::<u8>(info, is_variable),
            DType::U32 => self.load_as::<u32>(info, is_variable),
            DType::I16 => self.load_as::<i16>(info, is_variable),
            DType::I32 => self.load_as::<i32>(info, is_variable),
            DType::I64 => self.load_as::<i64>(info, is_variable),
            DType::BF16 => self.load_as::<bf16>(info, is_variable),
            DType::F16 => self.load_as::<f16>(info, is_variable),
            DType::F32 => self.load_as::<f32>(info, is_variable),
            DType::F64 => self.load_as::<f64>(info, is_variable),
            // candle exports no Rust type for the floats of 8 bits or fewer.
            _ => self.read_elements(info, 0, info.shape.clone(), &mut Vec::new())?.to_dtype(dtype),
        }
    }

    fn load_as<T: WithDType>(&self, info: &TensorInfo, is_variable: bool) -> Result<Tensor> {
        let shape = Shape::from_dims(&info.shape);
        let (mut values, len) = allocate_buffer::<T>(&shape)?;
        let (task_len, first_error) = (TASK_BYTES / size_of::<T>(), OnceLock::new());
        let tasks = values.spare_capacity_mut()[..len].chunks_mut(task_len).enumerate();
        parallel::for_each(tasks, |(task, output)| {
            let mut bytes = Vec::new();
            let result = output.chunks_mut(CHUNK_LEN).enumerate().try_for_each(|(index, chunk)| {
                self.fill_chunk(info, task * task_len + index * CHUNK_LEN, chunk, &mut bytes)
            });
            if let Err(error) = result {
                first_error.get_or_init(|| error);
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)?;
        // SAFETY: the first `len` elements must be initialised. The chunks partition them, and
        // `fill_chunk` has written all of each, since none returned an error.
        unsafe { values.set_len(len) };
        match is_variable {
            true => Var::from_vec(values, shape, &Device::Cpu).map(Var::into_inner),
            false => Tensor::from_vec(values, shape, &Device::Cpu),
        }
    }

    /// Initialises all of `chunk` from the elements at `first_index`, or returns an error.
    fn fill_chunk<T: WithDType>(
        &self,
        info: &TensorInfo,
        first_index: usize,
        chunk: &mut [MaybeUninit<T>],
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        if DType::try_from(info.dtype).is_ok_and(|stored| stored == T::DTYPE) {
            let offset = info.data_offsets.0 + first_index * size_of::<T>();
            chunk.fill(MaybeUninit::zeroed());
            // SAFETY: the chunk is initialised. `T` is one of the numbers that `load_tensor` lists,
            // so it has no padding and no invalid bit pattern.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(chunk.as_mut_ptr().cast(), size_of_val(chunk))
            };
            return Ok(read_exact_at(&self.file, bytes, self.data_offset + offset as u64)?);
        }
        let converted =
            self.read_elements(info, first_index, vec![chunk.len()], bytes)?.to_dtype(T::DTYPE)?;
        let Storage::Cpu(storage) = &*converted.storage_and_layout().0 else {
            unreachable!("`read_elements` returns a CPU tensor")
        };
        chunk.write_copy_of_slice(storage.as_slice()?);
        Ok(())
    }

    /// Reads a tensor of `shape` in the stored dtype, from the element at `first_index`.
    fn read_elements(
        &self,
        info: &TensorInfo,
        first_index: usize,
        shape: Vec<usize>,
        bytes: &mut Vec<u8>,
    ) -> Result<Tensor> {
        let bits = info.dtype.bitsize();
        let offset = info.data_offsets.0 + first_index * bits / 8;
        bytes.resize(shape.iter().product::<usize>() * bits / 8, 0);
        read_exact_at(&self.file, bytes, self.data_offset + offset as u64)?;
        TensorView::new(info.dtype, shape, bytes)?.load(&Device::Cpu)
    }
}

/// Reads at `offset` without using the file's position, which threads and forked processes share.
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    cfg_select! {
        unix => std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset),
        _ => {
            // These targets have no `fork`, so a lock makes the two calls atomic.
            use io::{Read, Seek};
            static POSITION_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
            let (_guard, mut file) = (POSITION_LOCK.lock(), file);
            file.seek(io::SeekFrom::Start(offset))?;
            file.read_exact(buffer)
        }
    }
}
