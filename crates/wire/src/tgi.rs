//! Hugging Face's Text Generation Inference, as it answers on `/invocations`.
//!
//! It takes more than TGI does: a temperature of 0 is greedy, and `top_p: 1` or `top_k: 0` is off.

use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Answer, Candidate, End, Error, ErrorKind, Event, FinishReason, MAX_TOP_LOGPROBS, Piece, Prompt};

use crate::choices::Choices;
use crate::fields::{Fields, Neutral, wrong};
use crate::{Call, Context, Dialect, Reply, Writer, constraint, data_record};

/// TGI checks only this much of `max_new_tokens` against the context, and its clients rely on that.
const CHECKED_NEW_TOKENS: usize = 1024;

const UNSUPPORTED: [(&str, Neutral); 4] = [
    ("watermark", Neutral::Empty),
    ("adapter_id", Neutral::Empty),
    ("num_beams", Neutral::Number(1.0)),
    ("n", Neutral::Number(1.0)),
];

pub(crate) fn read(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let inputs = body
        .string("inputs")?
        .filter(|inputs| !inputs.is_empty())
        .ok_or_else(|| Error::invalid("`inputs` cannot be empty"))?;
    let parameters = body.object("parameters")?;
    parameters.refuse_unsupported(&UNSUPPORTED)?;
    let stream = context.always_stream || body.is_set("stream")? || parameters.is_set("stream")?;

    let mut request = parameters.request(Prompt::Text(inputs.to_owned()))?;
    request.max_tokens = parameters.count("max_new_tokens", 1)?;
    request.required_room = request.max_tokens.unwrap_or(0).min(CHECKED_NEW_TOKENS);
    request.stop = [parameters.strings("stop")?, parameters.strings("stop_sequences")?].concat();
    request.keep_stop = true;
    request.ignore_eos = parameters.is_set("ignore_eos_token")?;
    request.truncate = parameters.count("truncate", 1)?;
    request.constraint = constraint::typed(parameters, "grammar")?;
    let sampling = &mut request.sampling;
    sampling.share_penalty = std::mem::take(&mut sampling.frequency_penalty);
    // TGI samples if any control is in use, and if there are no parameters at all.
    let is_shaped =
        [sampling.temperature, sampling.top_p, sampling.typical_p].into_iter().flatten().any(|value| value != 1.0)
            || sampling.top_k.is_some_and(|count| count > 0);
    if !(parameters.is_set("do_sample")? || is_shaped || body.value("parameters").is_none()) {
        sampling.temperature = Some(0.0);
    }
    let choices = Choices::new(1, parameters.count("best_of", 1)?, stream)?;
    let wants_prefill = parameters.is_set("decoder_input_details")?;
    let details = parameters.is_set("details")? || wants_prefill;
    let num_top = parameters.count("top_n_tokens", 0)?.unwrap_or(0);
    if num_top > MAX_TOP_LOGPROBS {
        return Err(wrong("top_n_tokens", &format!("at most {MAX_TOP_LOGPROBS}"), &num_top.into()));
    }
    if wants_prefill && stream {
        return Err(Error::invalid("`decoder_input_details` cannot be streamed; leave out one or the other"));
    }
    request.logprobs = (stream || details).then_some(num_top);
    request.echo = wants_prefill;

    let returns_prompt = parameters.flag("return_full_text")?.unwrap_or(true);
    let text = if returns_prompt { inputs.to_owned() } else { String::new() };
    let writer = TgiWriter { text, details, choices, seed: None, num_tokens: 0, last: None };
    Ok(Call { requests: choices.spread(body, vec![request])?, model: None, stream, writer: Box::new(writer) })
}

pub(crate) fn error_body(error: &Error) -> Value {
    let (prefix, kind) = match error.kind() {
        ErrorKind::Invalid => ("Input validation error: ", "validation"),
        ErrorKind::Malformed | ErrorKind::TooLarge => ("", "validation"),
        ErrorKind::NotFound => ("", "not_found"),
        ErrorKind::Overloaded => ("Model is overloaded: ", "overloaded"),
        ErrorKind::Unavailable => ("", "healthcheck"),
        _ => ("Request failed during generation: ", "generation"),
    };
    json!({"error": format!("{prefix}{error}"), "error_type": kind})
}

struct TgiWriter {
    /// `generated_text` so far.
    text: String,
    details: bool,
    choices: Choices,
    seed: Option<u64>,
    num_tokens: usize,
    /// The last token's record, which also carries the end.
    last: Option<Value>,
}

fn token(piece: &Piece) -> Value {
    json!({"id": piece.token.id, "text": piece.text, "logprob": piece.token.logprob, "special": piece.token.special})
}

fn top_tokens(piece: &Piece) -> Value {
    let entry = |top: &Candidate| json!({"id": top.id, "text": String::from_utf8_lossy(&top.bytes), "logprob": top.logprob, "special": top.special});
    piece.token.top.iter().map(entry).collect()
}

fn details(end: &End, seed: Option<u64>) -> Value {
    let reason = match end.reason {
        FinishReason::EndToken => "eos_token",
        FinishReason::Stop(_) => "stop_sequence",
        FinishReason::Length => "length",
    };
    json!({"finish_reason": reason, "generated_tokens": end.usage.completion_tokens, "seed": seed})
}

fn all_details(answer: &Answer) -> Value {
    let prefill = |piece: &Piece| json!({"id": piece.token.id, "text": piece.text, "logprob": piece.token.logprob});
    let mut details = details(&answer.end, answer.start.seed);
    details["prefill"] = answer.start.prompt_pieces.iter().map(prefill).collect();
    details["tokens"] = answer.pieces.iter().map(token).collect();
    if answer.pieces.iter().any(|piece| !piece.token.top.is_empty()) {
        details["top_tokens"] = answer.pieces.iter().map(top_tokens).collect();
    }
    details
}

impl Writer for TgiWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Tgi
    }

    fn whole(&mut self, mut answers: Vec<Answer>) -> Reply {
        self.choices.rank(&mut answers);
        let text = |answer: &Answer| self.text.clone() + &answer.text();
        let runner_up = |answer: &Answer| {
            let mut sequence = all_details(answer);
            sequence["generated_text"] = text(answer).into();
            sequence
        };
        let document = |(best, others): (&Answer, &[Answer])| {
            let mut document = json!({"generated_text": text(best)});
            if self.details {
                document["details"] = all_details(best);
                if !others.is_empty() {
                    document["details"]["best_of_sequences"] = others.iter().map(runner_up).collect();
                }
            }
            document
        };
        Reply::json(200, &answers.split_first().map(document).into_iter().collect())
    }

    fn event(&mut self, _: usize, event: Event) -> Vec<Bytes> {
        match event {
            Event::Start(start) => self.seed = start.seed,
            Event::Piece(piece) => {
                self.num_tokens += 1;
                self.text += &piece.text;
                let mut record =
                    json!({"index": self.num_tokens, "token": token(&piece), "generated_text": null, "details": null});
                if !piece.token.top.is_empty() {
                    record["top_tokens"] = top_tokens(&piece);
                }
                if !piece.is_last {
                    return vec![data_record(record)];
                }
                self.last = Some(record);
            }
            Event::End(end) => {
                let mut record = self.last.take().unwrap_or_default();
                record["generated_text"] = std::mem::take(&mut self.text).into();
                if self.details {
                    record["details"] = details(&end, self.seed);
                    record["details"]["input_length"] = end.usage.prompt_tokens.into();
                }
                return vec![data_record(record)];
            }
        }
        Vec::new()
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        Some(vec![data_record(error_body(error))])
    }
}
