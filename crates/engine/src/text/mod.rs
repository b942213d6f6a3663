//! Between text and tokens: the model's own tokenizer, chat template and end tokens.

mod characters;
mod chat;
mod filters;
mod images;
mod operators;
mod printf;
mod python;
mod spelling;
mod template;

use std::sync::Arc;

pub(crate) use characters::Characters;
pub use chat::{ChatFeatures, ToolSupport};
pub(crate) use images::ImageTexts;
use tailrace_checkpoint::{GenerationDefaults, TextFiles};
use tailrace_core::{ChatOptions, Error, Message, Prompt, PromptToken, Request, TokenSpan};
pub(crate) use template::ChatTemplate;
use tokenizers::Tokenizer;

use self::chat::ChatFormat;
use self::spelling::Spellings;
use crate::syntax::{Layout, Vocabulary, known};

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
    template: Result<ChatFormat, Error>,
    tool_template: Option<Result<ChatFormat, Error>>,
    /// The token with which a new document begins.
    bos_id: Option<u32>,
    end_ids: Vec<u32>,
    generation: Arc<GenerationDefaults>,
}

pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// What was tokenised, unless the prompt came as ids.
    pub text: Option<String>,
    pub layout: Layout,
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

/// Makes a counter of tokens from the contents of a `tokenizer.json`. The counter takes a text, and whether that gets
/// special tokens as a prompt does.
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
    let span = |(&id, &(start, end))| TokenSpan { id, bytes: start..end };
    Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(span).collect())
}

