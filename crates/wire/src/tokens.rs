//! A record for each token, as TGI and LMI stream them, and the documents that those add up to.

use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{
    Answer, Candidate, End, Error, Event, FinishReason, MAX_TOP_LOGPROBS, Piece, Prompt, Request, Token,
};

use crate::choices::Choices;
use crate::errors::{lmi_error_line, tgi_error_body};
use crate::fields::{Fields, wrong};
use crate::{Call, Dialect, JSON, JSON_LINES, Reply, SERVER_SENT_EVENTS, Writer, data_record, python};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    Tgi(Wrapping),
    Lmi { has_events: bool, is_tgi_compatible: bool },
}

/// `/generate` answers with an object. `/` and `/invocations` answer with a list, and put the prompt first unasked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wrapping {
    Bare,
    InArray,
}

/// The fields that these dialects honour, beside those that every dialect does.
pub(crate) const OWN: [&str; 6] =
    ["inputs", "best_of", "return_full_text", "decoder_input_details", "top_n_tokens", "logprobs"];

/// Reads what the body's `parameters` ask of the reply.
pub(crate) fn call(style: Style, body: Fields<'_>, mut request: Request, stream: bool) -> Result<Call, Error> {
    let parameters = body.parameters()?;
    let choices = Choices::new(1, parameters.count("best_of", 1)?, stream)?;
    let wants_prefill = parameters.is_set("decoder_input_details")?;
    let is_compatible = matches!(style, Style::Lmi { is_tgi_compatible: true, .. });
    let details = parameters.flag("details")?.unwrap_or(is_compatible) || wants_prefill;
    // LMI says `logprobs`.
    let top_key = parameters.spelling(&["top_n_tokens", "logprobs"]);
    let num_top = match parameters.value(top_key) {
        Some(Value::Bool(false)) => 0,
        _ => parameters.count(top_key, 0)?.unwrap_or(0),
    };
    if num_top > MAX_TOP_LOGPROBS {
        return Err(wrong(top_key, &format!("at most {MAX_TOP_LOGPROBS}"), &num_top.into()));
    }
    if wants_prefill && stream {
        return Err(Error::invalid("`decoder_input_details` cannot be streamed; leave out one or the other"));
    }
    (request.logprobs, request.implied.logprobs) = ((stream || details).then_some(num_top), num_top == 0);
    request.echo = wants_prefill;

    let inputs = if let Prompt::Text(inputs) = &request.prompt { inputs.clone() } else { String::new() };
    let returns_prompt = parameters.flag("return_full_text")?.unwrap_or(style == Style::Tgi(Wrapping::InArray));
    let text = if returns_prompt { inputs.clone() } else { String::new() };
    let writer = TokenWriter { style, inputs, text, details, choices, seed: None, num_records: 0, last: None };
    Ok(Call::new(choices.spread(body, vec![request])?, stream, Box::new(writer)))
}

struct TokenWriter {
    style: Style,
    inputs: String,
    /// `generated_text` so far.
    text: String,
    details: bool,
    choices: Choices,
    seed: Option<u64>,
    num_records: usize,
    /// The last token, whose record also carries the end.
    last: Option<Piece>,
}

impl TokenWriter {
    fn token(&self, id: u32, text: &str, logprob: Option<f32>, special: bool) -> Value {
        let is_lmi = matches!(self.style, Style::Lmi { is_tgi_compatible: false, .. });
        let [logprob_key, special_key] = if is_lmi { ["log_prob", "special_token"] } else { ["logprob", "special"] };
        let mut token = json!({"id": id, "text": text, logprob_key: logprob});
        if special || matches!(self.style, Style::Tgi(_)) {
            token[special_key] = special.into();
        }
        token
    }

    fn chosen(&self, Piece { text, token, .. }: &Piece) -> Value {
        self.token(token.id, text, token.logprob, token.special)
    }

    fn top_tokens(&self, piece: &Piece) -> Value {
        let entry =
            |top: &Candidate| self.token(top.id, &String::from_utf8_lossy(&top.bytes), Some(top.logprob), top.special);
        piece.token.top.iter().map(entry).collect()
    }

    fn details(&self, end: &End, seed: Option<u64>) -> Value {
        let reason = match &end.reason {
            FinishReason::Stop(_) => "stop_sequence",
            FinishReason::Length => "length",
            FinishReason::Other(Some(word)) => word,
            FinishReason::EndToken | FinishReason::Other(None) => "eos_token",
        };
        let mut details = json!({"finish_reason": reason, "generated_tokens": end.usage.completion_tokens});
        match self.style {
            Style::Tgi(_) => details["seed"] = seed.into(),
            Style::Lmi { .. } => details["inputs"] = self.inputs.as_str().into(),
        }
        details
    }

