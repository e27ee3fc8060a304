//! The threaded, vectorised loop over the rows of tensors that most kernels run in.

use core::mem::MaybeUninit;
use std::borrow::Cow;

use candle_core::{CpuStorage, DType, Layout, WithDType};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Matrix, Operand, Real, parallel, vectorize};

/// The element count of a block, whose inputs and output stay in a core's cache.
const BLOCK_LEN: usize = 1 << 13;
/// The fewest blocks that are worth waking a thread for.
const MIN_BLOCKS_PER_TASK: usize = 4;
/// More than one task per thread balances threads that start late.
const TASKS_PER_THREAD: usize = 8;

/// Consecutive rows of each input and of the output.
pub(crate) struct Block<'a, T, const N: usize> {
    /// The index of the first row.
    pub first_row: usize,
    pub inputs: [&'a [T]; N],
    /// The kernel must overwrite all of it.
    pub output: &'a mut [T],
    /// Accumulators that are summed over all blocks.
    pub sums: &'a mut [T],
}

/// A map from the rows of `inputs` to the rows of a new contiguous tensor.
pub(crate) struct RowMap<'a, const N: usize> {
    /// Each has a multiple of `row_count` elements, and the first is empty if any is.
    pub inputs: [Operand<'a>; N],
    pub row_count: usize,
    pub output_width: usize,
    pub output_dtype: DType,
    /// The length of [`Block::sums`].
    pub sum_count: usize,
}

type Kernel<'a, T, const N: usize> = dyn Fn(Block<T, N>) + Sync + 'a;
/// Rounds the second slice into the first.
type Narrow<E> = fn(&mut [E], &[f32]);

