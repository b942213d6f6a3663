//! Between text and tokens: the model's own tokenizer, chat template and end tokens.

mod characters;
mod filters;
mod operators;
mod printf;
mod python;
mod spelling;
mod template;

use std::sync::Arc;

pub(crate) use characters::Characters;
use tailrace_core::{ChatOptions, Error, Message, NextTurn, Prompt, Request, TokenSpan, ToolChoice, filled};
use tailrace_model::{GenerationDefaults, TextFiles};
use tokenizers::Tokenizer;

use self::spelling::Spellings;
use self::template::ChatTemplate;
use crate::reply::{CallForm, Reasoning, THINK};

/// Tokenising a text from its middle gets only its first few tokens wrong.
const CUT_MARGIN_TOKENS: usize = 64;

/// Keeping offsets takes a tokenizer about 100 bytes for each one of text.
const MAX_SPANNED_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("tokenizer.json: {0}")]
pub struct TextError(String);

pub struct Text {
    tokenizer: Tokenizer,
    spellings: Spellings,
    /// A model whose template is missing or broken still continues plain text.
    template: Result<ChatTemplate, Error>,
    tool_template: Option<Result<ChatTemplate, Error>>,
    end_ids: Vec<u32>,
    generation: Arc<GenerationDefaults>,
}

pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// What was tokenised, unless the prompt came as ids.
    pub text: Option<String>,
    pub reasoning: Reasoning,
    /// Unless the answer can have no calls.
    pub call_form: Option<CallForm>,
}

fn read_tokenizer(file: &str) -> Result<Tokenizer, TextError> {
    let unusable = |error: tokenizers::Error| TextError(error.to_string());
    let mut tokenizer: Tokenizer = file.parse().map_err(unusable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
    Ok(tokenizer)
}

pub(crate) fn model_tokenizer(files: &TextFiles) -> Result<Tokenizer, TextError> {
    let mut tokenizer = read_tokenizer(&files.tokenizer)?;
    tokenizer.set_encode_special_tokens(files.encoding.splits_special_tokens);
    Ok(tokenizer)
}

pub(crate) fn tokenize(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
    let encoding = tokenizer.encode_fast(text, add_special_tokens);
    Ok(encoding.map_err(|error| Error::invalid(format!("the prompt cannot be tokenised: {error}")))?.get_ids().to_vec())
}

/// From the contents of a `tokenizer.json`: a function of a text, and of whether it gets special tokens as a prompt does.
pub fn token_counter(file: &str) -> Result<impl Fn(&str, bool) -> Option<usize> + Send + Sync + use<>, TextError> {
    let tokenizer = read_tokenizer(file)?;
    Ok(move |text: &str, is_prompt| tokenize(&tokenizer, text, is_prompt).ok().map(|ids| ids.len()))
}

pub(crate) fn token_spans(tokenizer: &Tokenizer, text: &str) -> Result<Vec<TokenSpan>, Error> {
    if text.len() > MAX_SPANNED_BYTES {
        return Err(Error::invalid(format!("at most {MAX_SPANNED_BYTES} bytes can be tokenised; got {}", text.len())));
    }
    let encoding = tokenizer
        .encode(text, true)
        .map_err(|error| Error::invalid(format!("the text cannot be tokenised: {error}")))?;
    let span = |(&id, &(start, end))| filled!(TokenSpan { id, bytes: start..end });
    Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(span).collect())
}

