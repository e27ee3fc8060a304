//! A dense layer that AdamW updates.

use anyhow::Result;
use ndarray::{Array2, ArrayRef2, Axis};

use crate::models::{LEARNING_RATE, sample_initial_weights};

const BETA1: f32 = 0.9;
const BETA2: f32 = 0.999;
const EPSILON: f32 = 1e-8;
const WEIGHT_DECAY: f32 = 0.01;

pub(super) struct Parameter {
    pub(super) value: Array2<f32>,
    first_moment: Array2<f32>,
    second_moment: Array2<f32>,
}

impl Parameter {
    fn new(value: Array2<f32>) -> Self {
        let zeros = Array2::zeros(value.dim());
        Self { value, first_moment: zeros.clone(), second_moment: zeros }
    }

    fn apply_gradient(&mut self, gradient: &ArrayRef2<f32>, step: i32) {
        let learning_rate = LEARNING_RATE as f32;
        self.first_moment = &self.first_moment * BETA1 + gradient * (1.0 - BETA1);
        self.second_moment = &self.second_moment * BETA2 + gradient * gradient * (1.0 - BETA2);
        let mean = &self.first_moment / (1.0 - BETA1.powi(step));
        let variance = &self.second_moment / (1.0 - BETA2.powi(step));
        self.value = &self.value * (1.0 - learning_rate * WEIGHT_DECAY)
            - mean / (variance.sqrt() + EPSILON) * learning_rate;
    }
}

pub(super) struct Layer {
    pub(super) weight: Parameter,
    bias: Parameter,
    step_count: i32,
}

impl Layer {
    pub(super) fn new([inputs, outputs]: [usize; 2], rng: &mut fastrand::Rng) -> Result<Self> {
        let weight = Array2::from_shape_vec(
            (inputs, outputs),
            sample_initial_weights(rng, inputs * outputs, inputs),
        )?;
        Ok(Self {
            weight: Parameter::new(weight),
            bias: Parameter::new(Array2::zeros((1, outputs))),
            step_count: 0,
        })
    }

    pub(super) fn forward(&self, input: &ArrayRef2<f32>) -> Array2<f32> {
        input.dot(&self.weight.value) + &self.bias.value
    }

    pub(super) fn compute_input_gradient(&self, output_gradient: &ArrayRef2<f32>) -> Array2<f32> {
        output_gradient.dot(&self.weight.value.t())
    }

    pub(super) fn apply_gradient(
        &mut self,
        input: &ArrayRef2<f32>,
        output_gradient: &ArrayRef2<f32>,
    ) {
        self.step_count = self.step_count.saturating_add(1);
        self.weight.apply_gradient(&input.t().dot(output_gradient), self.step_count);
        self.bias.apply_gradient(
            &output_gradient.sum_axis(Axis(0)).insert_axis(Axis(0)),
            self.step_count,
        );
    }
}
