//! Each family of models is one function from `config.json` to a [`ModelSpec`].

mod llama;
mod rope;

use crate::{Config, Error, ModelSpec};

type Family = fn(&Config) -> Result<ModelSpec, Error>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 1] = [("llama", llama::spec)];

// Far above any real model, and low enough that no size computed from them overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 22;
const MAX_COUNT: usize = 1 << 12;
const MAX_CONTEXT: usize = 1 << 24;

pub(crate) fn spec(config: &Config) -> Result<ModelSpec, Error> {
    let model_type: String = config.required("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| name.eq_ignore_ascii_case(&model_type)) else {
        let supported = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(config.error(format!("the model type `{model_type}` is not supported; supported: {supported}")));
    };
    let architectures: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    if let Some(other) = architectures.iter().find(|name| !name.to_lowercase().ends_with("forcausallm")) {
        return Err(config.error(format!("the architecture `{other}` is not supported; it must be a ...ForCausalLM")));
    }
    if let Some(quantization) = config.section("quantization_config")? {
        let method: String = quantization.optional("quant_method")?.unwrap_or_else(|| "this method".to_owned());
        return Err(
            config.error(format!("weights quantised with {method} are not supported; use the bf16, fp16 or f32 model"))
        );
    }
    let spec = family(config)?;
    if !spec.num_heads.is_multiple_of(spec.num_kv_heads) {
        return Err(
            config.error(format!("{} heads cannot share {} KV heads evenly", spec.num_heads, spec.num_kv_heads))
        );
    }
    Ok(spec)
}
