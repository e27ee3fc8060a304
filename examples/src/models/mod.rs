//! The same classifiers in each framework, written as any user of that framework would.

#[cfg(feature = "burn")]
pub mod burn;
#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "ndarray")]
pub mod ndarray;

use anyhow::{Result, ensure};

use crate::data::Batch;

/// AdamW's learning rate in every framework.
pub const LEARNING_RATE: f64 = 1e-3;

/// The output channels of the CNN's convolutions. Each is 3x3, padded, and pooled 2x2.
pub const CNN_CHANNELS: [usize; 2] = [16, 32];

/// The layers of a classifier. A ReLU follows each but the last.
#[derive(Clone, Copy, Debug)]
pub enum Architecture {
    /// The widths of the input, two hidden layers and the output.
    Mlp([usize; 4]),
    /// The convolutions of [`CNN_CHANNELS`], then a hidden layer of 128.
    Cnn {
        /// The height and width of the input.
        image_size: [usize; 2],
        /// The width of the output.
        class_count: usize,
    },
}

impl Architecture {
    /// A CNN for images whose `height` and `width` are multiples of 4, since it pools twice.
    pub fn cnn(height: usize, width: usize, class_count: usize) -> Result<Self> {
        ensure!(
            height.is_multiple_of(4) && width.is_multiple_of(4),
            "the CNN needs images whose sides are multiples of 4, and these are {height}x{width}"
        );
        Ok(Self::Cnn { image_size: [height, width], class_count })
    }

    /// The height and width of the convolutions' input, if there are any.
    pub fn get_image_size(&self) -> Option<[usize; 2]> {
        match *self {
            Self::Mlp(_) => None,
            Self::Cnn { image_size, .. } => Some(image_size),
        }
    }

    /// The input and output channels of each convolution.
    pub fn get_convolution_channels(&self) -> Vec<[usize; 2]> {
        let [first, second] = CNN_CHANNELS;
        self.get_image_size().map_or(Vec::new(), |_| vec![[1, first], [first, second]])
    }

    /// The input and output width of each dense layer.
    pub fn get_dense_shapes(&self) -> Vec<[usize; 2]> {
        match *self {
            Self::Mlp(widths) => widths.array_windows().copied().collect(),
            Self::Cnn { image_size: [height, width], class_count } => {
                vec![[height / 4 * (width / 4) * CNN_CHANNELS[1], 128], [128, class_count]]
            }
        }
    }
}

/// The adapter features that a classifier uses. With the default it uses only its framework.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Build each batch with the adapter's constructor
    #[arg(long)]
    pub pooled_batches: bool,
    /// The AdamW implementation
    #[arg(long, value_enum, ignore_case = true, default_value = "own")]
    pub optimizer: Optimizer,
}

/// An implementation of AdamW.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Optimizer {
    /// The framework's
    #[default]
    Own,
    /// The adapter's, which makes no temporaries (candle and burn)
    Fused,
}

/// A model with its optimizer.
pub trait Classifier: Sized {
    /// The options that only this framework supports.
    type FrameworkOptions: Default;

    /// The same seed gives the same initial weights.
    fn new(
        architecture: &Architecture,
        seed: u64,
        options: Options,
        framework_options: Self::FrameworkOptions,
    ) -> Result<Self>;

    /// Takes one step of AdamW on the cross-entropy, and returns the loss before it.
    fn train_step(&mut self, batch: Batch) -> Result<f32>;

    /// The most probable class of each row.
    fn predict_classes(&self, batch: Batch) -> Result<Vec<u32>>;
}

/// Samples `len` values uniformly between `-bound` and `bound`.
pub fn sample_uniform(rng: &mut fastrand::Rng, len: usize, bound: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * bound).collect()
}

/// Samples the initial weights of a layer that sums `fan_in` inputs.
pub fn sample_initial_weights(rng: &mut fastrand::Rng, len: usize, fan_in: usize) -> Vec<f32> {
    sample_uniform(rng, len, (fan_in as f32).sqrt().recip())
}
