//! A GPT decoder: learned positions, layer normalisation, biases and GELU.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use examples::finetune::backend::{Backend, SharedLayer};
use examples::finetune::model::{Attention, Config, LanguageModel};

pub fn build_gpt(config: &Config, backend: Backend, weights: &VarBuilder) -> Result<LanguageModel> {
    let Config { vocab_size, hidden_size, intermediate_size, .. } = *config;
    let build_linear = |name: &str, input_size, output_size| -> Result<_> {
        Ok(backend.wrap_linear(candle_nn::linear(input_size, output_size, weights.pp(name))?))
    };
    let build_norm = |name: &str| -> Result<SharedLayer> {
        let norm = candle_nn::layer_norm(hidden_size, config.rms_norm_eps, weights.pp(name))?;
        if backend != Backend::Candle {
            return Ok(Arc::new(pool_candle::LayerNorm::from(norm)));
        }
        // candle's own `forward` has no backward pass.
        Ok(Arc::new(move |input: &Tensor| {
            let bias = norm.bias().expect("the layer is affine");
            candle_nn::ops::layer_norm_slow(input, norm.weight(), bias, norm.eps() as f32)
        }))
    };
    let gelu = if backend == Backend::Candle { Tensor::gelu } else { pool_candle::ops::gelu };

    let embedding =
        candle_nn::embedding(vocab_size, hidden_size, weights.pp("model.embed_tokens"))?;
    let positions =
        weights.get((config.max_position_embeddings, hidden_size), "model.positions")?;
    let mut layers: Vec<SharedLayer> =
        vec![Arc::new(move |tokens: &Tensor| embedding.forward(tokens)?.broadcast_add(&positions))];
    for index in 0..config.num_hidden_layers {
        let get_name = |suffix| format!("model.layers.{index}.{suffix}");
        let project = |suffix| build_linear(&get_name(suffix), hidden_size, hidden_size);
        let attention = Attention {
            backend,
            query: project("self_attn.q_proj")?,
            key: project("self_attn.k_proj")?,
            value: project("self_attn.v_proj")?,
            output: project("self_attn.o_proj")?,
            head_dim: hidden_size / config.num_attention_heads,
            rope_tables: None,
        };
        layers.push(backend.wrap_residual(build_norm(&get_name("input_layernorm"))?, attention));

        let up = build_linear(&get_name("mlp.up_proj"), hidden_size, intermediate_size)?;
        let down = build_linear(&get_name("mlp.down_proj"), intermediate_size, hidden_size)?;
        let mlp = move |input: &Tensor| down.forward(&gelu(&up.forward(input)?)?);
        layers.push(backend.wrap_residual(build_norm(&get_name("post_attention_layernorm"))?, mlp));
    }
    layers.push(build_norm("model.norm")?);
    let head = candle_nn::linear_no_bias(hidden_size, vocab_size, weights.pp("lm_head"))?;
    Ok(LanguageModel { backend, layers, head })
}
