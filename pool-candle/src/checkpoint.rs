//! Activation checkpointing under candle's own `backward`.
//!
//! A custom operation has at most three inputs, but a checkpoint needs an edge to every variable of
//! its function. So each such *target* is the input of one scalar [`Link`] node, the links form a
//! chain, and the chain is the only input of the [`Recompute`] node that holds the output.
//! `Recompute::bwd` computes all gradients and stores them, and each `Link::bwd` returns one.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId, Var, bail,
};

use crate::kernel::{Real, has_cpu_kernel, read_operands};
use crate::random;

/// Returns `forward(input)`, but retains none of its intermediate tensors: `backward` runs
/// `forward` again to compute the gradients.
///
/// Gradients reach `input` and every variable that `forward` uses. It works on every device and
/// with every optimizer, and checkpoints may nest.
///
/// `forward` must give the same bits each time, or `backward` returns an error. Use
/// [`ops::dropout`](crate::ops::dropout), which replays its mask, instead of candle's. Guard side
/// effects with [`is_recomputing`].
///
/// If `forward` captures a tensor that has its own graph, such as an encoder's output, the gradients
/// are correct, but each checkpoint differentiates that graph again. [`checkpoint_many`] avoids that.
///
/// ```
/// use candle_core::{Device, Var};
///
/// let weight = Var::new(&[[1_f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// let input = Var::new(&[[1_f32, 1.0]], &Device::Cpu)?;
/// let captured = weight.clone();
/// let output = pool_candle::checkpoint(&input, move |input| input.matmul(&captured)?.sqr())?;
/// let gradients = output.sum_all()?.backward()?;
/// assert_eq!(gradients.get(&weight).unwrap().to_vec2::<f32>()?, [[8.0, 12.0], [8.0, 12.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn checkpoint(
    input: &Tensor,
    forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    checkpoint_many(&[input], move |inputs| forward(&inputs[0]))
}

/// [`checkpoint()`] for a function of several tensors.
pub fn checkpoint_many(
    inputs: &[&Tensor],
    forward: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let function = Function {
        forward: Box::new(forward),
        inputs: inputs.iter().map(|&input| input.clone()).collect(),
        random_state: random::get_state(),
    };
    let Pass { output, targets, .. } = function.run()?;
    // Frees the intermediate tensors before the output is copied.
    let output = { output }.detach();
    if targets.is_empty() {
        return Ok(output);
    }
    let pending = Arc::<PendingGradients>::default();
    let mut chain = Tensor::zeros((), DType::F32, output.device())?;
    for (index, target) in targets.iter().enumerate() {
        // Depth-first order then puts a chain's links next to each other in `backward`.
        let link = Link { pending: pending.clone(), index };
        chain = target.apply_op2(&chain.to_device(target.device())?, link)?;
    }
    let is_plain = output.is_contiguous() && output.layout().start_offset() == 0;
    let (device, target_ids) = (output.device().clone(), targets.iter().map(Tensor::id).collect());
    let output = Mutex::new(Some(if is_plain { output } else { output.force_contiguous()? }));
    chain.to_device(&device)?.apply_op1(Recompute { function, target_ids, pending, output })
}

thread_local! {
    static IS_RECOMPUTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside the second run of a [`checkpoint()`]'s function. Skip side effects
/// then, such as the update of a batch normalisation's running statistics.
pub fn is_recomputing() -> bool {
    IS_RECOMPUTING.get()
}

/// Rewinds the dropout generator and sets `IS_RECOMPUTING`, and restores both on drop.
struct ReplayGuard {
    random_state: u64,
    was_recomputing: bool,
}

impl ReplayGuard {
    fn new(random_state: u64) -> Self {
        let was_recomputing = IS_RECOMPUTING.replace(true);
        let guard = Self { random_state: random::get_state(), was_recomputing };
        random::set_dropout_seed(random_state);
        guard
    }
}

impl Drop for ReplayGuard {
    fn drop(&mut self) {
        random::set_dropout_seed(self.random_state);
        IS_RECOMPUTING.set(self.was_recomputing);
    }
}

type Forward = dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync;

/// All that repeats a forward pass.
struct Function {
    forward: Box<Forward>,
    inputs: Vec<Tensor>,
    random_state: u64,
}

/// One run of a [`Function`].
struct Pass {
    output: Tensor,
    /// The variables and inputs that `output` depends on.
    targets: Vec<Tensor>,
    /// For each target, the variable that stands for it in the graph of `output`.
    leaf_ids: Vec<TensorId>,
}

impl Function {
    fn run(&self) -> Result<Pass> {
        // A variable in place of each tracked input ends the graph there.
        let create_leaf = |input: &Tensor| match input.track_op() && input.dtype().is_float() {
            true if input.is_variable() => Ok(input.clone()),
            true => Var::from_tensor(input).map(Var::into_inner),
            false => Ok(input.detach()),
        };
        let leaves = self.inputs.iter().map(create_leaf).collect::<Result<Vec<_>>>()?;
        let output = (self.forward)(&leaves)?;
        let mut pairs = Vec::new();
        for leaf in output.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
            let index = leaves.iter().position(|input| input.id() == leaf.id());
            pairs.push((index.map_or(leaf, |index| &self.inputs[index]).clone(), leaf.id()));
        }
        // With the inputs last in the chain, its length does not add to candle's recursion depth.
        pairs.sort_by_key(|(target, _)| !target.is_variable());
        let (targets, leaf_ids) = pairs.into_iter().unzip();
        Ok(Pass { output, targets, leaf_ids })
    }
}

