//! Between text and tokens: the model's own tokenizer, chat template and end tokens.

mod characters;
mod spelling;
mod stop;
mod template;

pub(crate) use characters::Characters;
pub(crate) use stop::StopFilter;
use tailrace_core::{Error, Prompt};
use tailrace_model::TextFiles;
use tokenizers::Tokenizer;

use self::spelling::Spellings;
use self::template::ChatTemplate;

#[derive(Debug, thiserror::Error)]
#[error("tokenizer.json: {0}")]
pub struct TextError(String);

pub struct Text {
    tokenizer: Tokenizer,
    spellings: Spellings,
    /// A model whose template is missing or broken still continues plain text.
    template: Result<ChatTemplate, Error>,
    end_ids: Vec<u32>,
}

pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// What was tokenised, unless the prompt came as ids.
    pub text: Option<String>,
}

impl Text {
    pub fn new(files: TextFiles) -> Result<Self, TextError> {
        let unusable = |error: tokenizers::Error| TextError(error.to_string());
        let mut tokenizer: Tokenizer = files.tokenizer.parse().map_err(unusable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        let mut end_ids = files.end_ids;
        end_ids.extend(files.special_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        let template = match files.chat_template {
            Some(source) => ChatTemplate::new(source, files.special_tokens),
            None => {
                Err(Error::invalid("this model has no chat template; send a plain prompt, or use an instruct model"))
            }
        };
        Ok(Self { spellings: Spellings::new(&tokenizer)?, tokenizer, template, end_ids })
    }

    /// Whether every token that both have is spelled alike.
    pub fn shares_tokens_with(&self, other: &Self) -> bool {
        let count = self.tokenizer.get_vocab_size(false).min(other.tokenizer.get_vocab_size(false)) as u32;
        (0..count).all(|id| self.spelling(id) == other.spelling(id) || self.is_special(id) && other.is_special(id))
    }

    pub(crate) fn has_chat_template(&self) -> bool {
        self.template.is_ok()
    }

    pub(crate) fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// Text that is plainly longer than `max_tokens` is refused without the work of tokenising it.
    pub(crate) fn encode(&self, prompt: &Prompt, max_tokens: usize) -> Result<Encoded, Error> {
        let (text, add_special_tokens) = match prompt {
            Prompt::Tokens(ids) => return Ok(Encoded { ids: ids.clone(), text: None }),
            Prompt::Text(text) => (text.clone(), true),
            // The template writes its own BOS.
            Prompt::Chat(messages) => (self.template.as_ref().map_err(Error::clone)?.render(messages)?, false),
            _ => return Err(Error::invalid("this kind of prompt is not supported")),
        };
        let fewest = text.len() / self.spellings.longest();
        if fewest > max_tokens {
            let message =
                format!("the prompt has over {fewest} tokens, and the context holds {max_tokens}; shorten the prompt");
            return Err(Error::invalid(message));
        }
        match self.tokenizer.encode_fast(text.as_str(), add_special_tokens) {
            Ok(encoding) => Ok(Encoded { ids: encoding.get_ids().to_vec(), text: Some(text) }),
            Err(error) => Err(Error::invalid(format!("the prompt cannot be tokenised: {error}"))),
        }
    }

    pub(crate) fn spelling(&self, id: u32) -> &[u8] {
        self.spellings.bytes(id)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.spellings.is_special(id)
    }

    /// Decodes what follows `ids`.
    pub(crate) fn characters_after(&self, ids: &[u32]) -> Characters {
        Characters::new(self.spellings.drops_first_space() && ids.iter().all(|&id| self.is_special(id)))
    }
}
