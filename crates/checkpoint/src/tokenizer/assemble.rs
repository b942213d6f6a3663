//! Tokenizers in the formats that came before `tokenizer.json`.

use std::collections::BTreeMap;

use prost::Message;
use serde_json::Value;

use super::settings::{Class, TokenizerSettings};
use super::stages::prepend_scheme;
use super::{Added, Recipe, Splitting, VocabularyPiece};
use crate::read::read_bytes;
use crate::{Error, Files};

/// What is needed of SentencePiece's `ModelProto`.
#[derive(Message)]
struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<VocabularyPiece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    squeezes_spaces: Option<bool>,
}

/// The `tokenizer.json` that the model's other files amount to, if it has any. Its class's settings are yet to be applied.
pub(super) fn assemble(
    source: &Files,
    settings: &TokenizerSettings,
    declared: &BTreeMap<usize, Added>,
) -> Result<Option<Value>, Error> {
    let config = &settings.config;
    let mut adds_bos = false;
    let mut recipe = if let Some(path) = source.file("tokenizer.model")? {
        // SentencePiece models were trained with their BOS, so they get it unless the settings say otherwise.
        adds_bos = true;
        sentencepiece(&read_bytes(&path)?, settings).map_err(|problem| Error::bad_file(path, problem))?
    } else if let Some(vocabulary) = source.optional_config("vocab.json")? {
        let merges = source.text("merges.txt")?.ok_or_else(|| source.lacks("merges.txt"))?;
        let merges = merges.lines().filter(|line| !line.starts_with("#version"));
        let splitting = if settings.class == Class::Qwen2 { Splitting::Qwen2 } else { Splitting::Gpt2 };
        Recipe::byte_level(vocabulary.fields().clone(), merges, splitting, config.flag("add_prefix_space")?)
    } else if let Some(lines) = source.text("vocab.txt")? {
        // Other classes cut words by rules of their own, such as a Japanese dictionary's.
        if !matches!(settings.class, Class::Bert | Class::DistilBert) {
            let name = settings.declared_class.as_deref().unwrap_or("missing");
            return Err(config
                .error(format!(
                    "`tokenizer_class` is {name}, and only BertTokenizer's vocab.txt is supported; \
                save the tokenizer as tokenizer.json"
                ))
                .into());
        }
        let vocabulary = lines.lines().enumerate().map(|(id, line)| (line.to_owned(), id.into())).collect();
        Recipe::word_piece(vocabulary, settings.token("unk_token").unwrap_or_default())
    } else {
        return Ok(None);
    };

    recipe.added.extend(declared.clone());
    let adds_bos = config.optional("add_bos_token")?.unwrap_or(adds_bos);
    let adds_eos = config.flag("add_eos_token")?;
    let marker = |role: &str| settings.token(role).and_then(|token| Some((recipe.id_of(token)?, token.to_owned())));
    let first = marker("bos_token").filter(|_| adds_bos);
    let last = marker("eos_token").filter(|_| adds_eos);
    (recipe.first, recipe.last) = (first, last);
    Ok(Some(recipe.into_json()))
}

fn sentencepiece(bytes: &[u8], settings: &TokenizerSettings) -> Result<Recipe, String> {
    const BPE: i32 = 2;
    let SentencePiece { pieces, trainer, normalizer } =
        Message::decode(bytes).map_err(|error| format!("not a SentencePiece model: {error}"))?;
    if trainer.model_type != BPE || !normalizer.character_map.is_empty() || normalizer.squeezes_spaces != Some(false) {
        return Err(
            "only SentencePiece's BPE without normalisation is supported; save the tokenizer as tokenizer.json"
                .to_owned(),
        );
    }
    let setting = |key| settings.config.value(key).and_then(Value::as_bool);
    let adds_space = setting("add_prefix_space").or(normalizer.adds_space).unwrap_or(true);
    let is_generic = settings.class == Class::Generic;
    let is_legacy = setting("legacy").unwrap_or(is_generic);
    let mut recipe = Recipe::sentencepiece(&pieces, prepend_scheme(adds_space, is_legacy));
    if adds_space && is_legacy && is_generic {
        recipe.always_prepend();
    }
    Ok(recipe)
}
