//! What a record means. Each shape occurs in more than one framing.

use tailrace_core::{ErrorKind, Label, Piece};

use super::choices::ChoiceReader;
use super::converse::{ConverseReader, is_converse};
use super::failure::{error_in, may_be_error, vague_error_in};
use super::json::{Json, Kind};
use super::progress::Progress;
use super::{DecodeError, Outcome, tokens};
use crate::Dialect;

pub(super) const DOCUMENT_KEYS: [&str; 5] =
    ["generated_text", "generation", "generated_texts", "predicted_label", "responses"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    Choices,
    Token,
    Outputs,
    /// Bedrock's Llama sends a `generation` for each token.
    Generations,
    Converse,
    Document,
    TextObject,
}

fn document(record: Json<'_>) -> Option<(Json<'_>, Json<'_>)> {
    let object = record.unwrapped()?;
    Some((object, object.pick(DOCUMENT_KEYS).into_iter().flatten().next()?))
}

impl Shape {
    fn of(record: Json<'_>) -> Option<(Self, Dialect)> {
        let has = |key, kind| record.get(key).filter(|value| value.kind() == kind);
        Some(if has("choices", Kind::Array).is_some() {
            (Self::Choices, Dialect::OpenAi)
        } else if let Some(token) = has("token", Kind::Object) {
            (Self::Token, if token.get("special").is_some() { Dialect::Tgi } else { Dialect::Lmi })
        } else if has("outputs", Kind::Array).is_some_and(|outputs| outputs.items().all(|it| it.kind() == Kind::Text)) {
            (Self::Outputs, Dialect::LmiOutputs)
        } else if has("generation", Kind::Text).and(record.get("generation_token_count")).is_some() {
            (Self::Generations, Dialect::JumpStart)
        } else if is_converse(record) {
            (Self::Converse, Dialect::Converse)
        } else if let Some((object, _)) = document(record) {
            (Self::Document, if object.get("generated_text").is_some() { Dialect::Tgi } else { Dialect::JumpStart })
        } else if has("text", Kind::Text).is_some() && record.entries().count() == 1 {
            (Self::TextObject, Dialect::TorchServe)
        } else {
            return None;
        })
    }
}

/// Reads a reply's records, one after the other.
#[derive(Default)]
pub(super) struct RecordReader {
    /// The first record of a known shape settles it.
    pub shape: Option<Shape>,
    /// Whether a whole reply gives a piece for each token that it lists, in place of one for all its text.
    pub lists_tokens: bool,
    choices: ChoiceReader,
    converse: ConverseReader,
}

impl RecordReader {
    /// `None` for a record of no known shape. `may_be_text` says that the reply could still be a model's own JSON.
    pub fn read(
        &mut self,
        record: Json<'_>,
        may_be_text: bool,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Option<Progress>, DecodeError> {
        let is_suspect = may_be_error(record);
        if is_suspect && let Some(error) = error_in(record) {
            return Err(error);
        }
        if self.shape.is_none() {
            (self.shape, outcome.dialect) = Shape::of(record).unzip();
        }
        if is_suspect
            && (self.shape.is_some() || !may_be_text)
            && let Some(error) = vague_error_in(record)
        {
            return Err(error);
        }
        let Some(shape) = self.shape else { return Ok(None) };

        let mut say = |text: Option<Json<'_>>| {
            let text = text.and_then(Json::word).filter(|text| !text.is_empty());
            pieces.extend(text.map(|text| Piece { text: text.into_owned(), ..Piece::default() }));
        };
        let progress = match shape {
            Shape::Choices => self.choices.read(record, outcome, pieces)?,
            Shape::Token => tokens::read_record(record, outcome, pieces),
            Shape::Outputs => {
                let outputs = record.get("outputs");
                say(outputs.and_then(|outputs| outputs.items().next()));
                outcome.has_other_answers |= outputs.is_some_and(lists_several);
                Progress::MayEnd
            }
            Shape::TextObject => {
                say(record.get("text"));
                Progress::MayEnd
            }
            Shape::Generations => {
                say(record.get("generation"));
                read_bedrock_counts(record, outcome)
            }
            Shape::Converse => self.converse.read(record, outcome, pieces)?,
            Shape::Document => self.read_document(record, outcome, pieces)?,
        };
        if outcome.finish_reason.as_deref() != Some("error") {
            return Ok(Some(progress));
        }
        let said = record.get("token").and_then(|token| token.get("error_msg")?.string());
        Err(DecodeError::Container { message: said.as_deref().unwrap_or("error").to_owned(), kind: ErrorKind::Failed })
    }

    fn read_document(
        &self,
        record: Json<'_>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Progress, DecodeError> {
        let Some((object, value)) = document(record) else { return Ok(Progress::Open) };
        let text = match value.unwrapped().map(|value| value.get("content").unwrap_or(value)) {
            Some(said) => said.word().ok_or_else(|| DecodeError::Unsupported("an answer that is not text".into()))?,
            None => "".into(),
        };
        let details = object.get("details");
        let listed = details.filter(|_| self.lists_tokens).map(|details| tokens::read_listed_tokens(details, &text));
        let mut answer = listed.unwrap_or_default();
        if answer.is_empty() && !text.is_empty() {
            answer.push(Piece { text: text.into_owned(), ..Piece::default() });
        }
        if let Some(last) = answer.last_mut() {
            last.is_last = true;
        }
        pieces.append(&mut answer);

        if let Some(details) = details {
            tokens::read_details(details, outcome);
        }
        outcome.labels = read_labels(object);
        outcome.has_other_answers |= lists_several(record) || lists_several(value);
        Ok(Progress::Ended)
    }
}

/// What Bedrock says beside each `generation`.
fn read_bedrock_counts(record: Json<'_>, outcome: &mut Outcome) -> Progress {
    let [prompt, generated, reason] = record.pick(["prompt_token_count", "generation_token_count", "stop_reason"]);
    outcome.note_counts(prompt, generated);
    if outcome.note_reason(reason) { Progress::MayEnd } else { Progress::Open }
}

fn read_labels(document: Json<'_>) -> Vec<Label> {
    let [names, probabilities] =
        document.pick(["labels", "probabilities"]).map(|list| list.into_iter().flat_map(Json::items));
    let label = |(name, probability): (Json<'_>, Json<'_>)| {
        Some(Label { name: name.word()?.into(), probability: probability.number()? })
    };
    names.zip(probabilities).filter_map(label).collect()
}

/// Whether the lists around a value hold more than that one.
fn lists_several(value: Json<'_>) -> bool {
    let mut items = value.items();
    items.next().is_some_and(lists_several) || items.next().is_some()
}
