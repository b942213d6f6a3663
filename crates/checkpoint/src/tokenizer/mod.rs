//! A model's tokenizer as one `tokenizer.json`, with all that transformers applies on top of that file.
//!
//! Applying the settings to the result changes nothing more, so a compiled model can store the result beside them.

mod added;
mod assemble;
mod recipe;
mod settings;
mod stages;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub(crate) use added::Added;
pub(crate) use recipe::{Recipe, Splitting, VocabularyPiece, kind};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
pub(crate) use settings::TokenizerSettings;

use self::added::Numbered;
use self::settings::Class;
use crate::{Error, Files};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";

/// `None` if the model has no tokenizer in any format.
pub(crate) fn load(source: &Files, settings: &TokenizerSettings) -> Result<Option<String>, Error> {
    let declared = added::declared(source, settings)?;
    let (path, text) = match source.read(TOKENIZER_FILE)? {
        Some(found) => found,
        None => match assemble::assemble(source, settings, &declared)? {
            Some(assembled) => (source.name().into(), assembled.to_string()),
            None => return Ok(None),
        },
    };
    let mut file = TokenizerFile::parse(path, &text)?;
    // Llama's class is for SentencePiece, and byte-level tokenizers that declare it do so by mistake.
    let is_misdeclared = settings.class == Class::Llama && text.contains("\"ByteLevel\"");
    let class = if is_misdeclared { Class::Generic } else { settings.class };
    added::add(&mut file, declared, settings, class)?;
    stages::apply(&mut file, settings, class)?;
    if file.is_changed { file.to_text().map(Some) } else { Ok(Some(text)) }
}

/// A `tokenizer.json` whose parts are parsed only when they are asked for, since its vocabulary is large.
struct TokenizerFile {
    path: PathBuf,
    parts: BTreeMap<String, Box<RawValue>>,
    is_changed: bool,
}

impl TokenizerFile {
    fn parse(path: PathBuf, text: &str) -> Result<Self, Error> {
        match serde_json::from_str(text) {
            Ok(parts) => Ok(Self { path, parts, is_changed: false }),
            Err(error) => Err(Error::bad_file(path, format!("not a valid JSON object: {error}"))),
        }
    }

    fn part<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, Error> {
        let text = self.parts.get(key).map_or("null", |part| part.get());
        let part: Option<T> = serde_json::from_str(text).map_err(|error| self.wrong(key, &error))?;
        Ok(part.unwrap_or_default())
    }

    /// Null if the file has no such stage.
    fn stage(&self, key: &str) -> Result<Value, Error> {
        self.part(key)
    }

    fn added_tokens(&self) -> Result<Vec<Numbered>, Error> {
        self.part("added_tokens")
    }

    fn set_stage(&mut self, key: &str, stage: Value) -> Result<(), Error> {
        if self.stage(key)? != stage {
            let part = to_raw_value(&stage).map_err(|error| self.wrong(key, &error))?;
            self.parts.insert(key.to_owned(), part);
            self.is_changed = true;
        }
        Ok(())
    }

    fn to_text(&self) -> Result<String, Error> {
        serde_json::to_string(&self.parts).map_err(|error| Error::bad_file(&self.path, error.to_string()))
    }

    fn wrong(&self, key: &str, error: &serde_json::Error) -> Error {
        Error::bad_file(&self.path, format!("`{key}` is wrong: {error}"))
    }
}
