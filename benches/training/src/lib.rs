//! The models that the training benchmarks measure, and the process that measures one.

mod gpt;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use clap::Parser;
use examples::finetune::backend::Backend;
use examples::finetune::model::{Config, LanguageModel, initialize_vars};
use examples::finetune::trainer::Trainer;
use examples::report::StepRecorder;

/// Also in `torch_worker.py`.
const LEARNING_RATE: f64 = 1e-4;

/// A model and the shape of its batches. The name starts with the architecture.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Workload {
    pub name: &'static str,
    /// `max_position_embeddings` is the sequence length.
    pub config: Config,
    pub batch_size: usize,
}

const fn define_workload(
    name: &'static str,
    [layer_count, hidden_size, intermediate_size]: [usize; 3],
    [head_count, kv_head_count]: [usize; 2],
    [vocab_size, batch_size, sequence_len]: [usize; 3],
) -> Workload {
    let config = Config {
        vocab_size,
        hidden_size,
        intermediate_size,
        num_hidden_layers: layer_count,
        num_attention_heads: head_count,
        num_key_value_heads: Some(kv_head_count),
        max_position_embeddings: sequence_len,
        rms_norm_eps: 1e-5,
        rope_theta: None,
        tie_word_embeddings: false,
    };
    Workload { name, config, batch_size }
}

/// The kernels were tuned on `gpt-medium` and `llama-small` only.
pub const WORKLOADS: [Workload; 6] = [
    define_workload("gpt-small", [4, 128, 512], [4, 4], [2_000, 8, 128]),
    define_workload("gpt-medium", [6, 384, 1_536], [6, 6], [16_000, 2, 512]),
    define_workload("gpt-large", [6, 640, 2_560], [10, 10], [24_000, 2, 1_024]),
    define_workload("llama-small", [4, 160, 432], [5, 1], [4_000, 4, 200]),
    define_workload("llama-medium", [6, 384, 1_024], [6, 2], [16_000, 2, 512]),
    define_workload("llama-large", [8, 576, 1_536], [9, 3], [32_000, 2, 1_024]),
];

impl Workload {
    /// Finds a workload by name.
    pub fn find(name: &str) -> Result<Self> {
        let workload = WORKLOADS.into_iter().find(|workload| workload.name == name);
        workload.with_context(|| format!("expected one of {:?}", WORKLOADS.map(|x| x.name)))
    }

    fn build_model(
        &self,
        backend: Backend,
        weights: &VarBuilder,
    ) -> candle_core::Result<LanguageModel> {
        let Self { name, config, .. } = self;
        match name.starts_with("gpt") {
            true => gpt::build_gpt(config, backend, weights),
            false => LanguageModel::build_llama(
                config,
                config.max_position_embeddings,
                backend,
                weights,
                None,
            ),
        }
    }

    /// Writes seeded weights, and `step_count` batches as the tensor `batches`, for every contender.
    pub fn write_inputs(&self, step_count: usize, path: &Path) -> Result<()> {
        let (vars, mut rng) = (VarMap::new(), fastrand::Rng::with_seed(0));
        self.build_model(
            Backend::Fused,
            &VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu),
        )?;
        initialize_vars(&vars, 0)?;
        let shape = (step_count, self.batch_size, self.config.max_position_embeddings + 1);
        // Cubing skews the tokens, so that the loss falls.
        let generate_token = |_| (rng.f64().powi(3) * self.config.vocab_size as f64) as i64;
        let batches = candle_core::Var::from_tensor(&pool_candle::from_fn(
            shape,
            generate_token,
            &Device::Cpu,
        )?)?;
        vars.data()
            .lock()
            .expect("no other thread has the VarMap")
            .insert("batches".into(), batches);
        Ok(vars.save(path)?)
    }
}

#[derive(Parser)]
enum WorkerArgs {
    /// Train on each batch of a file from `Workload::write_inputs`
    Train {
        backend: Backend,
        #[arg(value_parser = Workload::find)]
        workload: Workload,
        inputs: PathBuf,
    },
    /// Differentiate causal attention over 8,192 tokens, in 2 heads of 64 dimensions
    Attend { backend: Backend },
}

/// Runs the measurement that the command line names, and prints its `Summary` as JSON.
pub fn run_worker() -> Result<()> {
    let (mut recorder, device) = (StepRecorder::default(), &Device::Cpu);
    match WorkerArgs::parse() {
        WorkerArgs::Train { backend, workload, inputs } => {
            let (vars, paths) = (VarMap::new(), &[inputs]);
            let weights = pool_candle::trainable_var_builder(paths, &vars, DType::F32, device)?;
            let mut trainer =
                Trainer::new(workload.build_model(backend, &weights)?, vars, LEARNING_RATE, None)?;
            let batches =
                pool_candle::var_builder(paths, DType::U32, device)?.get_unchecked("batches")?;
            for step in 0..batches.dim(0)? {
                let loss = recorder.time_step(|| trainer.run_step(&[batches.get(step)?]))?;
                recorder.record_output(loss);
            }
        }
        WorkerArgs::Attend { backend } => {
            let values =
                pool_candle::from_fn((1, 2, 8_192, 64), |index| (index as f32).sin(), device)?;
            let input: Tensor = candle_core::Var::from_tensor(&values)?.into_inner();
            recorder
                .time_step(|| Ok(backend.apply_attention(&input, &input, &input)?.backward()?))?;
        }
    }
    println!("{}", serde_json::to_string(&recorder.into_summary()?)?);
    Ok(())
}
