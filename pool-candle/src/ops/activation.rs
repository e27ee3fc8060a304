//! Elementwise activations and gated linear units. Their backward passes read only the inputs.

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use core::marker::PhantomData;

use candle_core::{CpuStorage, D, Result, Shape, Tensor, bail};

use super::operation::{Backward, Gradients, Operation, apply, get_last_dim, widen};
use crate::kernel::{Block, Operand, Real, RowMap};

/// GELU in its tanh approximation, as `Tensor::gelu`.
pub fn gelu(input: &Tensor) -> Result<Tensor> {
    apply(Elementwise::<Gelu>(PhantomData), &[input])
}

/// GELU by the error function, as `Tensor::gelu_erf`.
pub fn gelu_erf(input: &Tensor) -> Result<Tensor> {
    apply(Elementwise::<GeluErf>(PhantomData), &[input])
}

/// `input * sigmoid(input)`.
pub fn silu(input: &Tensor) -> Result<Tensor> {
    apply(Elementwise::<Silu>(PhantomData), &[input])
}

/// `silu(gate) * up`, where `gate` and `up` are the two halves of the last dimension.
pub fn swiglu(input: &Tensor) -> Result<Tensor> {
    if !get_last_dim(Swiglu::NAME, input)?.is_multiple_of(2) {
        bail!("swiglu: the last dimension of shape {:?} is odd", input.shape());
    }
    apply(Swiglu, &[input])
}

/// `silu(gate) * up`, for models such as Llama that project the two halves separately.
pub fn swiglu_split(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    if gate.shape() != up.shape() {
        bail!("swiglu_split: gate shape {:?} differs from up shape {:?}", gate.shape(), up.shape());
    }
    apply(SwigluSplit, &[gate, up])
}

trait Activation: Send + Sync + 'static {
    const NAME: &'static str;

    fn compose(input: &Tensor) -> Result<Tensor>;

    /// The value and the derivative. Inlining removes whichever is unused.
    fn evaluate<T: Real>(input: T) -> (T, T);
}

struct Silu;

impl Activation for Silu {
    const NAME: &'static str = "silu";

    fn compose(input: &Tensor) -> Result<Tensor> {
        input.silu()
    }

    #[inline(always)]
    fn evaluate<T: Real>(input: T) -> (T, T) {
        let sigmoid = input.sigmoid();
        (input * sigmoid, sigmoid * (T::one() + input * (T::one() - sigmoid)))
    }
}

struct Gelu;

impl Activation for Gelu {
    const NAME: &'static str = "gelu";

    fn compose(input: &Tensor) -> Result<Tensor> {
        input.gelu()
    }

    #[inline(always)]
    fn evaluate<T: Real>(input: T) -> (T, T) {
        // (1 + tanh(u)) / 2 = sigmoid(2u), and 2u = LINEAR * x + CUBIC * x^3.
        const LINEAR: f64 = SQRT_2 * FRAC_2_SQRT_PI;
        const CUBIC: f64 = 0.044_715 * LINEAR;
        let square = input * input;
        let sigmoid = (input * (T::round_from(LINEAR) + T::round_from(CUBIC) * square)).sigmoid();
        let slope = T::round_from(LINEAR) + T::round_from(3.0 * CUBIC) * square;
        let value = input * sigmoid;
        (value, sigmoid + value * (T::one() - sigmoid) * slope)
    }
}

struct GeluErf;

impl Activation for GeluErf {
    const NAME: &'static str = "gelu_erf";

    fn compose(input: &Tensor) -> Result<Tensor> {
        input.gelu_erf()
    }

    #[inline(always)]
    fn evaluate<T: Real>(input: T) -> (T, T) {
        let scaled = input * T::round_from(FRAC_1_SQRT_2);
        let cumulative = T::round_from(0.5) * (T::one() + Real::erf(scaled));
        let density =
            T::round_from(0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI) * (-scaled * scaled).fast_exp();
        (input * cumulative, cumulative + input * density)
    }
}

