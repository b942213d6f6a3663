use bytes::Bytes;
use serde_json::{Map, Value, json};
use tailrace_core::{Answer, Error, Event, FinishReason, Piece, ToolCall, Usage};

use super::calls::CallStyle;
use super::logprobs;
use crate::choices::Choices;
use crate::{Context, Dialect, Reply, SERVER_SENT_EVENTS, Writer, data_record};

const DONE: &str = "[DONE]";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

/// What a request asks of its reply.
pub(super) struct Wishes {
    pub choices: Choices,
    /// How many candidates each token of the answer lists, if it is scored.
    pub logprobs: Option<usize>,
    /// The same for the prompt, in vLLM's form.
    pub prompt_logprobs: Option<usize>,
    pub echo: bool,
    pub reasoning: bool,
    pub calls: CallStyle,
    pub streamed_usage: bool,
}

pub(super) struct OpenAiWriter {
    kind: Kind,
    id: String,
    created: u64,
    model: String,
    wishes: Wishes,
    /// For each answer.
    progress: Vec<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    /// The characters written so far.
    offset: usize,
    has_calls: bool,
    /// Calls that a stream cannot write yet.
    held_calls: Vec<ToolCall>,
    usage: Usage,
}

/// All of a choice, or the next part of it.
#[derive(Default)]
struct Content<'a> {
    /// It names the role.
    is_first: bool,
    text: &'a str,
    refusal: &'a str,
    reasoning: &'a str,
    extra: Option<&'a Map<String, Value>>,
    calls: &'a [ToolCall],
    echoed: &'a [Piece],
    pieces: &'a [Piece],
    reason: Option<&'a FinishReason>,
}

impl OpenAiWriter {
    pub fn new(kind: Kind, answers: usize, wishes: Wishes, context: Context<'_>) -> Self {
        Self {
            kind,
            id: format!("{}-{:032x}", if kind == Kind::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..)),
            created: context.now,
            model: context.model.to_owned(),
            wishes,
            progress: vec![Progress::default(); answers],
        }
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.kind == Kind::Chat { chat_object } else { "text_completion" };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn chunk(&self, choices: Vec<Value>) -> Value {
        self.envelope("chat.completion.chunk", choices)
    }

    fn message(&self, content: &Content<'_>) -> Value {
        let mut message = if content.is_first { json!({"role": "assistant"}) } else { json!({}) };
        let has_only_text = content.calls.is_empty() && content.refusal.is_empty();
        message["content"] = json!(Some(content.text).filter(|text| !text.is_empty() || has_only_text));
        if !content.refusal.is_empty() {
            message["refusal"] = content.refusal.into();
        }
        if self.wishes.reasoning && !content.reasoning.is_empty() {
            message["reasoning"] = content.reasoning.into();
        }
        self.wishes.calls.write(&mut message, content.calls);
        for (key, value) in content.extra.into_iter().flatten() {
            message[key] = value.clone();
        }
        message
    }

    /// A chat choice has its content in the object `chat_key`.
    fn choice(&mut self, index: usize, chat_key: &str, content: Content<'_>) -> Value {
        let mut choice = json!({"index": index});
        match self.kind {
            Kind::Chat => choice[chat_key] = self.message(&content),
            Kind::Completion => choice["text"] = [content.text, content.refusal].concat().into(),
        }
        let (Content { echoed, pieces, reason, .. }, progress) = (&content, &mut self.progress[index]);
        progress.has_calls |= !content.calls.is_empty();
        choice["logprobs"] = match self.kind {
            _ if self.wishes.logprobs.is_none() || echoed.is_empty() && pieces.is_empty() => Value::Null,
            Kind::Chat => logprobs::chat(pieces),
            Kind::Completion => logprobs::completion(echoed, pieces, &mut progress.offset),
        };
        choice["finish_reason"] = match reason {
            None => Value::Null,
            Some(FinishReason::Length) => "length".into(),
            Some(FinishReason::Other(Some(word))) => word.as_str().into(),
            Some(_) if progress.has_calls => self.wishes.calls.finish_reason().into(),
            Some(_) => "stop".into(),
        };
        if let Some(FinishReason::Stop(matched)) = reason
            && !matched.is_empty()
        {
            choice["stop_reason"] = matched.as_str().into();
        }
        choice
    }

    /// `prompt_logprobs` is served by an echo with as many candidates as either wish needs. This writes it, and cuts
    /// the answer back to what the rest of the request asked for.
    fn take_prompt_logprobs(&self, answer: &mut Answer) -> Option<Value> {
        let scores = logprobs::prompt(&answer.start.prompt_pieces, self.wishes.prompt_logprobs?);
        if !self.wishes.echo {
            answer.start.prompt.clear();
            answer.start.prompt_pieces.clear();
        }
        for piece in answer.start.prompt_pieces.iter_mut().chain(&mut answer.pieces) {
            piece.token.top.truncate(self.wishes.logprobs.unwrap_or(0));
        }
        Some(scores)
    }

