//! Read and write access to the storage of CPU tensors.

#![forbid(unsafe_code)]

use core::cell::RefCell;
use core::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, DType, InplaceOp1, InplaceOp2, Layout, Result, Storage, StorageRef, Tensor,
    WithDType, bail,
};
use half::slice::HalfFloatSliceExt;

use super::Real;

/// A CPU tensor of `f16`, `bf16`, `f32` or `f64` in any layout, borrowed under its read lock.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub storage: &'a CpuStorage,
    pub layout: &'a Layout,
}

impl<'a> Operand<'a> {
    pub fn dtype(self) -> DType {
        self.storage.dtype()
    }

    pub fn dims(self) -> &'a [usize] {
        self.layout.dims()
    }

    pub fn get_element_count(self) -> usize {
        self.layout.shape().elem_count()
    }

    /// The product of the leading dimensions, and the last dimension.
    pub fn get_row_shape(self) -> (usize, usize) {
        self.dims().split_last().map_or((1, 1), |(&last, leading)| (leading.iter().product(), last))
    }

    /// The whole storage, if its element type is `T`.
    pub fn get_values<T: WithDType>(self) -> Option<&'a [T]> {
        // The dtype is compared first because candle's error may capture a backtrace.
        (self.dtype() == T::DTYPE).then(|| self.storage.as_slice().ok())?
    }

    /// The elements at the row-major indices in `range`. They are copied into `scratch` only if
    /// they are not adjacent or need conversion.
    #[inline]
    pub fn read<'s, T: Real>(self, range: Range<usize>, scratch: &'s mut Vec<T>) -> &'s [T]
    where
        'a: 's,
    {
        match self.get_values() {
            _ if range.is_empty() => &[],
            Some(values) if self.layout.is_contiguous() => {
                &values[self.layout.start_offset()..][range]
            }
            _ => self.read_runs(range, scratch),
        }
    }

    fn read_runs<'s, T: Real>(self, range: Range<usize>, scratch: &'s mut Vec<T>) -> &'s [T]
    where
        'a: 's,
    {
        let run = self.find_run(range.start);
        if let Some(values) = self.get_values()
            && run.stride == 1
            && run.len >= range.len()
        {
            return &values[run.offset..][..range.len()];
        }
        scratch.resize(range.len(), T::zero());
        let copy_f32 = |source: &[f32], output: &mut [f32]| output.copy_from_slice(source);
        let copy_f64 = |source: &[f64], output: &mut [f64]| output.copy_from_slice(source);
        match self.storage {
            CpuStorage::F16(values) => {
                self.gather(values, range, scratch, HalfFloatSliceExt::convert_to_f32_slice);
            }
            CpuStorage::BF16(values) => self.gather(values, range, scratch, |source, output| {
                for (output, value) in output.iter_mut().zip(source) {
                    *output = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }),
            CpuStorage::F32(values) => self.gather(values, range, scratch, copy_f32),
            CpuStorage::F64(values) => self.gather(values, range, scratch, copy_f64),
            _ => unreachable!("dtype {:?} has no CPU kernel", self.dtype()),
        }
        scratch
    }

    fn gather<E, Wide: Real, T: Real>(
        self,
        values: &[E],
        range: Range<usize>,
        output: &mut [T],
        convert: impl Fn(&[E], &mut [Wide]),
    ) {
        assert_eq!(Wide::DTYPE, T::DTYPE, "the kernel's type must be the operand's compute dtype");
        let output: &mut [Wide] = bytemuck::cast_slice_mut(output);
        let mut index = 0;
        while index < output.len() {
            let Run { offset, stride, len } = self.find_run(range.start + index);
            let len = len.min(output.len() - index);
            let output = &mut output[index..][..len];
            if stride == 1 {
                convert(&values[offset..][..len], output);
            } else {
                for (index, output) in output.as_chunks_mut::<1>().0.iter_mut().enumerate() {
                    convert(&values[offset + index * stride..][..1], output);
                }
            }
            index += len;
        }
    }

    /// The longest run of equally spaced elements that starts at the row-major `index`.
    fn find_run(self, mut index: usize) -> Run {
        let mut run = Run { offset: self.layout.start_offset(), stride: 1, len: 1 };
        let mut axes = (self.dims().iter().zip(self.layout.stride()).rev())
            .filter(|&(&size, _)| size != 1)
            .peekable();
        if let Some((&size, &stride)) = axes.next() {
            let mut size = size;
            while let Some((outer_size, _)) = axes.next_if(|&(_, &outer)| outer == size * stride) {
                size *= outer_size;
            }
            run = Run {
                offset: run.offset + index % size * stride,
                stride,
                len: size - index % size,
            };
            index /= size;
        }
        for (size, stride) in axes {
            run.offset += index % size * stride;
            index /= size;
        }
        run
    }
}

