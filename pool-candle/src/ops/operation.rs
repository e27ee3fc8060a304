//! The interface of a fused operation, and its adapter to candle's custom operations.

use std::cell::Cell;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, DType, Device, Error, Layout, Result, Shape,
    Storage, Tensor, bail,
};

use crate::kernel::{Operand, Real, get_compute_dtype, has_cpu_kernel, read_operands};

/// A differentiable function of one to three tensors that share a device and a dtype. Its public
/// function validates the shapes, and then calls [`apply`].
pub(crate) trait Operation: Send + Sync + 'static {
    const NAME: &'static str;

    /// The same function from candle's differentiable operations, for inputs that have no kernel.
    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor>;

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)>;

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients>;

    /// The function's result, as a view of the CPU kernel's contiguous output.
    fn view_cpu_output(output: Tensor) -> Result<Tensor> {
        Ok(output)
    }
}

/// The arguments of a backward kernel.
pub(crate) struct Backward<'a> {
    pub inputs: &'a [Operand<'a>],
    /// Whether each input needs a gradient; `false` past the last input.
    pub is_tracked: [bool; 3],
    pub output: Operand<'a>,
    /// The gradient of `output`.
    pub gradient: Operand<'a>,
}

/// The contiguous gradient of each input. That of a tracked input must be present.
pub(crate) type Gradients = [Option<CpuStorage>; 3];

/// The logits or scores that a composed operation holds at once. Accelerators need large launches.
const COMPOSED_CHUNK_LEN: usize = 1 << 25;

thread_local! {
    static FORCED_CHUNK_LEN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// With `Some`, this thread's operations take the path of devices without kernels, in chunks of
/// `chunk_len` elements. Tests use it to run that path on the CPU.
pub fn force_composed(chunk_len: Option<usize>) {
    FORCED_CHUNK_LEN.set(chunk_len);
}

pub(crate) fn get_composed_chunk_len() -> usize {
    FORCED_CHUNK_LEN.get().unwrap_or(COMPOSED_CHUNK_LEN)
}

/// The rows per chunk, such that the chunks are nearly equal and have at most `max_rows` rows.
pub(crate) fn select_chunk_rows(row_count: usize, max_rows: usize) -> usize {
    row_count.div_ceil(row_count.div_ceil(max_rows).max(1)).max(1)
}

/// Runs the kernel of `operation` if the inputs have one, and its composed form otherwise.
pub(crate) fn apply<O: Operation>(operation: O, inputs: &[&Tensor]) -> Result<Tensor> {
    let first = inputs[0];
    for input in &inputs[1..] {
        check_device(O::NAME, first, input)?;
        if input.dtype() != first.dtype() {
            let (lhs, rhs) = (first.dtype(), input.dtype());
            return Err(Error::DTypeMismatchBinaryOp { lhs, rhs, op: O::NAME }.bt());
        }
    }
    if !first.dtype().is_float() {
        return Err(Error::UnsupportedDTypeForOp(first.dtype(), O::NAME).bt());
    }
    // candle's reductions reject empty tensors, which the CPU kernels accept.
    let is_empty = inputs.iter().any(|input| input.elem_count() == 0);
    if is_empty && !first.device().is_cpu() {
        let copies = inputs.iter().map(|input| input.to_device(&Device::Cpu));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        return apply(operation, &Vec::from_iter(&copies))?.to_device(first.device());
    }
    if !has_cpu_kernel(first) || (FORCED_CHUNK_LEN.get().is_some() && !is_empty) {
        return operation.compose(inputs);
    }
    let output = match *inputs {
        [first] => first.apply_op1(Node(operation)),
        [first, second] => first.apply_op2(second, Node(operation)),
        [first, second, third] => first.apply_op3(second, third, Node(operation)),
        _ => unreachable!("an operation has one to three inputs"),
    };
    O::view_cpu_output(output?)
}

pub(crate) fn check_device(name: &'static str, first: &Tensor, second: &Tensor) -> Result<()> {
    if first.device().same_device(second.device()) {
        return Ok(());
    }
    let (lhs, rhs) = (first.device().location(), second.device().location());
    Err(Error::DeviceMismatchBinaryOp { lhs, rhs, op: name }.bt())
}

/// The last dimension of `input`. A scalar is an error.
pub(crate) fn get_last_dim(name: &str, input: &Tensor) -> Result<usize> {
    match input.dims().last() {
        Some(&size) => Ok(size),
        None => bail!("{name}: expected an input of rank 1 or more, got a scalar"),
    }
}

/// Converts `tensor` to its compute dtype, so that a composed operation rounds only its result.
pub(crate) fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(get_compute_dtype(tensor.dtype()))
}

/// An [`Operation`] as a node of candle's graph.
struct Node<O>(O);

impl<O: Operation> Node<O> {
    fn forward_on_cpu<const N: usize>(
        &self,
        inputs: [(&CpuStorage, &Layout); N],
    ) -> Result<(CpuStorage, Shape)> {
        let inputs = inputs.map(|(storage, layout)| Operand { storage, layout });
        match inputs[0].dtype() {
            DType::F64 => self.0.cpu_forward::<f64>(&inputs),
            _ => self.0.cpu_forward::<f32>(&inputs),
        }
    }

    /// The gradients have no graph, so they do not retain the forward pass.
    fn backward(
        &self,
        inputs: &[&Tensor],
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<[Option<Tensor>; 3]> {
        let is_tracked = [0, 1, 2].map(|index| inputs.get(index).is_some_and(|x| x.track_op()));
        let mut storages = read_operands(&[&[output, gradient], inputs].concat(), |operands| {
            let (output, gradient, inputs) = (operands[0], operands[1], &operands[2..]);
            let arguments = Backward { inputs, is_tracked, output, gradient };
            match output.dtype() {
                DType::F64 => self.0.cpu_backward::<f64>(arguments),
                _ => self.0.cpu_backward::<f32>(arguments),
            }
        })??;
        Ok([0, 1, 2].map(|index| {
            let storage = Storage::Cpu(storages[index].take().filter(|_| is_tracked[index])?);
            Some(Tensor::from_storage(storage, inputs[index].shape(), BackpropOp::none(), false))
        }))
    }
}

impl<O: Operation> CustomOp1 for Node<O> {
    fn name(&self) -> &'static str {
        O::NAME
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        self.forward_on_cpu([(storage, layout)])
    }

    fn bwd(&self, input: &Tensor, output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let [first, ..] = self.backward(&[input], output, gradient)?;
        Ok(first)
    }
}

impl<O: Operation> CustomOp2 for Node<O> {
    fn name(&self) -> &'static str {
        O::NAME
    }

    fn cpu_fwd(
        &self,
        first: &CpuStorage,
        first_layout: &Layout,
        second: &CpuStorage,
        second_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward_on_cpu([(first, first_layout), (second, second_layout)])
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let [first, second, _] = self.backward(&[first, second], output, gradient)?;
        Ok((first, second))
    }
}

impl<O: Operation> CustomOp3 for Node<O> {
    fn name(&self) -> &'static str {
        O::NAME
    }

    fn cpu_fwd(
        &self,
        first: &CpuStorage,
        first_layout: &Layout,
        second: &CpuStorage,
        second_layout: &Layout,
        third: &CpuStorage,
        third_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward_on_cpu([(first, first_layout), (second, second_layout), (third, third_layout)])
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        Ok(self.backward(&[first, second, third], output, gradient)?.into())
    }
}
