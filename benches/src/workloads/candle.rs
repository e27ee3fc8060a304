//! candle's own models and layers, unmodified, on seeded random weights.

use std::sync::Mutex;

use anyhow::Result;
use candle_core::{DType, Device, Module, Shape, Tensor, Var};
use candle_nn::rnn::{LSTM, LSTMConfig};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{AdamW, Init, Optimizer, RNN, VarBuilder};
use candle_transformers::models::{bert, efficientnet, llama, resnet, vit};
use examples::models::{LEARNING_RATE, sample_initial_weights, sample_uniform};
use fastrand::Rng;

use super::{Job, run_on_threads};

const CPU: &Device = &Device::Cpu;

/// Generates each weight that a model requests.
struct RandomWeights<'a> {
    /// Collects the weights as variables, for a model that is to be trained.
    trainable: Option<&'a Mutex<Vec<Var>>>,
}

impl SimpleBackend for RandomWeights<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        _: DType,
        _: &Device,
    ) -> candle_core::Result<Tensor> {
        let len = shape.elem_count();
        let values = match init {
            Init::Const(value) if shape.rank() == 1 => vec![value as f32; len],
            _ => {
                let seed =
                    name.bytes().fold(0_u64, |seed, byte| seed.rotate_left(7) ^ u64::from(byte));
                sample_initial_weights(
                    &mut Rng::with_seed(seed),
                    len,
                    shape.dims()[1..].iter().product::<usize>().max(64),
                )
            }
        };
        let Some(trainable) = self.trainable else { return Tensor::from_vec(values, shape, CPU) };
        let var = Var::from_vec(values, shape, CPU)?;
        trainable.lock().expect("no panic while loading").push(var.clone());
        Ok(var.into_inner())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("the shape of {name} is unknown")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

fn create_var_builder(trainable: Option<&Mutex<Vec<Var>>>) -> VarBuilder<'_> {
    VarBuilder::from_backend(Box::new(RandomWeights { trainable }), DType::F32, Device::Cpu)
}

fn sample_tensor(shape: &[usize], rng: &mut Rng) -> Result<Tensor> {
    Ok(Tensor::from_vec(sample_uniform(rng, shape.iter().product(), 1.0), shape, CPU)?)
}

fn sample_token_ids(batch: usize, len: usize) -> Result<Tensor> {
    let mut rng = Rng::with_seed(0);
    Ok(Tensor::from_iter((0..batch * len).map(|_| rng.u32(..30_000)), CPU)?
        .reshape((batch, len))?)
}

fn get_first_element(output: &Tensor) -> Result<f32> {
    Ok(output.flatten_all()?.get(0)?.to_scalar()?)
}

fn load_minilm() -> Result<bert::BertModel> {
    let config = bert::Config {
        hidden_size: 384,
        num_hidden_layers: 6,
        num_attention_heads: 12,
        intermediate_size: 1536,
        ..bert::Config::default()
    };
    Ok(bert::BertModel::load(create_var_builder(None), &config)?)
}

fn embed_batch(model: &bert::BertModel, (batch, len): (usize, usize)) -> Result<f32> {
    let ids = sample_token_ids(batch, len)?;
    get_first_element(&model.forward(&ids, &ids.zeros_like()?, None)?)
}

pub(super) fn prepare_minilm() -> Result<Job> {
    const SHAPES: [(usize, usize); 4] = [(8, 64), (16, 128), (3, 200), (32, 40)];
    let model = load_minilm()?;
    Job::new(SHAPES.len(), move |index| embed_batch(&model, SHAPES[index]))
}

/// Four threads serve small requests from one model.
pub(super) fn prepare_minilm_threads() -> Result<Job> {
    let model = load_minilm()?;
    Job::new(1, move |_| {
        run_on_threads(4, |thread| {
            let mut rng = Rng::with_seed(thread);
            (0..3).map(|_| embed_batch(&model, (rng.usize(1..4), rng.usize(8..70)))).sum()
        })
    })
}

pub(super) fn prepare_resnet18() -> Result<Job> {
    let model = resnet::resnet18(1000, create_var_builder(None))?;
    let images = sample_tensor(&[4, 3, 224, 224], &mut Rng::with_seed(0))?;
    Job::new(1, move |_| get_first_element(&model.forward(&images)?))
}

