//! Turns a text, or a pair of texts, into the tokens that transformers and sentence-transformers would give a model that
//! classifies, embeds or reranks it.

use tailrace_arch::Pooler;
use tailrace_checkpoint::{EncodingSettings, Prompts, TextFiles};
use tailrace_core::{ChatOptions, Error, Message, NextTurn, Prompt, Request, Side, Task, Truncation};
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection, TruncationParams, TruncationStrategy};

use crate::text::{ChatTemplate, model_tokenizer, tokenize};

/// The most bytes of text for each token of the context. No real text comes near it.
const MAX_BYTES_PER_TOKEN: usize = 128;
/// Cutting a document can change the tokens where it ends, so it is tried this often.
const CUT_ATTEMPTS: usize = 4;

pub(super) struct TextEncoder {
    pub tokenizer: Tokenizer,
    settings: EncodingSettings,
    prompts: Prompts,
    /// A language model that reranks reads a pair in its chat template.
    pair_template: Option<ChatTemplate>,
    context: usize,
}

pub(super) struct Input {
    pub ids: Vec<u32>,
    /// There is a type for each of `ids`, or none if all have the first.
    pub token_types: Vec<u32>,
}

impl TextEncoder {
    pub fn new(
        files: &TextFiles,
        pooler: &Pooler,
        context: usize,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let mut settings = files.encoding;
        // The context is then already what sentence-transformers would cut to, or what the operator asked for.
        if pooler.max_tokens.is_some() {
            settings.model_max_length = None;
        }
        let template = || {
            let source =
                files.chat_template.clone().ok_or("this reranker has no chat template for its query and document")?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(ChatTemplate::new(source, files.special_tokens.clone())?)
        };
        Ok(Self {
            tokenizer: model_tokenizer(files)?,
            settings,
            prompts: files.prompts.clone(),
            pair_template: pooler.classifier().filter(|it| it.answers_yes_or_no).map(|_| template()).transpose()?,
            context,
        })
    }

    /// The result may be longer than the context, unless the request asks for truncation.
    pub fn encode(&self, request: &Request) -> Result<Input, Error> {
        let prompt = self.named_prompt(request)?;
        let prepare = |prompt: &str, text: &str| match self.prompts.lower_cases {
            true => format!("{prompt}{text}").to_lowercase(),
            false => format!("{prompt}{text}"),
        };
        match (&request.prompt, &self.pair_template) {
            (Prompt::Tokens(ids), _) => Ok(Input { ids: self.truncated_ids(ids, request), token_types: Vec::new() }),
            (Prompt::Text(text), _) if text.is_empty() && request.task != Task::Predict => {
                Err(Error::invalid("the text is empty"))
            }
            (Prompt::Text(text), _) => self.encode_texts(&prepare(prompt, text), None, request),
            (Prompt::Pair(query, document), _)
                if request.task == Task::Rerank && (query.is_empty() || document.is_empty()) =>
            {
                Err(Error::invalid(format!("the {} is empty", if query.is_empty() { "query" } else { "document" })))
            }
            (Prompt::Pair(first, second), template) => {
                let second = request
                    .classify
                    .max_second_tokens
                    .map_or(Ok(&second[..]), |most| self.first_tokens(second, most))?;
                match template {
                    Some(template) => self.encode_in_template(template, prompt, first, second, request),
                    // transformers takes an empty second text for none.
                    None if second.is_empty() => self.encode_texts(&prepare(prompt, first), None, request),
                    None => self.encode_texts(&prepare(prompt, first), Some(&prepare("", second)), request),
                }
            }
            _ => Err(Error::invalid("this model takes plain texts, and no chat")),
        }
    }

    /// The tokens before the text itself: the first marker, and those of the request's named prompt.
    pub fn prompt_len(&self, request: &Request) -> Result<usize, Error> {
        let prompt = self.named_prompt(request)?;
        if prompt.is_empty() || matches!(request.prompt, Prompt::Tokens(_)) {
            return Ok(0);
        }
        let encoding = self.tokenizer.encode_fast(prompt, true).map_err(failed)?;
        Ok(encoding.len() - usize::from(encoding.get_special_tokens_mask().last() == Some(&1)))
    }

    fn named_prompt(&self, request: &Request) -> Result<&str, Error> {
        let Some(name) = request.classify.prompt_name.as_ref().or(self.prompts.default_name.as_ref()) else {
            return Ok("");
        };
        self.prompts.named.get(name).map(String::as_str).ok_or_else(|| {
            let name = String::from_iter(name.chars().take(60));
            let known = Vec::from_iter(self.prompts.named.keys().map(String::as_str)).join(", ");
            let others = if known.is_empty() {
                "it has none, so leave `prompt_name` out".to_owned()
            } else {
                format!("it has {known}")
            };
            Error::invalid(format!("this model has no prompt `{name}`; {others}"))
        })
    }

