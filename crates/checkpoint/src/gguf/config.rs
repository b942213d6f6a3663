//! A `config.json` from GGUF metadata.

use serde_json::{Value, json};

use crate::tensors::Named;
use crate::{Config, Error};

const ARCHITECTURES: [(&str, &str); 7] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("phi3", "phi3"),
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3_text"),
];

/// The keys after the architecture's name, and what the config calls them.
const KEYS: [(&str, &str); 16] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

const SCALING_KEYS: [(&str, &str); 9] = [
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.attn_factor", "attention_factor"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

/// The shapes of the tensors say the same, or they change nothing.
const IMPLIED_KEYS: [&str; 4] =
    ["vocab_size", "attention.value_length", "rope.dimension_count", "rope.scaling.finetuned"];

pub(super) fn refuse_unsupported(metadata: &Config) -> Result<(), Error> {
    Ok(metadata.choice("general.architecture", &ARCHITECTURES).map(drop)?)
}

pub(super) fn config(metadata: &Config, tensors: &Named) -> Result<Value, Error> {
    let prefix = metadata.required::<String>("general.architecture")? + ".";
    let model_type = metadata.choice("general.architecture", &ARCHITECTURES)?.unwrap_or_default();
    let has = |name: &str| tensors.contains_key(name);
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.as_ref().ok());
    let mut config = json!({
        "_name_or_path": metadata.value("general.name"),
        "model_type": if model_type == "llama" && has("blk.0.ffn_gate_inp.weight") { "mixtral" } else { model_type },
        "vocab_size": embedding.ok_or_else(|| metadata.error("it has no tensor `token_embd.weight`"))?.shape()[0],
        "tie_word_embeddings": !has("output.weight"),
        "attention_bias": has("blk.0.attn_q.bias"),
        "mlp_bias": has("blk.0.ffn_up.bias"),
        "norm_topk_prob": true,
        "num_key_value_heads": null,
    });
    let mut scaling = json!({});
    for (key, value) in metadata.fields() {
        let Some(key) = key.strip_prefix(&prefix).filter(|key| !IMPLIED_KEYS.contains(key) && *value != 0) else {
            continue;
        };
        let renamed = |keys: &[(&str, &'static str)]| keys.iter().find(|known| known.0 == key).map(|known| known.1);
        match (renamed(&KEYS), renamed(&SCALING_KEYS)) {
            (Some(key), _) => config[key] = value.clone(),
            (_, Some(key)) => scaling[key] = value.clone(),
            _ if key == "rope.scaling.yarn_ext_factor" && *value == 1.0 => {}
            _ => return Err(metadata.error(format!("the setting `{prefix}{key}` is not supported")).into()),
        }
    }

    let number = |key: &str| config[key].as_f64().unwrap_or(1.0);
    let even_share = (number("hidden_size") / number("num_attention_heads")).floor();
    let head_dim = config["head_dim"].as_f64().unwrap_or(even_share);
    // The file does not say this, and only the 27B models differ.
    let is_27b =
        matches!((model_type, config["num_hidden_layers"].as_u64()), ("gemma2", Some(46)) | ("gemma3_text", Some(62)));
    config["query_pre_attn_scalar"] = if is_27b { even_share } else { head_dim }.into();
    if let Some(rotated) = metadata.optional::<f64>(&format!("{prefix}rope.dimension_count"))? {
        config["partial_rotary_factor"] = (rotated / head_dim).into();
    }

    let factors = |name: &str| {
        let tensor =
            tensors.get(name).and_then(|tensor| tensor.as_ref().ok()).filter(|tensor| tensor.shape().len() == 1);
        tensor.map(|tensor| tensor.to_vec().map_err(Error::io(tensor.path()))).transpose()
    };
    if let Some(factors) = factors("rope_freqs.weight")? {
        scaling =
            json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1});
    } else if let Some(long) = factors("rope_factors_long.weight")? {
        (scaling["rope_type"], scaling["long_factor"]) = (json!("longrope"), json!(long));
        scaling["short_factor"] = json!(factors("rope_factors_short.weight")?);
        config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"].clone();
    }
    if scaling["rope_type"].is_null() && !scaling["factor"].is_null() {
        scaling["rope_type"] = json!("linear");
    }
    if scaling["rope_type"].as_str().is_some_and(|kind| kind != "none") {
        config["rope_scaling"] = scaling;
    }
    Ok(config)
}
