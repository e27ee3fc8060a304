//! Compares checkpointed functions with the same functions called directly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Result, Tensor, Var};
use fastrand::Rng;
use pool_candle::{checkpoint, checkpoint_many, is_recomputing, ops};

use crate::support::*;

type Block = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
/// Calls a block, either directly or in a checkpoint.
type Caller = fn(&Tensor, Block) -> Result<Tensor>;

/// Checks the output and the gradients of `model` over three 4x4 variables, in two backward passes.
fn check_model(model: impl Fn(Caller, [Tensor; 3]) -> Result<Tensor>) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let vars = [0, 1, 2].map(|_| create_var(rng, &[4, 4]).into_inner());
    let run_model = |call: Caller| {
        ops::set_dropout_seed(5);
        model(call, vars.clone())
    };
    let expected = run_model(|input, block| block(input))?;
    let actual = run_model(|input, block| checkpoint(input, block))?;
    assert_close(&actual, &expected, 0.0, "output");
    let expected = expected.sin()?.sum_all()?.backward()?;
    assert!(vars.iter().any(|var| expected.get(var).is_some()));
    for _ in 0..2 {
        let actual = actual.sin()?.sum_all()?.backward()?;
        for (index, var) in vars.iter().enumerate() {
            assert_eq!(actual.get(var).is_some(), expected.get(var).is_some(), "variable {index}");
            if let Some(expected) = expected.get(var) {
                assert_close(actual.get(var).unwrap(), expected, 1e-12, index);
            }
        }
    }
    Ok(())
}

fn create_block(weight: &Tensor) -> Block {
    let weight = weight.clone();
    Box::new(move |input| input.matmul(&weight)?.tanh()? + input)
}

#[test]
fn shared_weights_sum_their_gradients() -> Result<()> {
    check_model(|call, [input, weight, _]| {
        let hidden = call(&call(&input, create_block(&weight))?, create_block(&weight))?;
        hidden.matmul(&weight)? + call(&weight, create_block(&weight))?
    })
}

#[test]
fn frozen_and_integer_inputs_still_give_weight_gradients() -> Result<()> {
    check_model(|call, [input, weight, table]| {
        let indices = Tensor::new(&[3_u32, 0, 0, 1], CPU)?;
        let embedded = call(&indices, Box::new(move |indices| table.index_select(indices, 0)))?;
        call(&input.detach(), create_block(&weight))? + embedded
    })
}

#[test]
fn nested_checkpoints_match() -> Result<()> {
    check_model(|call, [input, first, second]| {
        let outer = move |input: &Tensor| {
            // The inner block captures an intermediate tensor of the outer one.
            let hidden = call(&call(input, create_block(&first))?, create_block(&input.cos()?))?;
            call(&hidden, create_block(&second))
        };
        call(&input.sqr()?, Box::new(outer))
    })
}

#[test]
fn captured_tensor_with_a_graph_gets_its_gradient_once() -> Result<()> {
    check_model(|call, [input, encoder, source]| {
        let memory = call(&source, create_block(&encoder))?;
        let hidden = call(&input, create_block(&memory))?;
        // `hidden` is both the input and a capture.
        call(&call(&hidden, create_block(&hidden))?, create_block(&memory))? * memory
    })
}

#[test]
fn outputs_that_are_views_or_ignore_the_input_match() -> Result<()> {
    check_model(|call, [input, weight, _]| {
        let hidden = call(&input.exp()?.t()?, Box::new(|input| Ok(input.clone())))?;
        let hidden = call(&hidden, Box::new(|input| input.t()))?;
        let first_rows = call(&hidden, Box::new(|input| input.narrow(0, 0, 1)))?;
        let last_rows = call(&hidden, Box::new(|input| input.narrow(0, 3, 1)))?;
        let weight = call(&hidden, Box::new(move |_| Ok(weight.clone())))?;
        weight.broadcast_mul(&(first_rows + last_rows)?)
    })
}

#[test]
fn dropout_replays_its_mask() -> Result<()> {
    check_model(|call, [input, weight, _]| {
        let drop_elements = || -> Block { Box::new(|input| ops::dropout(input, 0.3)) };
        let block = move |input: &Tensor| {
            ops::dropout(&call(input, drop_elements())?.matmul(&weight)?, 0.3)
        };
        call(&call(&input, Box::new(block))?, drop_elements())
    })
}

#[test]
fn several_inputs_match_in_every_dtype() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    let combine = |x: &[Tensor]| (&x[0] * &x[1])? + &x[2];
    let inputs = [0, 1].map(|_| create_random(rng, &[3, 5]));
    let fused = |x: &[Tensor]| checkpoint_many(&[&x[0], &x[1], &x[0]], combine);
    Comparison::new(&fused, &|x| (&x[0] * &x[1])? + &x[0]).check_all(rng, &inputs)
}

#[test]
fn recomputation_that_differs_is_an_error_that_says_why() -> Result<()> {
    let input = Var::ones(256, DType::F32, CPU)?;
    let output = checkpoint(&input, |input| candle_nn::ops::dropout(input, 0.5))?;
    assert_error(output.backward(), &["differs from the forward pass", "ops::dropout"]);

    let output = checkpoint(&input, |input| input * Var::ones(256, DType::F32, CPU)?.as_tensor())?;
    assert_error(output.backward(), &["must not create variables"]);

    let output = checkpoint(&input, Tensor::sqr)?;
    input.set(&input.zeros_like()?)?;
    assert_error(output.backward(), &["do not change its weights"]);
    Ok(())
}

#[test]
fn nan_output_is_not_a_mismatch() -> Result<()> {
    let input = Var::new(&[-1_f32, 4.0], CPU)?;
    let gradients = checkpoint(&input, Tensor::sqrt)?.backward()?;
    assert_close(
        gradients.get(&input).unwrap(),
        &Tensor::new(&[f32::NAN, 0.25], CPU)?,
        0.0,
        "sqrt",
    );
    Ok(())
}

#[test]
fn function_runs_once_more_per_backward_pass() -> Result<()> {
    let run_counts = Arc::new([0, 0].map(AtomicUsize::new));
    let mut hidden = Var::ones(2, DType::F32, CPU)?.into_inner();
    for _ in 0..100 {
        let run_counts = run_counts.clone();
        hidden = checkpoint(&hidden, move |input| {
            run_counts[usize::from(is_recomputing())].fetch_add(1, Ordering::Relaxed);
            input.sin()
        })?;
    }
    hidden.backward()?;
    assert_eq!(run_counts.each_ref().map(|count| count.load(Ordering::Relaxed)), [100, 100]);
    assert!(!is_recomputing() && !checkpoint(&hidden.detach(), Tensor::sin)?.track_op());
    Ok(())
}
