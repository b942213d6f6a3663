//! The tokenizer's files, from GGUF metadata.

use serde_json::{Value, json};

use crate::tokenizer::{Added, Recipe, Splitting, VocabularyPiece, kind};
use crate::{Config, Error};

#[derive(Clone, Copy, PartialEq)]
enum Model {
    SentencePiece,
    /// SentencePiece's spelling, with a list of merges in place of scores.
    Gemma4,
    ByteLevel,
}

const MODELS: [(&str, Model); 3] =
    [("llama", Model::SentencePiece), ("gemma4", Model::Gemma4), ("gpt2", Model::ByteLevel)];

const SPLITTINGS: [(&str, Splitting); 18] = [
    ("gpt-2", Splitting::Gpt2),
    ("granite-docling", Splitting::Gpt2),
    ("smollm", Splitting::Digits),
    ("refact", Splitting::Digits),
    ("llama-bpe", Splitting::Llama3),
    ("llama3", Splitting::Llama3),
    ("dbrx", Splitting::Llama3),
    ("smaug-bpe", Splitting::Llama3),
    ("lfm2", Splitting::Llama3),
    ("glm4", Splitting::Llama3),
    ("glm5", Splitting::Llama3),
    ("qwen2", Splitting::Qwen2),
    ("deepseek-r1-qwen", Splitting::Qwen2),
    ("qwen35", Splitting::Qwen35),
    ("deepseek-v3", Splitting::DeepSeek3),
    ("tekken", Splitting::Tekken),
    ("pixtral", Splitting::Tekken),
    ("gpt-4o", Splitting::Gpt4o),
];

/// A file names one end token, where its checkpoint listed those that end a turn too.
const END_TOKENS: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
];
/// In gpt-oss, `<|end|>` ends only one of a turn's messages.
const GPT_OSS_END_TOKENS: [&str; 3] = ["<|return|>", "<|call|>", "<|endoftext|>"];

