//! OLMo 2, which norms what its ops give and not what they read.

use serde_json::json;

use super::llama::{LM_NAMES, Llama, QK_NORM_NAMES};
use crate::config::{Config, Error};
use crate::ops::QkNormNames;
use crate::spec::{Branch, ModelSpec};

pub(super) fn olmo2(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}));
    let Llama { mut model, mut attention, mlp } = Llama::read(&config)?;
    attention.read_bias(&config)?;
    attention.qk_norm = Some(QkNormNames::AcrossHeads(QK_NORM_NAMES));
    for layer in model.layers("model.layers") {
        for (op, norm) in [
            (attention.build(&mut model, &layer), "post_attention_layernorm"),
            (mlp.build(&mut model, &layer), "post_feedforward_layernorm"),
        ] {
            let post_norm = Some(model.norm(layer.name(norm)));
            model.push(vec![Branch { pre_norm: None, op, post_norm }], None);
        }
    }
    Ok(model.finish_lm(&LM_NAMES, None))
}
