//! The workloads of the comparison.

mod burn;
mod candle;
mod footprint;
mod ndarray;

use anyhow::Result;
use examples::data::{Batch, Rows};
use examples::models::burn::BurnClassifier;
use examples::models::candle::{CandleClassifier, CandleOptions};
use examples::models::{Architecture, Classifier, Optimizer, Options, sample_uniform};
use serde::Serialize;

use Suite::{CodeChange, Extra, Footprint, HeldOut, Main};

/// A prepared workload.
pub struct Job {
    /// A pass goes once through every shape that the workload has.
    pub steps_per_pass: usize,
    /// Runs the step of this index in the pass, and returns a value that depends on its result.
    pub step: Box<dyn FnMut(usize) -> Result<f32>>,
}

impl Job {
    fn new(
        steps_per_pass: usize,
        step: impl FnMut(usize) -> Result<f32> + 'static,
    ) -> Result<Self> {
        Ok(Self { steps_per_pass, step: Box::new(step) })
    }
}

/// Which geometric mean a workload counts towards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// The sixteen workloads of the headline figure.
    Main,
    /// Harder cases for an allocator: threads, and many small tensors.
    Extra,
    /// Other architectures on odd shapes, which check that the pool is not tuned to the main ones.
    HeldOut,
    /// Patterns that make caching allocators retain too much memory.
    Footprint,
    /// A main workload, with the changes to its code that follow [`CODE_CHANGE_SEPARATOR`] in its name.
    CodeChange,
}

/// Separates a workload's name from the changes to its code.
pub const CODE_CHANGE_SEPARATOR: char = '+';

/// A row of the comparison.
pub struct Workload {
    /// Starts with the framework's name and a dash.
    pub name: &'static str,
    /// The suite whose geometric mean includes it.
    pub suite: Suite,
    /// Builds the model and its input.
    pub prepare: fn() -> Result<Job>,
}

impl Workload {
    const fn new(suite: Suite, name: &'static str, prepare: fn() -> Result<Job>) -> Self {
        Self { name, suite, prepare }
    }
}

/// The MLP that all three frameworks are timed on.
pub const MLP: Architecture = Architecture::Mlp([784, 512, 512, 10]);
const WIDE_MLP: Architecture = Architecture::Mlp([2048, 4096, 4096, 10]);
const TINY_MLP: Architecture = Architecture::Mlp([16, 32, 32, 10]);
const CNN: Architecture = Architecture::Cnn { image_size: [28, 28], class_count: 10 };

const FUSED_ADAMW: Options = Options { optimizer: Optimizer::Fused, pooled_batches: false };