/// The id and spelling of `bos`, `eos` and so on.
fn special(metadata: &Config, role: &str) -> Option<(usize, String)> {
    let id = metadata.value(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64()? as usize;
    Some((id, metadata.value("tokenizer.ggml.tokens")?.get(id)?.as_str()?.to_owned()))
}

pub(super) fn refuse_unsupported(metadata: &Config) -> Result<(), Error> {
    if metadata.choice("tokenizer.ggml.model", &MODELS)? == Some(Model::ByteLevel) {
        metadata.choice("tokenizer.ggml.pre", &SPLITTINGS)?;
    }
    Ok(())
}

pub(super) fn tokenizer(metadata: &Config) -> Result<Value, Error> {
    let tokens: Vec<String> = metadata.required("tokenizer.ggml.tokens")?;
    let kinds: Vec<i32> = metadata.optional("tokenizer.ggml.token_type")?.unwrap_or_default();
    let scores: Vec<f32> = metadata.optional("tokenizer.ggml.scores")?.unwrap_or_default();
    let piece = |(id, text)| VocabularyPiece {
        text,
        score: scores.get(id).copied().unwrap_or(0.0),
        kind: kinds.get(id).copied().unwrap_or(kind::NORMAL),
    };
    let mut pieces: Vec<_> = tokens.into_iter().enumerate().map(piece).collect();
    let model = metadata.choice("tokenizer.ggml.model", &MODELS)?.unwrap_or(Model::ByteLevel);
    let setting = |key, default| metadata.optional(key).map(|value| value.unwrap_or(default));
    let says = |key, names: &[&str]| metadata.value(key).is_some_and(|value| names.iter().any(|name| value == name));
    let mut recipe = if model == Model::SentencePiece {
        // The converter spells the user's own pieces with real spaces.
        pieces.iter_mut().for_each(|piece| piece.text = piece.text.replace(' ', "▁"));
        let adds_space = setting("tokenizer.ggml.add_space_prefix", true)?;
        let mut recipe = Recipe::sentencepiece(&pieces, if adds_space { "always" } else { "never" });
        if adds_space {
            recipe.always_prepend();
        }
        // The file does not say that Phi-3's markers swallow the white space after them.
        if says("general.architecture", &["phi3"]) {
            let keeps_space = |token: &str| ["<unk>", "<s>", "<|endoftext|>"].contains(&token);
            recipe.added.values_mut().for_each(|added| added.rstrip = !keeps_space(&added.content));
        }
        recipe
    } else if model == Model::Gemma4 {
        let merges: Vec<String> = metadata.required("tokenizer.ggml.merges")?;
        Recipe::with_merges(&pieces, merges.iter().filter_map(|merge| merge.split_once(' ')), "never")
    } else {
        let splitting = metadata.choice("tokenizer.ggml.pre", &SPLITTINGS)?;
        let vocabulary = pieces.iter().enumerate().map(|(id, piece)| (piece.text.clone(), id.into())).collect();
        let merges: Vec<String> = metadata.required("tokenizer.ggml.merges")?;
        let mut recipe = Recipe::byte_level(
            vocabulary,
            merges.iter().map(String::as_str),
            splitting.unwrap_or(Splitting::Gpt2),
            false,
        );
        recipe.added.extend(Added::among(&pieces));
        recipe
    };
    let adds_bos = setting(
        "tokenizer.ggml.add_bos_token",
        model != Model::ByteLevel || says("tokenizer.ggml.pre", &["llama-bpe", "llama3", "lfm2"]),
    )?;
    recipe.first = special(metadata, "bos").filter(|_| adds_bos);
    recipe.last =
        special(metadata, "eos").filter(|_| matches!(setting("tokenizer.ggml.add_eos_token", false), Ok(true)));
    Ok(recipe.into_json())
}

pub(super) fn tokenizer_config(metadata: &Config) -> Value {
    let spelled = |role| special(metadata, role).map(|(_, token)| token);
    let template = |name, key| json!({"name": name, "template": metadata.value(key)});
    json!({
        "bos_token": spelled("bos"), "eos_token": spelled("eos"), "unk_token": spelled("unknown"), "pad_token": spelled("padding"),
        "chat_template": [template("default", "tokenizer.chat_template"), template("tool_use", "tokenizer.chat_template.tool_use")],
    })
}

pub(super) fn generation_config(metadata: &Config) -> Result<Value, Error> {
    let tokens: Vec<String> = metadata.required("tokenizer.ggml.tokens")?;
    let is_gpt_oss = metadata.value("general.architecture").is_some_and(|name| name == "gpt-oss");
    let end_tokens = if is_gpt_oss { &GPT_OSS_END_TOKENS[..] } else { &END_TOKENS };
    let known = (0..tokens.len()).filter(|&id| end_tokens.contains(&tokens[id].as_str()));
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(special(metadata, role)?.0));
    let sampling = |key: &str| metadata.value(&format!("general.sampling.{key}"));
    Ok(json!({
        "eos_token_id": Vec::from_iter(named.chain(known)),
        "temperature": sampling("temp"), "top_k": sampling("top_k"), "top_p": sampling("top_p"), "min_p": sampling("min_p"),
        "repetition_penalty": sampling("penalty_repeat"),
        "suppress_tokens": metadata.value("tokenizer.ggml.suppress_tokens"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_of_gpt_oss_goes_on_after_the_end_of_a_message() {
        let end_tokens = |architecture: &str| {
            let tokens = ["<|end|>", "<|return|>", "<|call|>"];
            let metadata = json!({"general.architecture": architecture, "tokenizer.ggml.tokens": tokens});
            generation_config(&Config::parse("".into(), &metadata.to_string()).unwrap()).unwrap()["eos_token_id"].take()
        };
        assert_eq!([end_tokens("gpt-oss"), end_tokens("phi3")], [json!([1, 2]), json!([0])]);
    }

    /// The ids are those that SentencePiece's rules give.
    #[test]
    fn sentencepiece_keeps_leading_spaces_and_the_users_own_pieces() {
        let ids = |architecture: &str, text: &str| {
            let metadata = json!({
                "general.architecture": architecture,
                "tokenizer.ggml.model": "llama",
                "tokenizer.ggml.tokens": ["<unk>", "▁", "a", "▁a", "   ", "<|user|>", "  "],
                "tokenizer.ggml.token_type": [2, 1, 1, 1, 4, 3, 4],
                "tokenizer.ggml.scores": [0, 0, 0, 0, -1000, 0, -1000],
            });
            let file = tokenizer(&Config::parse("".into(), &metadata.to_string()).unwrap()).unwrap().to_string();
            file.parse::<tokenizers::Tokenizer>().unwrap().encode(text, false).unwrap().get_ids().to_vec()
        };
        assert_eq!(ids("llama", "a"), [3]);
        assert_eq!(ids("llama", " a"), [6, 2]);
        assert_eq!(ids("llama", "a   a"), [3, 4, 2]);
        assert_eq!(ids("phi3", "<|user|>\na"), [5, 3]);
    }
}
