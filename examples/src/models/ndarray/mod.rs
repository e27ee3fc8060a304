//! The classifiers in ndarray, with the backward pass written out.

mod image;
mod layer;

use anyhow::{Result, ensure};
use ndarray::{Array2, ArrayRef2, ArrayView2, Axis, CowArray, Ix2};

use super::{Architecture, Classifier, Optimizer, Options};
use crate::data::Batch;
use image::ImageSize;
use layer::Layer;

/// A classifier in plain array expressions.
pub struct NdarrayClassifier {
    /// Each is a dense layer over the 3x3 patches of its input, paired with the size of that input.
    convolutions: Vec<(ImageSize, Layer)>,
    dense: Vec<Layer>,
    pooled_batches: bool,
}

/// The batch itself is borrowed, and all that is computed from it is owned.
type Matrix<'a> = CowArray<'a, f32, Ix2>;

/// The forward activations that the backward pass needs.
#[derive(Default)]
struct Tape<'a> {
    /// For each convolution: its patches, its activations, and the pooled activations.
    convolutions: Vec<[Array2<f32>; 3]>,
    dense_inputs: Vec<Matrix<'a>>,
}

impl NdarrayClassifier {
    fn compute_logits<'a>(
        &self,
        features: ArrayView2<'a, f32>,
        tape: &mut Tape<'a>,
    ) -> Result<Array2<f32>> {
        let (row_count, mut x) = (features.nrows(), Matrix::from(features));
        for (image_size, layer) in &self.convolutions {
            let patches = image_size
                .extract_patches(&reshape_to_rows(x, row_count * image_size.count_pixels())?);
            let activations = relu(layer.forward(&patches));
            let pooled = image_size.max_pool(&activations);
            x = pooled.clone().into();
            tape.convolutions.push([patches, activations, pooled]);
        }
        x = reshape_to_rows(x, row_count)?;
        for (index, layer) in self.dense.iter().enumerate() {
            let input = if index == 0 { x } else { relu(x.into_owned()).into() };
            x = layer.forward(&input).into();
            tape.dense_inputs.push(input);
        }
        Ok(x.into_owned())
    }

    /// Updates each layer, from the last to the first, given the gradient at the logits.
    fn backward(&mut self, mut gradient: Array2<f32>, tape: Tape) -> Result<()> {
        for (index, (layer, input)) in
            self.dense.iter_mut().zip(tape.dense_inputs).enumerate().rev()
        {
            let is_first_layer = index == 0 && self.convolutions.is_empty();
            let input_gradient = (!is_first_layer)
                .then(|| layer.compute_input_gradient(&gradient) * compute_relu_derivative(&input));
            layer.apply_gradient(&input, &gradient);
            gradient = input_gradient.unwrap_or_default();
        }
        let layers = self.convolutions.iter_mut().zip(tape.convolutions).enumerate().rev();
        for (index, ((image_size, layer), [patches, activations, pooled])) in layers {
            let pooled_gradient = reshape_to_rows(gradient.into(), pooled.nrows())?;
            let output_gradient =
                image_size.max_pool_backward(&pooled_gradient, &activations, &pooled)
                    * compute_relu_derivative(&activations);
            let input_gradient = (index > 0)
                .then(|| image_size.sum_patches(&layer.compute_input_gradient(&output_gradient)));
            layer.apply_gradient(&patches, &output_gradient);
            gradient = input_gradient.unwrap_or_default();
        }
        Ok(())
    }
}

impl Classifier for NdarrayClassifier {
    type FrameworkOptions = ();

    fn new(architecture: &Architecture, seed: u64, options: Options, (): ()) -> Result<Self> {
        ensure!(
            options.optimizer == Optimizer::Own,
            "--optimizer fused is supported only by train-candle and train-burn"
        );
        let mut rng = fastrand::Rng::with_seed(seed);
        let [height, width] = architecture.get_image_size().unwrap_or_default();
        let mut convolutions = Vec::new();
        for (depth, [inputs, outputs]) in
            architecture.get_convolution_channels().into_iter().enumerate()
        {
            let image_size = ImageSize { height: height >> depth, width: width >> depth };
            convolutions.push((image_size, Layer::new([9 * inputs, outputs], &mut rng)?));
        }
        let dense =
            architecture.get_dense_shapes().into_iter().map(|shape| Layer::new(shape, &mut rng));
        Ok(Self {
            convolutions,
            dense: dense.collect::<Result<_>>()?,
            pooled_batches: options.pooled_batches,
        })
    }

