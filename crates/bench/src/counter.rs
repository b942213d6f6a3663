//! Counts the tokens of a text, and says how they were counted.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Counts tokens where the endpoint does not.
#[derive(Clone)]
pub enum Counter {
    None,
    /// Four for every three words, as FMBench has it.
    Estimate,
    Tokenizer(Arc<CountTokens>),
}

/// The flag says that the text is a prompt, and so gets the special tokens.
type CountTokens = dyn Fn(&str, bool) -> Option<usize> + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CountedBy {
    Endpoint,
    Tokenizer,
    Estimate,
}

impl Counter {
    pub(crate) fn count(&self, text: &str, is_prompt: bool) -> Option<(usize, CountedBy)> {
        match self {
            Self::None => None,
            Self::Estimate => Some(((text.split_whitespace().count() * 4).div_ceil(3), CountedBy::Estimate)),
            Self::Tokenizer(count) => Some((count(text, is_prompt)?, CountedBy::Tokenizer)),
        }
    }
}