impl Text {
    pub fn new(files: TextFiles) -> Result<Self, TextError> {
        let tokenizer = model_tokenizer(&files)?;
        let mut end_ids = files.end_ids;
        end_ids.extend(files.special_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        let compile = |source| ChatTemplate::new(source, files.special_tokens.clone());
        let missing =
            "this model has no chat template; send a plain prompt, use an instruct model, or give --chat-template";
        Ok(Self {
            spellings: Spellings::new(&tokenizer)?,
            tokenizer,
            template: files.chat_template.map_or(Err(Error::invalid(missing)), compile),
            tool_template: files.tool_template.map(compile),
            end_ids,
            generation: Arc::new(files.generation),
        })
    }

    /// Why it cannot chat.
    pub fn template_error(&self) -> Option<&Error> {
        self.template.as_ref().err()
    }

    /// Whether every token that both have is spelled alike.
    pub fn shares_tokens_with(&self, other: &Self) -> bool {
        let count = self.tokenizer.get_vocab_size(false).min(other.tokenizer.get_vocab_size(false)) as u32;
        (0..count).all(|id| self.spelling(id) == other.spelling(id) || self.is_special(id) && other.is_special(id))
    }

    pub(crate) fn generation_defaults(&self) -> &Arc<GenerationDefaults> {
        &self.generation
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    pub(crate) fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    pub(crate) fn token_spans(&self, text: &str) -> Result<Vec<TokenSpan>, Error> {
        token_spans(&self.tokenizer, text)
    }

    /// A chat as a prompt for someone else's tokenizer, which will add its own BOS.
    pub(crate) fn chat_as_text(&self, messages: &[Message], chat: &ChatOptions) -> Result<String, Error> {
        let text = self.template.as_ref().map_err(Error::clone)?.render(messages, chat)?;
        let added = tokenize(&self.tokenizer, "", true)?.first().and_then(|&id| self.tokenizer.id_to_token(id));
        Ok(text.strip_prefix(&added.unwrap_or_default()).unwrap_or(&text).to_owned())
    }

    pub(crate) fn encode(&self, request: &Request, max_tokens: usize) -> Result<Encoded, Error> {
        let mut prompt = Encoded { ids: Vec::new(), text: None, reasoning: Reasoning::Never, call_form: None };
        match &request.prompt {
            Prompt::Tokens(ids) => prompt.ids = ids.clone(),
            Prompt::Text(text) => prompt.text = Some(text.clone()),
            Prompt::Chat(messages) => {
                let (chat, has_tools) = (&request.chat, !request.chat.tools.is_empty());
                let template = self
                    .tool_template
                    .as_ref()
                    .filter(|_| has_tools)
                    .unwrap_or(&self.template)
                    .as_ref()
                    .map_err(Error::clone)?;
                if has_tools && chat.tool_choice != ToolChoice::None {
                    let unknown = "this model's chat template writes tool calls in none of the Hermes, Llama 3 and Mistral forms; \
                        leave out `tools`, or give --chat-template";
                    prompt.call_form = Some(template.call_form.ok_or_else(|| Error::invalid(unknown))?);
                }
                let text = prompt.text.insert(template.render(messages, chat)?);
                if template.has_reasoning || self.id_of(THINK[1]).is_some() {
                    let continued = messages.last().filter(|_| chat.next_turn == NextTurn::Continued);
                    let is_open = |last: &Message| last.content.rfind(THINK[0]) > last.content.rfind(THINK[1]);
                    prompt.reasoning = if text.trim_end().ends_with(THINK[0]) || continued.is_some_and(is_open) {
                        Reasoning::Begun
                    } else {
                        Reasoning::Maybe
                    };
                }
            }
            _ => return Err(Error::invalid("this kind of prompt is not supported")),
        }
        let kept = request.truncate.unwrap_or(usize::MAX);
        if let Some(text) = &prompt.text {
            // A template writes its own BOS.
            let add_special_tokens = request.add_special_tokens.unwrap_or(!matches!(request.prompt, Prompt::Chat(_)));
            prompt.ids = tokenize(&self.tokenizer, self.worth_tokenizing(text, kept, max_tokens)?, add_special_tokens)?;
        }
        if prompt.ids.len() > kept {
            prompt.ids.drain(..prompt.ids.len() - kept);
            prompt.text = None;
        }
        Ok(prompt)
    }

    /// Text that is plainly longer than the `kept` tokens is cut, and than `max_tokens` refused, without the work of tokenising it.
    fn worth_tokenizing<'a>(&self, text: &'a str, kept: usize, max_tokens: usize) -> Result<&'a str, Error> {
        let longest = self.spellings.longest();
        let fewest = kept.min(text.len() / longest);
        if fewest > max_tokens {
            let message =
                format!("the prompt has over {fewest} tokens, and the context holds {max_tokens}; shorten the prompt");
            return Err(Error::invalid(message));
        }
        let needed = kept.saturating_add(CUT_MARGIN_TOKENS).saturating_mul(longest);
        Ok(&text[text.floor_char_boundary(text.len().saturating_sub(needed))..])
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