pub(crate) fn spelled(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<PromptToken> {
    ids.iter().map(|&id| PromptToken { id, spelling: tokenizer.id_to_token(id).unwrap_or_default() }).collect()
}

pub(crate) fn detokenize(tokenizer: &Tokenizer, ids: &[u32]) -> Result<String, Error> {
    if let Some(id) = ids.iter().find(|&&id| tokenizer.id_to_token(id).is_none()) {
        return Err(Error::invalid(format!("this model's tokenizer has no token {id}")));
    }
    tokenizer.decode(ids, false).map_err(|error| Error::invalid(format!("the tokens cannot be decoded: {error}")))
}

impl Text {
    pub fn new(files: TextFiles) -> Result<Self, TextError> {
        let tokenizer = model_tokenizer(&files)?;
        let mut end_ids = files.end_ids;
        end_ids.extend(files.special_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        let is_in_template = |token: &&str| files.chat_template.as_ref().is_some_and(|source| source.contains(token));
        let unlisted = known::END_TOKENS.into_iter().filter(is_in_template).filter_map(|it| tokenizer.token_to_id(it));
        end_ids.extend(Vec::from_iter(unlisted.filter(|id| !end_ids.contains(id))));

        let is_token = |spelling: &str| tokenizer.token_to_id(spelling).is_some();
        let specials = tokenizer.get_added_tokens_decoder().into_values().filter(|token| token.special);
        let ends = end_ids.iter().filter_map(|&id| tokenizer.id_to_token(id)).collect();
        let vocabulary = Vocabulary::new(specials.map(|token| token.content), ends);
        let compile = |source| ChatFormat::new(source, files.special_tokens.clone(), &vocabulary, is_token);
        let missing =
            "this model has no chat template; send a plain prompt, use an instruct model, or give --chat-template";
        let template = files.chat_template.map_or(Err(Error::invalid(missing)), compile);
        if let Ok(template) = &template {
            let eos = files.special_tokens.get("eos_token");
            let goes_on = |token: String| Some(&token) != eos && template.syntax().ends_only_a_message(&token);
            end_ids.retain(|&id| !tokenizer.id_to_token(id).is_some_and(goes_on));
        }
        Ok(Self {
            spellings: Spellings::new(&tokenizer)?,
            template,
            tool_template: files.tool_template.map(compile),
            bos_id: files.special_tokens.get("bos_token").and_then(|token| tokenizer.token_to_id(token)),
            tokenizer,
            end_ids,
            generation: Arc::new(files.generation),
        })
    }

    /// Why the model cannot chat, if it cannot.
    pub fn template_error(&self) -> Option<&Error> {
        self.template.as_ref().err()
    }

    /// `None` if the model cannot chat.
    pub fn chat_features(&self) -> Option<ChatFeatures> {
        let features = self.template.as_ref().ok()?.features();
        let with_tools = self.tool_template.iter().flatten().next().map(ChatFormat::features);
        Some(ChatFeatures { tools: with_tools.unwrap_or(features).tools, ..features })
    }

    /// Whether every token that both vocabularies have is spelled alike.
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

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// Tokenises a text. A prompt gets special tokens, such as the one that begins a document.
    pub fn token_ids(&self, text: &str, is_prompt: bool) -> Result<Vec<u32>, Error> {
        tokenize(&self.tokenizer, text, is_prompt)
    }

    pub(crate) fn token_spans(&self, text: &str) -> Result<Vec<TokenSpan>, Error> {
        token_spans(&self.tokenizer, text)
    }

    /// A chat as a prompt for someone else's tokenizer, which will add its own BOS.
    pub(crate) fn chat_as_text(&self, messages: &[Message], chat: &ChatOptions) -> Result<(String, Layout), Error> {
        if messages.iter().any(|message| !message.images.is_empty()) {
            return Err(Error::invalid("this endpoint is sent chats as plain text, which has no place for pictures"));
        }
        let (text, layout) = self.render(messages, chat)?;
        let added = tokenize(&self.tokenizer, "", true)?.first().and_then(|&id| self.tokenizer.id_to_token(id));
        Ok((text.strip_prefix(&added.unwrap_or_default()).unwrap_or(&text).to_owned(), layout))
    }

    /// Rewrites a chat whose later system messages the template would move to its start, so that they stay in place.
    pub(crate) fn keep_order(&self, messages: &mut Vec<Message>, chat: &ChatOptions) {
        if let Ok(format) = &self.template {
            format.keep_order(messages, chat);
        }
    }

    pub(crate) fn encode(&self, request: &Request, max_tokens: usize) -> Result<Encoded, Error> {
        self.encode_with_images(request, &ImageTexts::default(), max_tokens)
    }

    pub(crate) fn encode_with_images(
        &self,
        request: &Request,
        images: &ImageTexts,
        max_tokens: usize,
    ) -> Result<Encoded, Error> {
        let mut prompt = Encoded { ids: Vec::new(), text: None, layout: Layout::default() };
        match &request.prompt {
            Prompt::Tokens(ids) => prompt.ids = ids.clone(),
            Prompt::Text(text) => prompt.text = Some(text.clone()),
            Prompt::Chat(messages) => {
                let (text, layout) = match messages.iter().map(|message| message.images.len()).sum() {
                    0 => self.render(messages, &request.chat)?,
                    count => {
                        let marked = Vec::from_iter(messages.iter().map(images::with_marks));
                        let (text, layout) = self.render(&marked, &request.chat)?;
                        (images.expand(&text, count)?, layout)
                    }
                };
                (prompt.text, prompt.layout) = (Some(text), layout);
            }
            _ => return Err(Error::invalid("this model generates text, and takes no pair of texts")),
        }
        let kept = request.truncate.unwrap_or(usize::MAX);
        if let Some(text) = &prompt.text {
            // A template writes its own BOS.
            let add_special_tokens = request.add_special_tokens.unwrap_or(!matches!(request.prompt, Prompt::Chat(_)));
            prompt.ids = tokenize(&self.tokenizer, self.worth_tokenizing(text, kept, max_tokens)?, add_special_tokens)?;
        }
        // As in transformers, an empty prompt asks for a new document.
        if prompt.ids.is_empty() && matches!(&request.prompt, Prompt::Text(text) if text.is_empty()) {
            prompt.ids.extend(self.bos_id);
        }
        if prompt.ids.len() > kept {
            prompt.ids.drain(..prompt.ids.len() - kept);
            prompt.text = None;
        }
        Ok(prompt)
    }

    fn render(&self, messages: &[Message], chat: &ChatOptions) -> Result<(String, Layout), Error> {
        let template = self.tool_template.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.template);
        template.as_ref().map_err(Error::clone)?.render(messages, chat)
    }

    /// Cuts text that is plainly longer than the `kept` tokens, and refuses text that is plainly longer than `max_tokens`,
    /// without the work of tokenising it.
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
