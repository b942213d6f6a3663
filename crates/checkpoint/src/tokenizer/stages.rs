//! The settings with which a tokenizer class overrides the stages of `tokenizer.json`.
//!
//! A stage that no setting speaks of stays as the file has it, since that is how the model was trained.

use serde_json::{Value, json};

use super::TokenizerFile;
use super::recipe::{Splitting, sentencepiece_decoder};
use super::settings::{Class, TokenizerSettings, is_qwen3_5_or_later};
use crate::{Config, Error};

pub(super) fn apply(file: &mut TokenizerFile, settings: &TokenizerSettings, class: Class) -> Result<(), Error> {
    let config = &settings.config;
    match class {
        Class::Generic if settings.model_type == "mistral" && config.flag("fix_mistral_regex")? => {
            set_split(file, Splitting::Tekken)
        }
        Class::Qwen2 if is_qwen3_5_or_later(&settings.model_type) => {
            set_split(file, Splitting::Qwen35)?;
            set_prefix_space(file, config)
        }
        Class::Generic | Class::Gemma => Ok(()),
        Class::Llama => set_space_marker(file, config),
        Class::Gpt2 | Class::GptNeoX | Class::Qwen2 => set_prefix_space(file, config),
        Class::Roberta => {
            set_prefix_space(file, config)?;
            let [cls, sep] = markers(file, settings)?;
            let processor = json!({
                "type": "RobertaProcessing", "sep": sep, "cls": cls,
                "trim_offsets": config.optional("trim_offsets")?.unwrap_or(true),
                "add_prefix_space": config.flag("add_prefix_space")?,
            });
            file.set_stage("post_processor", processor)
        }
        Class::Bert | Class::DistilBert => {
            let normalizer = json!({
                "type": "BertNormalizer", "clean_text": true,
                "handle_chinese_chars": config.optional("tokenize_chinese_chars")?.unwrap_or(true),
                "strip_accents": config.optional::<bool>("strip_accents")?,
                "lowercase": config.optional("do_lower_case")?.unwrap_or(true),
            });
            file.set_stage("normalizer", normalizer)?;
            let [cls, sep] = markers(file, settings)?;
            file.set_stage("post_processor", json!({"type": "BertProcessing", "sep": sep, "cls": cls}))
        }
    }
}

/// The spelling and id of the token before a classifier's text, and of the one after it.
fn markers(file: &TokenizerFile, settings: &TokenizerSettings) -> Result<[Value; 2], Error> {
    let added = file.added_tokens()?;
    let marker = |role: &str| {
        let found = added.iter().find(|added| Some(added.token.content.as_str()) == settings.token(role));
        let found = found.ok_or_else(|| settings.config.error(format!("`{role}` must name a token")))?;
        Ok::<_, Error>(json!([found.token.content, found.id]))
    };
    Ok([marker("cls_token")?, marker("sep_token")?])
}

/// Which texts SentencePiece's `▁` is put before: `always`, the `first` between special tokens, or `never`.
pub(super) fn prepend_scheme(adds_space: bool, is_legacy: bool) -> &'static str {
    match (adds_space, is_legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    }
}

fn set_space_marker(file: &mut TokenizerFile, config: &Config) -> Result<(), Error> {
    let adds_space = config.optional("add_prefix_space")?.unwrap_or(true);
    let scheme = prepend_scheme(adds_space, config.flag("legacy")?);
    let pre_tokenizer = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    file.set_stage("normalizer", Value::Null)?;
    file.set_stage("pre_tokenizer", pre_tokenizer)?;
    file.set_stage("decoder", sentencepiece_decoder(adds_space))
}

fn set_prefix_space(file: &mut TokenizerFile, config: &Config) -> Result<(), Error> {
    let mut pre_tokenizer = file.stage("pre_tokenizer")?;
    for step in steps(&mut pre_tokenizer).iter_mut().filter(|step| step["type"] == "ByteLevel") {
        step["add_prefix_space"] = config.flag("add_prefix_space")?.into();
    }
    file.set_stage("pre_tokenizer", pre_tokenizer)
}

/// Some of Mistral's checkpoints were published with another model's pattern for splitting words, and a Qwen3.5 that
/// was saved through Qwen2's class has Qwen2's.
fn set_split(file: &mut TokenizerFile, splitting: Splitting) -> Result<(), Error> {
    let mut pre_tokenizer = file.stage("pre_tokenizer")?;
    if let Some(split) = steps(&mut pre_tokenizer).first_mut().filter(|step| step["type"] == "Split") {
        split["pattern"] = json!({"Regex": splitting.patterns()[0]});
    }
    file.set_stage("pre_tokenizer", pre_tokenizer)
}

/// A pre-tokenizer is one step, or a sequence of them.
fn steps(pre_tokenizer: &mut Value) -> &mut [Value] {
    if !pre_tokenizer["pretokenizers"].is_array() {
        return std::slice::from_mut(pre_tokenizer);
    }
    pre_tokenizer["pretokenizers"].as_array_mut().map_or(&mut [], Vec::as_mut_slice)
}
