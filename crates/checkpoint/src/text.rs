//! The files that say how a model reads and writes text.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Config, Error, Source, tokenizer};

const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "tool_use.jinja";
const LLAMA2_TEMPLATE: &str = include_str!("llama2_chat.jinja");

const UNSUPPORTED_CONTROLS: [&str; 8] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "epsilon_cutoff",
    "eta_cutoff",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
];

#[derive(Clone, Debug, Default)]
pub struct TextFiles {
    /// The contents of `tokenizer.json`, or what the model's other files amount to.
    pub tokenizer: String,
    pub chat_template: Option<String>,
    /// Some models have another template for a chat with tools.
    pub tool_template: Option<String>,
    /// `bos_token`, `eos_token` and so on, as spelled.
    pub special_tokens: BTreeMap<String, String>,
    /// The end tokens of `config.json` and `generation_config.json`. The tokenizer's `eos_token` is one more.
    pub end_ids: Vec<u32>,
    pub sampling: SamplingDefaults,
}

/// What `generation_config.json` suggests.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    fn read(config: &Config) -> Result<Self, Error> {
        let within = |key: &str, most: f32| match config.optional::<f32>(key)? {
            Some(value) if !(0.0..=most).contains(&value) => {
                Err(config.error(format!("`{key}` must be from 0 to {most}; got {value}")))
            }
            value => Ok(value),
        };
        let is_in_use = |key: &&str| {
            config.value(key).is_some_and(|value| {
                value.as_f64() != Some(0.0) && value.as_array().is_none_or(|list| !list.is_empty())
            })
        };
        if let Some(key) = UNSUPPORTED_CONTROLS.into_iter().find(is_in_use) {
            return Err(config.error(format!("`{key}` would change the answers, and is not supported; remove it")));
        }
        Ok(Self {
            temperature: within("temperature", 100.0)?,
            top_k: config.optional::<i64>("top_k")?.map(|count| count.try_into().unwrap_or(0)),
            top_p: within("top_p", 1.0)?,
            min_p: within("min_p", 1.0)?,
            typical_p: within("typical_p", 1.0)?,
            repetition_penalty: config.positive("repetition_penalty")?,
        })
    }
}

impl TextFiles {
    pub const NAMES: [&str; 7] = [
        TOKENIZER,
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer_config.json",
        TEMPLATE,
        TOOL_TEMPLATE,
    ];

    pub(crate) fn read(source: &Source) -> Result<Self, Error> {
        let (config, settings) = configs(source)?;
        let generation = source.optional_config("generation_config.json")?;
        let missing = || source.lacks("tokenizer.json, tokenizer.model, vocab.json or vocab.txt");
        let tokens = settings.fields().iter().filter(|(key, _)| key.ends_with("_token"));
        let mut files = Self {
            tokenizer: file(source, TOKENIZER)?.ok_or_else(missing)?,
            chat_template: file(source, TEMPLATE)?.or_else(|| template(&settings, "default")),
            tool_template: file(source, TOOL_TEMPLATE)?.or_else(|| template(&settings, "tool_use")),
            special_tokens: tokens
                .filter_map(|(key, token)| Some((key.clone(), spelling(token)?.to_owned())))
                .collect(),
            end_ids: end_ids(&config)?,
            sampling: SamplingDefaults::default(),
        };
        if let Some(generation) = generation {
            files.end_ids.extend(end_ids(&generation)?);
            files.sampling = SamplingDefaults::read(&generation)?;
        }
        Ok(files)
    }
}

/// `config.json`, and the tokenizer's settings from wherever they are.
fn configs(source: &Source) -> Result<(Config, Config), Error> {
    let read = |name| {
        source
            .optional_config(name)
            .map(|file| file.unwrap_or_else(|| Config::new(source.name().into(), Default::default())))
    };
    let (config, mut settings) = (read("config.json")?, read("tokenizer_config.json")?);
    if let Some(tokens) = source.optional_config("special_tokens_map.json")? {
        // As in transformers, the older file wins unless the newer one describes the added tokens.
        settings = match settings.value("added_tokens_decoder") {
            Some(_) => settings.with_defaults(tokens.fields().clone().into()),
            None => tokens.with_defaults(settings.fields().clone().into()),
        };
    }
    let settings = settings.with_defaults(tokenizer::defaults(&config.model_type()));
    Ok((config, settings))
}

/// One of [`TextFiles::NAMES`], or what stands in for it.
pub(crate) fn file(source: &Source, name: &str) -> Result<Option<String>, Error> {
    if let text @ Some(_) = source.text(name)? {
        return Ok(text);
    }
    let (config, settings) = configs(source)?;
    match name {
        TOKENIZER => tokenizer::assemble(source, &config.model_type(), &settings),
        TOOL_TEMPLATE => source.text("additional_chat_templates/tool_use.jinja"),
        TEMPLATE if template(&settings, "default").is_none() && is_llama2_chat(source, &config) => {
            Ok(Some(LLAMA2_TEMPLATE.to_owned()))
        }
        _ => Ok(None),
    }
}

/// Nothing but its name tells it from the base model.
fn is_llama2_chat(source: &Source, config: &Config) -> bool {
    let says_so = |name: &str| {
        let name = name.to_lowercase().replace(['-', '_', ' '], "");
        name.contains("llama2") && name.contains("chat")
    };
    let first_name = config.value("_name_or_path").and_then(Value::as_str);
    config.model_type() == "llama" && (says_so(source.name()) || first_name.is_some_and(says_so))
}

fn end_ids(config: &Config) -> Result<Vec<u32>, Error> {
    match config.value("eos_token_id") {
        Some(Value::Array(_)) => config.required("eos_token_id"),
        _ => Ok(config.optional("eos_token_id")?.into_iter().collect()),
    }
}

/// A token is a string, or an object with its `content`.
pub(crate) fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// There is one template, or a list of named ones.
fn template(settings: &Config, name: &str) -> Option<String> {
    let templates = settings.value("chat_template")?;
    let named = || templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
    templates.as_str().filter(|_| name == "default").or_else(named).map(str::to_owned)
}
