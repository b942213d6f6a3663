//! Turns a workload into the numbered requests that one subject is sent.

use std::sync::Arc;

use tailrace_core::{Message, Prompt, Request};

use super::made::Maker;
use super::{Item, Prompts, Workload};
use crate::envelope::Envelope;
use crate::{Counter, Subject};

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
