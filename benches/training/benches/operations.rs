//! Each operation beside candle's fastest way to the same result, both on the pool.
//!
//! The forward pass is compared with candle's fused kernel where there is one, and forward plus
//! backward with candle's differentiable form.

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::attention::{AttnMask, flash_attn};
use candle_nn::{ops as candle_ops, rotary_emb};
use clap::Parser;
use examples::finetune::backend::Backend;
use examples::report::create_markdown_table;
use examples::usage::build_rerun_command;
use pool_candle::{loss, ops};
use statistics::measure_speedup;

pool_candle::install!();

const CPU: &Device = &Device::Cpu;

#[derive(Parser)]
struct Args {
    /// The prefixes of the operations to run [default: all]
    names: Vec<String>,
    /// The sizes in KiB of the input, or of the scores or logits where those are larger
    #[arg(long, value_delimiter = ',', default_value = "1,64,4096,262144")]
    kib: Vec<usize>,
    /// f16, f32 or f64
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

type Function = Box<dyn Fn(&[Tensor]) -> Result<Tensor>>;

struct Case {
    input_shapes: Vec<Vec<usize>>,
    fused: Function,
    differentiable: Function,
    /// candle's kernel without a backward pass.
    inference: Option<Function>,
}

impl Case {
    fn new(
        input_shapes: &[&[usize]],
        fused: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
        differentiable: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
    ) -> Self {
        let input_shapes = input_shapes.iter().map(|dims| dims.to_vec()).collect();
        Self {
            input_shapes,
            fused: Box::new(fused),
            differentiable: Box::new(differentiable),
            inference: None,
        }
    }

    fn with_inference(self, function: impl Fn(&[Tensor]) -> Result<Tensor> + 'static) -> Self {
        Self { inference: Some(Box::new(function)), ..self }
    }
}

fn create_tensor(dims: &[usize], dtype: DType) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    pool_candle::from_fn(dims, |_| 2.0 * rng.f32() - 1.0, CPU)?.to_dtype(dtype)
}

/// The cases whose largest tensor has `len` elements, a power of two.
fn list_cases(len: usize, dtype: DType) -> Result<Vec<(&'static str, Case)>> {
    let width = 1 << (len.ilog2() / 2).min(10);
    let (rows, row): (&[usize], &[usize]) = (&[len / width, width], &[width]);
    let inner = width.min(256);
    let dense: &[&[usize]] = &[&[len / width, inner], &[width, inner], row];
    let create_layer = |x: &[Tensor]| candle_nn::Linear::new(x[1].clone(), Some(x[2].clone()));
    let targets = pool_candle::from_fn(len / width, |index| (index % width) as u32, CPU)?;
    let [targets1, targets2, targets3, targets4] = [(); 4].map(|()| targets.clone());

    let (head_dim, head_count) = (width.min(64), (width / 64).max(1));
    let heads: &[usize] = &[1, head_count, len / width, head_dim];
    let table = create_tensor(&[len / width, head_dim / 2], dtype)?;
    let bind_table = |rope: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>| {
        let table = table.clone();
        move |x: &[Tensor]| rope(&x[0], &table, &table)
    };
    // `(batch, sequence, heads, head_dim)`, as projections give them and `flash_attn` reads them.
    let attended: &[usize] = &[1, width, len / width / width, head_dim];
    let cache: &[usize] = &[1, len / head_dim / 2, 2, head_dim];
    let attend = |backend: Backend| {
        move |x: &[Tensor]| {
            let [query, key, value] = [0, 1, 2].map(|index| x[index].transpose(1, 2));
            backend.apply_attention(&query?, &key?, &value?)
        }
    };
    let attend_with_flash = move |x: &[Tensor]| {
        if dtype != DType::F32 {
            return attend(Backend::Candle)(x);
        }
        let mask = AttnMask::causal_with_offset(x[1].dim(1)? - x[0].dim(1)?);
        flash_attn::<f32>(&x[0], &x[1], &x[2], (head_dim as f32).powf(-0.5), mask, None, None)
    };
    let create_attention_case = |shapes: &[&[usize]]| {
        Case::new(shapes, attend(Backend::Fused), attend(Backend::Candle))
            .with_inference(attend_with_flash)
    };
    let create_linear_case = |shapes: &[&[usize]]| {
        Case::new(
            shapes,
            move |x| pool_candle::Linear::from(create_layer(x)).forward(&x[0]),
            move |x| create_layer(x).forward(&x[0]),
        )
    };

    Ok(vec![
        (
            "softmax_last_dim",
            Case::new(
                &[rows],
                |x| ops::softmax_last_dim(&x[0]),
                |x| candle_ops::softmax(&x[0], D::Minus1),
            )
            .with_inference(|x| candle_ops::softmax_last_dim(&x[0])),
        ),
        (
            "layer_norm",
            Case::new(
                &[rows, row, row],
                |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5),
                |x| candle_ops::layer_norm_slow(&x[0], &x[1], &x[2], 1e-5),
            )
            .with_inference(|x| candle_ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)),
        ),
        (
            "rms_norm",
            Case::new(
                &[rows, row],
                |x| ops::rms_norm(&x[0], &x[1], 1e-5),
                |x| candle_ops::rms_norm_slow(&x[0], &x[1], 1e-5),
            )
            .with_inference(|x| candle_ops::rms_norm(&x[0], &x[1], 1e-5)),
        ),
        ("gelu", Case::new(&[rows], |x| ops::gelu(&x[0]), |x| x[0].gelu())),
        ("gelu_erf", Case::new(&[rows], |x| ops::gelu_erf(&x[0]), |x| x[0].gelu_erf())),
        ("silu", Case::new(&[rows], |x| ops::silu(&x[0]), |x| x[0].silu())),
        ("swiglu", Case::new(&[rows], |x| ops::swiglu(&x[0]), |x| candle_ops::swiglu(&x[0]))),
        (
            "rope",
            Case::new(&[heads], bind_table(ops::rope), bind_table(rotary_emb::rope_slow))
                .with_inference(bind_table(rotary_emb::rope)),
        ),
        (
            "dropout",
            Case::new(&[rows], |x| ops::dropout(&x[0], 0.1), |x| candle_ops::dropout(&x[0], 0.1)),
        ),
        ("sdpa", create_attention_case(&[attended; 3])),
        ("sdpa, one query", create_attention_case(&[&[1, 1, 6, head_dim], cache, cache])),
        ("Linear", create_linear_case(dense)),
        ("Linear, one row", create_linear_case(&[&[1, width], rows, &[len / width]])),
        (
            "cross_entropy",
            Case::new(
                &[rows],
                move |x| loss::cross_entropy(&x[0], &targets1),
                move |x| candle_nn::loss::cross_entropy(&x[0], &targets2),
            ),
        ),
        (
            "linear_cross_entropy",
            Case::new(
                dense,
                move |x| loss::linear_cross_entropy(&x[0], &create_layer(x), &targets3),
                move |x| Backend::Candle.compute_loss(&x[0], &create_layer(x), &targets4),
            ),
        ),
    ])
}

