//! The tokens that a model's other files add to those of its `tokenizer.json`.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::TokenizerFile;
use super::settings::{ADDED_TOKENS, Class, TokenizerSettings, spelling};
use crate::{Error, Files};

/// A token that is found in the text before that is split.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Added {
    pub content: String,
    pub special: bool,
    single_word: bool,
    lstrip: bool,
    pub rstrip: bool,
    /// It is looked for in the normalised text.
    normalized: bool,
}

/// An entry of `added_tokens` in `tokenizer.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct Numbered {
    pub id: usize,
    #[serde(flatten)]
    pub token: Added,
}

impl Added {
    pub fn new(content: &str, special: bool) -> Self {
        Self { content: content.to_owned(), special, ..Self::default() }
    }

    /// From a spelling, or an object of flags. Only a token that is not special is normalised by default.
    fn parse(token: &Value, is_special: bool) -> Option<Self> {
        let flag = |key: &str| token[key].as_bool();
        let special = is_special || flag("special") == Some(true);
        Some(Self {
            content: spelling(token)?.to_owned(),
            special,
            single_word: flag("single_word") == Some(true),
            lstrip: flag("lstrip") == Some(true),
            rstrip: flag("rstrip") == Some(true),
            normalized: flag("normalized").unwrap_or(!special),
        })
    }
}

/// The spellings of all tokens that the settings call special.
fn special_spellings(settings: &TokenizerSettings) -> Vec<&str> {
    let named = settings.named_tokens().into_iter().map(|(_, token)| token);
    named.chain(settings.listed_tokens()).filter_map(spelling).collect()
}

/// By id: the tokens of `added_tokens_decoder`, or else of the older `added_tokens.json`.
pub(super) fn declared(source: &Files, settings: &TokenizerSettings) -> Result<BTreeMap<usize, Added>, Error> {
    let mut tokens = BTreeMap::new();
    if let Some(described) = settings.config.optional::<BTreeMap<String, Value>>(ADDED_TOKENS)? {
        for (id, token) in described {
            let problem = || settings.config.error(format!("`{ADDED_TOKENS}` must map ids to tokens; see `{id}`"));
            let (id, token) = id.parse().ok().zip(Added::parse(&token, false)).ok_or_else(problem)?;
            tokens.insert(id, token);
        }
    } else if !source.is_compiled()?
        && let Some(ids) = source.optional_config("added_tokens.json")?
    {
        let special = HashSet::<&str>::from_iter(special_spellings(settings));
        for content in ids.fields().keys() {
            let is_special = special.contains(content.as_str());
            tokens.insert(ids.required(content)?, Added { normalized: !is_special, ..Added::new(content, is_special) });
        }
    }
    Ok(tokens)
}

/// Added tokens in the order in which they were first given. A later entry for a spelling replaces its flags.
#[derive(Default)]
struct AddedList {
    tokens: Vec<Added>,
    index_of: HashMap<String, usize>,
}

impl AddedList {
    fn get(&self, content: &str) -> Option<&Added> {
        self.index_of.get(content).map(|&index| &self.tokens[index])
    }

    fn put(&mut self, token: Added) {
        match self.index_of.get(&token.content) {
            Some(&index) => self.tokens[index] = token,
            None if token.content.is_empty() => {}
            None => {
                self.index_of.insert(token.content.clone(), self.tokens.len());
                self.tokens.push(token);
            }
        }
    }
}

/// Adds the `declared` tokens and the special ones to the file's own.
pub(super) fn add(
    file: &mut TokenizerFile,
    mut declared: BTreeMap<usize, Added>,
    settings: &TokenizerSettings,
    class: Class,
) -> Result<(), Error> {
    let own = file.added_tokens()?;
    let mut list = AddedList::default();
    for Numbered { id, token } in &own {
        // `tokenizer.json` overrides `added_tokens.json`, and `added_tokens_decoder` overrides both.
        if settings.config.value(ADDED_TOKENS).is_none() {
            declared.insert(*id, token.clone());
        }
        list.put(token.clone());
    }

    let named = Vec::from_iter(settings.named_tokens().into_iter().map(|(_, token)| token));
    let has_role = HashSet::<&str>::from_iter(named.iter().copied().filter_map(spelling));
    for mut token in declared.into_values() {
        // The generic class leaves the flags of a token that the file already has.
        if class != Class::Generic || list.get(&token.content) != Some(&token) {
            token.special |= has_role.contains(token.content.as_str());
            list.put(token);
        }
    }
    for token in named.into_iter().chain(settings.listed_tokens()).filter_map(|token| Added::parse(token, true)) {
        if class == Class::Qwen2 {
            // This class adds each special token once more, without its flags.
            list.put(Added::new(&token.content, true));
        } else if list.get(&token.content).is_none() {
            list.put(token);
        }
    }

    if !list.tokens.iter().eq(own.iter().map(|numbered| &numbered.token)) {
        let numbered = number(list.tokens, &file.stage("model")?["vocab"]);
        file.set_stage("added_tokens", json!(numbered))?;
    }
    Ok(())
}

/// As in transformers, a token that the vocabulary lacks takes the next free id, whichever id was declared for it.
fn number(tokens: Vec<Added>, vocabulary: &Value) -> Vec<Numbered> {
    let ids: HashMap<&str, usize> = match vocabulary {
        Value::Object(ids) => ids.iter().filter_map(|(token, id)| Some((&**token, id.as_u64()? as usize))).collect(),
        // A unigram model lists its pieces, each with a score.
        Value::Array(pieces) => pieces.iter().filter_map(|piece| piece[0].as_str()).zip(0..).collect(),
        _ => HashMap::new(),
    };
    let mut free_ids = ids.len()..;
    let numbered = |token: Added| {
        let id = ids.get(token.content.as_str()).copied().or_else(|| free_ids.next())?;
        Some(Numbered { id, token })
    };
    tokens.into_iter().filter_map(numbered).collect()
}
