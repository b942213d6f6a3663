//! GPT-2, GPT-J and GPT-NeoX.

use serde_json::json;

use crate::builder::{Builder, LmNames, NormKind};
use crate::config::{Config, Error};
use crate::ops::{AttentionConfig, MlpConfig, MlpNames, QkvNames};
use crate::rope;
use crate::spec::{Branch, ModelSpec};

const GPT_NAMES: LmNames =
    LmNames { embedding: "transformer.wte", final_norm: Some("transformer.ln_f"), lm_head: "lm_head" };
const NEOX_NAMES: LmNames =
    LmNames { embedding: "gpt_neox.embed_in", final_norm: Some("gpt_neox.final_layer_norm"), lm_head: "embed_out" };

const GPT_KEYS: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("max_position_embeddings", "n_positions"),
    ("hidden_act", "activation_function"),
    ("layer_norm_eps", "layer_norm_epsilon"),
];

fn read(config: &Config, mlp_names: MlpNames) -> Result<(Builder, AttentionConfig, MlpConfig), Error> {
    let model = Builder::new(config, NormKind::Layer)?;
    let attention = AttentionConfig::read(config, &model)?;
    let mlp = MlpConfig { names: mlp_names, ..MlpConfig::read(config, &model)? };
    Ok((model, attention, mlp))
}

pub(super) fn gpt2(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&GPT_KEYS).with_defaults(json!({
        "max_position_embeddings": 1024, "hidden_act": "gelu_new", "tie_word_embeddings": true, "scale_attn_weights": true,
    }));
    let (mut model, mut attention, mut mlp) = read(&config, MlpNames::Plain { up: "c_fc", down: "c_proj" })?;
    attention.qkv_proj = QkvNames::Stacked("attn.c_attn");
    attention.o_proj = "attn.c_proj";
    attention.is_transposed = true;
    mlp.is_transposed = true;

    let score_scale = if config.flag("scale_attn_weights")? { attention.score_scale } else { 1.0 };
    let scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx")?;
    for layer in model.layers("transformer.h") {
        attention.score_scale = if scales_by_layer { score_scale / (layer.index + 1) as f32 } else { score_scale };
        for (norm, op) in [("ln_1", attention.build(&mut model, &layer)), ("ln_2", mlp.build(&mut model, &layer))] {
            model.push_pre_norm(layer.name(norm), [op]);
        }
    }
    Ok(model.finish_lm(&GPT_NAMES, Some("transformer.wpe")))
}

pub(super) fn gptj(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .with_aliases(&GPT_KEYS)
        .with_defaults(json!({"max_position_embeddings": 2048, "hidden_act": "gelu_new"}));
    // Its `lm_head` has a bias, which the embedding cannot hold.
    config.expect("tie_word_embeddings", json!(false))?;
    let (mut model, mut attention, mlp) = read(&config, MlpNames::Plain { up: "fc_in", down: "fc_out" })?;
    model.has_lm_head_bias = true;
    attention.qkv_proj = QkvNames::Apart(["attn.q_proj", "attn.k_proj", "attn.v_proj"]);
    attention.o_proj = "attn.out_proj";
    attention.has_qkv_bias = false;
    attention.has_o_bias = false;
    let rotated = config.size("rotary_dim", Some(64), attention.heads.dim)?;
    attention.rope = rope::plain(&config, rotated, rope::DEFAULT_THETA)?;
    attention.has_interleaved_rope = true;

    for layer in model.layers("transformer.h") {
        let pre_norm = Some(model.norm(layer.name("ln_1")));
        let ops = [attention.build(&mut model, &layer), mlp.build(&mut model, &layer)];
        model.push(ops.map(|op| Branch { pre_norm, op, post_norm: None }).into());
    }
    Ok(model.finish_lm(&GPT_NAMES, None))
}

pub(super) fn neox(config: Config) -> Result<ModelSpec, Error> {
    let aliases = &[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")];
    let config = config.without("num_key_value_heads").with_aliases(aliases).with_defaults(json!({
        "max_position_embeddings": 2048, "hidden_act": "gelu", "partial_rotary_factor": 0.25,
        "use_parallel_residual": true, "attention_bias": true,
    }));
    let (mut model, mut attention, mlp) =
        read(&config, MlpNames::Plain { up: "dense_h_to_4h", down: "dense_4h_to_h" })?;
    attention.qkv_proj = QkvNames::ByHead("attention.query_key_value");
    attention.o_proj = "attention.dense";
    attention.read_bias(&config)?;
    attention.read_rope(&config, &mut model)?;

    let is_parallel = config.flag("use_parallel_residual")?;
    for layer in model.layers("gpt_neox.layers") {
        let ops = [
            ("input_layernorm", attention.build(&mut model, &layer)),
            ("post_attention_layernorm", mlp.build(&mut model, &layer)),
        ];
        let branches =
            ops.map(|(norm, op)| Branch { pre_norm: Some(model.norm(layer.name(norm))), op, post_norm: None });
        for block in branches.chunks(if is_parallel { 2 } else { 1 }) {
            model.push(block.to_vec());
        }
    }
    Ok(model.finish_lm(&NEOX_NAMES, None))
}
