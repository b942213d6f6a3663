//! The requests of a run. Each follows from the seed and its number alone, so a run can go on from any point.

mod dataset;
mod feed;
mod json;
mod made;
pub(crate) mod packed;
pub(crate) mod row;
mod row_request;
pub(crate) mod rows;
mod sent;
mod table;

use std::ops::Range;
use std::sync::Arc;

pub use dataset::Dataset;
use serde_json::{Value, json};
use tailrace_core::{Message, Prompt, Request};
use twox_hash::XxHash3_64;

pub(crate) use self::feed::{Feed, Habits};
pub(crate) use self::sent::SentPrompts;

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub prompts: Prompts,
    pub work: Work,
    /// Requests take these adapters in turn. With none, they go to the model itself.
    pub adapters: Vec<String>,
    /// Every answer is asked to have exactly so many.
    pub output_tokens: Option<usize>,
    /// Otherwise the limit, for a row that has none of its own.
    pub max_tokens: usize,
    pub is_chat: bool,
    /// It overrides a row's own. With neither, answers are greedy.
    pub temperature: Option<f32>,
    /// The verdict is about these.
    pub is_of_interest: bool,
}

/// What each request asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Generate,
    Embed { texts: usize },
    Rerank { texts: usize },
}

impl Work {
    /// The numbers of the prompts that the request of this number has.
    pub(crate) fn prompt_numbers(self, request: i64) -> Range<i64> {
        let texts = match self {
            Self::Generate => 1,
            Self::Embed { texts } | Self::Rerank { texts } => texts as i64,
        };
        request * texts..(request + 1) * texts
    }
}

#[derive(Clone)]
pub enum Prompts {
    /// `shared` of the tokens are the same in all.
    Made {
        tokens: usize,
        shared: usize,
    },
    Listed(Dataset),
}

pub(crate) struct Item {
    pub prompt: Prompt,
    pub max_tokens: Option<usize>,
    pub settings: Option<Box<RowSettings>>,
    /// For FMBench's files.
    pub question: Option<String>,
    pub ground_truth: Option<String>,
}

/// What else a dataset's row asks for, such as tools or a temperature.
pub(crate) struct RowSettings {
    pub request: Request,
    /// The fields that it was read from.
    pub fields: Value,
}

impl Item {
    pub fn new(prompt: Prompt) -> Self {
        Self { prompt, max_tokens: None, settings: None, question: None, ground_truth: None }
    }

    /// The one that stands for all of a request's.
    pub fn joined(mut items: Vec<Arc<Self>>) -> Arc<Self> {
        match items.len() {
            1 => items.remove(0),
            _ => Self::new(Prompt::Text(Vec::from_iter(items.iter().map(|item| item.text())).join("\n"))).into(),
        }
    }

    /// Of a chat, without what its template adds.
    pub fn text(&self) -> String {
        match &self.prompt {
            Prompt::Text(text) => text.clone(),
            Prompt::Chat(messages) => {
                Vec::from_iter(messages.iter().map(|message| message.content.as_str())).join("\n")
            }
            _ => String::new(),
        }
    }

    fn prompt_outline(&self) -> Value {
        let turns = |messages: &[Message]| messages.iter().map(|it| json!([it.role, it.content])).collect::<Value>();
        if let Prompt::Chat(messages) = &self.prompt { turns(messages) } else { self.text().into() }
    }

    /// All of it that is sent.
    fn outline(&self) -> Value {
        let mut outline = vec![self.prompt_outline(), self.max_tokens.into()];
        outline.extend(self.settings.as_ref().map(|settings| settings.fields.clone()));
        outline.into()
    }
}

impl Workload {
    pub(crate) fn rows(&self) -> Option<u64> {
        if let Prompts::Listed(dataset) = &self.prompts { Some(dataset.num_rows() as u64) } else { None }
    }

    pub(crate) fn outline(&self) -> Value {
        let prompts = match &self.prompts {
            Prompts::Made { tokens, shared } => json!([tokens, shared]),
            Prompts::Listed(dataset) => {
                let add =
                    |digest, item: Item| XxHash3_64::oneshot_with_seed(digest, item.outline().to_string().as_bytes());
                format!("{:016x}", dataset.items().fold(0, add)).into()
            }
        };
        let temperature = self.temperature.unwrap_or(0.0).to_string();
        let outline = json!([self.name, prompts, self.output_tokens, self.max_tokens, self.is_chat, temperature]);
        // Stored benchmarks that only generate have a digest of that outline alone.
        let (work, texts) = match self.work {
            Work::Generate if self.adapters.is_empty() => return outline,
            Work::Generate => ("generate", 1),
            Work::Embed { texts } => ("embed", texts),
            Work::Rerank { texts } => ("rerank", texts),
        };
        json!([outline, work, texts, self.adapters])
    }
}
