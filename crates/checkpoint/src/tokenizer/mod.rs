//! Tokenizers in the formats that came before `tokenizer.json`.

mod recipe;

use std::collections::BTreeMap;

use prost::Message;
pub(crate) use recipe::{Added, Piece, Recipe, Splitting, kind};
use serde_json::{Value, json};

use crate::config::read_bytes;
use crate::text::spelling;
use crate::{Config, Error, Source};

/// What is needed of SentencePiece's `ModelProto`.
#[derive(Message)]
struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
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

/// What a family's tokenizer class sets by itself.
pub(crate) fn defaults(model_type: &str) -> Value {
    let tokens =
        |bos: &str, eos: &str, unknown: &str| json!({"bos_token": bos, "eos_token": eos, "unk_token": unknown});
    match model_type {
        "bert" | "distilbert" => json!({
            "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]", "pad_token": "[PAD]", "mask_token": "[MASK]",
        }),
        "roberta" => {
            json!({"cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "mask_token": "<mask>"})
        }
        "gpt2" | "gptj" | "gpt_neox" => tokens("<|endoftext|>", "<|endoftext|>", "<|endoftext|>"),
        "qwen2" | "qwen3" | "qwen3_moe" => json!({"eos_token": "<|endoftext|>"}),
        "gemma2" | "gemma3" | "gemma3_text" => tokens("<bos>", "<eos>", "<unk>"),
        _ => tokens("<s>", "</s>", "<unk>"),
    }
}

/// The `tokenizer.json` that the model's other files amount to, if it has any.
pub(crate) fn assemble(source: &Source, model_type: &str, settings: &Config) -> Result<Option<String>, Error> {
    let token = |key: &str| settings.value(key).and_then(spelling);
    let mut adds_bos = false;
    let mut recipe = if let Some(path) = source.file("tokenizer.model")? {
        adds_bos = true;
        sentencepiece(&read_bytes(&path)?, settings).map_err(|problem| Error::bad_file(path, problem))?
    } else if let Some(vocabulary) = source.table("vocab.json")? {
        let merges = source.text("merges.txt")?.ok_or_else(|| source.lacks("merges.txt"))?;
        let merges = merges.lines().filter(|line| !line.starts_with("#version"));
        let splitting = if model_type.starts_with("qwen") { Splitting::Qwen2 } else { Splitting::Gpt2 };
        Recipe::byte_level(vocabulary.fields().clone(), merges, splitting, settings.flag("add_prefix_space")?)
    } else if let Some(lines) = source.text("vocab.txt")? {
        let normalizer = json!({
            "type": "BertNormalizer", "clean_text": true, "strip_accents": settings.optional::<bool>("strip_accents")?,
            "handle_chinese_chars": settings.optional("tokenize_chinese_chars")?.unwrap_or(true),
            "lowercase": settings.optional("do_lower_case")?.unwrap_or(true),
        });
        let vocabulary = lines.lines().enumerate().map(|(id, line)| (line.to_owned(), id.into())).collect();
        Recipe::word_piece(vocabulary, normalizer, token("unk_token").unwrap_or_default())
    } else {
        return Ok(None);
    };

    if let Some(added) = source.table("added_tokens.json")? {
        for content in added.fields().keys() {
            recipe.added.insert(added.required(content)?, Added::new(content, false));
        }
    }
    let named = settings.fields().iter().filter(|(key, _)| key.ends_with("_token")).map(|(_, token)| token);
    let listed =
        ["additional_special_tokens", "extra_special_tokens"].map(|key| settings.value(key).and_then(Value::as_array));
    for content in named.chain(listed.into_iter().flatten().flatten()).filter_map(spelling) {
        recipe.added.extend(recipe.id_of(content).map(|id| (id, Added::new(content, true))));
    }
    let described: BTreeMap<String, Added> = settings.optional("added_tokens_decoder")?.unwrap_or_default();
    recipe.added.extend(described.into_iter().filter_map(|(id, added)| Some((id.parse().ok()?, added))));

    let keys = match token("cls_token") {
        Some(_) => [Some("cls_token"), Some("sep_token")],
        None => [
            settings.optional("add_bos_token")?.unwrap_or(adds_bos).then_some("bos_token"),
            settings.flag("add_eos_token")?.then_some("eos_token"),
        ],
    };
    [recipe.first, recipe.last] =
        keys.map(|key| token(key?).and_then(|token| Some((recipe.id_of(token)?, token.to_owned()))));
    Ok(Some(recipe.into_json().to_string()))
}

fn sentencepiece(bytes: &[u8], settings: &Config) -> Result<Recipe, String> {
    const BPE: i32 = 2;
    let SentencePiece { pieces, trainer, normalizer } =
        Message::decode(bytes).map_err(|error| format!("not a SentencePiece model: {error}"))?;
    if trainer.model_type != BPE || !normalizer.character_map.is_empty() || normalizer.squeezes_spaces != Some(false) {
        return Err(
            "only SentencePiece's BPE without normalisation is supported; save the tokenizer as tokenizer.json"
                .to_owned(),
        );
    }
    let setting = |key| settings.value(key).and_then(Value::as_bool);
    let prepend = match (setting("add_prefix_space").or(normalizer.adds_space), setting("legacy")) {
        (Some(false), _) => "never",
        (_, Some(true)) => "always",
        _ => "first",
    };
    Ok(Recipe::sentencepiece(&pieces, prepend))
}
