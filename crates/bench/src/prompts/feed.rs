//! Turns a workload into the numbered requests that one subject is sent.

use std::sync::Arc;

use tailrace_core::{EmbedOptions, Message, Prompt, Request, Task};

use super::made::Maker;
use super::{Item, Prompts, Work, Workload};
use crate::envelope::Envelope;
use crate::{Counter, Subject};

/// Every document is reranked against this. A stored benchmark is resumed with it, so it must never change.
const QUERY: &str = "what is it that people want to know";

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

    /// What is sent together: one prompt, or each text to embed or rerank. Numbers below zero are the warm-up's, and
    /// take a dataset's last rows.
    pub fn request(&self, number: i64) -> (Arc<Item>, Vec<Request>) {
        let Workload { work, adapters, .. } = &self.workload;
        let items = Vec::from_iter(work.prompt_numbers(number).map(|number| self.item(number)));
        let adapter = number.checked_rem_euclid(adapters.len() as i64).map(|turn| &adapters[turn as usize]);
        let request = |item: &Arc<Item>| {
            let (mut request, task) = match work {
                Work::Generate => (self.generation(item), Task::Predict),
                Work::Embed { .. } => (Request::new(Prompt::Text(item.text())), Task::Embed(EmbedOptions::default())),
                Work::Rerank { .. } => (Request::new(Prompt::Pair(QUERY.to_owned(), item.text())), Task::Rerank),
            };
            (request.task, request.adapter) = (task, adapter.cloned());
            request
        };
        let requests = items.iter().map(request).collect();
        (Item::joined(items), requests)
    }

    fn item(&self, number: i64) -> Arc<Item> {
        match (&self.workload.prompts, &self.maker) {
            (Prompts::Listed(dataset), _) => dataset.row(number).into(),
            (_, maker) => Item::new(Prompt::Text(maker.as_ref().map(|it| it.make(number)).unwrap_or_default())).into(),
        }
    }

    fn generation(&self, item: &Item) -> Request {
        let Workload { output_tokens, max_tokens, is_chat, temperature, .. } = &self.workload;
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
        request
    }
}