    /// A prompt counts once, however many answers it has. What a remote endpoint has not stated is null.
    fn with_usage(&self, mut envelope: Value) -> Value {
        let total = |step, count: fn(&Usage) -> Option<usize>| {
            self.progress.iter().step_by(step).try_fold(0usize, |sum, it| sum.checked_add(count(&it.usage)?))
        };
        let tried = self.wishes.choices.tried;
        let (prompt, completion) =
            (total(tried, |usage| usage.prompt_tokens), total(1, |usage| usage.completion_tokens));
        envelope["usage"] = json!(prompt.or(completion).map(|_| json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt.zip(completion).map(|(prompt, completion)| prompt.saturating_add(completion)),
            "prompt_tokens_details": {"cached_tokens": total(tried, |usage| Some(usage.cached_tokens))},
            "completion_tokens_details": {"accepted_prediction_tokens": total(1, |usage| Some(usage.guessed_tokens))},
        })));
        if let Some(reasoning) = total(1, |usage| usage.reasoning_tokens) {
            envelope["usage"]["completion_tokens_details"]["reasoning_tokens"] = reasoning.into();
        }
        envelope
    }
}

impl Writer for OpenAiWriter {
    fn dialect(&self) -> Dialect {
        Dialect::OpenAi
    }

    fn stream_content_type(&self) -> &'static str {
        SERVER_SENT_EVENTS
    }

    fn whole(&mut self, mut answers: Vec<Answer>) -> Reply {
        self.progress.iter_mut().zip(&answers).for_each(|(progress, answer)| progress.usage = answer.end.usage);
        let Choices { tried, kept } = self.wishes.choices;
        self.wishes.choices.rank(&mut answers);
        let mut choices = Vec::new();
        // A chat has one prompt, so its scores stand beside the choices.
        let mut chat_prompt_logprobs = None;
        for (index, answer) in answers.chunks_mut(tried).flat_map(|answers| answers.iter_mut().take(kept)).enumerate() {
            let prompt_logprobs = self.take_prompt_logprobs(answer);
            let text_of = |is_refusal: bool| {
                let pieces = answer.pieces.iter().filter(|piece| piece.is_refusal == is_refusal);
                String::from_iter(pieces.map(|piece| piece.text.as_str()))
            };
            let content = Content {
                is_first: true,
                text: &(answer.start.prompt.clone() + &text_of(false)),
                refusal: &text_of(true),
                extra: Some(&answer.extra()),
                reasoning: &answer.reasoning(),
                calls: &answer.tool_calls(),
                echoed: &answer.start.prompt_pieces,
                pieces: &answer.pieces,
                reason: Some(&answer.end.reason),
            };
            let mut choice = self.choice(index, "message", content);
            match (prompt_logprobs, self.kind) {
                (Some(scores), Kind::Completion) => choice["prompt_logprobs"] = scores,
                (scores, _) => chat_prompt_logprobs = scores,
            }
            choices.push(choice);
        }
        let mut reply = self.with_usage(self.envelope("chat.completion", choices));
        if let Some(scores) = chat_prompt_logprobs {
            reply["prompt_logprobs"] = scores;
        }
        Reply::json(200, &reply)
    }

    fn event(&mut self, index: usize, event: Event) -> Vec<Bytes> {
        let parts = if let Event::Piece(piece) = &event { &piece.tool_calls[..] } else { &[] };
        let has_ended = matches!(event, Event::End(_));
        let calls = &self.wishes.calls.release(&mut self.progress[index].held_calls, parts, has_ended);
        let content = match &event {
            Event::Start(start) if self.kind == Kind::Completion && start.prompt_pieces.is_empty() => {
                return Vec::new();
            }
            Event::Start(start) => {
                Content { is_first: true, text: &start.prompt, echoed: &start.prompt_pieces, ..Content::default() }
            }
            Event::Piece(piece @ Piece { text, reasoning, .. }) => {
                let (text, refusal) = if piece.is_refusal { ("", text.as_str()) } else { (text.as_str(), "") };
                let (extra, pieces) = (Some(&piece.extra), std::slice::from_ref(piece));
                Content { text, refusal, reasoning, extra, calls, pieces, ..Content::default() }
            }
            Event::End(end) => {
                self.progress[index].usage = end.usage;
                Content { calls, reason: Some(&end.reason), ..Content::default() }
            }
        };
        let choice = self.choice(index, "delta", content);
        vec![data_record(self.chunk(vec![choice]))]
    }

    fn end(&mut self) -> Vec<Bytes> {
        let usage = self.wishes.streamed_usage.then(|| data_record(self.with_usage(self.chunk(Vec::new()))));
        usage.into_iter().chain([data_record(DONE)]).collect()
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        let body = Dialect::OpenAi.error(error).body;
        Some(vec![data_record(String::from_utf8_lossy(&body)), data_record(DONE)])
    }
}
