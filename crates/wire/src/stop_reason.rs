//! Why an answer has ended, in the words that Messages and Converse share.

use serde::Serialize;
use tailrace_core::{End, FinishReason, Request};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StopReason {
    EndTurn,
    MaxTokens,
    ModelContextWindowExceeded,
    StopSequence,
    ToolUse,
    /// Messages' word for a remote endpoint's filter.
    Refusal,
    /// Converse's.
    ContentFiltered,
}

/// What a request has said about where to stop.
pub(crate) struct Stops {
    max_tokens: Option<usize>,
    strings: Vec<String>,
}

/// Whether a remote endpoint has ended the answer for what it said.
pub(crate) fn is_filtered(reason: &FinishReason) -> bool {
    const WORDS: [&str; 4] = ["content_filter", "content_filtered", "guardrail_intervened", "refusal"];
    matches!(reason, FinishReason::Other(Some(word)) if WORDS.contains(&word.as_str()))
}

impl Stops {
    pub fn of(request: &Request) -> Self {
        Self { max_tokens: request.max_tokens, strings: request.stop.clone() }
    }

    /// `filtered` is the dialect's word for that.
    pub fn reason(&self, end: &End, has_calls: bool, filtered: StopReason) -> StopReason {
        let is_short = || end.usage.completion_tokens.zip(self.max_tokens).is_some_and(|(count, most)| count < most);
        match &end.reason {
            FinishReason::Length if is_short() => StopReason::ModelContextWindowExceeded,
            FinishReason::Length => StopReason::MaxTokens,
            reason if is_filtered(reason) => filtered,
            _ if has_calls => StopReason::ToolUse,
            // Without any of the request's, it was one of the model's own.
            FinishReason::Stop(_) if !self.strings.is_empty() => StopReason::StopSequence,
            _ => StopReason::EndTurn,
        }
    }

    /// The request's stop string that matched, if that is known.
    pub fn matched(&self, end: &End) -> Option<&str> {
        let FinishReason::Stop(matched) = &end.reason else { return None };
        self.strings.iter().find(|string| *string == matched).map(String::as_str)
    }
}
