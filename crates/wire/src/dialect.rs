//! The dialects' names.

use std::fmt;
use std::str::FromStr;

use tailrace_core::Error;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    #[default]
    Tgi,
    Lmi,
    LmiOutputs,
    JumpStart,
    OpenAi,
    TorchServe,
    Text,
    Labels,
    /// Hugging Face's Text Embeddings Inference.
    Tei,
    /// OpenAI's Responses API.
    Responses,
    /// Anthropic's.
    Messages,
    /// Bedrock's.
    Converse,
}

/// The others follow from a route or from `bedrock://`, and cannot be asked for.
const NAMES: [(&str, Dialect); 9] = [
    ("tgi", Dialect::Tgi),
    ("lmi", Dialect::Lmi),
    ("lmi-outputs", Dialect::LmiOutputs),
    ("jumpstart", Dialect::JumpStart),
    ("openai", Dialect::OpenAi),
    ("torchserve", Dialect::TorchServe),
    ("text", Dialect::Text),
    ("labels", Dialect::Labels),
    ("tei", Dialect::Tei),
];

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = NAMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(&name.trim().replace('_', "-")));
        let names = || NAMES.map(|(name, _)| name).join(", ");
        found
            .map(|(_, dialect)| dialect)
            .ok_or_else(|| Error::invalid(format!("there is no dialect `{name}`; there are {}", names())))
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|(_, dialect)| dialect == self) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "{self:?}"),
        }
    }
}
