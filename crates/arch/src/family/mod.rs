//! Each family of models is one function from `config.json` to a [`ModelSpec`]. Defaults are those of transformers.

mod bert;
mod gemma;
mod gpt;
mod lfm;
mod llama;
mod olmo;

use crate::config::{Config, Error};
use crate::spec::ModelSpec;

type Family = fn(Config) -> Result<ModelSpec, Error>;

const GENERATES: &str = "ForCausalLM";
const CLASSIFIES: &str = "ForSequenceClassification";

/// Each `model_type`, and how the name of its architecture must end.
const FAMILIES: &[(&str, &str, Family)] = &[
    ("llama", GENERATES, llama::llama),
    ("mistral", GENERATES, llama::mistral),
    ("mixtral", GENERATES, llama::mixtral),
    ("qwen2", GENERATES, llama::qwen2),
    ("qwen3", GENERATES, llama::qwen3),
    ("qwen3_moe", GENERATES, llama::qwen3_moe),
    ("phi3", GENERATES, llama::phi3),
    ("granite", GENERATES, llama::granite),
    ("olmo2", GENERATES, olmo::olmo2),
    ("lfm2", GENERATES, lfm::lfm2),
    ("gemma2", GENERATES, gemma::gemma2),
    ("gemma3_text", GENERATES, gemma::gemma3_text),
    ("gemma3", "ForConditionalGeneration", gemma::gemma3),
    ("gpt2", "LMHeadModel", gpt::gpt2),
    ("gptj", GENERATES, gpt::gptj),
    ("gpt_neox", GENERATES, gpt::neox),
    ("bert", CLASSIFIES, bert::bert),
    ("roberta", CLASSIFIES, bert::roberta),
    ("distilbert", CLASSIFIES, bert::distilbert),
];

pub fn classifies(config: &Config) -> bool {
    FAMILIES.iter().any(|&(name, ending, _)| ending == CLASSIFIES && name == config.model_type())
}

/// Refuses the keys that transformers heeds in every family, and that no [`ModelSpec`] can express.
pub fn refuse_unsupported(config: &Config) -> Result<(), Error> {
    for config in [Some(config.clone()), config.section("text_config")?].into_iter().flatten() {
        config.expect("is_causal", (!classifies(&config)).into())?;
    }
    Ok(())
}

pub fn spec(config: Config) -> Result<ModelSpec, Error> {
    let model_type: String = config.required("model_type")?;
    let Some((_, ending, family)) = FAMILIES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&model_type)) else {
        let supported = Vec::from_iter(FAMILIES.iter().map(|&(name, ..)| name)).join(", ");
        return Err(config.error(format!("the model type `{model_type}` is not supported; supported: {supported}")));
    };
    let architectures: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    if let Some(other) = architectures.iter().find(|name| !name.to_lowercase().ends_with(&ending.to_lowercase())) {
        return Err(config.error(format!("the architecture `{other}` is not supported; it must be a ...{ending}")));
    }
    family(config)
}
