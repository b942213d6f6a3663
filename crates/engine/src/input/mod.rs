//! The input processor: from a request to sequences for the scheduler, and a stream of events for each.

mod classify;
mod generate;
mod landmarks;
pub(crate) mod lanes;

use std::sync::Arc;

pub(crate) use classify::ClassifierInput;
pub(crate) use generate::GeneratorInput;
use tailrace_core::{Error, EventStream, Request, TokenSpan};

use self::lanes::Work;
use crate::admission::AdmissionPermit;
use crate::sequence::Sequence;

/// Requests that differ at most in their seeds. Their prompt is prepared once, and their grammar compiled once.
pub(crate) struct Answers {
    /// The request has no seed; each answer brings its own.
    pub request: Request,
    pub each: Vec<(Option<u64>, AdmissionPermit)>,
}

pub(crate) type Prepared = Vec<(Sequence, EventStream)>;

/// The model's head decides which kind prepares its requests.
#[derive(Clone)]
pub(crate) enum InputProcessor {
    Generator(Arc<GeneratorInput>),
    Classifier(Arc<ClassifierInput>),
}

impl Answers {
    /// Joins neighbours that are alike.
    pub fn group(requests: impl Iterator<Item = (Request, AdmissionPermit)>) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for (mut request, permit) in requests {
            let answer = (request.sampling.seed.take(), permit);
            match groups.last_mut().filter(|group| group.request == request) {
                Some(group) => group.each.push(answer),
                None => groups.push(Self { request, each: vec![answer] }),
            }
        }
        groups
    }
}

impl InputProcessor {
    pub async fn prepare(self, answers: Answers) -> Result<Prepared, Error> {
        match self {
            Self::Generator(input) => input.prepare(answers).await,
            Self::Classifier(input) => Work::on_prompt(&answers.request).run(move |_| input.prepare(answers)).await,
        }
    }

    pub async fn tokenize(self, text: String) -> Result<Vec<TokenSpan>, Error> {
        let work = Work::Text(text.len());
        work.run(move |_| match self {
            Self::Generator(input) => input.text.token_spans(&text),
            Self::Classifier(input) => input.token_spans(&text),
        })
        .await
    }
}