fn measure_case(case: &Case, dtype: DType) -> Result<String> {
    let create_var =
        |dims: &Vec<usize>| Ok(Var::from_tensor(&create_tensor(dims, dtype)?)?.into_inner());
    let vars = case.input_shapes.iter().map(create_var).collect::<Result<Vec<_>>>()?;
    let constants = Vec::from_iter(vars.iter().map(Tensor::detach));
    let inference = case.inference.as_ref().unwrap_or(&case.differentiable);
    let evaluate = |function: &Function| function(&constants).map(drop);
    let differentiate = |function: &Function| function(&vars)?.backward().map(drop);
    let forward = measure_speedup(|| evaluate(&case.fused), || evaluate(inference))?;
    let both =
        measure_speedup(|| differentiate(&case.fused), || differentiate(&case.differentiable))?;
    Ok(format!("{forward}, {both}"))
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    // `cargo test --all-targets` runs this program without the flag.
    if !args.bench {
        return Ok(());
    }
    // Without a thread count, candle's time at small sizes is that of querying the core count.
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let status = build_rerun_command()?.args(std::env::args_os().skip(1)).status()?;
        anyhow::ensure!(status.success(), "the benchmark failed ({status})");
        return Ok(());
    }
    let mut rows = Vec::<Vec<String>>::new();
    for &kib in &args.kib {
        anyhow::ensure!(kib.is_power_of_two(), "--kib {kib} is not a power of two");
        let mut cases = list_cases(kib * 1024 / args.dtype.size_in_bytes(), args.dtype)?;
        cases.retain(|(name, _)| {
            args.names.is_empty() || args.names.iter().any(|x| name.starts_with(x))
        });
        if rows.is_empty() {
            rows.extend(cases.iter().map(|(name, _)| vec![name.to_string()]));
        }
        for (row, (_, case)) in rows.iter_mut().zip(cases) {
            row.push(measure_case(&case, args.dtype)?);
        }
    }
    let sizes = args.kib.iter().map(|kib| format!("{kib} KiB"));
    let mut table =
        create_markdown_table(["Speed-up: forward, with backward".into()].into_iter().chain(sizes));
    println!("{}", table.add_rows(rows));
    Ok(())
}
