//! The rest of a training loop beside candle's own way to the same result, both on the pool.

use std::collections::HashMap;
use std::fs::File;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Init, Optimizer, VarBuilder, VarMap};
use examples::report::create_markdown_table;
use pool_candle::optim::{AdamW, GradientAccumulator, clip_grad_norm};
use statistics::{Ratio, measure_speedup};

pool_candle::install!();

const CPU: &Device = &Device::Cpu;

/// The number of variables, and the elements of each.
const MODELS: [(usize, usize); 4] = [(4, 300), (700, 2_500), (37, 190_000), (3, 11_000_000)];

const CALL_NAMES: [&str; 6] = [
    "AdamW::step",
    "GradientAccumulator::add",
    "clip_grad_norm",
    "save_state",
    "load_state",
    "var_builder",
];

fn clip_with_candle(gradients: &mut GradStore, vars: &[Var], max_norm: f64) -> Result<()> {
    let get_gradient =
        |gradients: &GradStore, var: &Var| gradients.get(var).cloned().expect("it is used");
    let sum_squares = |var| get_gradient(gradients, var).sqr()?.sum_all()?.to_scalar::<f32>();
    let norm = vars.iter().map(sum_squares).sum::<candle_core::Result<f32>>()?.sqrt();
    for var in vars {
        gradients.insert(var, (get_gradient(gradients, var) * (max_norm / f64::from(norm)))?);
    }
    Ok(())
}

/// Returns a speed-up for each of [`CALL_NAMES`].
fn measure_model(var_count: usize, len: usize) -> Result<[Ratio; 6]> {
    let var_map = VarMap::new();
    let names = Vec::from_iter((0..var_count).map(|index| format!("layer{index}.weight")));
    let create_var = |name: &String| var_map.get(len, name, Init::Const(0.5), DType::F32, CPU);
    let weights = names.iter().map(create_var).collect::<candle_core::Result<Vec<_>>>()?;
    let vars = var_map.all_vars();
    let compute_gradients = || Tensor::stack(&weights, 0)?.sqr()?.sum_all()?.backward();
    let gradients = compute_gradients()?;

    let mut ours = AdamW::new_lr(vars.clone(), 1e-6)?;
    let mut theirs = candle_nn::AdamW::new_lr(vars.clone(), 1e-6)?;
    let step = measure_speedup(|| ours.step(&gradients), || theirs.step(&gradients))?;

    let (mut accumulator, mut sums) = (GradientAccumulator::new(vars.clone()), weights.clone());
    sums.iter_mut().for_each(|sum| *sum = sum.detach());
    let add_with_candle = || {
        sums.iter_mut().zip(&weights).try_for_each(|(sum, weight)| {
            (&*sum + gradients.get(weight).expect("it is used")).map(|total| *sum = total.detach())
        })
    };
    let add = measure_speedup(|| accumulator.add(&gradients), add_with_candle)?;

    // The limit falls at each call, so that every call scales the gradients.
    let (mut first, mut second) = ((compute_gradients()?, 1.0), (compute_gradients()?, 1.0));
    let clip = measure_speedup(
        || {
            first.1 *= 0.9999;
            Ok(clip_grad_norm(&mut first.0, &vars, first.1).map(drop)?)
        },
        || {
            second.1 *= 0.9999;
            clip_with_candle(&mut second.0, &vars, second.1)
        },
    )?;

    // candle's optimizer has no state file. The baseline stores the same tensors, as durably.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let [path, plain_path] = ["state", "plain"].map(|name| directory.path().join(name));
    ours.save_state(&var_map, &path)?;
    let moments: HashMap<String, Tensor> = candle_core::safetensors::load(&path, CPU)?;
    let save_with_candle = || {
        candle_core::safetensors::save(&moments, &plain_path)?;
        Ok(File::open(&plain_path)?.sync_all()?)
    };
    let save = measure_speedup(|| ours.save_state(&var_map, &path), save_with_candle)?;
    let load_with_candle = || candle_core::safetensors::load(&plain_path, CPU).map(drop);
    let load = measure_speedup(|| ours.load_state(&var_map, &path), load_with_candle)?;

    var_map.save(&path)?;
    let load_all = |weights: VarBuilder| {
        names
            .iter()
            .map(|name| weights.get(len, name))
            .collect::<candle_core::Result<Vec<_>>>()
            .map(drop)
    };
    let load_weights = measure_speedup(
        || load_all(pool_candle::var_builder(&[&path], DType::F32, CPU)?),
        // SAFETY: nothing modifies the file while it is mapped.
        || load_all(unsafe { VarBuilder::from_mmaped_safetensors(&[&path], DType::F32, CPU)? }),
    )?;
    Ok([step, add, clip, save, load, load_weights])
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this program without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let measure = |(var_count, len)| measure_model(var_count, len);
    let columns = MODELS.into_iter().map(measure).collect::<Result<Vec<_>>>()?;
    let titles = MODELS.map(|(var_count, len)| format!("{var_count} × {len}"));
    let mut table =
        create_markdown_table(["Variables × elements".into()].into_iter().chain(titles));
    for (index, name) in CALL_NAMES.into_iter().enumerate() {
        let cells = columns.iter().map(|column| column[index].to_string());
        table.add_row([name.into()].into_iter().chain(cells));
    }
    println!("{table}");
    Ok(())
}
