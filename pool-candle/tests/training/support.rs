//! Seeded inputs, and the checks that every operation must pass.

use std::fmt::Debug;

use candle_core::{DType, Device, Result, Tensor, Var};
use fastrand::Rng;
use pool_candle::ops::force_composed;

pub const CPU: &Device = &Device::Cpu;

/// The largest error of each dtype, relative to the largest expected value or 1.
const TOLERANCES: [(DType, f64); 4] =
    [(DType::F64, 1e-10), (DType::F32, 2e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)];

pub type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// Uniform `f64` values in `-2..2`.
pub fn create_random(rng: &mut Rng, dims: &[usize]) -> Tensor {
    pool_candle::from_fn(dims, |_| 4.0 * rng.f64() - 2.0, CPU).unwrap()
}

pub fn create_var(rng: &mut Rng, dims: &[usize]) -> Var {
    Var::from_tensor(&create_random(rng, dims)).unwrap()
}

/// One to three dimensions, whose last is around the SIMD widths.
pub fn create_random_dims(rng: &mut Rng) -> Vec<usize> {
    let mut dims = Vec::from_iter((0..rng.usize(0..3)).map(|_| rng.usize(1..5)));
    dims.push(rng.choice([1, 2, 7, 16, 17, 33, 50]).unwrap());
    dims
}

pub fn read_values(tensor: &Tensor) -> Vec<f64> {
    tensor.detach().flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// NaN must match NaN, and an infinity the same infinity.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, context: impl Debug) {
    assert_eq!(actual.dims(), expected.dims(), "{context:?}");
    let (actual, expected) = (read_values(actual), read_values(expected));
    let scale = expected.iter().filter(|x| x.is_finite()).fold(1.0, |max, x| x.abs().max(max));
    for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        let is_equal = actual == expected || (actual.is_nan() && expected.is_nan());
        assert!(
            is_equal || (actual - expected).abs() <= tolerance * scale,
            "{context:?}: element {index} is {actual}, expected {expected}"
        );
    }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected_parts: &[&str]) {
    let message = result.err().expect("expected an error").to_string();
    assert!(expected_parts.iter().all(|part| message.contains(part)), "{message}");
}

/// The same values and gradients in another layout: permuted, with an offset, or with gaps.
fn change_layout(rng: &mut Rng, tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 0 {
        return Ok(tensor.clone());
    }
    let (axis, other_axis) = (rng.usize(0..tensor.rank()), rng.usize(0..tensor.rank()));
    match rng.u8(0..4) {
        0 => Ok(tensor.clone()),
        1 => tensor.transpose(axis, other_axis)?.contiguous()?.transpose(axis, other_axis),
        2 => tensor.pad_with_zeros(axis, 1, 2)?.narrow(axis, 1, tensor.dim(axis)?),
        _ => Tensor::stack(&[&tensor.zeros_like()?, tensor], tensor.rank())?
            .contiguous()?
            .get_on_dim(tensor.rank(), 1),
    }
}

/// The output, followed by the gradients of `(output * cotangent).sum()` for the tracked inputs.
fn differentiate(
    function: Function,
    inputs: &[Tensor],
    is_tracked: &[bool],
    cotangent: &Tensor,
) -> Result<Vec<Tensor>> {
    let track = |(input, &is_tracked): (&Tensor, &bool)| match is_tracked {
        true => Var::from_tensor(input).map(Var::into_inner),
        false => Ok(input.clone()),
    };
    let inputs = inputs.iter().zip(is_tracked).map(track).collect::<Result<Vec<_>>>()?;
    let output = function(&inputs)?;
    let gradients = (&output * cotangent.to_dtype(output.dtype())?)?.sum_all()?.backward()?;
    let mut results = vec![output];
    for input in inputs.iter().filter(|input| input.is_variable()) {
        results.push(gradients.get(input).cloned().map_or_else(|| input.zeros_like(), Ok)?);
    }
    Ok(results)
}

/// An operation and candle's composition of it.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub fused: Function<'a>,
    pub reference: Function<'a>,
    /// The error of `reference` itself in `f64`.
    pub reference_error: f64,
}

