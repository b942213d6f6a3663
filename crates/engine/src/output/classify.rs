//! A classifier's answer: a score for each label, and the likeliest label as its text.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_arch::{Classifier, Scoring};
use tailrace_core::{End, Event, EventStream, FinishReason, Label, Piece, ScoreFunction, Start, Usage, filled};

use crate::admission::AdmissionPermit;
use crate::update::{LabelLogits, Update, Updates, engine_stopped};

/// `function` is what the request wants in place of the model's own scoring.
pub(crate) fn label_events(
    classifier: Arc<Classifier>,
    function: Option<ScoreFunction>,
    prompt_tokens: usize,
    mut updates: Updates,
    permit: AdmissionPermit,
) -> EventStream {
    let scoring = match function {
        None => classifier.scoring,
        Some(ScoreFunction::Softmax) => Scoring::Softmax,
        Some(ScoreFunction::Sigmoid) => Scoring::Sigmoid,
        Some(_) => Scoring::Logits,
    };
    let events = async move {
        let update = updates.recv().await;
        permit.release();
        match update {
            Some(Update::Classified(logits)) => {
                answer(&classifier.labels, scoring, &logits, prompt_tokens).map(Ok).into()
            }
            Some(Update::Failed(error)) => vec![Err(error)],
            _ => vec![Err(engine_stopped())],
        }
    };
    events.map(stream::iter).flatten_stream().boxed()
}

fn answer(names: &[String], scoring: Scoring, logits: &LabelLogits, prompt_tokens: usize) -> [Event; 3] {
    let label = |(name, &logit): (&String, &f32)| {
        let probability = match scoring {
            Scoring::Softmax => libm::expf(logit - logits.log_sum_exp),
            Scoring::Sigmoid => 1.0 / (1.0 + libm::expf(-logit)),
            Scoring::Logits => logit,
        };
        filled!(Label { name: name.clone(), probability })
    };
    let labels = names.iter().zip(&logits.values).map(label).collect();
    let usage = filled!(Usage { prompt_tokens: Some(prompt_tokens), completion_tokens: Some(0) });
    [
        Event::Start(Start::default()),
        Event::Piece(filled!(Piece { text: names.get(logits.arg_max).cloned().unwrap_or_default(), is_last: true })),
        Event::End(filled!(End { reason: FinishReason::EndToken, usage, labels })),
    ]
}
