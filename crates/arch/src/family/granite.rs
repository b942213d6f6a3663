//! Granite 3, and Granite 4, most of whose layers are Mamba-2.

use serde_json::json;

use super::llama::{Llama, stack};
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_SIZE};
use crate::ops::{FusedNames, MambaConfig, MlpNames, MoeConfig};
use crate::rope::Rope;
use crate::spec::ModelSpec;

const LAYER_TYPES: [(&str, bool); 4] =
    [("full_attention", true), ("attention", true), ("linear_attention", false), ("mamba", false)];

/// Llama, with Granite's four multipliers.
fn read(config: &Config) -> Result<Llama, Error> {
    let mut llama = Llama::read_with_biases(&config.clone().with_defaults(json!({"max_position_embeddings": 2048})))?;
    llama.attention.score_scale = config.positive("attention_multiplier")?.unwrap_or(1.0);
    llama.model.embedding_scale = config.positive("embedding_multiplier")?.unwrap_or(1.0);
    llama.model.residual_scale = config.positive("residual_multiplier")?.unwrap_or(1.0);
    llama.model.logit_scale = config.positive("logits_scaling")?.unwrap_or(1.0).recip();
    Ok(llama)
}

pub(super) fn granite(config: Config) -> Result<ModelSpec, Error> {
    Ok(read(&config)?.stack())
}

pub(super) fn granitemoehybrid(config: Config) -> Result<ModelSpec, Error> {
    let config = config.without("mlp_bias").with_aliases(&[("layer_types", "layers_block_type")]).with_defaults(json!({
        "num_local_experts": 8, "num_experts_per_tok": 2, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_conv_bias": true,
    }));
    let Llama { model, mut attention, mlp } = read(&config)?;
    if config.optional::<String>("position_embedding_type")?.is_none_or(|kind| !kind.eq_ignore_ascii_case("rope")) {
        attention.rope = Rope::default();
    }
    let attends = config.layer_types(model.num_layers, &LAYER_TYPES)?.unwrap_or_else(|| vec![false; model.num_layers]);
    let mamba = read_mamba(&config, &model)?;

    let mut shared = mlp.resized("shared_mlp.", config.size("shared_intermediate_size", Some(1024), MAX_SIZE)?);
    shared.names = MlpNames::Stacked { gate_up: "input_linear", down: "output_linear" };
    let mut moe = None;
    if config.optional_size("num_local_experts", MAX_COUNT)?.is_some() {
        let routed = MoeConfig::read(&config, &model, &mlp)?;
        moe = Some(MoeConfig {
            prefix: "block_sparse_moe.",
            router: "router.layer",
            fused: FusedNames { gate_up: "input_linear.weight", down: "output_linear.weight", ..routed.fused },
            shared: Some(shared.clone()),
            ..routed
        });
    }
    let mixer = |model: &mut Builder, layer: &Layer| match attends[layer.index] {
        true => attention.build(model, layer),
        false => mamba.build(model, layer),
    };
    Ok(stack(model, mixer, &shared, |_| moe.as_ref()))
}

/// A head's size follows from `mamba_expand`, and `mamba_d_head` may be `auto`.
fn read_mamba(config: &Config, model: &Builder) -> Result<MambaConfig, Error> {
    config.expect("hidden_act", json!("silu"))?;
    let inner_size = config.size("mamba_expand", Some(2), MAX_COUNT)? * model.hidden_size;
    let head_dim = inner_size / config.size("mamba_n_heads", None, MAX_COUNT)?;
    MambaConfig::read(&config.clone().with("mamba_d_head", head_dim), "mamba")
}
