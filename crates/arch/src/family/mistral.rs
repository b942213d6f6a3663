//! Mistral, Mixtral and Ministral 3.

use serde_json::json;
use tailrace_backend::QueryScaling;

use super::llama::{EXPERTS_ALIAS, Llama};
use super::multimodal;
use crate::config::{Config, Error};
use crate::limits::MAX_CONTEXT;
use crate::ops::{MlpNames, MoeConfig};
use crate::rope;
use crate::spec::ModelSpec;

pub(super) fn mistral(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .with_defaults(json!({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    Ok(llama.stack())
}

pub(super) fn mixtral(config: Config) -> Result<ModelSpec, Error> {
    let config = config.without("moe_intermediate_size").with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    let mut moe = MoeConfig::read(&config, &llama.model, &llama.mlp)?;
    moe.prefix = "block_sparse_moe.";
    moe.expert.names = MlpNames::Gated { gate: "w1", up: "w3", down: "w2" };
    Ok(llama.stack_with_experts(|_| Some(&moe)))
}

pub(super) fn ministral3(config: Config) -> Result<ModelSpec, Error> {
    let config = config.without("layer_types").with_defaults(json!({
        "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    }));
    let mut llama = Llama::read(&config)?;
    let section = rope::section(&config)?.ok_or_else(|| config.error("`rope_parameters` is missing"))?;
    llama.attention.rope.query_scaling = Some(QueryScaling {
        beta: section.required("llama_4_scaling_beta")?,
        length: section.size("original_max_position_embeddings", None, MAX_CONTEXT)?,
    });
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    Ok(llama.stack())
}

/// The text half of Mistral Small 3 or of Ministral 3.
pub(super) fn mistral3(config: Config) -> Result<ModelSpec, Error> {
    let families = [("mistral", mistral as fn(_) -> _), ("ministral3", ministral3)];
    let family = multimodal::text_config(&config)?.choice("model_type", &families)?;
    multimodal::text_model(&config, None, family.unwrap_or(mistral))
}
