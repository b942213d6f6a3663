//! The settings that every body here takes, under the names that TEI, vLLM and Cohere give them.

use std::num::NonZero;

use serde::{Deserialize, Serialize};
use tailrace_core::{EmbedOptions, Error, Prompt, Request, ScoreFunction, Side, Task, Truncation};

use crate::adapters;
use crate::fields::Fields;
use crate::fields::Neutral::{self, Empty, Never, Words};

/// Each text of a call gets a copy of the name.
const MAX_PROMPT_NAME_BYTES: usize = 256;

/// The fields that only these bodies have.
#[rustfmt::skip]
pub(crate) const FIELDS: [&str; 15] = [
    "input", "encoding_format", "dimensions", "normalize", "prompt_name", "query", "texts", "top_n", "return_text",
    "return_documents", "max_tokens_per_doc", "queries", "text_1", "text_2", "api_version",
];

/// Fields of vLLM, Cohere and Jina that would change a vector or a score.
#[rustfmt::skip]
const UNSUPPORTED: [(&str, Neutral); 10] = [
    ("embed_dtype", Words(&["float32"])), ("endianness", Words(&["native", "little"])), ("late_chunking", Empty),
    ("output_dimension", Never), ("rank_fields", Words(&["text"])), ("max_chunks_per_doc", Never),
    ("max_tokens_per_query", Never), ("instruction", Empty), ("messages", Empty), ("text_pair", Empty),
];

/// What becomes of a text that is too long, where the body does not say.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LongTexts {
    Cut,
    Refused,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Options {
    #[serde(skip_serializing_if = "Option::is_none")]
    dimensions: Option<NonZero<usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub normalize: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    add_special_tokens: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncate: Option<bool>,
    /// -1 is the model's limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    truncate_prompt_tokens: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncation_direction: Option<Direction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncation_side: Option<Direction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens_per_doc: Option<NonZero<usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    raw_scores: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    use_activation: Option<bool>,
    #[serde(default, skip_serializing)]
    priority: i64,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    adapter_id: Option<String>,
}

impl Options {
    pub fn read(body: Fields<'_>, long_texts: LongTexts) -> Result<Self, Error> {
        body.refuse_unsupported(&UNSUPPORTED)?;
        let mut options: Self = body.parse()?;
        if options.prompt_name.as_ref().is_some_and(|name| name.len() > MAX_PROMPT_NAME_BYTES) {
            return Err(Error::invalid(format!("`prompt_name` may have at most {MAX_PROMPT_NAME_BYTES} bytes")));
        }
        if let Some(got) = options.truncate_prompt_tokens.filter(|&tokens| tokens < 1 && tokens != -1) {
            let expected = "1 or more, or -1 for the model's limit";
            return Err(Error::invalid(format!("`truncate_prompt_tokens` must be {expected}; got {got}")));
        }
        options.truncate.get_or_insert(long_texts == LongTexts::Cut || options.max_tokens_per_doc.is_some());
        options.adapter_id = adapters::one(body)?;
        Ok(options)
    }

    pub fn embedding(&self) -> Task {
        Task::Embed(EmbedOptions { normalize: self.normalize, dimensions: self.dimensions.map(NonZero::get) })
    }

    pub fn requests(&self, task: &Task, prompts: Vec<Prompt>) -> Vec<Request> {
        let kept_tokens = match self.truncate_prompt_tokens {
            Some(tokens) => Some(usize::try_from(tokens).unwrap_or(usize::MAX)),
            None => (self.truncate == Some(true)).then_some(usize::MAX),
        };
        let side = self.truncation_direction.or(self.truncation_side).map(|direction| match direction {
            Direction::Left => Side::Left,
            Direction::Right => Side::Right,
        });
        let is_raw = self.raw_scores == Some(true) || self.use_activation == Some(false);
        let request = |prompt| {
            let mut request = Request::new(prompt);
            request.task = task.clone();
            request.adapter = self.adapter_id.clone();
            request.priority = self.priority;
            request.add_special_tokens = self.add_special_tokens;
            request.truncate = kept_tokens;
            request.implied.temperature = true;
            request.classify.truncation_side = side;
            request.classify.max_second_tokens = self.max_tokens_per_doc.map(NonZero::get);
            request.classify.prompt_name = self.prompt_name.clone();
            request.classify.function = is_raw.then_some(ScoreFunction::None);
            request
        };
        prompts.into_iter().map(request).collect()
    }

    /// A request's settings as vLLM spells them. The error names one that it has no word for.
    pub fn for_openai(request: &Request) -> Result<Self, &'static str> {
        let Request { task, classify, .. } = request;
        let embed = if let Task::Embed(options) = task { options.clone() } else { EmbedOptions::default() };
        if classify.truncation != Truncation::LongestFirst {
            return Err("`truncation`");
        }
        if classify.function == Some(ScoreFunction::Softmax) {
            return Err("`function_to_apply`");
        }
        let positive = |count: Option<usize>, name| count.map(|count| NonZero::new(count).ok_or(name)).transpose();
        Ok(Self {
            dimensions: positive(embed.dimensions, "`dimensions` of 0")?,
            normalize: embed.normalize,
            prompt_name: classify.prompt_name.clone(),
            add_special_tokens: request.add_special_tokens,
            truncate_prompt_tokens: request.truncate.map(|tokens| i64::try_from(tokens).unwrap_or(-1)),
            truncation_side: classify.truncation_side.map(|side| match side {
                Side::Left => Direction::Left,
                Side::Right => Direction::Right,
            }),
            max_tokens_per_doc: positive(classify.max_second_tokens, "`max_tokens_per_doc` of 0")?,
            use_activation: (classify.function == Some(ScoreFunction::None)).then_some(false),
            adapter_id: request.adapter.clone(),
            ..Self::default()
        })
    }

    /// The same, as TEI spells them.
    pub fn for_tei(request: &Request) -> Result<Self, &'static str> {
        let mut options = Self::for_openai(request)?;
        let unspoken = [
            ("`truncate_prompt_tokens`", options.truncate_prompt_tokens.is_some_and(|tokens| tokens != -1)),
            ("`max_tokens_per_doc`", options.max_tokens_per_doc.is_some()),
            ("`add_special_tokens`", options.add_special_tokens == Some(false)),
            ("an adapter", options.adapter_id.is_some()),
        ];
        if let Some((name, _)) = unspoken.into_iter().find(|&(_, is_set)| is_set) {
            return Err(name);
        }
        options.truncate = Some(options.truncate_prompt_tokens.take().is_some());
        options.truncation_direction = options.truncation_side.take();
        options.raw_scores = options.use_activation.take().map(|is_activated| !is_activated);
        Ok(options)
    }
}
