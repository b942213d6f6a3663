use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Answer, Error, Event, FinishReason, Piece, Request, Usage};

use super::logprobs;
use crate::{Context, Dialect, Reply, Writer, data_record};

const DONE: &str = "[DONE]";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

pub(super) struct OpenAiWriter {
    kind: Kind,
    id: String,
    created: u64,
    model: String,
    wants_logprobs: bool,
    streams_usage: bool,
    /// For each choice, the characters written so far.
    offsets: Vec<usize>,
    usages: Vec<Usage>,
}

impl OpenAiWriter {
    pub fn new(kind: Kind, requests: &[Request], streams_usage: bool, context: Context<'_>) -> Self {
        Self {
            kind,
            id: format!("{}-{:032x}", if kind == Kind::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..)),
            created: context.now,
            model: context.model.to_owned(),
            wants_logprobs: requests.iter().any(|request| request.logprobs.is_some()),
            streams_usage,
            offsets: vec![0; requests.len()],
            usages: Vec::new(),
        }
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.kind == Kind::Chat { chat_object } else { "text_completion" };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn chunk(&self, choices: Vec<Value>) -> Value {
        self.envelope("chat.completion.chunk", choices)
    }

    /// A chat choice has `text` in the object `chat_key`, which the caller may add to.
    fn choice(
        &mut self,
        index: usize,
        chat_key: &str,
        text: &str,
        [echoed, pieces]: [&[Piece]; 2],
        reason: Option<&FinishReason>,
    ) -> Value {
        let mut choice = json!({"index": index});
        match self.kind {
            Kind::Chat => choice[chat_key] = json!({"content": text}),
            Kind::Completion => choice["text"] = text.into(),
        }
        choice["logprobs"] = match self.kind {
            _ if !self.wants_logprobs || echoed.is_empty() && pieces.is_empty() => Value::Null,
            Kind::Chat => logprobs::chat(pieces),
            Kind::Completion => logprobs::completion(echoed, pieces, &mut self.offsets[index]),
        };
        choice["finish_reason"] =
            reason.map(|reason| if *reason == FinishReason::Length { "length" } else { "stop" }).into();
        if let Some(FinishReason::Stop(matched)) = reason {
            choice["stop_reason"] = matched.as_str().into();
        }
        choice
    }

    fn with_role(&self, chat_key: &str, mut choice: Value) -> Value {
        if self.kind == Kind::Chat {
            choice[chat_key] = json!({"role": "assistant", "content": choice[chat_key]["content"].take()});
        }
        choice
    }

    fn with_usage(&self, mut envelope: Value) -> Value {
        let total = |count: fn(&Usage) -> usize| self.usages.iter().map(count).sum::<usize>();
        envelope["usage"] = json!({
            "prompt_tokens": total(|usage| usage.prompt_tokens),
            "completion_tokens": total(|usage| usage.completion_tokens),
            "total_tokens": total(|usage| usage.prompt_tokens + usage.completion_tokens),
            "prompt_tokens_details": {"cached_tokens": total(|usage| usage.cached_tokens)},
            "completion_tokens_details": {"accepted_prediction_tokens": total(|usage| usage.guessed_tokens)},
        });
        envelope
    }
}

impl Writer for OpenAiWriter {
    fn dialect(&self) -> Dialect {
        Dialect::OpenAi
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        let mut choices = Vec::new();
        for (index, answer) in answers.into_iter().enumerate() {
            let text = answer.start.prompt.clone() + &answer.text();
            let pieces = [&answer.start.prompt_pieces[..], &answer.pieces];
            let choice = self.choice(index, "message", &text, pieces, Some(&answer.end.reason));
            choices.push(self.with_role("message", choice));
            self.usages.push(answer.end.usage);
        }
        Reply::json(200, &self.with_usage(self.envelope("chat.completion", choices)))
    }

    fn event(&mut self, index: usize, event: Event) -> Vec<Bytes> {
        let choice = match event {
            Event::Start(start) if self.kind == Kind::Completion && start.prompt_pieces.is_empty() => {
                return Vec::new();
            }
            Event::Start(start) => {
                let opener = self.choice(index, "delta", &start.prompt, [&start.prompt_pieces, &[]], None);
                self.with_role("delta", opener)
            }
            Event::Piece(piece) => self.choice(index, "delta", &piece.text, [&[], std::slice::from_ref(&piece)], None),
            Event::End(end) => {
                self.usages.push(end.usage);
                self.choice(index, "delta", "", [&[], &[]], Some(&end.reason))
            }
        };
        vec![data_record(self.chunk(vec![choice]))]
    }

    fn end(&mut self) -> Vec<Bytes> {
        let usage = self.streams_usage.then(|| data_record(self.with_usage(self.chunk(Vec::new()))));
        usage.into_iter().chain([data_record(DONE)]).collect()
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        let body = Dialect::OpenAi.error(error).body;
        Some(vec![data_record(String::from_utf8_lossy(&body)), data_record(DONE)])
    }
}
