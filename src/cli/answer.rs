//! Shows one answer as it comes, and how long it took.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tailrace::{End, Event, EventStream, FinishReason};

/// What has come so far, which is all there is if the answer is interrupted.
#[derive(Default)]
pub struct Transcript {
    pub text: String,
    reasoning: String,
}

impl Transcript {
    /// If it `shows` the answer, the text goes to standard output and any reasoning to standard error.
    pub async fn follow(&mut self, mut events: EventStream, began: Instant, shows: bool) -> Result<Timed> {
        let mut prefill = Duration::ZERO;
        while let Some(event) = events.next().await {
            match event? {
                Event::Start(_) => prefill = began.elapsed(),
                Event::Piece(piece) => {
                    self.reasoning += &piece.reasoning;
                    if shows {
                        let ends_thought = self.text.is_empty() && !piece.text.is_empty() && !self.reasoning.is_empty();
                        _ = write!(io::stderr(), "{}{}", piece.reasoning, if ends_thought { "\n\n" } else { "" });
                        io::stdout().write_all(piece.text.as_bytes()).and_then(|()| io::stdout().flush())?;
                    }
                    self.text += &piece.text;
                }
                Event::End(end) => return Ok(Timed { end, prefill, decode: began.elapsed() - prefill }),
            }
        }
        bail!("the answer was cut off")
    }
}

pub struct Timed {
    end: End,
    /// Until the first token.
    prefill: Duration,
    decode: Duration,
}

impl Timed {
    fn prefill_rate(&self) -> f64 {
        self.end.usage.prompt_tokens as f64 / self.prefill.as_secs_f64()
    }

    /// The first token comes with the prefill, so one alone has no rate.
    fn decode_rate(&self) -> Option<f64> {
        let tokens = self.end.usage.completion_tokens;
        (tokens > 1).then(|| (tokens - 1) as f64 / self.decode.as_secs_f64())
    }

    pub fn summary(&self) -> String {
        if !self.end.labels.is_empty() {
            return Vec::from_iter(
                self.end.labels.iter().map(|label| format!("{}: {:.4}", label.name, label.probability)),
            )
            .join("; ");
        }
        let usage = self.end.usage;
        let decode = self.decode_rate().map(|rate| format!(" at {rate:.1} tokens/s")).unwrap_or_default();
        let cut = if self.end.reason == FinishReason::Length { ", ended by the length limit" } else { "" };
        let prefill = self.prefill_rate();
        format!(
            "prompt: {} tokens at {prefill:.1} tokens/s; answer: {} tokens{decode}{cut}",
            usage.prompt_tokens, usage.completion_tokens
        )
    }

    pub fn to_json(&self, Transcript { text, reasoning }: &Transcript) -> Value {
        let mut result = json!({
            "text": text,
            "finish_reason": if self.end.reason == FinishReason::Length { "length" } else { "stop" },
            "prompt_tokens": self.end.usage.prompt_tokens,
            "completion_tokens": self.end.usage.completion_tokens,
            "accepted_prediction_tokens": self.end.usage.guessed_tokens,
            "prefill_tokens_per_second": self.prefill_rate(),
            "decode_tokens_per_second": self.decode_rate(),
        });
        if !reasoning.is_empty() {
            result["reasoning"] = json!(reasoning);
        }
        for label in &self.end.labels {
            result["probabilities"][&label.name] = json!(label.probability);
        }
        result
    }
}
