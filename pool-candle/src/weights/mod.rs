//! `VarBuilder`s for frozen, trainable and detached weights.

mod file;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, MutexGuard, PoisonError};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

pub(crate) use file::TensorFile;

/// A [`VarBuilder`] over safetensors files that allocates only the tensors in their final dtype.
///
/// It maps no file, so unlike `VarBuilder::from_mmaped_safetensors` it is safe. If two files have a
/// tensor of the same name, the later file takes precedence. An error names its file.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.safetensors");
/// # Tensor::ones((2, 3), DType::BF16, &Device::Cpu)?.save_safetensors("head.weight", &path)?;
/// let weights = pool_candle::var_builder(&[path], DType::F32, &Device::Cpu)?;
/// let head = candle_nn::linear_no_bias(3, 2, weights.pp("head"))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn var_builder(
    paths: &[impl AsRef<Path>],
    dtype: DType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_backend(Box::new(FileBackend::open(paths, None)?), dtype, device.clone()))
}

/// Like [`var_builder`], but each tensor is loaded as a variable, and inserted into `vars`.
///
/// It replaces `VarBuilder::from_varmap` followed by `VarMap::load`, which first initialises every
/// weight randomly, and cannot convert dtypes. A name that `vars` already has gives that variable.
/// A name that no file has is an error: create new layers with `VarBuilder::from_varmap(vars, ..)`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.safetensors");
/// # Tensor::ones((2, 3), DType::BF16, &Device::Cpu)?.save_safetensors("head.weight", &path)?;
/// let vars = candle_nn::VarMap::new();
/// let weights = pool_candle::trainable_var_builder(&[path], &vars, DType::F32, &Device::Cpu)?;
/// let head = candle_nn::linear_no_bias(3, 2, weights.pp("head"))?;
/// assert_eq!(vars.all_vars()[0].id(), head.weight().id());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn trainable_var_builder(
    paths: &[impl AsRef<Path>],
    vars: &VarMap,
    dtype: DType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    let backend = FileBackend::open(paths, Some(vars.clone()))?;
    Ok(VarBuilder::from_backend(Box::new(backend), dtype, device.clone()))
}

/// A [`VarBuilder`] whose tensors share storage with the current variables of `vars`, but are not
/// tracked.
///
/// A model built from it records no graph, so evaluation frees each activation as it goes. It
/// copies no weight and sees every optimizer step, provided that `dtype` and `device` are those of
/// the variables.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// let (vars, device) = (candle_nn::VarMap::new(), &Device::Cpu);
/// let trained = candle_nn::linear(3, 2, candle_nn::VarBuilder::from_varmap(&vars, DType::F32, device))?;
/// let evaluated = candle_nn::linear(3, 2, pool_candle::detached_var_builder(&vars, DType::F32, device))?;
/// assert!(!evaluated.forward(&Tensor::ones((1, 3), DType::F32, device)?)?.track_op());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn detached_var_builder(vars: &VarMap, dtype: DType, device: &Device) -> VarBuilder<'static> {
    let tensors = lock_vars(vars).iter().map(|(name, var)| (name.clone(), var.detach())).collect();
    VarBuilder::from_tensors(tensors, dtype, device)
}

pub(crate) fn lock_vars(vars: &VarMap) -> MutexGuard<'_, HashMap<String, Var>> {
    vars.data().lock().unwrap_or_else(PoisonError::into_inner)
}

struct FileBackend {
    /// The file of each tensor name.
    files: HashMap<String, Arc<TensorFile>>,
    /// Where loaded tensors are inserted as variables.
    vars: Option<VarMap>,
}

impl FileBackend {
    fn open(paths: &[impl AsRef<Path>], vars: Option<VarMap>) -> Result<Self> {
        let mut files = HashMap::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let file = Arc::new(TensorFile::open(path).map_err(|error| error.with_path(path))?);
            files.extend(file.list_names().into_iter().map(|name| (name, file.clone())));
        }
        Ok(Self { files, vars })
    }

    fn find_var(&self, name: &str) -> Option<Var> {
        lock_vars(self.vars.as_ref()?).get(name).cloned()
    }

    fn find_file(&self, name: &str) -> Result<&TensorFile> {
        Ok(self
            .files
            .get(name)
            .ok_or_else(|| Error::CannotFindTensor { path: name.into() }.bt())?)
    }
}

impl SimpleBackend for FileBackend {
    fn get(
        &self,
        expected: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let check_shape = |dims: &[usize]| {
            if dims == expected.dims() {
                return Ok(());
            }
            let (msg, expected) = (format!("shape mismatch for {name}"), expected.clone());
            Err(Error::UnexpectedShape { msg, expected, got: dims.into() })
        };
        if let Some(var) = self.find_var(name) {
            check_shape(var.dims())?;
        } else {
            let file = self.find_file(name)?;
            check_shape(file.get_dims(name)?).map_err(|error| error.with_path(&file.path))?;
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(var) = self.find_var(name) {
            if var.dtype() != dtype {
                bail!("variable {name} has dtype {:?}, but {dtype:?} was requested", var.dtype());
            }
            return Ok(var.into_inner());
        }
        let file = self.find_file(name)?;
        let tensor = file.load_tensor(name, dtype, self.vars.is_some() && device.is_cpu());
        let tensor = tensor.map_err(|error| error.with_path(&file.path))?.to_device(device)?;
        let Some(vars) = &self.vars else { return Ok(tensor) };
        // The map is not locked during the load, so another thread may have inserted `name`.
        let var = Var::from_tensor(&tensor)?;
        Ok(lock_vars(vars).entry(name.into()).or_insert(var).as_tensor().clone())
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.files.contains_key(name) || self.find_var(name).is_some()
    }
}
