//! Saving and resuming a run, and the builders over a `VarMap`.

use std::fs;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, Optimizer, VarBuilder, VarMap};
use pool_candle::optim::AdamW;

use crate::support::*;

/// The state of `Run::create(DType::F32, 2)` after three steps, in format version 1.
const VERSION_1_STATE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/training/adamw-v1.safetensors");

struct Run {
    vars: VarMap,
    weight: Tensor,
    optimizer: AdamW,
}

impl Run {
    /// A weight that gets gradients, and a variable that never does.
    fn create(dtype: DType, width: usize) -> Result<Self> {
        let vars = VarMap::new();
        let weight = vars.get(width, "layer.weight", Init::Const(1.0), dtype, CPU)?;
        vars.get(1, "unused", Init::Const(0.0), dtype, CPU)?;
        Ok(Self { optimizer: AdamW::new_lr(vars.all_vars(), 0.1)?, vars, weight })
    }

    fn train(&mut self, step_count: usize) -> Result<()> {
        (0..step_count)
            .try_for_each(|_| self.optimizer.backward_step(&self.weight.exp()?.sum_all()?))
    }
}

#[test]
fn resumed_run_continues_exactly() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [weights_path, state_path] = ["weights", "state"].map(|name| directory.path().join(name));
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let (mut original, mut resumed) = (Run::create(dtype, 5)?, Run::create(dtype, 5)?);
        original.optimizer.set_learning_rate(0.1 / 3.0);
        original.train(3)?;
        original.vars.save(&weights_path)?;
        original.optimizer.save_state(&original.vars, &state_path)?;
        resumed.vars.load(&weights_path)?;
        resumed.optimizer.load_state(&resumed.vars, &state_path)?;
        original.train(4)?;
        resumed.train(4)?;
        assert_eq!(read_values(&resumed.weight), read_values(&original.weight));
        assert_eq!(resumed.optimizer.step_count(), 7);
    }
    assert_eq!(fs::read_dir(&directory)?.count(), 2, "a temporary file remains");
    Ok(())
}

#[test]
fn stored_version_1_state_loads() -> Result<()> {
    let (mut expected, mut loaded) = (Run::create(DType::F32, 2)?, Run::create(DType::F32, 2)?);
    expected.train(3)?;
    loaded.vars.set_one("layer.weight", &expected.weight)?;
    loaded.optimizer.load_state(&loaded.vars, VERSION_1_STATE)?;
    expected.train(2)?;
    loaded.train(2)?;
    assert_close(&loaded.weight, &expected.weight, 1e-6, "weight");
    Ok(())
}

#[test]
fn damaged_or_mismatched_state_names_the_file_and_the_tensor() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (path, contents) = (directory.path().join("state.safetensors"), fs::read(VERSION_1_STATE)?);
    let check_error = |mut run: Run, contents: &[u8], expected_parts: &[&str]| -> Result<()> {
        fs::write(&path, contents)?;
        let result = run.optimizer.load_state(&run.vars, &path);
        assert_error(result, &[&["state.safetensors"], expected_parts].concat());
        assert_eq!(run.optimizer.step_count(), 0);
        Ok(())
    };
    let replace_text = |from: &str, to: &str| {
        let offset =
            contents.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
        [&contents[..offset], to.as_bytes(), &contents[offset + from.len()..]].concat()
    };
    let create_run = || Run::create(DType::F32, 2);
    check_error(
        create_run()?,
        &contents[..contents.len() - 1],
        &["truncated", "layer.weight.second_moment"],
    )?;
    check_error(
        create_run()?,
        &replace_text(r#""version":"1""#, r#""version":"2""#),
        &["version 2"],
    )?;
    check_error(create_run()?, &replace_text("adamw", "other"), &["not an AdamW state"])?;
    check_error(
        create_run()?,
        &replace_text("unused.first", "others.first"),
        &["unused.first_moment"],
    )?;
    check_error(
        Run::create(DType::F32, 3)?,
        &contents,
        &["layer.weight.first_moment", "[2]", "[3]"],
    )?;
    check_error(
        Run::create(DType::F64, 2)?,
        &contents,
        &["layer.weight.first_moment", "F32", "F64"],
    )
}

#[test]
fn failed_save_keeps_the_previous_file() -> Result<()> {
    let (run, file) = (Run::create(DType::F32, 2)?, tempfile::NamedTempFile::new()?);
    fs::write(&file, "previous")?;
    assert_error(run.optimizer.save_state(&VarMap::new(), &file), &["not in the VarMap"]);
    assert_eq!(fs::read_to_string(&file)?, "previous");
    Ok(())
}

#[test]
fn loaded_weights_train_and_the_detached_model_follows_them() -> Result<()> {
    let (vars, file) = (VarMap::new(), tempfile::NamedTempFile::new()?);
    Tensor::ones((1, 2), DType::BF16, CPU)?.save_safetensors("weight", &file)?;
    let create_model = |weights: VarBuilder| candle_nn::linear_no_bias(2, 1, weights);
    let weights = pool_candle::trainable_var_builder(&[&file], &vars, DType::F32, CPU)?;
    let trained = create_model(weights.clone())?;
    assert_eq!(create_model(weights.clone())?.weight().id(), trained.weight().id());
    assert_error(weights.get(3, "weight"), &["weight", "[3]", "[1, 2]"]);
    let evaluated = create_model(pool_candle::detached_var_builder(&vars, DType::F32, CPU))?;

    let input = Tensor::ones((1, 2), DType::F32, CPU)?;
    candle_nn::SGD::new(vars.all_vars(), 0.25)?.backward_step(&trained.forward(&input)?)?;
    let output = evaluated.forward(&input)?;
    assert_eq!((read_values(&output), output.track_op()), (vec![1.5], false));
    Ok(())
}
