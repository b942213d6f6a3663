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
        let (mut first, mut variant, mut num_pieces) = (None, None, 0);
        while let Some(event) = events.next().await {
            match event? {
                Event::Start(start) => variant = start.variant,
                Event::Piece(piece) => {
                    first.get_or_insert_with(|| began.elapsed());
                    num_pieces += 1;
                    self.reasoning += &piece.reasoning;
                    if shows {
                        let ends_thought = self.text.is_empty() && !piece.text.is_empty() && !self.reasoning.is_empty();
                        _ = write!(io::stderr(), "{}{}", piece.reasoning, if ends_thought { "\n\n" } else { "" });
                        io::stdout().write_all(piece.text.as_bytes()).and_then(|()| io::stdout().flush())?;
                    }
                    self.text += &piece.text;
                }
                Event::End(end) => {
                    let (total, is_streamed) = (began.elapsed(), num_pieces > 1);
                    let prefill = first.unwrap_or(total);
                    return Ok(Timed { end, variant, prefill, decode: is_streamed.then(|| total - prefill) });
                }
            }
        }
        bail!("the answer was cut off")
    }

    pub fn broken_off(&self, error: &anyhow::Error) -> Value {
        let code = error.downcast_ref::<tailrace::Error>().and_then(tailrace::Error::code);
        json!({"text": self.text, "error": error.to_string(), "error_code": code})
    }
}

pub struct Timed {
    end: End,
    variant: Option<String>,
    /// Until the first token.
    prefill: Duration,
    /// From there on, unless all came at once.
    decode: Option<Duration>,
}

impl Timed {
    fn prefill_rate(&self) -> Option<f64> {
        Some(self.end.usage.prompt_tokens? as f64 / self.prefill.as_secs_f64())
    }

    /// The first token comes with the prefill.
    fn decode_rate(&self) -> Option<f64> {
        Some(self.end.usage.completion_tokens?.saturating_sub(1) as f64 / self.decode?.as_secs_f64())
    }

    pub fn summary(&self) -> String {
        if !self.end.labels.is_empty() {
            return Vec::from_iter(
                self.end.labels.iter().map(|label| format!("{}: {:.4}", label.name, label.probability)),
            )
            .join("; ");
        }
        let part = |name: &str, tokens: Option<usize>, rate: Option<f64>| {
            let rate = rate.map(|rate| format!(" at {rate:.1} tokens/s")).unwrap_or_default();
            let unit = if tokens == Some(1) { "token" } else { "tokens" };
            tokens.map(|tokens| format!("{name}: {tokens} {unit}{rate}"))
        };
        let first_text = || Some(format!("first text after {:.2} s", self.prefill.as_secs_f64()));
        let parts = [
            self.variant.as_ref().map(|variant| format!("variant: {variant}")),
            part("prompt", self.end.usage.prompt_tokens, self.prefill_rate()).or_else(first_text),
            part("answer", self.end.usage.completion_tokens, self.decode_rate()),
        ];
        let cut = if self.end.reason == FinishReason::Length { ", ended by the length limit" } else { "" };
        Vec::from_iter(parts.into_iter().flatten()).join("; ") + cut
    }

    pub fn to_json(&self, Transcript { text, reasoning }: &Transcript) -> Value {
        let mut result = json!({
            "text": text,
            "finish_reason": match &self.end.reason {
                FinishReason::Length => Some("length"),
                FinishReason::Other(word) => word.as_deref(),
                _ => Some("stop"),
            },
            "prompt_tokens": self.end.usage.prompt_tokens,
            "completion_tokens": self.end.usage.completion_tokens,
            "accepted_prediction_tokens": self.end.usage.guessed_tokens,
            "prefill_tokens_per_second": self.prefill_rate(),
            "decode_tokens_per_second": self.decode_rate(),
        });
        if let Some(variant) = &self.variant {
            result["variant"] = json!(variant);
        }
        if !reasoning.is_empty() {
            result["reasoning"] = json!(reasoning);
        }
        for label in &self.end.labels {
            result["probabilities"][&label.name] = json!(label.probability);
        }
        result
    }
}