impl<'a, const N: usize> RowMap<'a, N> {
    /// Rows are the last dimension, and the output is like the first input.
    pub fn over_rows(inputs: [Operand<'a>; N]) -> Self {
        let (row_count, output_width) = inputs[0].get_row_shape();
        Self { inputs, row_count, output_width, output_dtype: inputs[0].dtype(), sum_count: 0 }
    }

    /// Each element is a row, and the output is like the first input.
    pub fn over_elements(inputs: [Operand<'a>; N]) -> Self {
        Self {
            row_count: inputs[0].get_element_count(),
            output_width: 1,
            ..Self::over_rows(inputs)
        }
    }

    /// Returns the output. `kernel` must be `#[inline(always)]`, and gets no empty block.
    pub fn run<T: Real>(&self, kernel: impl Fn(Block<T, N>) + Sync) -> CpuStorage {
        self.run_with_sums(kernel).0
    }

    /// Returns the output and the sums. They do not depend on how tasks are scheduled.
    pub fn run_with_sums<T: Real>(
        &self,
        kernel: impl Fn(Block<T, N>) + Sync,
    ) -> (CpuStorage, Vec<T>) {
        self.select_output_type(&|block| {
            vectorize(
                #[inline(always)]
                || kernel(block),
            )
        })
    }

    fn select_output_type<T: Real>(&self, kernel: &Kernel<T, N>) -> (CpuStorage, Vec<T>) {
        match self.output_dtype {
            DType::F16 => self.run_tasks(kernel, Some(<[f16]>::convert_from_f32_slice)),
            DType::BF16 => self.run_tasks(kernel, Some(narrow_to_bf16)),
            _ => self.run_tasks::<T, T>(kernel, None),
        }
    }

    fn run_tasks<T: Real, E: WithDType + bytemuck::Pod>(
        &self,
        kernel: &Kernel<T, N>,
        narrow: Option<Narrow<E>>,
    ) -> (CpuStorage, Vec<T>) {
        let Self { inputs, row_count, output_width, sum_count, .. } = *self;
        let output_len = row_count * output_width;
        if inputs[0].get_element_count() == 0 {
            return (
                E::to_cpu_storage_owned(vec![E::zero(); output_len]),
                vec![T::zero(); sum_count],
            );
        }
        let widths = inputs.map(|input| input.get_element_count() / row_count);
        let run_task = |task_start, block_rows, output: &mut [MaybeUninit<E>], sums: &mut [T]| {
            let (mut scratches, mut wide_output) = ([const { Vec::new() }; N], Vec::new());
            for (block, output) in output.chunks_mut(block_rows * output_width).enumerate() {
                let first_row: usize = task_start + block * block_rows;
                let end_row = row_count.min(first_row + block_rows);
                let mut scratches = scratches.iter_mut();
                let inputs = core::array::from_fn(|index| {
                    let range = first_row * widths[index]..end_row * widths[index];
                    inputs[index].read(range, scratches.next().expect("one scratch per input"))
                });
                output.fill(MaybeUninit::new(E::zero()));
                // SAFETY: `fill` has initialised every element of `output`.
                let output = unsafe { output.assume_init_mut() };
                if let Some(narrow) = narrow {
                    wide_output.resize(output.len(), T::zero());
                    kernel(Block { first_row, inputs, output: &mut wide_output, sums });
                    narrow(output, bytemuck::cast_slice(&wide_output));
                } else {
                    let output = bytemuck::cast_slice_mut(output);
                    kernel(Block { first_row, inputs, output, sums });
                }
            }
        };

        let (mut values, mut sums) = (Vec::with_capacity(output_len), vec![T::zero(); sum_count]);
        let output = &mut values.spare_capacity_mut()[..output_len];
        let input_len = row_count * widths[0];
        if input_len <= BLOCK_LEN {
            run_task(0, row_count, output, &mut sums);
        } else {
            let block_rows = (BLOCK_LEN / widths[0]).max(1);
            let task_count = (input_len / (MIN_BLOCKS_PER_TASK * BLOCK_LEN))
                .clamp(1, TASKS_PER_THREAD * parallel::get_thread_count());
            let task_rows = row_count.div_ceil(block_rows).div_ceil(task_count) * block_rows;
            let mut task_sums = vec![sums.clone(); row_count.div_ceil(task_rows)];
            let tasks = output.chunks_mut(task_rows * output_width).zip(&mut task_sums);
            parallel::for_each(tasks.enumerate(), |(task, (output, sums))| {
                run_task(task * task_rows, block_rows, output, sums);
            });
            for task_sums in task_sums {
                sums.iter_mut().zip(task_sums).for_each(|(total, sum)| *total += sum);
            }
        }
        // SAFETY: the first `output_len` elements must be initialised. The tasks partition them,
        // `task_sums` has one entry per task, and each task has filled all of its blocks.
        unsafe { values.set_len(output_len) };
        (E::to_cpu_storage_owned(values), sums)
    }
}

/// Rounds to nearest even without the branches of `bf16::from_f32`.
fn narrow_to_bf16(output: &mut [bf16], values: &[f32]) {
    vectorize(
        #[inline(always)]
        || {
            for (output, value) in output.iter_mut().zip(values) {
                let bits = value.to_bits();
                let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
                *output = if value.is_nan() { bf16::NAN } else { bf16::from_bits(rounded as u16) };
            }
        },
    );
}

/// A contiguous copy of `operand` in `output_dtype`.
fn convert<T: Real>(operand: Operand, output_dtype: DType) -> CpuStorage {
    RowMap { output_dtype, ..RowMap::over_elements([operand]) }
        .run::<T>(|Block { inputs: [input], output, .. }| output.copy_from_slice(input))
}

/// Rounds `values` to `dtype`, without a copy if that is their dtype.
pub(crate) fn narrow_storage<T: Real>(values: Vec<T>, dtype: DType) -> CpuStorage {
    let (len, storage) = (values.len(), T::to_cpu_storage_owned(values));
    if dtype == T::DTYPE {
        return storage;
    }
    convert::<T>(Operand { storage: &storage, layout: &Layout::contiguous(len) }, dtype)
}

/// A whole operand in its compute dtype, for matrix products.
pub(crate) struct Dense<'a, T: Real> {
    values: Cow<'a, [T]>,
    layout: Cow<'a, Layout>,
}

impl<'a, T: Real> Dense<'a, T> {
    /// Borrows `operand` in any layout, and copies it only to convert it.
    pub fn new(operand: Operand<'a>) -> Self {
        match operand.get_values() {
            Some(values) => Self { values: values.into(), layout: Cow::Borrowed(operand.layout) },
            None => Self::copy(operand),
        }
    }

    /// Like `new`, but also copies an operand whose leading dimensions cannot be merged.
    pub fn with_merged_rows(operand: Operand<'a>) -> Self {
        let is_matrix = operand.dims().len() == 2;
        let dense = if is_matrix || operand.layout.is_contiguous() {
            Self::new(operand)
        } else {
            Self::copy(operand)
        };
        if is_matrix {
            return dense;
        }
        let layout =
            Layout::contiguous_with_offset(operand.get_row_shape(), dense.layout.start_offset());
        Self { values: dense.values, layout: Cow::Owned(layout) }
    }

    fn copy(operand: Operand) -> Self {
        let values = T::cpu_storage_data(convert::<T>(operand, T::DTYPE));
        Self {
            values: values.expect("`convert` returns the requested dtype").into(),
            layout: Cow::Owned(Layout::contiguous(operand.layout.shape())),
        }
    }

    /// The last two dimensions, at `indices` in the leading ones.
    pub fn get_matrix(&self, indices: &[usize]) -> Matrix<'_, T> {
        let (dims, strides, axis) = (self.layout.dims(), self.layout.stride(), indices.len());
        let offset: usize = indices.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        Matrix::new(
            self.values.get(self.layout.start_offset() + offset..).unwrap_or_default(),
            [dims[axis], dims[axis + 1]],
            [strides[axis], strides[axis + 1]],
        )
    }
}