/// Every workload, in the order of the reports.
pub static WORKLOADS: &[Workload] = &[
    Workload::new(Main, "ndarray-expression-1000", || ndarray::prepare_expression(1000)),
    Workload::new(Main, "ndarray-expression-3200", || ndarray::prepare_expression(3200)),
    Workload::new(Main, "ndarray-stencil-2100", || ndarray::prepare_stencil(2100)),
    Workload::new(Main, "candle-mlp", || prepare_training::<CandleClassifier>(MLP, 128)),
    Workload::new(CodeChange, "candle-mlp+adamw", || {
        prepare_training_with_options::<CandleClassifier>(MLP, 128, FUSED_ADAMW, Default::default())
    }),
    Workload::new(Main, "candle-wide-mlp", || prepare_training::<CandleClassifier>(WIDE_MLP, 128)),
    Workload::new(CodeChange, "candle-wide-mlp+adamw", || {
        prepare_training_with_options::<CandleClassifier>(
            WIDE_MLP,
            128,
            FUSED_ADAMW,
            Default::default(),
        )
    }),
    Workload::new(CodeChange, "candle-wide-mlp+adamw+linear", || {
        let candle_options = CandleOptions { lean_linear: true, ..Default::default() };
        prepare_training_with_options::<CandleClassifier>(
            WIDE_MLP,
            128,
            FUSED_ADAMW,
            candle_options,
        )
    }),
    Workload::new(Main, "candle-tiny-mlp", || prepare_training::<CandleClassifier>(TINY_MLP, 32)),
    Workload::new(Main, "candle-cnn", || prepare_training::<CandleClassifier>(CNN, 64)),
    Workload::new(Main, "candle-minilm", candle::prepare_minilm),
    Workload::new(Main, "candle-resnet18", candle::prepare_resnet18),
    Workload::new(Main, "candle-smollm2-decode", candle::prepare_smollm2_decode),
    Workload::new(Main, "burn-mlp", || prepare_training::<BurnClassifier>(MLP, 128)),
    Workload::new(CodeChange, "burn-mlp+adamw", || {
        prepare_training_with_options::<BurnClassifier>(MLP, 128, FUSED_ADAMW, ())
    }),
    Workload::new(Main, "burn-wide-mlp", || prepare_training::<BurnClassifier>(WIDE_MLP, 128)),
    Workload::new(CodeChange, "burn-wide-mlp+adamw", || {
        prepare_training_with_options::<BurnClassifier>(WIDE_MLP, 128, FUSED_ADAMW, ())
    }),
    Workload::new(Main, "burn-tiny-mlp", || prepare_training::<BurnClassifier>(TINY_MLP, 32)),
    Workload::new(Main, "burn-cnn", || prepare_training::<BurnClassifier>(CNN, 64)),
    Workload::new(Main, "burn-transformer-training", || burn::prepare_transformer_training(false)),
    Workload::new(CodeChange, "burn-transformer-training+checkpointing", || {
        burn::prepare_transformer_training(true)
    }),
    Workload::new(Main, "burn-transformer-inference", burn::prepare_transformer_inference),
    Workload::new(Extra, "ndarray-threads-small", || ndarray::prepare_threads(40..160, 400)),
    Workload::new(Extra, "ndarray-threads-large", || ndarray::prepare_threads(300..900, 20)),
    Workload::new(Extra, "ndarray-pipeline", ndarray::prepare_pipeline),
    Workload::new(Extra, "candle-lstm", candle::prepare_lstm_training),
    Workload::new(Extra, "candle-minilm-threads", candle::prepare_minilm_threads),
    Workload::new(HeldOut, "ndarray-attention", ndarray::prepare_attention),
    Workload::new(HeldOut, "candle-vit", candle::prepare_vision_transformer),
    Workload::new(HeldOut, "candle-efficientnet", candle::prepare_efficientnet),
    Workload::new(HeldOut, "candle-embedding", candle::prepare_embedding_training),
    Workload::new(HeldOut, "candle-attention-training", candle::prepare_attention_training),
    Workload::new(HeldOut, "burn-gru", burn::prepare_gru_training),
    Workload::new(HeldOut, "burn-conv1d", burn::prepare_conv1d_training),
    Workload::new(HeldOut, "burn-embedding-threads", burn::prepare_embedding_threads),
    Workload::new(Footprint, "ndarray-growing-cache", footprint::prepare_growing_cache),
    Workload::new(Footprint, "ndarray-survivors", footprint::prepare_survivors),
    Workload::new(Footprint, "ndarray-sparse-zeros", footprint::prepare_sparse_zeros),
    Workload::new(Footprint, "ndarray-phases", footprint::prepare_phases),
    Workload::new(Footprint, "ndarray-padded-batch", footprint::prepare_padded_batch),
    Workload::new(Footprint, "candle-kv-cache", footprint::prepare_kv_cache),
];

/// Training steps on one batch of random features, with new labels each time.
pub fn prepare_training<C: Classifier + 'static>(
    architecture: Architecture,
    batch_size: usize,
) -> Result<Job> {
    prepare_training_with_options::<C>(
        architecture,
        batch_size,
        Options::default(),
        Default::default(),
    )
}

fn prepare_training_with_options<C: Classifier + 'static>(
    architecture: Architecture,
    batch_size: usize,
    options: Options,
    framework_options: C::FrameworkOptions,
) -> Result<Job> {
    let mut model = C::new(&architecture, 0, options, framework_options)?;
    let mut rng = fastrand::Rng::with_seed(1);
    let inputs = architecture
        .get_image_size()
        .map_or(architecture.get_dense_shapes()[0][0], |[height, width]| height * width);
    let features = sample_uniform(&mut rng, batch_size * inputs, 1.0);
    Job::new(1, move |_| {
        // Labels that could be learnt would drive the gradients into slow subnormal numbers.
        let labels = (0..batch_size).map(|_| rng.u32(..10)).collect();
        model.train_step(Batch { rows: Rows::Features(&features), labels })
    })
}

/// Runs `work` on `thread_count` new threads at once, and sums what they return.
fn run_on_threads(thread_count: u64, work: impl Fn(u64) -> Result<f32> + Sync) -> Result<f32> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            (0..thread_count).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum()
    })
}
