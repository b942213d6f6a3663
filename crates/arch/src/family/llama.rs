//! Llama, and the families that differ from it in little.

use serde_json::json;

use crate::builder::{Builder, LmNames, NormKind};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_SIZE};
use crate::ops::{AttentionConfig, MlpConfig, MlpNames, MoeConfig, QkNormNames, QkvNames};
use crate::spec::ModelSpec;

pub(super) const LM_NAMES: LmNames =
    LmNames { embedding: "model.embed_tokens", final_norm: "model.norm", lm_head: "lm_head" };
pub(super) const QK_NORM_NAMES: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
const EXPERTS_ALIAS: [(&str, &str); 1] = [("num_local_experts", "num_experts")];

/// Llama's parts, for a family to adjust before they are stacked.
pub(super) struct Llama {
    pub model: Builder,
    pub attention: AttentionConfig,
    pub mlp: MlpConfig,
}

impl Llama {
    /// RMSNorms, attention with RoPE and a gated MLP, all without biases.
    pub fn read(config: &Config) -> Result<Self, Error> {
        let mut model = Builder::new(config, NormKind::Rms)?;
        let mut attention = AttentionConfig::read(config, &model)?;
        attention.read_rope(config, &mut model)?;
        Ok(Self { mlp: MlpConfig::read(config, &model)?, model, attention })
    }

    pub fn stack(self) -> ModelSpec {
        self.stack_with_experts(|_| None)
    }

    /// `experts_of` gives the mixture that takes the place of a layer's MLP.
    fn stack_with_experts<'a>(self, experts_of: impl Fn(usize) -> Option<&'a MoeConfig>) -> ModelSpec {
        let Self { mut model, attention, mlp } = self;
        for layer in model.layers("model.layers") {
            let mixer = attention.build(&mut model, &layer);
            model.push_pre_norm(layer.name("input_layernorm"), mixer);
            let feed_forward = match experts_of(layer.index) {
                Some(moe) => moe.build(&mut model, &layer),
                None => mlp.build(&mut model, &layer),
            };
            model.push_pre_norm(layer.name("post_attention_layernorm"), feed_forward);
        }
        model.finish_lm(&LM_NAMES, None)
    }
}

pub(super) fn llama(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({"max_position_embeddings": 2048}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_bias(&config)?;
    llama.mlp.has_bias = config.flag("mlp_bias")?;
    Ok(llama.stack())
}

pub(super) fn mistral(config: Config) -> Result<ModelSpec, Error> {
    let config = config
        .with_defaults(json!({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    Ok(llama.stack())
}

pub(super) fn mixtral(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    let mut moe = MoeConfig::read(&config, &llama.model, llama.mlp.clone())?;
    moe.prefix = "block_sparse_moe";
    moe.expert.names = MlpNames::Gated { gate: "w1", up: "w3", down: "w2" };
    Ok(llama.stack_with_experts(|_| Some(&moe)))
}

/// Layers from `first_windowed` on have the sliding window, if it is in use. By default the config says which.
fn qwen(config: Config, first_windowed: Option<usize>) -> Result<Llama, Error> {
    let config = config
        .with_defaults(json!({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_bias(&config)?;
    if config.flag("use_sliding_window")? {
        let first = first_windowed.or(config.optional("max_window_layers")?).unwrap_or(28);
        llama.attention.read_window(&config, &llama.model, |index| index >= first)?;
    }
    Ok(llama)
}

pub(super) fn qwen2(config: Config) -> Result<ModelSpec, Error> {
    let mut llama = qwen(config, None)?;
    llama.attention.has_qkv_bias = true;
    llama.attention.has_o_bias = false;
    Ok(llama.stack())
}

pub(super) fn qwen3(config: Config) -> Result<ModelSpec, Error> {
    let mut llama = qwen(config.with_defaults(json!({"head_dim": 128})), None)?;
    llama.attention.qk_norm = Some(QkNormNames::PerHead(QK_NORM_NAMES));
    Ok(llama.stack())
}

pub(super) fn qwen3_moe(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_aliases(&EXPERTS_ALIAS).with_defaults(json!({
        "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }));
    let mut llama = qwen(config.clone(), Some(0))?;
    llama.attention.qk_norm = Some(QkNormNames::PerHead(QK_NORM_NAMES));

    let mut moe = MoeConfig::read(&config, &llama.model, llama.mlp.clone())?;
    moe.expert.intermediate_size = config.size("moe_intermediate_size", None, MAX_SIZE)?;
    moe.mixture.renormalises = config.flag("norm_topk_prob")?;
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let period = config.size("decoder_sparse_step", Some(1), MAX_COUNT)?;
    let is_sparse = |index: usize| !dense_layers.contains(&index) && (index + 1).is_multiple_of(period);
    Ok(llama.stack_with_experts(|index| is_sparse(index).then_some(&moe)))
}

pub(super) fn phi3(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut llama = Llama::read(&config)?;
    llama.attention.qkv_proj = QkvNames::Stacked("self_attn.qkv_proj");
    llama.attention.read_window(&config, &llama.model, |_| true)?;
    llama.mlp.names = MlpNames::Stacked { gate_up: "gate_up_proj", down: "down_proj" };
    Ok(llama.stack())
}

pub(super) fn granite(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({"max_position_embeddings": 2048}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_bias(&config)?;
    llama.mlp.has_bias = config.flag("mlp_bias")?;
    llama.attention.score_scale = config.positive("attention_multiplier")?.unwrap_or(1.0);
    llama.model.embedding_scale = config.positive("embedding_multiplier")?.unwrap_or(1.0);
    llama.model.residual_scale = config.positive("residual_multiplier")?.unwrap_or(1.0);
    llama.model.logit_scale = config.positive("logits_scaling")?.unwrap_or(1.0).recip();
    Ok(llama.stack())
}
