use serde_json::json;

use super::llama::{LLAMA, QWEN3};
use super::{MAX_COUNT, rope, shape};
use crate::{Config, Error, ModelSpec, NormKind, TensorNames};

const GEMMA2: TensorNames = TensorNames {
    mlp_norm: "pre_feedforward_layernorm",
    result_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    ..LLAMA
};

const GEMMA3: TensorNames = TensorNames { head_norms: QWEN3.head_norms, ..GEMMA2 };

fn base(config: Config, names: &'static TensorNames) -> Result<(Config, ModelSpec), Error> {
    // Some checkpoints also have a `hidden_act`, which is wrong for them.
    let config =
        config.without("hidden_act").with_aliases(&[("hidden_act", "hidden_activation")]).with_defaults(json!({
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": true, "sliding_window": 4096,
        }));
    let mut spec = shape::read(&config, NormKind::RmsAroundOne, names)?;
    spec.read_attention_bias(&config)?;
    spec.embedding_scale = (spec.width as f32).sqrt();
    spec.logit_cap = config.positive("final_logit_softcapping")?;
    let score_scale = 1.0 / config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt();
    spec.layers.iter_mut().for_each(|layer| layer.score_scale = score_scale);
    Ok((config, spec))
}

pub(super) fn gemma2(config: Config) -> Result<ModelSpec, Error> {
    let defaults =
        json!({"max_position_embeddings": 8192, "final_logit_softcapping": 30, "attn_logit_softcapping": 50});
    let (config, mut spec) = base(config.with_defaults(defaults), &GEMMA2)?;
    spec.score_cap = config.positive("attn_logit_softcapping")?;
    (spec.rope, spec.context) = rope::read(&config, rope::section(&config)?, &spec)?;
    spec.read_window(&config, |index| index.is_multiple_of(2))?;
    Ok(spec)
}

pub(super) fn gemma3_text(config: Config) -> Result<ModelSpec, Error> {
    let defaults = json!({"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6});
    let (config, mut spec) = base(config.with_defaults(defaults), &GEMMA3)?;
    config.expect("attn_logit_softcapping", json!(null))?;
    let of_type = |kind| config.section("rope_parameters")?.map_or(Ok(None), |types| types.section(kind));
    // Its `max_position_embeddings` is the length after scaling.
    spec.rope = rope::read(&config, config.section("rope_scaling")?.or(of_type("full_attention")?), &spec)?.0;
    let period = config.size("sliding_window_pattern", Some(6), MAX_COUNT)?;
    spec.read_window(&config, |index| !(index + 1).is_multiple_of(period))?;
    let local = config.clone().without("rope_theta").with_aliases(&[("rope_theta", "rope_local_base_freq")]);
    let rope = rope::read(&local, of_type("sliding_attention")?, &spec)?.0;
    spec.window.iter_mut().for_each(|window| window.rope = rope.clone());
    Ok(spec)
}

/// The text half of a checkpoint that also reads images.
pub(super) fn gemma3(config: Config) -> Result<ModelSpec, Error> {
    gemma3_text(config.section("text_config")?.ok_or_else(|| config.error("`text_config` is missing"))?)
}