    fn train_step(&mut self, batch: Batch) -> Result<f32> {
        with_features(&batch, self.pooled_batches, |features| {
            let mut tape = Tape::default();
            let (loss, gradient) =
                compute_cross_entropy(&self.compute_logits(features, &mut tape)?, &batch.labels);
            self.backward(gradient, tape)?;
            Ok(loss)
        })
    }

    fn predict_classes(&self, batch: Batch) -> Result<Vec<u32>> {
        let logits = with_features(&batch, self.pooled_batches, |features| {
            self.compute_logits(features, &mut Tape::default())
        })?;
        let classes = logits.map_axis(Axis(1), |row| {
            (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0) as u32
        });
        Ok(classes.to_vec())
    }
}

fn with_features<R>(
    batch: &Batch,
    is_pooled: bool,
    consume: impl FnOnce(ArrayView2<f32>) -> Result<R>,
) -> Result<R> {
    if is_pooled {
        consume(
            pool_ndarray::fill_with(batch.get_shape(), |output| batch.write_features(output))?
                .view(),
        )
    } else {
        consume(Array2::from_shape_vec(batch.get_shape(), batch.collect_features())?.view())
    }
}

fn reshape_to_rows(x: Matrix, row_count: usize) -> Result<Matrix> {
    let column_count = x.len() / row_count;
    Ok(x.into_shape_clone((row_count, column_count))?)
}

fn relu(x: Array2<f32>) -> Array2<f32> {
    x.mapv_into(|value| value.max(0.0))
}

fn compute_relu_derivative(activations: &ArrayRef2<f32>) -> Array2<f32> {
    activations.mapv(|value| f32::from(value > 0.0))
}

/// The mean loss, and its gradient at the logits.
fn compute_cross_entropy(logits: &ArrayRef2<f32>, labels: &[u32]) -> (f32, Array2<f32>) {
    let row_maxima = logits.fold_axis(Axis(1), f32::NEG_INFINITY, |&a, &b| a.max(b));
    let shifted = logits - &*row_maxima.insert_axis(Axis(1));
    let log_probabilities = &shifted - &shifted.exp().sum_axis(Axis(1)).ln().insert_axis(Axis(1));
    let mut gradient = log_probabilities.exp();
    let mut loss = 0.0;
    for (row, &label) in labels.iter().enumerate() {
        loss -= log_probabilities[[row, label as usize]];
        gradient[[row, label as usize]] -= 1.0;
    }
    (loss / labels.len() as f32, gradient / labels.len() as f32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::sample_uniform;

    /// AdamW's first step moves each weight against the sign of its gradient.
    #[test]
    fn the_backward_pass_agrees_with_finite_differences() {
        let architecture = Architecture::cnn(4, 8, 3).unwrap();
        let features = sample_uniform(&mut fastrand::Rng::with_seed(1), 2 * 32, 4.0);
        let batch = Batch { rows: crate::data::Rows::Features(&features), labels: vec![0, 2] };
        let create_model =
            || NdarrayClassifier::new(&architecture, 0, Options::default(), ()).unwrap();
        let mut stepped = create_model();
        stepped.train_step(batch.clone()).unwrap();

        let mut checked_count = 0;
        for index in (0..9).map(|tap| [tap, tap]) {
            let compute_perturbed_loss = |delta: f32| {
                let mut model = create_model();
                model.convolutions[0].1.weight.value[index] += delta;
                model.train_step(batch.clone()).unwrap()
            };
            let loss_difference = compute_perturbed_loss(0.01) - compute_perturbed_loss(-0.01);
            let get_weight =
                |model: &NdarrayClassifier| model.convolutions[0].1.weight.value[index];
            if loss_difference.abs() > 2e-5 {
                assert!(
                    loss_difference * (get_weight(&stepped) - get_weight(&create_model())) < 0.0,
                    "weight {index:?}"
                );
                checked_count += 1;
            }
        }
        assert!(checked_count >= 6, "only {checked_count} weights had a measurable gradient");
    }
}
