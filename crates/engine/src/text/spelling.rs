//! The bytes of every token. Decoding from these is exact at any cut, which decoding lists of
//! tokens with the tokenizer is not: that loses leading spaces and halves of characters.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::Tokenizer;

use super::TextError;

/// No real vocabulary has ids this high, and the table has an entry for each id.
const MAX_ID: u32 = 1 << 22;

#[derive(Clone, Default)]
struct Entry {
    bytes: Box<[u8]>,
    special: bool,
}

pub(super) struct Spellings {
    entries: Vec<Entry>,
    longest: usize,
    drops_first_space: bool,
}

/// What a tokenizer's decoder does to each token.
#[derive(Default)]
struct Rules {
    /// Byte-level BPE writes each byte as one printable character.
    alphabet: Option<HashMap<char, u8>>,
    replacements: Vec<(String, String)>,
    /// `<0xE9>` is one byte.
    byte_fallback: bool,
    drops_first_space: bool,
}

impl Rules {
    fn add(&mut self, decoder: &Value) -> Result<(), TextError> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let unsupported = || {
            let kind = decoder["type"].as_str().unwrap_or("none");
            TextError(format!("its decoder ({kind}) is not supported; supported: byte-level BPE and SentencePiece"))
        };
        match decoder["type"].as_str() {
            Some("Sequence") => {
                return decoder["decoders"].as_array().into_iter().flatten().try_for_each(|inner| self.add(inner));
            }
            Some("ByteLevel") => self.alphabet = Some(byte_alphabet()),
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Replace") => {
                self.replacements
                    .push(text(&decoder["pattern"]["String"]).zip(text(&decoder["content"])).ok_or_else(unsupported)?);
            }
            Some("Metaspace") => {
                self.replacements.push((text(&decoder["replacement"]).ok_or_else(unsupported)?, " ".to_owned()));
                self.drops_first_space = decoder["prepend_scheme"] != "never";
            }
            Some("Strip") if decoder["content"] == " " && decoder["stop"] == 0 => {
                self.drops_first_space = decoder["start"] != 0
            }
            Some("Fuse") => {}
            _ => return Err(unsupported()),
        }
        Ok(())
    }

    fn spell(&self, mut token: String) -> Vec<u8> {
        let as_byte = || u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        if let Some(byte) = as_byte().filter(|_| self.byte_fallback && token.len() == "<0x00>".len()) {
            return vec![byte];
        }
        for (from, to) in &self.replacements {
            token = token.replace(from, to);
        }
        let from_alphabet = |alphabet: &HashMap<char, u8>| token.chars().map(|c| alphabet.get(&c).copied()).collect();
        self.alphabet.as_ref().and_then(from_alphabet).unwrap_or_else(|| token.into_bytes())
    }
}

/// Printable bytes stand for themselves; the others take the code points from 256 on, in order.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

impl Spellings {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, TextError> {
        let mut rules = Rules::default();
        rules.add(&serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default())?;
        let added = tokenizer.get_added_tokens_decoder();
        let mut entries = Vec::new();
        for (token, id) in tokenizer.get_vocab(true) {
            if id >= MAX_ID {
                return Err(TextError(format!("the token id {id} is over the limit of {MAX_ID}")));
            }
            let special = added.get(&id).is_some_and(|token| token.special);
            entries.resize(entries.len().max(id as usize + 1), Entry::default());
            entries[id as usize] =
                Entry { bytes: if special { token.into_bytes() } else { rules.spell(token) }.into(), special };
        }
        let longest = entries.iter().map(|entry| entry.bytes.len()).fold(1, usize::max);
        Ok(Self { entries, longest, drops_first_space: rules.drops_first_space })
    }

    /// A token's bytes. They are empty for the ids with which a model pads its vocabulary.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.entries.get(id as usize).map_or(&[], |entry| &entry.bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.entries.get(id as usize).is_some_and(|entry| entry.special)
    }

    pub fn longest(&self) -> usize {
        self.longest
    }

    /// Whether the tokenizer puts a space before a text, which is then no part of it.
    pub fn drops_first_space(&self) -> bool {
        self.drops_first_space
    }
}
