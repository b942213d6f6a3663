//! Llama, and the families that differ from it in little.

use serde_json::json;

use super::{MAX_COUNT, MAX_WIDTH, rope, shape};
use crate::{Config, Error, MlpNames, ModelSpec, NormKind, Qkv, TensorNames};

pub(super) const LLAMA: TensorNames = TensorNames {
    embedding: "model.embed_tokens",
    positions: None,
    token_types: None,
    outer_norm: "model.norm",
    pooler: None,
    output: "lm_head",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    qkv: Qkv::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    head_norms: None,
    attention_out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp: MlpNames::Gated { gate: "mlp.gate_proj", up: "mlp.up_proj", down: "mlp.down_proj" },
    result_norms: None,
    router: "mlp.gate",
    expert: MlpNames::Gated {
        gate: "mlp.experts.{}.gate_proj",
        up: "mlp.experts.{}.up_proj",
        down: "mlp.experts.{}.down_proj",
    },
    is_transposed: false,
    pairs_neighbours: false,
};

const MIXTRAL: TensorNames = TensorNames {
    router: "block_sparse_moe.gate",
    expert: MlpNames::Gated {
        gate: "block_sparse_moe.experts.{}.w1",
        up: "block_sparse_moe.experts.{}.w3",
        down: "block_sparse_moe.experts.{}.w2",
    },
    ..LLAMA
};

pub(super) const QWEN3: TensorNames =
    TensorNames { head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]), ..LLAMA };

const PHI3: TensorNames = TensorNames {
    qkv: Qkv::Stacked("self_attn.qkv_proj"),
    mlp: MlpNames::Stacked { gate_up: "mlp.gate_up_proj", down: "mlp.down_proj" },
    ..LLAMA
};

const EXPERTS_ALIAS: [(&str, &str); 1] = [("num_local_experts", "num_experts")];

fn base(config: &Config, names: &'static TensorNames) -> Result<ModelSpec, Error> {
    let mut spec = shape::read(config, NormKind::Rms, names)?;
    (spec.rope, spec.context) = rope::read(config, rope::section(config)?, &spec)?;
    Ok(spec)
}

pub(super) fn llama(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({"max_position_embeddings": 2048}));
    let mut spec = base(&config, &LLAMA)?;
    spec.read_attention_bias(&config)?;
    spec.biases.mlp = config.flag("mlp_bias")?;
    Ok(spec)
}

pub(super) fn mistral(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .with_defaults(json!({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}));
    let mut spec = base(&config, &LLAMA)?;
    spec.read_window(&config, |_| true)?;
    Ok(spec)
}

pub(super) fn mixtral(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut spec = base(&config, &MIXTRAL)?;
    spec.read_window(&config, |_| true)?;
    spec.read_experts(&config, spec.mlp_width, true, |_| true)?;
    Ok(spec)
}

fn qwen(config: Config, names: &'static TensorNames, first_windowed: Option<usize>) -> Result<ModelSpec, Error> {
    let config = config
        .with_defaults(json!({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}));
    let mut spec = base(&config, names)?;
    spec.read_attention_bias(&config)?;
    if config.flag("use_sliding_window")? {
        let first = first_windowed.or(config.optional("max_window_layers")?).unwrap_or(28);
        spec.read_window(&config, |index| index >= first)?;
    }
    Ok(spec)
}

pub(super) fn qwen2(config: Config) -> Result<ModelSpec, Error> {
    let mut spec = qwen(config, &LLAMA, None)?;
    (spec.biases.qkv, spec.biases.attention_out) = (true, false);
    Ok(spec)
}

pub(super) fn qwen3(config: Config) -> Result<ModelSpec, Error> {
    qwen(config.with_defaults(json!({"head_dim": 128})), &QWEN3, None)
}

pub(super) fn qwen3_moe(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }));
    let mut spec = qwen(config.clone(), &QWEN3, Some(0))?;
    let dense: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let period = config.size("decoder_sparse_step", Some(1), MAX_COUNT)?;
    let is_sparse = |index: usize| !dense.contains(&index) && (index + 1).is_multiple_of(period);
    let mlp_width = config.size("moe_intermediate_size", None, MAX_WIDTH)?;
    spec.read_experts(&config, mlp_width, config.flag("norm_topk_prob")?, is_sparse)?;
    Ok(spec)
}

pub(super) fn phi3(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut spec = base(&config, &PHI3)?;
    spec.read_window(&config, |_| true)?;
    Ok(spec)
}