/// Decodes tokens one at a time after a prompt. The key-value cache grows by `cat` at each.
pub(super) fn prepare_smollm2_decode() -> Result<Job> {
    const PROMPT_LEN: usize = 32;
    let config = llama::Config {
        hidden_size: 576,
        intermediate_size: 1536,
        vocab_size: 49_152,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        rope_theta: 100_000.0,
        max_position_embeddings: 8192,
        tie_word_embeddings: true,
        ..llama::Config::config_7b_v2(false)
    };
    let model = llama::Llama::load(create_var_builder(None), &config)?;
    let mut after_prompt = llama::Cache::new(true, DType::F32, &config, CPU)?;
    model.forward(&sample_token_ids(1, PROMPT_LEN)?, 0, &mut after_prompt)?;
    let (mut cache, token) = (after_prompt.clone(), sample_token_ids(1, 1)?);
    Job::new(12, move |index| {
        if index == 0 {
            cache = after_prompt.clone();
        }
        get_first_element(&model.forward(&token, PROMPT_LEN + index, &mut cache)?)
    })
}

/// Thousands of tensors of 6 to 24 KiB stay alive until the backward pass.
pub(super) fn prepare_lstm_training() -> Result<Job> {
    let vars = Mutex::default();
    let lstm = LSTM::new(48, 96, LSTMConfig::default(), create_var_builder(Some(&vars)))?;
    let mut rng = Rng::with_seed(0);
    let sequences = sample_tensor(&[16, 100, 48], &mut rng)?;
    prepare_regression(vars, rng, 1, move |_| lstm.states_to_tensor(&lstm.seq(&sequences)?))
}

pub(super) fn prepare_vision_transformer() -> Result<Job> {
    let config = vit::Config {
        hidden_size: 192,
        num_hidden_layers: 4,
        num_attention_heads: 3,
        intermediate_size: 768,
        image_size: 272,
        ..vit::Config::vit_base_patch16_224()
    };
    let model = vit::Model::new(&config, 37, create_var_builder(None))?;
    let images = sample_tensor(&[5, 3, 272, 272], &mut Rng::with_seed(0))?;
    Job::new(1, move |_| get_first_element(&model.forward(&images)?))
}

pub(super) fn prepare_efficientnet() -> Result<Job> {
    let model = efficientnet::EfficientNet::new(
        create_var_builder(None),
        efficientnet::MBConvConfig::b0(),
        37,
    )?;
    let image = sample_tensor(&[1, 3, 161, 203], &mut Rng::with_seed(0))?;
    Job::new(1, move |_| get_first_element(&model.forward(&image)?))
}

/// A bag of embeddings. The table's gradient is dense, however few rows a batch uses.
pub(super) fn prepare_embedding_training() -> Result<Job> {
    let vars = Mutex::default();
    let table = candle_nn::embedding(50_021, 72, create_var_builder(Some(&vars)))?;
    let ids = sample_token_ids(211, 19)?;
    prepare_regression(vars, Rng::with_seed(0), 1, move |_| table.forward(&ids)?.mean(1))
}

/// Two layers of self-attention with 4 heads, on a different sequence length at each step.
pub(super) fn prepare_attention_training() -> Result<Job> {
    const LENGTHS: [usize; 6] = [173, 61, 307, 119, 251, 89];
    const WIDTH: usize = 128;
    let (vars, mut rng) = (Mutex::default(), Rng::with_seed(0));
    let create_layer =
        |name| candle_nn::linear(WIDTH, 3 * WIDTH, create_var_builder(Some(&vars)).pp(name));
    let layers = [create_layer("first")?, create_layer("second")?];
    let tokens = sample_tensor(&[6, 307, WIDTH], &mut rng)?;
    prepare_regression(vars, rng, LENGTHS.len(), move |index| {
        layers.iter().try_fold(tokens.narrow(1, 0, LENGTHS[index])?.contiguous()?, |x, layer| {
            let heads = layer.forward(&x)?.reshape((6, LENGTHS[index], 3, 4, ()))?;
            let select = |part| heads.get_on_dim(2, part)?.transpose(1, 2)?.contiguous();
            let scores = (select(0)?.matmul(&select(1)?.t()?)? / 32_f64.sqrt())?;
            let values = candle_nn::ops::softmax(&scores, 3)?.matmul(&select(2)?)?;
            values.transpose(1, 2)?.flatten_from(2)? + x
        })
    })
}

/// Steps of AdamW on the mean squared error against random targets.
fn prepare_regression(
    vars: Mutex<Vec<Var>>,
    mut rng: Rng,
    steps_per_pass: usize,
    forward: impl Fn(usize) -> candle_core::Result<Tensor> + 'static,
) -> Result<Job> {
    let mut optimizer =
        AdamW::new_lr(vars.into_inner().expect("no panic while loading"), LEARNING_RATE)?;
    Job::new(steps_per_pass, move |index| {
        let outputs = forward(index)?;
        let loss = candle_nn::loss::mse(&outputs, &sample_tensor(outputs.dims(), &mut rng)?)?;
        optimizer.backward_step(&loss)?;
        Ok(loss.to_scalar()?)
    })
}