    /// Only the document is ever cut, since the model must see how the template ends.
    fn encode_in_template(
        &self,
        template: &ChatTemplate,
        instruction: &str,
        query: &str,
        document: &str,
        request: &Request,
    ) -> Result<Input, Error> {
        let next_turn = if self.prompts.opens_answer { NextTurn::Assistant } else { NextTurn::Unopened };
        let query = self.worth_tokenizing(query, false, request)?;
        let mut document = self.worth_tokenizing(document, false, request)?;
        for _ in 0..CUT_ATTEMPTS {
            let said = [("system", instruction), ("query", query), ("document", document)];
            let messages = Vec::from_iter(
                said[usize::from(instruction.is_empty())..].iter().map(|&(role, text)| Message::new(role, text)),
            );
            let ids = tokenize(
                &self.tokenizer,
                &template.render(&messages, &ChatOptions { next_turn, ..ChatOptions::default() })?,
                false,
            )?;
            let excess = ids.len().saturating_sub(self.kept_tokens(request).unwrap_or(usize::MAX));
            if excess == 0 {
                return Ok(Input { ids, token_types: Vec::new() });
            }
            let Some(kept @ 1..) = tokenize(&self.tokenizer, document, false)?.len().checked_sub(excess) else { break };
            document = self.first_tokens(document, kept)?;
        }
        Err(Error::invalid("the query leaves no room for a document; shorten it"))
    }

    /// The start of a text that has at most so many tokens.
    fn first_tokens<'a>(&self, text: &'a str, count: usize) -> Result<&'a str, Error> {
        let text = &text[..text.floor_char_boundary(MAX_BYTES_PER_TOKEN.saturating_mul(count.min(self.context + 1)))];
        let encoding = self.tokenizer.encode(text, false).map_err(failed)?;
        let end = match encoding.get_offsets().get(..count) {
            Some(kept) if count < encoding.len() => kept.last().map_or(0, |&(_, end)| end),
            _ => text.len(),
        };
        Ok(&text[..text.floor_char_boundary(end)])
    }

    /// How many tokens a request that asks for truncation keeps, markers included.
    fn kept_tokens(&self, request: &Request) -> Option<usize> {
        let kept = match request.truncate? {
            usize::MAX => self.settings.model_max_length.unwrap_or(usize::MAX),
            asked => asked,
        };
        Some(kept.min(self.context))
    }

    /// Keeps the start, and the marker at the end.
    fn truncated_ids(&self, ids: &[u32], request: &Request) -> Vec<u32> {
        let mut ids = ids.to_vec();
        if let Some(kept) = self.kept_tokens(request).map(|kept| kept.max(2)).filter(|&kept| kept < ids.len()) {
            ids.drain(kept - 1..ids.len() - 1);
        }
        ids
    }

    fn encode_texts(&self, first: &str, second: Option<&str>, request: &Request) -> Result<Input, Error> {
        let cuts_left = request.classify.truncation_side.map_or(self.settings.truncates_left, |it| it == Side::Left);
        let tokenize =
            |text| self.tokenizer.encode_fast(self.worth_tokenizing(text, cuts_left, request)?, false).map_err(failed);
        let mut first = tokenize(first)?;
        let mut second = second.map(tokenize).transpose()?;
        if let Some(second) = &mut second {
            second.set_type_ids(vec![1; second.len()]);
        }

        let adds_markers = request.add_special_tokens.unwrap_or(true);
        if let Some(kept) = self.kept_tokens(request) {
            let processor = self.tokenizer.get_post_processor().filter(|_| adds_markers);
            let markers = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
            let rule = TruncationParams {
                max_length: kept.saturating_sub(markers),
                direction: if cuts_left { TruncationDirection::Left } else { TruncationDirection::Right },
                strategy: match request.classify.truncation {
                    Truncation::OnlyFirst => TruncationStrategy::OnlyFirst,
                    Truncation::OnlySecond => TruncationStrategy::OnlySecond,
                    _ => TruncationStrategy::LongestFirst,
                },
                stride: 0,
            };
            (first, second) = truncate_encodings(first, second, &rule).map_err(|_| {
                Error::invalid(format!("cutting only the text that `truncation` names cannot leave {kept} tokens"))
            })?;
            // The library keeps what it cut off, and would pair each piece of one text with each of the other.
            [&mut first].into_iter().chain(&mut second).for_each(|text| drop(text.take_overflowing()));
        }

        let encoding: Encoding = self.tokenizer.post_process(first, second, adds_markers).map_err(failed)?;
        let token_types = if self.settings.gives_token_types { encoding.get_type_ids().to_vec() } else { Vec::new() };
        Ok(Input { ids: encoding.get_ids().to_vec(), token_types })
    }

    /// A text that is plainly too long is cut or refused without the work of tokenising it.
    fn worth_tokenizing<'a>(&self, text: &'a str, cuts_left: bool, request: &Request) -> Result<&'a str, Error> {
        let most = MAX_BYTES_PER_TOKEN * self.context;
        if text.len() > most && request.truncate.is_none() {
            return Err(Error::invalid(format!("the text has over {most} bytes; shorten it, or ask for truncation")));
        }
        Ok(match cuts_left {
            true => &text[text.floor_char_boundary(text.len().saturating_sub(most))..],
            false => &text[..text.floor_char_boundary(most)],
        })
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::invalid(format!("the text cannot be tokenised: {error}"))
}