struct Run {
    offset: usize,
    stride: usize,
    len: usize,
}

/// Calls `function` with `tensors` read-locked. They may share storage.
pub(crate) fn read_operands<R>(
    tensors: &[&Tensor],
    function: impl FnOnce(&[Operand]) -> R,
) -> Result<R> {
    // Locking one storage twice deadlocks with a queued writer unless the lock is recursive.
    let locks: Vec<_> =
        tensors.iter().map(|tensor| StorageRef::rwlock(&tensor.storage_and_layout().0)).collect();
    let guards: Vec<_> = locks.iter().map(|lock| lock.read_recursive()).collect();
    let mut operands = Vec::with_capacity(tensors.len());
    for (guard, tensor) in guards.iter().zip(tensors) {
        let Storage::Cpu(storage) = &**guard else {
            bail!("expected a CPU tensor, got one on {:?}", tensor.device().location())
        };
        operands.push(Operand { storage, layout: tensor.layout() });
    }
    Ok(function(&operands))
}

/// An identifier that two live tensors share exactly when they share storage.
pub(crate) fn get_storage_address(tensor: &Tensor) -> usize {
    core::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// Calls `function` with the elements of `target` write-locked, and those of `source` read-locked.
/// Both must be contiguous CPU tensors of `E` that do not share storage. Without `source`, the
/// second slice is empty.
pub(crate) fn write_in_place<E: WithDType>(
    target: &Tensor,
    source: Option<&Tensor>,
    function: impl FnMut(&mut [E], &[E]) -> Result<()>,
) -> Result<()> {
    let mut function = function;
    let operation = InPlace::<E>(RefCell::new(&mut function));
    match source {
        Some(source) => target.inplace_op2(source, &operation),
        None => target.inplace_op1(&operation),
    }
}

type InPlaceFunction<'a, E> = dyn FnMut(&mut [E], &[E]) -> Result<()> + 'a;

struct InPlace<'a, E>(RefCell<&'a mut InPlaceFunction<'a, E>>);

impl<E: WithDType> InPlace<'_, E> {
    fn run(&self, target: &mut CpuStorage, layout: &Layout, source: &[E]) -> Result<()> {
        let values: &mut [E] = match target {
            CpuStorage::F16(values) => downcast_values(values),
            CpuStorage::BF16(values) => downcast_values(values),
            CpuStorage::F32(values) => downcast_values(values),
            CpuStorage::F64(values) => downcast_values(values),
            _ => bail!("dtype {:?} has no in-place kernel", target.dtype()),
        }?;
        self.0.borrow_mut()(&mut values[get_contiguous_range(layout)?], source)
    }
}

#[expect(clippy::ptr_arg, reason = "`Any` needs a sized type")]
fn downcast_values<Stored: WithDType, E: WithDType>(values: &mut Vec<Stored>) -> Result<&mut [E]> {
    match (values as &mut dyn core::any::Any).downcast_mut::<Vec<E>>() {
        Some(values) => Ok(values),
        None => bail!("expected dtype {:?}, got {:?}", E::DTYPE, Stored::DTYPE),
    }
}

fn get_contiguous_range(layout: &Layout) -> Result<Range<usize>> {
    match layout.contiguous_offsets() {
        Some((start, end)) => Ok(start..end),
        None => bail!("an in-place update needs a contiguous tensor, got {layout:?}"),
    }
}

impl<E: WithDType> InplaceOp1 for InPlace<'_, E> {
    fn name(&self) -> &'static str {
        "in-place update"
    }

    fn cpu_fwd(&self, target: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.run(target, layout, &[])
    }
}

impl<E: WithDType> InplaceOp2 for InPlace<'_, E> {
    fn name(&self) -> &'static str {
        "in-place update"
    }

    fn cpu_fwd(
        &self,
        target: &mut CpuStorage,
        layout: &Layout,
        source: &CpuStorage,
        source_layout: &Layout,
    ) -> Result<()> {
        self.run(target, layout, &source.as_slice()?[get_contiguous_range(source_layout)?])
    }
}
