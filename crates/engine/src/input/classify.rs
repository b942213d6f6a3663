//! Prepares a classifier's text, or pair of texts, as the tokens that transformers' pipeline would give it.

use std::sync::Arc;

use tailrace_arch::Classifier;
use tailrace_checkpoint::{EncodingSettings, TextFiles};
use tailrace_core::{Error, Prompt, Request, Side, TokenSpan, Truncation};
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection, TruncationParams, TruncationStrategy};

use super::{Answers, Prepared};
use crate::admission::{AdmissionPermit, Limits};
use crate::cache::PrefixChain;
use crate::output::label_events;
use crate::sequence::{Goal, Sequence};
use crate::text::{TextError, model_tokenizer, token_spans};

/// The most bytes of text for each token of the context. No real text comes near it.
const MAX_BYTES_PER_TOKEN: usize = 128;

pub(crate) struct ClassifierInput {
    tokenizer: Tokenizer,
    settings: EncodingSettings,
    classifier: Arc<Classifier>,
    limits: Limits,
}

struct Input {
    ids: Vec<u32>,
    /// There is a type for each of `ids`, or none if all have the first.
    token_types: Vec<u32>,
}

impl ClassifierInput {
    pub fn new(files: &TextFiles, classifier: Classifier, limits: Limits) -> Result<Self, TextError> {
        Ok(Self {
            tokenizer: model_tokenizer(files)?,
            settings: files.encoding,
            classifier: Arc::new(classifier),
            limits,
        })
    }

    pub fn token_spans(&self, text: &str) -> Result<Vec<TokenSpan>, Error> {
        token_spans(&self.tokenizer, text)
    }

    pub fn prepare(&self, Answers { mut request, each }: Answers) -> Result<Prepared, Error> {
        request.max_tokens = Some(0);
        request.required_room = 0;
        let Input { ids, token_types } = self.encode(&request)?;
        self.limits.check(&ids, &request)?;
        let prepare = |(_, permit): (_, AdmissionPermit)| {
            let goal = Goal::Classify { token_types: token_types.clone() };
            // Every token's state depends on the whole text, so no prefix of it can be cached.
            let (sequence, updates) = Sequence::new(&ids, PrefixChain::new(None, &ids), goal, &request, permit.clone());
            let function = request.classify.function;
            (sequence, label_events(Arc::clone(&self.classifier), function, ids.len(), updates, permit))
        };
        Ok(each.into_iter().map(prepare).collect())
    }

    fn encode(&self, request: &Request) -> Result<Input, Error> {
        let input = match &request.prompt {
            Prompt::Tokens(ids) => Input { ids: self.truncated_ids(ids, request), token_types: Vec::new() },
            Prompt::Text(text) => self.encode_texts(text, None, request)?,
            // transformers takes an empty second text for none.
            Prompt::Pair(first, second) => {
                self.encode_texts(first, Some(second.as_str()).filter(|second| !second.is_empty()), request)?
            }
            _ => return Err(Error::invalid("this model classifies, and cannot chat; send a plain text")),
        };
        if input.ids.len() > self.limits.context {
            let len = input.ids.len();
            let context = self.limits.context;
            return Err(Error::invalid(format!(
                "the text has {len} tokens, and the model reads {context}; shorten it, or ask for truncation"
            )));
        }
        if input.token_types.iter().any(|&token_type| token_type as usize >= self.classifier.token_types) {
            return Err(Error::invalid("this model has no token type for a second text; send one text"));
        }
        Ok(input)
    }

    /// How many tokens a request that asks for truncation keeps, markers included.
    fn kept_tokens(&self, request: &Request) -> Option<usize> {
        let kept = match request.truncate? {
            usize::MAX => self.settings.model_max_length.unwrap_or(usize::MAX),
            asked => asked,
        };
        Some(kept.min(self.limits.context))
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
        let most = MAX_BYTES_PER_TOKEN * self.limits.context;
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
