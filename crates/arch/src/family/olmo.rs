//! OLMo 2 and 3, which norm what their ops give and not what they read.

use serde_json::json;

use super::llama::{LM_NAMES, Llama, QK_NORM_NAMES};
use crate::config::{Config, Error};
use crate::ops::QkNormNames;
use crate::rope;
use crate::spec::{Branch, ModelSpec};

fn read(config: &Config) -> Result<Llama, Error> {
    let config = config.clone().with_defaults(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}));
    let mut llama = Llama::read(&config)?;
    llama.attention.read_bias(&config)?;
    llama.attention.qk_norm = Some(QkNormNames::AcrossHeads(QK_NORM_NAMES));
    Ok(llama)
}

fn stack(Llama { mut model, attention, mlp }: Llama) -> ModelSpec {
    for layer in model.layers("model.layers") {
        for (op, norm) in [
            (attention.build(&mut model, &layer), "post_attention_layernorm"),
            (mlp.build(&mut model, &layer), "post_feedforward_layernorm"),
        ] {
            let post_norm = Some(model.norm(layer.name(norm)));
            model.push(vec![Branch { pre_norm: None, op, post_norm }]);
        }
    }
    model.finish_lm(&LM_NAMES, None)
}

pub(super) fn olmo2(config: Config) -> Result<ModelSpec, Error> {
    Ok(stack(read(&config)?))
}

/// Three layers of four have a window, and RoPE is scaled only in the others.
pub(super) fn olmo3(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with_defaults(json!({"sliding_window": 4096, "rope_theta": 5e5}));
    let of_type = |kind| rope::section_of_type(&config, kind);
    let full = of_type("full_attention")?.map(|section| section.fields().clone());
    let mut llama = read(&config.clone().with("rope_parameters", full))?;
    llama.attention.read_window(&config, &llama.model, |index| !(index + 1).is_multiple_of(4))?;
    if let Some(window) = &mut llama.attention.window {
        window.rope =
            rope::read(&config, of_type("sliding_attention")?, llama.attention.heads.dim, llama.model.context)?.0;
    }
    Ok(stack(llama))
}