impl<'a> Comparison<'a> {
    pub fn new(fused: Function<'a>, reference: Function<'a>) -> Self {
        Self { fused, reference, reference_error: 0.0 }
    }

    /// Checks every dtype on both code paths, and the gradients against finite differences.
    pub fn check_all(self, rng: &mut Rng, inputs: &[Tensor]) -> Result<()> {
        for (dtype, _) in TOLERANCES {
            self.check_dtype(rng, inputs, dtype)?;
            force_composed(Some(1));
            let result = self.check_dtype(rng, inputs, dtype);
            force_composed(None);
            result?;
        }
        self.check_finite_differences(rng, inputs)
    }

    /// Compares values and gradients with the reference in `f64`, in random layouts and with a
    /// random subset of `inputs` frozen.
    pub fn check_dtype(self, rng: &mut Rng, inputs: &[Tensor], dtype: DType) -> Result<()> {
        let convert = |tensors: &[Tensor], dtype| -> Result<Vec<_>> {
            tensors.iter().map(|tensor| tensor.to_dtype(dtype)).collect()
        };
        let rounded = convert(inputs, dtype)?;
        let is_tracked = Vec::from_iter(inputs.iter().map(|_| rng.u8(0..5) > 0));
        let cotangent = create_random(rng, (self.fused)(&rounded)?.dims()).to_dtype(dtype)?;
        let layout_seed = rng.u64(..);
        let run_fused = |inputs: &[Tensor]| {
            let rng = &mut Rng::with_seed(layout_seed);
            let inputs = inputs.iter().map(|input| change_layout(rng, input));
            (self.fused)(&inputs.collect::<Result<Vec<_>>>()?)
        };
        let actual = differentiate(&run_fused, &rounded, &is_tracked, &cotangent)?;
        let widened = convert(&rounded, DType::F64)?;
        let expected = differentiate(self.reference, &widened, &is_tracked, &cotangent)?;
        let (_, tolerance) = TOLERANCES.into_iter().find(|entry| entry.0 == dtype).unwrap();
        let shapes = Vec::from_iter(inputs.iter().map(Tensor::shape));
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(actual.dtype(), dtype);
            let context = (dtype, &shapes, &is_tracked, "result", index);
            assert_close(actual, expected, tolerance + self.reference_error, context);
        }
        Ok(())
    }

    /// Compares the derivative along a random direction in each input with a central difference.
    fn check_finite_differences(self, rng: &mut Rng, inputs: &[Tensor]) -> Result<()> {
        const STEP: f64 = 1e-6;
        let cotangent = create_random(rng, (self.fused)(inputs)?.dims());
        let results = differentiate(self.fused, inputs, &vec![true; inputs.len()], &cotangent)?;
        for (index, gradient) in results[1..].iter().enumerate() {
            let direction = create_random(rng, gradient.dims());
            let evaluate = |step: f64| {
                let mut inputs = inputs.to_vec();
                inputs[index] = (&inputs[index] + (&direction * step)?)?;
                ((self.fused)(&inputs)? * &cotangent)?.sum_all()
            };
            let expected = ((evaluate(STEP)? - evaluate(-STEP)?)? / (2.0 * STEP))?;
            let context = ("finite difference", index, gradient.shape());
            assert_close(&(gradient * &direction)?.sum_all()?, &expected, 1e-6, context);
        }
        Ok(())
    }
}

/// Checks that `function` and its backward pass accept `shapes`, of which some are empty.
pub fn check_empty(
    function: Function,
    shapes: &[&[usize]],
    expected_dims: &[usize],
) -> Result<Tensor> {
    let rng = &mut Rng::with_seed(0);
    let inputs = Vec::from_iter(shapes.iter().map(|dims| create_var(rng, dims).into_inner()));
    let output = function(&inputs)?;
    assert_eq!(output.dims(), expected_dims);
    let gradients = output.backward()?;
    for input in inputs.iter().filter(|input| input.elem_count() > 0) {
        assert!(read_values(gradients.get(input).unwrap()).iter().all(|value| value.is_finite()));
    }
    Ok(output)
}
