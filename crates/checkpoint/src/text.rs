//! The files that say how a model reads and writes text.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::read_text;
use crate::{Config, Error, Source};

const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];

#[derive(Clone, Debug, Default)]
pub struct TextFiles {
    /// The contents of `tokenizer.json`.
    pub tokenizer: String,
    pub chat_template: Option<String>,
    /// `bos_token`, `eos_token` and so on, as spelled.
    pub special_tokens: BTreeMap<String, String>,
    /// The end tokens of `config.json` and `generation_config.json`. The tokenizer's `eos_token` is one more.
    pub end_ids: Vec<u32>,
}

impl TextFiles {
    pub const NAMES: [&str; 6] = [
        "tokenizer.json",
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ];

    pub(crate) fn read(source: &Source) -> Result<Self, Error> {
        let [tokenizer, config, generation, token_map, tokenizer_config, template] = Self::NAMES;
        let mut files = Self { tokenizer: read_text(&source.require(tokenizer)?)?, ..Self::default() };
        for name in [config, generation] {
            if let Some(config) = source.optional_config(name)? {
                files.end_ids.extend(end_ids(&config)?);
            }
        }
        for name in [token_map, tokenizer_config] {
            if let Some(config) = source.optional_config(name)? {
                let spelled = |key: &str| Some((key.to_owned(), spelling(config.value(key)?)?.to_owned()));
                files.special_tokens.extend(SPECIAL_TOKENS.into_iter().filter_map(spelled));
                files.chat_template = config.value("chat_template").and_then(default_template).map(str::to_owned);
            }
        }
        if let Some(path) = source.file(template)? {
            files.chat_template = Some(read_text(&path)?);
        }
        Ok(files)
    }
}

fn end_ids(config: &Config) -> Result<Vec<u32>, Error> {
    match config.value("eos_token_id") {
        Some(Value::Array(_)) => config.required("eos_token_id"),
        _ => Ok(config.optional("eos_token_id")?.into_iter().collect()),
    }
}

/// A token is a string, or an object with its `content`.
fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// A template is a string, or one of a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    let named = || templates.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    templates.as_str().or_else(named)
}
