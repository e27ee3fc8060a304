//! AdamW's state as a safetensors file. `docs/training.md` specifies the format.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;
use std::str::FromStr;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_nn::{ParamsAdamW, VarMap};

use super::AdamW;
use super::adamw::Parameter;
use crate::kernel::get_compute_dtype;
use crate::weights::{TensorFile, lock_vars};

const FORMAT: &str = "pool-candle.adamw";
const VERSION: u32 = 1;
const MOMENT_SUFFIXES: [&str; 2] = ["first_moment", "second_moment"];

impl AdamW {
    /// Writes the moments, the step count and the hyperparameters to a safetensors file, with each
    /// variable under its name in `vars`. Save the weights themselves with `VarMap::save`.
    ///
    /// The file is replaced atomically: after a failure or a crash, `path` has the previous state.
    pub fn save_state(&self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        self.write_file(vars, path.as_ref()).map_err(|error| error.with_path(path))
    }

    /// Restores all that [`save_state`](Self::save_state) wrote, so that training continues exactly.
    ///
    /// The file must hold exactly this optimizer's variables. An error names the file and the
    /// tensor, and leaves the optimizer unchanged.
    pub fn load_state(&mut self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        *self = self.read_file(vars, path.as_ref()).map_err(|error| error.with_path(path))?;
        Ok(())
    }

    /// The names in the file of each parameter's two moments.
    fn list_moment_names(&self, vars: &VarMap) -> Result<Vec<[String; 2]>> {
        let vars = lock_vars(vars);
        let mut named = Vec::from_iter(vars.iter());
        // A variable with several names is stored under the first in lexicographic order.
        named.sort_by(|left, right| right.0.cmp(left.0));
        let names = HashMap::<_, _>::from_iter(named.iter().map(|(name, var)| (var.id(), name)));
        let get_names = |Parameter { var, .. }: &Parameter| match names.get(&var.id()) {
            Some(name) => Ok(MOMENT_SUFFIXES.map(|suffix| format!("{name}.{suffix}"))),
            None => {
                bail!("the optimizer's variable of shape {:?} is not in the VarMap", var.shape())
            }
        };
        self.parameters.iter().map(get_names).collect()
    }

    fn write_file(&self, vars: &VarMap, path: &Path) -> Result<()> {
        let unallocated = Tensor::zeros(0, DType::F32, &Device::Cpu)?;
        let mut tensors = HashMap::new();
        for (parameter, names) in self.parameters.iter().zip(self.list_moment_names(vars)?) {
            let moments = parameter.moments.as_ref().map_or([&unallocated; 2], <[_; 2]>::each_ref);
            tensors.extend(names.into_iter().zip(moments));
        }
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let metadata = [
            ("format", FORMAT.to_string()),
            ("version", VERSION.to_string()),
            ("step_count", self.step_count.to_string()),
            ("lr", lr.to_string()),
            ("beta1", beta1.to_string()),
            ("beta2", beta2.to_string()),
            ("eps", eps.to_string()),
            ("weight_decay", weight_decay.to_string()),
        ];
        let metadata = metadata.map(|(key, value)| (key.to_string(), value)).into();

        // safetensors renames without `fsync`, so it writes to a temporary path.
        let directory = path.parent().unwrap_or(Path::new("."));
        let temporary = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
        safetensors::serialize_to_file(tensors, Some(metadata), &temporary)?;
        File::options().write(true).open(&temporary)?.sync_all()?;
        Ok(temporary.persist(path).map_err(|error| error.error)?)
    }

    fn read_file(&self, vars: &VarMap, path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        if file.get_metadata("format") != Some(FORMAT) {
            bail!("not an AdamW state file: its metadata lacks format = {FORMAT:?}");
        }
        let version: u32 = parse_metadata(&file, "version")?;
        if version != VERSION {
            bail!(
                "the state has format version {version}, and this release reads version {VERSION}"
            );
        }
        let params = ParamsAdamW {
            lr: parse_metadata(&file, "lr")?,
            beta1: parse_metadata(&file, "beta1")?,
            beta2: parse_metadata(&file, "beta2")?,
            eps: parse_metadata(&file, "eps")?,
            weight_decay: parse_metadata(&file, "weight_decay")?,
        };
        let step_count = parse_metadata(&file, "step_count")?;

        let names = self.list_moment_names(vars)?;
        let expected = BTreeSet::from_iter(names.iter().flatten().cloned());
        let stored = BTreeSet::from_iter(file.list_names());
        if let Some(name) = expected.difference(&stored).next() {
            bail!("tensor {name} is missing from the state");
        }
        if let Some(name) = stored.difference(&expected).next() {
            bail!("tensor {name} belongs to no variable of this optimizer");
        }
        let mut parameters = Vec::new();
        for (Parameter { var, .. }, names) in self.parameters.iter().zip(&names) {
            let load_moment = |name: &str| {
                let expected = (var.dims(), get_compute_dtype(var.dtype()));
                let actual = (file.get_dims(name)?, file.get_dtype(name)?);
                if actual != expected {
                    bail!("tensor {name} has shape and dtype {actual:?}, expected {expected:?}");
                }
                file.load_tensor(name, expected.1, false)?.to_device(var.device())
            };
            let is_unallocated = |name: &String| file.get_dims(name).is_ok_and(|dims| dims == [0]);
            let moments = match names.iter().all(is_unallocated) {
                true => None,
                false => Some([load_moment(&names[0])?, load_moment(&names[1])?]),
            };
            parameters.push(Parameter { var: var.clone(), moments });
        }
        Ok(Self { parameters, params, step_count })
    }
}

fn parse_metadata<T: FromStr>(file: &TensorFile, key: &str) -> Result<T> {
    let Some(text) = file.get_metadata(key) else { bail!("metadata key {key} is missing") };
    text.parse()
        .map_err(|_| Error::msg(format!("metadata key {key} has the invalid value {text:?}")))
}
