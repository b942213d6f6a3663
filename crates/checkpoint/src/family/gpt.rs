//! GPT-2, GPT-J and GPT-NeoX.

use serde_json::json;

use super::llama::LLAMA;
use super::{rope, shape};
use crate::{Biases, Config, Error, MlpNames, ModelSpec, NormKind, Qkv, Residual, TensorNames};

const GPT2: TensorNames = TensorNames {
    embedding: "transformer.wte",
    positions: Some("transformer.wpe"),
    outer_norm: "transformer.ln_f",
    layers: "transformer.h",
    attention_norm: "ln_1",
    qkv: Qkv::Stacked("attn.c_attn"),
    attention_out: "attn.c_proj",
    mlp_norm: "ln_2",
    mlp: MlpNames::Plain { up: "mlp.c_fc", down: "mlp.c_proj" },
    is_transposed: true,
    ..LLAMA
};

const GPTJ: TensorNames = TensorNames {
    positions: None,
    qkv: Qkv::Apart(["attn.q_proj", "attn.k_proj", "attn.v_proj"]),
    attention_out: "attn.out_proj",
    mlp_norm: "ln_1",
    mlp: MlpNames::Plain { up: "mlp.fc_in", down: "mlp.fc_out" },
    is_transposed: false,
    pairs_neighbours: true,
    ..GPT2
};

const NEOX: TensorNames = TensorNames {
    embedding: "gpt_neox.embed_in",
    outer_norm: "gpt_neox.final_layer_norm",
    output: "embed_out",
    layers: "gpt_neox.layers",
    qkv: Qkv::ByHead("attention.query_key_value"),
    attention_out: "attention.dense",
    mlp: MlpNames::Plain { up: "mlp.dense_h_to_4h", down: "mlp.dense_4h_to_h" },
    ..LLAMA
};

const GPT_KEYS: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("max_position_embeddings", "n_positions"),
    ("hidden_act", "activation_function"),
    ("layer_norm_eps", "layer_norm_epsilon"),
];

pub(super) fn gpt2(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&GPT_KEYS).with_defaults(json!({
        "max_position_embeddings": 1024, "hidden_act": "gelu_new", "tie_word_embeddings": true, "scale_attn_weights": true,
    }));
    let mut spec = shape::read(&config, NormKind::Layer, &GPT2)?;
    let (by_head, by_layer) = (config.flag("scale_attn_weights")?, config.flag("scale_attn_by_inverse_layer_idx")?);
    for (layer, number) in spec.layers.iter_mut().zip(1u16..) {
        layer.score_scale =
            if by_head { layer.score_scale } else { 1.0 } / if by_layer { f32::from(number) } else { 1.0 };
    }
    Ok(spec)
}

pub(super) fn gptj(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .with_aliases(&GPT_KEYS)
        .with_defaults(json!({"max_position_embeddings": 2048, "hidden_act": "gelu_new"}));
    // Its output layer has a bias, which the embedding cannot hold.
    config.expect("tie_word_embeddings", json!(false))?;
    let mut spec = shape::read(&config, NormKind::Layer, &GPTJ)?;
    spec.residual = Residual::Parallel;
    spec.biases = Biases { qkv: false, attention_out: false, mlp: true, output: true };
    spec.rope = rope::plain(&config, config.size("rotary_dim", Some(64), spec.head_dim)?, rope::DEFAULT_THETA)?;
    Ok(spec)
}

pub(super) fn neox(config: Config) -> Result<ModelSpec, Error> {
    let aliases = &[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")];
    let config = config.with_aliases(aliases).with_defaults(json!({
        "max_position_embeddings": 2048, "hidden_act": "gelu", "partial_rotary_factor": 0.25,
        "use_parallel_residual": true, "attention_bias": true,
    }));
    let mut spec = shape::read(&config.clone().without("num_key_value_heads"), NormKind::Layer, &NEOX)?;
    spec.read_attention_bias(&config)?;
    spec.residual = if config.flag("use_parallel_residual")? { Residual::Parallel } else { Residual::Sequential };
    (spec.rope, spec.context) = rope::read(&config, rope::section(&config)?, &spec)?;
    Ok(spec)
}
