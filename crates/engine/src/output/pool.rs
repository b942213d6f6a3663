//! The answer of a model that pools: an embedding, or a score for each label and the likeliest label as its text.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_arch::{Classifier, Meaning, Pooler, Scoring};
use tailrace_core::{EmbedOptions, End, Event, EventStream, Label, Piece, Request, ScoreFunction, Start, Task, Usage};

use crate::admission::AdmissionPermit;
use crate::update::{Pooled, Update, Updates, engine_stopped};

/// A vector that is shorter than this is not scaled up any further, as in PyTorch.
const MIN_LENGTH: f64 = 1e-12;

pub(crate) fn pooled_events(
    pooler: Arc<Pooler>,
    request: &Request,
    prompt_tokens: usize,
    mut updates: Updates,
    permit: AdmissionPermit,
) -> EventStream {
    let (task, function) = (request.task.clone(), request.classify.function);
    let answer = move |pooled: Pooled, scheduled_at| {
        let usage = Usage { prompt_tokens: Some(prompt_tokens), completion_tokens: Some(0), ..Usage::default() };
        let mut end = End { usage, ..End::default() };
        let mut piece = Piece { is_last: true, ..Piece::default() };
        match (&pooler.meaning, task) {
            (Meaning::Labels(classifier), task) => {
                // A reranker that was trained as a regression still gives a relevance between 0 and 1.
                let function = function.or((task == Task::Rerank).then_some(ScoreFunction::Sigmoid));
                (end.labels, piece.text) = labels(classifier, function, pooled);
            }
            (&Meaning::Embedding { normalises, .. }, Task::Embed(options)) => {
                end.embedding = embedding(pooled.values, &options, normalises);
            }
            (Meaning::Embedding { .. }, _) => unreachable!("an embedder admits no other task"),
        }
        vec![
            Ok(Event::Start(Start { usage: end.usage, scheduled_at, ..Start::default() })),
            Ok(Event::Piece(piece)),
            Ok(Event::End(end)),
        ]
    };
    let events = async move {
        let update = updates.recv().await;
        permit.release();
        match update {
            Some(Update::Pooled { pooled, scheduled_at }) => answer(pooled, scheduled_at),
            Some(Update::Failed(error)) => vec![Err(error)],
            _ => vec![Err(engine_stopped())],
        }
    };
    events.map(stream::iter).flatten_stream().boxed()
}

fn embedding(mut values: Vec<f32>, options: &EmbedOptions, normalises: bool) -> Vec<f32> {
    values.truncate(options.dimensions.unwrap_or(usize::MAX));
    if options.normalize.unwrap_or(normalises) {
        let squares: f64 = values.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
        let length = squares.sqrt().max(MIN_LENGTH);
        values.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
    values
}

/// Also returns the likeliest label. `function` is what the request wants in place of the model's own scoring.
fn labels(classifier: &Classifier, function: Option<ScoreFunction>, mut logits: Pooled) -> (Vec<Label>, String) {
    if classifier.answers_yes_or_no {
        let logit = logits.values[0] - logits.values.get(1).unwrap_or(&0.0);
        logits = Pooled { values: vec![logit], arg_max: 0, log_sum_exp: logit };
    }
    let scoring = match function {
        None => classifier.scoring,
        Some(ScoreFunction::Softmax) => Scoring::Softmax,
        Some(ScoreFunction::Sigmoid) => Scoring::Sigmoid,
        Some(_) => Scoring::Logits,
    };
    let label = |(name, &logit): (&String, &f32)| {
        let probability = match scoring {
            Scoring::Softmax => libm::expf(logit - logits.log_sum_exp),
            Scoring::Sigmoid => 1.0 / (1.0 + libm::expf(-logit)),
            Scoring::Logits => logit,
        };
        Label { name: name.clone(), probability }
    };
    let names = &classifier.labels;
    (names.iter().zip(&logits.values).map(label).collect(), names.get(logits.arg_max).cloned().unwrap_or_default())
}