    fn all_details(&self, answer: &Answer) -> Value {
        let prefill = |piece: &Piece| json!({"id": piece.token.id, "text": piece.text, "logprob": piece.token.logprob});
        let mut details = self.details(&answer.end, answer.start.seed);
        if matches!(self.style, Style::Tgi(_)) || !answer.start.prompt_pieces.is_empty() {
            details["prefill"] = answer.start.prompt_pieces.iter().map(prefill).collect();
        }
        details["tokens"] = answer.pieces.iter().map(|piece| self.chosen(piece)).collect();
        if answer.pieces.iter().any(|piece| !piece.token.top.is_empty()) {
            details["top_tokens"] = answer.pieces.iter().map(|piece| self.top_tokens(piece)).collect();
        }
        details
    }

    fn document(&self, best: &Answer, others: &[Answer]) -> Value {
        let text = |answer: &Answer| self.text.clone() + &answer.text();
        let runner_up = |answer: &Answer| {
            let mut sequence = self.all_details(answer);
            sequence["generated_text"] = text(answer).into();
            sequence
        };
        let mut document = json!({"generated_text": text(best)});
        if self.details {
            document["details"] = self.all_details(best);
            if !others.is_empty() {
                document["details"]["best_of_sequences"] = others.iter().map(runner_up).collect();
            }
        }
        document
    }

    fn record(&mut self, piece: &Piece, end: Option<&End>) -> Vec<Bytes> {
        self.num_records += 1;
        self.text += &piece.text;
        let mut record = match self.style {
            Style::Tgi(_) => {
                json!({"index": self.num_records, "token": self.chosen(piece), "generated_text": null, "details": null})
            }
            Style::Lmi { .. } => json!({"token": self.chosen(piece)}),
        };
        if !piece.token.top.is_empty() {
            record["top_tokens"] = self.top_tokens(piece);
        }
        if let Some(end) = end {
            record["generated_text"] = std::mem::take(&mut self.text).into();
            if self.details {
                record["details"] = self.details(end, self.seed);
                if let Style::Tgi(_) = self.style {
                    record["details"]["input_length"] = end.usage.prompt_tokens.into();
                }
            }
        }
        vec![match self.style {
            Style::Tgi(_) => data_record(record),
            Style::Lmi { has_events: true, .. } => data_record(python::dumps(&record)),
            Style::Lmi { .. } => python::line(&record),
        }]
    }
}

impl Writer for TokenWriter {
    fn dialect(&self) -> Dialect {
        if let Style::Tgi(_) = self.style { Dialect::Tgi } else { Dialect::Lmi }
    }

    fn stream_content_type(&self) -> &'static str {
        if let Style::Lmi { has_events: false, .. } = self.style { JSON_LINES } else { SERVER_SENT_EVENTS }
    }

    fn whole(&mut self, mut answers: Vec<Answer>) -> Reply {
        self.choices.rank(&mut answers);
        let [best, others @ ..] = &answers[..] else { return Reply::json(200, &json!([])) };
        let (document, usage) = (self.document(best, others), best.end.usage);
        let mut reply = match self.style {
            Style::Tgi(Wrapping::Bare) => Reply::json(200, &document),
            Style::Tgi(Wrapping::InArray) => Reply::json(200, &json!([document])),
            Style::Lmi { is_tgi_compatible: true, .. } => {
                return Reply::new(200, JSON, python::dumps(&json!([document])));
            }
            Style::Lmi { .. } => return Reply::new(200, JSON, python::dumps(&document)),
        };
        let counts = [
            ("x-prompt-tokens", usage.prompt_tokens),
            ("x-generated-tokens", usage.completion_tokens),
            ("x-compute-characters", Some(self.inputs.chars().count())),
        ];
        reply.headers.extend(counts.into_iter().filter_map(|(name, count)| Some((name, count?.to_string()))));
        reply
    }

    fn event(&mut self, _: usize, event: Event) -> Vec<Bytes> {
        match event {
            Event::Start(start) => self.seed = start.seed,
            Event::Piece(piece) if piece.is_last => self.last = Some(piece),
            Event::Piece(piece) => return self.record(&piece, None),
            Event::End(end) => {
                // A remote endpoint may not have said which piece was its last.
                let marker = || Piece { token: Token { special: true, ..Token::default() }, ..Piece::default() };
                let last = self.last.take().unwrap_or_else(marker);
                return self.record(&last, Some(&end));
            }
        }
        Vec::new()
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        Some(vec![match self.style {
            Style::Tgi(_) => data_record(tgi_error_body(error)),
            Style::Lmi { .. } => lmi_error_line(error),
        }])
    }
}
