//! The command line and the training loop of `finetune-candle`.

pub mod backend;
pub mod compare;
mod corpus;
pub mod model;
#[cfg(feature = "infer")]
pub mod pretrained;
pub mod trainer;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use indicatif::{ProgressBar, ProgressStyle};

use crate::device::DeviceKind;
use crate::report::{StepRecorder, Summary};
use backend::Backend;
use corpus::Corpus;
use model::{Config, LanguageModel, Lora};
use trainer::Trainer;

/// The model that is trained from scratch, on bytes.
const SMALL_LLAMA: Config = Config {
    vocab_size: 256,
    hidden_size: 128,
    intermediate_size: 352,
    num_hidden_layers: 4,
    num_attention_heads: 4,
    num_key_value_heads: Some(2),
    max_position_embeddings: 8192,
    rms_norm_eps: 1e-5,
    rope_theta: None,
    tie_word_embeddings: true,
};

/// Train a small Llama from scratch, or fine-tune a pretrained one, on a text file
#[derive(Debug, clap::Parser)]
#[command(name = "finetune-candle", version, args_override_self = true)]
pub struct Args {
    /// A UTF-8 text file [default: generated sentences]
    text: Option<PathBuf>,
    /// A Hugging Face model ID such as HuggingFaceTB/SmolLM2-135M-Instruct, or a directory with
    /// config.json, tokenizer.json and model.safetensors [default: a new model of 0.8M parameters]
    #[arg(long)]
    model: Option<String>,
    /// Freeze the model, and train LoRA adapters of this rank on the query and value projections
    #[arg(long, value_name = "RANK", requires = "model")]
    lora_rank: Option<NonZeroUsize>,
    /// The implementation of the model's operations
    #[arg(long, value_enum, ignore_case = true, default_value = "fused")]
    backend: Backend,
    /// The device that runs the model
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    device: DeviceKind,
    /// The step to stop after, counted from the start of the first run
    #[arg(long, default_value = "100")]
    steps: NonZeroUsize,
    /// Sequences per micro-batch
    #[arg(long, default_value = "4")]
    batch_size: NonZeroUsize,
    /// Tokens per sequence
    #[arg(long, default_value = "256")]
    sequence_len: NonZeroUsize,
    /// Micro-batches whose gradients are accumulated in each step
    #[arg(long, default_value = "1")]
    micro_batches: NonZeroUsize,
    /// [default: 1e-3 from scratch, 5e-4 with LoRA, 5e-5 in full, or that of the resumed run]
    #[arg(long, value_parser = parse_positive)]
    learning_rate: Option<f64>,
    /// The global L2 norm that gradients are clipped to
    #[arg(long, value_parser = parse_positive, default_value = "1")]
    max_grad_norm: f64,
    /// Seeds the new weights, the batches and the generated text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Save the trained weights and the optimizer to DIR/step-N after the last step
    #[arg(long, value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Also save after every STEPS steps
    #[arg(long, value_name = "STEPS", requires = "output_directory")]
    save_every: Option<NonZeroUsize>,
    /// Continue from a saved DIR/step-N; repeat the other arguments of that run
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
    /// Also run with plain candle on the system allocator, and print both side by side
    #[arg(long, conflicts_with_all = ["json", "output_directory", "resume"])]
    compare: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// What the command line's model and text resolve to.
struct Inputs {
    config: Config,
    /// `None` for a model that is trained from scratch.
    weights_path: Option<PathBuf>,
    /// The files that make a saved directory loadable as a model.
    metadata_paths: Vec<PathBuf>,
    corpus: Corpus,
}

fn parse_positive(text: &str) -> Result<f64> {
    let value: f64 = text.parse()?;
    ensure!(value > 0.0 && value.is_finite(), "expected a positive, finite number");
    Ok(value)
}

impl Args {
    /// Trains, and prints the summary.
    pub fn run_and_report(&self) -> Result<()> {
        if self.compare {
            return compare::compare_backends();
        }
        let summary = self.train_model()?;
        match self.json {
            true => println!("{}", serde_json::to_string(&summary)?),
            false => compare::print_runs(&[("This run", &summary)]),
        }
        Ok(())
    }

    fn train_model(&self) -> Result<Summary> {
        let device = &self.device.open_device()?;
        let Inputs { config, weights_path, metadata_paths, corpus } = self.load_inputs()?;
        let vars = VarMap::new();
        let [model, detached_model] = self.build_models(&config, weights_path, &vars, device)?;
        let learning_rate = self.learning_rate.unwrap_or(match (&self.model, self.lora_rank) {
            (None, _) => 1e-3,
            (_, Some(_)) => 5e-4,
            (_, None) => 5e-5,
        });
        let parameter_count: usize = vars.all_vars().iter().map(|var| var.elem_count()).sum();
        let mut trainer = Trainer::new(model, vars, learning_rate, Some(self.max_grad_norm))?;
        let resumed_step = match &self.resume {
            Some(directory) => trainer.load(directory, self.learning_rate)?,
            None => 0,
        };
        let last_step = self.steps.get();
        ensure!(
            resumed_step < last_step,
            "--steps {last_step} must exceed the resumed run's {resumed_step}"
        );
        self.prepare_output_directory(resumed_step)?;

        let validation_batches = corpus.list_validation_batches(device)?;
        let initial_loss = compute_mean_loss(&detached_model, &validation_batches)?;
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left, {msg}")?;
        let progress =
            ProgressBar::new(last_step as u64).with_style(style).with_position(resumed_step as u64);
        let mut recorder = StepRecorder::default();
        for step in resumed_step + 1..=last_step {
            // A step's batches depend only on its number, so a resumed run draws the same ones.
            let mut rng = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ step as u64);
            let batches = (0..self.micro_batches.get())
                .map(|_| corpus.sample_batch(&mut rng, self.batch_size.get(), device))
                .collect::<Result<Vec<_>>>()?;
            let loss = recorder.time_step(|| {
                let loss =
                    trainer.run_step(&batches).with_context(|| format!("step {step} failed"))?;
                device.synchronize()?;
                Ok(loss)
            })?;
            recorder.record_output(loss);
            progress.set_message(format!("loss {loss:.4}"));
            progress.inc(1);
            if let Some(directory) = self.get_save_directory(step) {
                trainer
                    .save(&directory, &metadata_paths)
                    .with_context(|| format!("cannot save {}", directory.display()))?;
                progress.suspend(|| eprintln!("Saved {}", directory.display()));
            }
        }
        progress.finish_and_clear();