/// Gradients on their way to links, by link index. Threads may differentiate one graph at once.
#[derive(Default)]
struct PendingGradients(Mutex<HashMap<(ThreadId, usize), Tensor>>);

impl PendingGradients {
    fn lock(&self) -> MutexGuard<'_, HashMap<(ThreadId, usize), Tensor>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, index: usize, gradient: Tensor) {
        self.lock().insert((thread::current().id(), index), gradient);
    }

    fn remove(&self, index: usize) -> Option<Tensor> {
        self.lock().remove(&(thread::current().id(), index))
    }
}

/// A scalar node over a target and the previous link. It gives the target its pending gradient.
struct Link {
    pending: Arc<PendingGradients>,
    index: usize,
}

macro_rules! define_link_forward {
    ($($function:ident: $storage:ty),*) => {$(
        fn $function(
            &self,
            _: &$storage,
            _: &Layout,
            previous: &$storage,
            layout: &Layout,
        ) -> Result<($storage, Shape)> {
            Ok((previous.try_clone(layout)?, layout.shape().clone()))
        }
    )*};
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "checkpoint"
    }

    define_link_forward!(cpu_fwd: CpuStorage, cuda_fwd: CudaStorage, metal_fwd: MetalStorage);

    fn bwd(
        &self,
        target: &Tensor,
        previous: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let target_gradient = match self.pending.remove(self.index) {
            // `backward` panics if a node that is not a variable gets no gradient.
            None if !target.is_variable() => Some(target.zeros_like()?),
            gradient => gradient,
        };
        Ok((target_gradient, previous.track_op().then(|| gradient.clone())))
    }
}

/// The node that holds a checkpoint's output. Its input is the last link.
struct Recompute {
    function: Function,
    /// The target of each link.
    target_ids: Vec<TensorId>,
    pending: Arc<PendingGradients>,
    /// Contiguous from offset 0. The node's forward pass takes it.
    output: Mutex<Option<Tensor>>,
}

macro_rules! define_recompute_forward {
    ($($function:ident: $variant:ident($storage:ty)),*) => {$(
        fn $function(&self, _: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            let output = self.output.lock().unwrap_or_else(PoisonError::into_inner).take();
            let output = output.expect("a node's forward pass runs once");
            let (storage, layout) = output.storage_and_layout();
            let Storage::$variant(storage) = &*storage else {
                unreachable!("the last link is on the output's device")
            };
            Ok((storage.try_clone(layout)?, layout.shape().clone()))
        }
    )*};
}

impl CustomOp1 for Recompute {
    fn name(&self) -> &'static str {
        "checkpoint"
    }

    define_recompute_forward!(
        cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage)
    );

    fn bwd(&self, chain: &Tensor, expected: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let guard = ReplayGuard::new(self.function.random_state);
        let Pass { output, targets, leaf_ids } = self.function.run()?;
        drop(guard);
        let expected_ids = HashSet::<_>::from_iter(self.target_ids.iter().copied());
        if !targets.iter().map(Tensor::id).eq(self.target_ids.iter().copied()) {
            let new_count = targets.iter().filter(|x| !expected_ids.contains(&x.id())).count();
            bail!(
                "checkpoint: the recomputed graph differs from the forward pass: it has {} tracked \
                 inputs and variables ({new_count} new), expected {}. The function must not create \
                 variables, or branch on state that has changed",
                targets.len(),
                self.target_ids.len()
            );
        }
        if !are_identical(&output.detach(), &expected.detach())? {
            bail!(
                "checkpoint: the recomputed output of shape {:?} differs from the forward pass, so \
                 its gradients would be wrong. The function must be deterministic: use \
                 pool_candle::ops::dropout instead of candle's dropout or random tensors, and do \
                 not change its weights or state before backward",
                output.shape()
            );
        }

        // A link from the output starts the inner backward pass with `gradient`.
        let seed = Link { pending: Arc::default(), index: 0 };
        seed.pending.insert(0, gradient.clone());
        let gradients = output.apply_op2(&chain.zeros_like()?, seed)?.backward()?;
        for (index, &id) in leaf_ids.iter().enumerate() {
            if let Some(gradient) = gradients.get_id(id) {
                self.pending.insert(index, gradient.detach());
            }
        }
        Ok(Some(chain.zeros_like()?))
    }
}

/// Whether the tensors have equal elements, where NaN equals NaN.
fn are_identical(left: &Tensor, right: &Tensor) -> Result<bool> {
    fn compare_as<T: Real>(tensors: [&Tensor; 2]) -> Result<bool> {
        read_operands(&tensors, |operands| {
            let (len, mut scratches) = (operands[0].get_element_count(), (Vec::new(), Vec::new()));
            let left: &[T] = operands[0].read(0..len, &mut scratches.0);
            let right: &[T] = operands[1].read(0..len, &mut scratches.1);
            bytemuck::cast_slice::<T, u8>(left) == bytemuck::cast_slice::<T, u8>(right)
        })
    }
    if (left.shape(), left.dtype()) != (right.shape(), right.dtype()) {
        return Ok(false);
    }
    match left.dtype() {
        _ if left.elem_count() == 0 => Ok(true),
        DType::F64 if has_cpu_kernel(left) => compare_as::<f64>([left, right]),
        _ if has_cpu_kernel(left) => compare_as::<f32>([left, right]),
        _ => {
            let is_number = left.eq(left)?.maximum(&right.eq(right)?)?;
            Ok((left.ne(right)? * is_number)?.max_all()?.to_scalar::<u8>()? == 0)
        }
    }
}
