//! LFM2, most of whose layers have a short convolution in place of attention.

use serde_json::json;

use super::llama::{LM_NAMES, Llama};
use crate::builder::LmNames;
use crate::config::{Config, Error};
use crate::limits::MAX_SIZE;
use crate::ops::{MlpNames, QkNormNames, ShortConvConfig};
use crate::spec::ModelSpec;

pub(super) fn lfm2(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .without("hidden_act")
        .with_key_from("rms_norm_eps", "norm_eps")
        .with_key_from("intermediate_size", "block_ff_dim")
        .with_key_from("tie_word_embeddings", "tie_embedding")
        .with_defaults(json!({
            "max_position_embeddings": 128000, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "tie_word_embeddings": true, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1,
        }));
    let Llama { mut model, mut attention, mut mlp } = Llama::read(&config)?;
    attention.o_proj = "self_attn.out_proj";
    attention.qk_norm = Some(QkNormNames::PerHead(["self_attn.q_layernorm", "self_attn.k_layernorm"]));
    mlp.prefix = "feed_forward.".to_owned();
    mlp.names = MlpNames::Gated { gate: "w1", up: "w3", down: "w2" };
    mlp.intermediate_size = adjusted_size(&config, mlp.intermediate_size)?;
    let conv = ShortConvConfig::read(&config)?;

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
        model.push_pre_norm(layer.name("operator_norm"), mixer);
        let feed_forward = mlp.build(&mut model, &layer);
        model.push_pre_norm(layer.name("ffn_norm"), feed_forward);
    }
    Ok(model.finish_lm(&LmNames { final_norm: "model.embedding_norm", ..LM_NAMES }, None))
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
