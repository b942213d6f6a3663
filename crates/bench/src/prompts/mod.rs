//! The requests of a run. Each follows from the seed and its number alone, so a run can go on from any point.

mod dataset;
mod made;
mod row_request;
pub(crate) mod rows;
mod sent;
mod table;

use std::sync::Arc;

pub use dataset::Dataset;
use serde_json::{Value, json};
use tailrace_core::{Message, Prompt, Request};
use twox_hash::XxHash3_64;

use self::made::Maker;
pub(crate) use self::sent::SentPrompts;
use crate::fmbench::Envelope;
use crate::{Counter, Subject};

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub prompts: Prompts,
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
        if let Prompts::Listed(dataset) = &self.prompts { Some(dataset.0.len() as u64) } else { None }
    }

    pub(crate) fn outline(&self) -> Value {
        let prompts = match &self.prompts {
            Prompts::Made { tokens, shared } => json!([tokens, shared]),
            Prompts::Listed(dataset) => {
                let add = |digest, item: &Arc<Item>| {
                    XxHash3_64::oneshot_with_seed(digest, item.outline().to_string().as_bytes())
                };
                format!("{:016x}", dataset.0.iter().fold(0, add)).into()
            }
        };
        let temperature = self.temperature.unwrap_or(0.0).to_string();
        json!([self.name, prompts, self.output_tokens, self.max_tokens, self.is_chat, temperature])
    }
}

/// What a subject's warm-up has shown.
#[derive(Clone, Copy, Default)]
pub(crate) struct Habits {
    /// The tokens that the endpoint adds to a prompt, as a chat template does.
    pub added_tokens: usize,
    pub refuses_ignore_eos: bool,
}

pub(crate) struct Feed {
    workload: Workload,
    /// For prompts that are made.
    maker: Option<Maker>,
    envelope: Option<Envelope>,
    habits: Habits,
}

impl Feed {
    pub fn new(subject: &Subject, workload: &Workload, seed: u64, habits: Habits) -> Self {
        let maker = match workload.prompts {
            Prompts::Made { tokens, shared } => {
                let count =
                    if let Counter::Tokenizer(_) = subject.counter { Some(subject.counter.clone()) } else { None };
                Some(Maker::new(tokens.saturating_sub(habits.added_tokens), shared, seed, count))
            }
            Prompts::Listed(_) => None,
        };
        Self { workload: workload.clone(), maker, envelope: subject.envelope.clone(), habits }
    }

    /// Numbers below zero are the warm-up's, and take a dataset's last rows.
    pub fn request(&self, number: i64) -> (Arc<Item>, Request) {
        let Workload { prompts, output_tokens, max_tokens, is_chat, temperature, .. } = &self.workload;
        let item = match (prompts, &self.maker) {
            (Prompts::Listed(dataset), _) => Arc::clone(dataset.row(number)),
            (_, maker) => Item::new(Prompt::Text(maker.as_ref().map(|it| it.make(number)).unwrap_or_default())).into(),
        };
        let prompt = match (&self.envelope, &item.prompt) {
            (Some(envelope), _) => Prompt::Text(envelope.body(&item.text())),
            (_, Prompt::Text(text)) if *is_chat => Prompt::Chat(vec![Message::new("user", text)]),
            (_, prompt) => prompt.clone(),
        };
        let mut request = match &item.settings {
            Some(settings) => {
                let mut request = settings.request.clone();
                request.prompt = prompt;
                request
            }
            None => Request::new(prompt),
        };
        request.max_tokens = output_tokens.or(item.max_tokens).or(Some(*max_tokens));
        // A dialect that cannot say what is implied goes without, and the results say how long the answers were.
        request.implied.max_tokens = true;
        request.implied.ignore_eos = !request.ignore_eos;
        request.ignore_eos |= output_tokens.is_some() && !self.habits.refuses_ignore_eos;
        let temperature = temperature.or(request.sampling.temperature).unwrap_or(0.0);
        request.sampling.temperature = Some(temperature);
        request.implied.temperature = temperature == 0.0;
        (item, request)
    }
}