/// Maps the elements of equally shaped `inputs`. `function` must be `#[inline(always)]`.
fn map_elements<T: Real, const N: usize>(
    inputs: [Operand; N],
    function: impl Fn([T; N]) -> T + Sync,
) -> CpuStorage {
    RowMap::over_elements(inputs).run::<T>(
        #[inline(always)]
        |Block { mut inputs, output, .. }| {
            // Equal lengths let LLVM remove the bounds checks.
            for input in &mut inputs {
                *input = &input[..output.len()];
            }
            for (index, output) in output.iter_mut().enumerate() {
                *output = function(core::array::from_fn(|input| inputs[input][index]));
            }
        },
    )
}

struct Elementwise<A>(PhantomData<A>);

impl<A: Activation> Operation for Elementwise<A> {
    const NAME: &'static str = A::NAME;

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        A::compose(&widen(inputs[0])?)?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let output = map_elements(
            [inputs[0]],
            #[inline(always)]
            |[input]: [T; 1]| A::evaluate(input).0,
        );
        Ok((output, inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let gradient = map_elements(
            [arguments.inputs[0], arguments.gradient],
            #[inline(always)]
            |[input, gradient]: [T; 2]| gradient * A::evaluate(input).1,
        );
        Ok([Some(gradient), None, None])
    }
}

struct SwigluSplit;

impl Operation for SwigluSplit {
    const NAME: &'static str = "swiglu_split";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        (widen(inputs[0])?.silu()? * widen(inputs[1])?)?.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        Ok((multiply_by_silu::<T>(inputs[0], inputs[1]), inputs[0].layout.shape().clone()))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let Backward { inputs, is_tracked, gradient, .. } = arguments;
        let gate_gradient = is_tracked[0].then(|| {
            map_elements(
                [inputs[0], inputs[1], gradient],
                #[inline(always)]
                |[gate, up, gradient]: [T; 3]| gradient * up * Silu::evaluate(gate).1,
            )
        });
        Ok([gate_gradient, is_tracked[1].then(|| multiply_by_silu::<T>(inputs[0], gradient)), None])
    }
}

fn multiply_by_silu<T: Real>(gate: Operand, factor: Operand) -> CpuStorage {
    map_elements(
        [gate, factor],
        #[inline(always)]
        |[gate, factor]: [T; 2]| Silu::evaluate(gate).0 * factor,
    )
}

struct Swiglu;

impl Operation for Swiglu {
    const NAME: &'static str = "swiglu";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        SwigluSplit.compose(&Vec::from_iter(&inputs[0].chunk(2, D::Minus1)?))
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let Operand { storage, layout } = inputs[0];
        let (axis, half) = (layout.dims().len() - 1, inputs[0].get_row_shape().1 / 2);
        let (gate, up) = (layout.narrow(axis, 0, half)?, layout.narrow(axis, half, half)?);
        SwigluSplit.cpu_forward::<T>(&[&gate, &up].map(|layout| Operand { storage, layout }))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let half = arguments.gradient.get_row_shape().1;
        let gradient = RowMap::over_rows([arguments.inputs[0], arguments.gradient]).run::<T>(
            #[inline(always)]
            |Block { inputs: [input, gradient], output, .. }| {
                let rows = input.chunks_exact(2 * half).zip(gradient.chunks_exact(half));
                for (output, (input, gradient)) in output.chunks_exact_mut(2 * half).zip(rows) {
                    let (gate, up) = input.split_at(half);
                    let (gate_gradient, up_gradient) = output.split_at_mut(half);
                    let inputs = gate.iter().zip(up).zip(gradient);
                    for (outputs, ((&gate, &up), &gradient)) in
                        gate_gradient.iter_mut().zip(up_gradient).zip(inputs)
                    {
                        let (value, derivative) = Silu::evaluate(gate);
                        (*outputs.0, *outputs.1) = (gradient * up * derivative, gradient * value);
                    }
                }
            },
        );
        Ok([Some(gradient), None, None])
    }
}
