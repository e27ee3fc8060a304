//! `input * weight^T + bias`, with gradients only for the operands that need one.

use candle_core::backend::BackendStorage;
use candle_core::utils::{has_accelerate, has_mkl};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Layout, MetalStorage, Result, Shape, Tensor, bail,
};

use super::operation::{Backward, Gradients, Operation, apply, get_last_dim, widen};
use crate::kernel::{Dense, Matrix, Operand, Product, Real, narrow_storage};

/// Checks the shapes of a dense layer, and returns its inputs in the order of [`Affine`].
pub(crate) fn collect_inputs<'a>(
    name: &str,
    input: &'a Tensor,
    layer: &'a candle_nn::Linear,
) -> Result<Vec<&'a Tensor>> {
    let (width, weight) = (get_last_dim(name, input)?, layer.weight());
    if weight.rank() != 2 || weight.dims()[1] != width {
        let (input, weight) = (input.shape(), weight.shape());
        bail!("{name}: input shape {input:?} needs a weight of [_, {width}], got {weight:?}");
    }
    if let Some(bias) = layer.bias().filter(|bias| bias.dims() != &weight.dims()[..1]) {
        bail!(
            "{name}: bias shape {:?} does not match weight shape {:?}",
            bias.shape(),
            weight.shape()
        );
    }
    Ok([input, weight].into_iter().chain(layer.bias()).collect())
}

pub(crate) fn apply_linear(input: &Tensor, layer: &candle_nn::Linear) -> Result<Tensor> {
    let inputs = collect_inputs(Affine::NAME, input, layer)?;
    // A vendor's BLAS, which only candle's `matmul` can reach, is faster than the portable kernels.
    let has_blas =
        (has_mkl() || has_accelerate()) && matches!(input.dtype(), DType::F32 | DType::F64);
    if has_blas && input.device().is_cpu() && inputs.iter().all(|input| input.elem_count() > 0) {
        return Affine.compose(&inputs);
    }
    apply(Affine, &inputs)
}

/// The inputs are a tensor of rank 1 or more, the weight and an optional bias.
pub(crate) struct Affine;

fn replace_last_dim(dims: &[usize], size: usize) -> Shape {
    [&dims[..dims.len() - 1], &[size]].concat().into()
}

/// The sum of the rows of `gradient`, as a product with a row of ones.
pub(crate) fn add_row_sum<T: Real>(gradient: Matrix<T>, row_count: usize, sum: &mut [T]) {
    let ones = vec![T::one(); row_count];
    Product::new(Matrix::from_rows(&ones, 1, row_count), gradient).add_to(sum);
}

impl Operation for Affine {
    const NAME: &'static str = "linear";

    fn compose(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // candle has no `bf16` product on the CPU.
        let is_widened = inputs[0].device().is_cpu() && inputs[0].dtype() == DType::BF16;
        let prepare = |tensor: &Tensor| if is_widened { widen(tensor) } else { Ok(tensor.clone()) };
        let (input, mut weight) = (prepare(inputs[0])?, prepare(inputs[1])?);
        if !weight.layout().is_fortran_contiguous() {
            weight = weight.contiguous()?;
        }
        let (output_width, input_width) = weight.dims2()?;
        let rows = match input.rank() {
            2 => input.contiguous()?,
            _ => input.reshape(((), input_width))?,
        };
        let mut output = rows.apply_op2(&weight, MatmulTransposed)?;
        if let Some(bias) = inputs.get(2) {
            output = output.broadcast_add(&prepare(bias)?)?;
        }
        if input.rank() != 2 {
            output = output.reshape(replace_last_dim(input.dims(), output_width))?;
        }
        output.to_dtype(inputs[0].dtype())
    }

    fn cpu_forward<T: Real>(&self, inputs: &[Operand]) -> Result<(CpuStorage, Shape)> {
        let output_width = inputs[1].dims()[0];
        let (input, weight) = (Dense::<T>::with_merged_rows(inputs[0]), Dense::new(inputs[1]));
        let mut bias_scratch = Vec::new();
        let bias = inputs.get(2).map(|bias| bias.read(0..output_width, &mut bias_scratch));
        let product = Product::new(input.get_matrix(&[]), weight.get_matrix(&[]).transpose());
        let output = narrow_storage(product.into_vec(bias), inputs[0].dtype());
        Ok((output, replace_last_dim(inputs[0].dims(), output_width)))
    }

    fn cpu_backward<T: Real>(&self, arguments: Backward) -> Result<Gradients> {
        let Backward { inputs, is_tracked, gradient, .. } = arguments;
        let (row_count, output_width) = gradient.get_row_shape();
        let narrow = |values| narrow_storage::<T>(values, inputs[0].dtype());
        let gradient = Dense::<T>::with_merged_rows(gradient);
        let gradient = gradient.get_matrix(&[]);
        let multiply = |left, right: Dense<T>| {
            narrow(Product::new(left, right.get_matrix(&[])).into_vec(None))
        };
        Ok([
            is_tracked[0].then(|| multiply(gradient, Dense::new(inputs[1]))),
            is_tracked[1]
                .then(|| multiply(gradient.transpose(), Dense::with_merged_rows(inputs[0]))),
            is_tracked[2].then(|| {
                let mut sum = vec![T::zero(); output_width];
                add_row_sum(gradient, row_count, &mut sum);
                narrow(sum)
            }),
        ])
    }
}

/// `input * weight^T` by the backend's own product. Unlike `Tensor::matmul`, it computes no
/// gradient for a frozen operand, and the weight's gradient needs no transposition.
struct MatmulTransposed;

macro_rules! define_matmul_forward {
    ($($function:ident: $storage:ty),*) => {$(
        fn $function(
            &self,
            input: &$storage,
            input_layout: &Layout,
            weight: &$storage,
            weight_layout: &Layout,
        ) -> Result<($storage, Shape)> {
            let ((row_count, depth), (column_count, _)) =
                (input_layout.shape().dims2()?, weight_layout.shape().dims2()?);
            let sizes = (1, row_count, column_count, depth);
            let product = input.matmul(weight, sizes, input_layout, &weight_layout.transpose(0, 1)?)?;
            Ok((product, (row_count, column_count).into()))
        }
    )*};
}

impl CustomOp2 for MatmulTransposed {
    fn name(&self) -> &'static str {
        Affine::NAME
    }

    define_matmul_forward!(cpu_fwd: CpuStorage, cuda_fwd: CudaStorage, metal_fwd: MetalStorage);

    fn bwd(
        &self,
        input: &Tensor,
        weight: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        // Products of detached tensors do not retain the forward graph.
        Ok((
            input.track_op().then(|| gradient.matmul(&weight.detach())).transpose()?,
            weight.track_op().then(|| gradient.t()?.matmul(&input.detach())).transpose()?,
        ))
    }
}
