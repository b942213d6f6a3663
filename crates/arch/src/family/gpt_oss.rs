//! gpt-oss: attention with sinks, and experts with biases and a clamped gate.

use serde_json::json;
use tailrace_backend::Activation;

use super::llama::{EXPERTS_ALIAS, Llama};
use crate::config::{Config, Error};
use crate::ops::MoeConfig;
use crate::spec::ModelSpec;

pub(super) fn gpt_oss(config: Config) -> Result<ModelSpec, Error> {
    let config = config.without("hidden_act").with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
        "sliding_window": 128, "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
    }));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_bias(&config)?;
    llama.attention.read_window(&config, &llama.model, |index| index.is_multiple_of(2))?;
    llama.attention.sinks = Some("self_attn.sinks");

    let mut moe = MoeConfig::read(&config, &llama.model, &llama.mlp)?;
    moe.router = "router";
    moe.has_router_bias = true;
    moe.expert.has_bias = true;
    moe.expert.activation = Activation::ClampedSwiglu {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702),
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0),
    };
    moe.fused.is_transposed = true;
    moe.fused.is_interleaved = true;
    Ok(llama.stack_with_experts(|_| Some(&moe)))
}
