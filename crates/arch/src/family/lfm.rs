//! LFM2 and LFM3, many of whose layers have a short convolution in place of attention.

use serde_json::json;
use tailrace_backend::ExpertScoring;

use super::llama::{EXPERTS_ALIAS, LM_NAMES, Llama, QK_NORM_NAMES, feed_forward};
use crate::builder::LmNames;
use crate::config::{Config, Error};
use crate::limits::MAX_SIZE;
use crate::ops::{GateNames, MlpNames, MoeConfig, QkNormNames, ShortConvConfig};
use crate::spec::ModelSpec;

const NAMES: LmNames = LmNames { final_norm: Some("model.embedding_norm"), ..LM_NAMES };

fn with_lfm_defaults(config: Config) -> Config {
    config
        .without("hidden_act")
        .with_key_from("rms_norm_eps", "norm_eps")
        .with_key_from("tie_word_embeddings", "tie_embedding")
        .with_defaults(json!({
            "max_position_embeddings": 128000, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "tie_word_embeddings": true, "conv_L_cache": 3,
        }))
}

fn read(config: &Config) -> Result<Llama, Error> {
    let mut llama = Llama::read(config)?;
    llama.mlp.prefix = "feed_forward.".to_owned();
    llama.mlp.names = MlpNames::Gated { gate: "w1", up: "w3", down: "w2" };
    Ok(llama)
}

fn stack_lfm2<'a>(
    config: &Config,
    Llama { mut model, mut attention, mlp }: Llama,
    experts_of: impl Fn(usize) -> Option<&'a MoeConfig>,
) -> Result<ModelSpec, Error> {
    attention.o_proj = "self_attn.out_proj";
    attention.qk_norm = Some(QkNormNames::PerHead(["self_attn.q_layernorm", "self_attn.k_layernorm"]));
    let conv = ShortConvConfig::read(config, &model)?;

    let listed = config.layer_types(model.num_layers, &[("full_attention", true), ("conv", false)])?;
    let indexes: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    let attends = |index| match &listed {
        Some(listed) => listed[index],
        None => indexes.as_ref().is_none_or(|indexes| indexes.contains(&index)),
    };
    for layer in model.layers("model.layers") {
        let mixer = match attends(layer.index) {
            true => attention.build(&mut model, &layer),
            false => conv.build(&mut model, &layer),
        };
        model.push_pre_norm(layer.name("operator_norm"), [mixer]);
        let feed_forward = feed_forward(&mut model, &layer, &mlp, experts_of(layer.index));
        model.push_pre_norm(layer.name("ffn_norm"), feed_forward);
    }
    Ok(model.finish_lm(&NAMES, None))
}

pub(super) fn lfm2(config: Config) -> Result<ModelSpec, Error> {
    let config = with_lfm_defaults(config)
        .with_key_from("intermediate_size", "block_ff_dim")
        .with_defaults(json!({"block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1}));
    let mut llama = read(&config)?;
    llama.mlp.intermediate_size = adjusted_size(&config, llama.mlp.intermediate_size)?;
    stack_lfm2(&config, llama, |_| None)
}

pub(super) fn lfm2_moe(config: Config) -> Result<ModelSpec, Error> {
    let config = with_lfm_defaults(config).with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "use_expert_bias": true,
        "norm_topk_prob": true,
    }));
    let llama = read(&config)?;
    let mut moe = MoeConfig::read_sigmoid(&config, &llama.model, &llama.mlp)?;
    moe.prefix = "feed_forward.";
    moe.choice_bias = config.flag("use_expert_bias")?.then_some("expert_bias");
    moe.mixture.scoring = ExpertScoring::Sigmoid { groups: 1, active_groups: 1, epsilon: 1e-6 };
    let num_dense: usize = config.optional("num_dense_layers")?.unwrap_or(2);
    stack_lfm2(&config, llama, |index| (index >= num_dense).then_some(&moe))
}

#[derive(Clone, Copy)]
enum Mixer {
    Full,
    Sliding,
    Conv,
}

/// Published LFM3 configs call their `proportional` RoPE `default`, and give its `partial_rotary_factor`. Without that
/// factor, the two are the same.
fn with_proportional_rope(config: Config) -> Config {
    let mut types = config.value("rope_parameters").cloned().unwrap_or_default();
    if let Some(kind) = types.pointer_mut("/full_attention/rope_type").filter(|kind| **kind == "default") {
        *kind = json!("proportional");
    }
    config.with("rope_parameters", types)
}

pub(super) fn lfm3(config: Config) -> Result<ModelSpec, Error> {
    let config = with_lfm_defaults(config.with_defaults(json!({
        "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 256, "conv_L_cache": 7,
        "use_sandwich_norm": true, "use_attention_gate": true,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    })));
    let config = with_proportional_rope(config);
    let Llama { mut model, mut attention, mlp } = read(&config)?;
    attention.read_bias(&config)?;
    attention.qk_norm = Some(QkNormNames::PerHead(QK_NORM_NAMES));
    attention.output_gate = config.flag("use_attention_gate")?.then_some(GateNames::PerHead("self_attn.gate_proj"));
    let conv = ShortConvConfig::read(&config, &model)?;
    let types = [("full_attention", Mixer::Full), ("sliding_attention", Mixer::Sliding), ("conv", Mixer::Conv)];
    let listed = config.layer_types(model.num_layers, &types)?;
    let by_default = |index: usize| match index % 4 {
        2 => Mixer::Full,
        0 if index > 0 => Mixer::Sliding,
        _ => Mixer::Conv,
    };

    let has_post_norms = config.flag("use_sandwich_norm")?;
    for layer in model.layers("model.layers") {
        let mixer = match listed.as_ref().map_or_else(|| by_default(layer.index), |listed| listed[layer.index]) {
            Mixer::Conv => conv.build(&mut model, &layer),
            Mixer::Full => attention.clone().of_layer_type(&config, &model, false)?.build(&mut model, &layer),
            Mixer::Sliding => attention.clone().of_layer_type(&config, &model, true)?.build(&mut model, &layer),
        };
        for (pre_norm, op, post_norm) in [
            ("operator_norm", mixer, "post_operator_norm"),
            ("ffn_norm", mlp.build(&mut model, &layer), "post_ffn_norm"),
        ] {
            if has_post_norms {
                let branch = model.sandwich(&layer, pre_norm, op, post_norm);
                model.push(vec![branch]);
            } else {
                model.push_pre_norm(layer.name(pre_norm), [op]);
            }
        }
    }
    Ok(model.finish_lm(&NAMES, None))
}

/// The config may state the size of an MLP without a gate. A gated one then gets two thirds of that, rounded up.
fn adjusted_size(config: &Config, stated: usize) -> Result<usize, Error> {
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let mut size = 2 * stated / 3;
    if let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? {
        let multiple = config.size("block_multiple_of", Some(256), MAX_SIZE)?;
        size = ((multiplier * size as f64) as usize).min(MAX_SIZE + 1).next_multiple_of(multiple);
    }
    match (1..=MAX_SIZE).contains(&size) {
        true => Ok(size),
        false => Err(config.error(format!("the adjusted `block_ff_dim` must be from 1 to {MAX_SIZE}; got {size}"))),
    }
}