        let mut summary = recorder.into_summary()?;
        let final_loss = compute_mean_loss(&detached_model, &validation_batches)?;
        summary.results = vec![
            ("Trained parameters".into(), parameter_count.to_string()),
            ("Validation loss before".into(), format!("{initial_loss:.4}")),
            ("Validation loss after".into(), format!("{final_loss:.4}")),
        ];
        Ok(summary)
    }

    fn load_inputs(&self) -> Result<Inputs> {
        let text = match &self.text {
            Some(path) => corpus::read_text(path)?,
            None => corpus::generate_text(self.seed),
        };
        let (config, weights_path, metadata_paths, tokens) = match &self.model {
            None => (SMALL_LLAMA, None, Vec::new(), text.bytes().map(u32::from).collect()),
            #[cfg(feature = "infer")]
            Some(source) => {
                let files = pretrained::PretrainedFiles::fetch(source)?;
                let (config, tokens) = (files.read_config()?, files.encode_text(&text)?);
                let metadata_paths = match self.lora_rank {
                    None => vec![files.config, files.tokenizer],
                    Some(_) => Vec::new(),
                };
                (config, Some(files.weights), metadata_paths, tokens)
            }
            #[cfg(not(feature = "infer"))]
            Some(_) => anyhow::bail!("--model needs a tokenizer; rebuild with `--features infer`"),
        };
        let (sequence_len, max_len) = (self.sequence_len.get(), config.max_position_embeddings);
        ensure!(
            sequence_len <= max_len,
            "--sequence-len {sequence_len} exceeds the model's limit of {max_len}"
        );
        Ok(Inputs {
            config,
            weights_path,
            metadata_paths,
            corpus: Corpus::new(tokens, sequence_len)?,
        })
    }

    /// Returns the model to train, and one that shares its weights but records no graph. The
    /// trainable weights are inserted into `vars`.
    fn build_models(
        &self,
        config: &Config,
        weights_path: Option<PathBuf>,
        vars: &VarMap,
        device: &Device,
    ) -> Result<[LanguageModel; 2]> {
        let build_model = |weights: &VarBuilder, lora: Option<Lora>| {
            LanguageModel::build_llama(
                config,
                self.sequence_len.get(),
                self.backend,
                weights,
                lora.as_ref(),
            )
        };
        let create_lora = |weights| self.lora_rank.map(|rank| Lora { rank, weights });
        let new_weights = VarBuilder::from_varmap(vars, DType::F32, device);
        let frozen_vars = VarMap::new();
        let base_vars = if self.lora_rank.is_some() { &frozen_vars } else { vars };
        let mut base_weights = match &weights_path {
            Some(path) => {
                pool_candle::trainable_var_builder(&[path], base_vars, DType::F32, device)?
            }
            None => new_weights.clone(),
        };
        let detach = |vars| pool_candle::detached_var_builder(vars, DType::F32, device);
        if self.lora_rank.is_some() {
            // Loads the weights once, for both models to share without gradients.
            build_model(&base_weights, None)?;
            base_weights = detach(base_vars);
        }
        let model = build_model(&base_weights, create_lora(new_weights))?;
        if weights_path.is_none() || self.lora_rank.is_some() {
            model::initialize_vars(vars, self.seed)?;
        }
        Ok([model, build_model(&detach(base_vars), create_lora(detach(vars)))?])
    }

    fn get_save_directory(&self, step: usize) -> Option<PathBuf> {
        let is_due =
            step == self.steps.get() || self.save_every.is_some_and(|every| step % every == 0);
        Some(self.output_directory.as_ref().filter(|_| is_due)?.join(format!("step-{step}")))
    }

    /// Fails before the first step if a save would fail, or replace an earlier one.
    fn prepare_output_directory(&self, resumed_step: usize) -> Result<()> {
        let Some(directory) = &self.output_directory else { return Ok(()) };
        ensure!(
            self.backend != Backend::Candle,
            "candle's AdamW cannot be saved; use another --backend"
        );
        let probe = directory.join(format!("step-{}.partial", self.steps));
        let entries = std::fs::create_dir_all(&probe)
            .and_then(|()| std::fs::remove_dir_all(&probe))
            .and_then(|()| std::fs::read_dir(directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?;
        for entry in entries {
            let path = entry?.path();
            let step = path
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix("step-")?.parse().ok());
            ensure!(
                step.is_none_or(|step: usize| step <= resumed_step),
                "{} exists; --resume it, or choose another --output-directory",
                path.display()
            );
        }
        Ok(())
    }
}

fn compute_mean_loss(model: &LanguageModel, batches: &[Tensor]) -> Result<f32> {
    let losses = batches.iter().map(|batch| model.compute_loss(batch)?.to_scalar::<f32>());
    Ok(losses.sum::<candle_core::Result<f32>>()? / batches.len() as f32)
}

/// Runs the snippets of the training manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/training.md")]
struct Manual;
