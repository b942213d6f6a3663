//! The caller's side: many texts to embed or rerank, as few calls.

use serde::{Deserialize, Serialize};
use tailrace_core::{End, Error, ErrorKind, Label, Prompt, Request, Task};

use super::TokenCounts;
use super::embed::{Encoding, Vector};
use super::options::Options;
use crate::{Dialect, Outgoing};

/// TEI's default limit.
const TEI_TEXTS: usize = 32;
/// Their vectors stay within the 6 MB that SageMaker lets a reply have.
const OPENAI_TEXTS: usize = 128;
/// Half of the body that TEI takes, which leaves room for JSON's escapes.
const BATCH_BYTES: usize = 1 << 20;

/// Neighbouring requests that differ only in their texts, and so make one call.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// Where it starts among all the requests.
    pub start: usize,
    /// At least one.
    pub requests: &'a [Request],
    is_for_tei: bool,
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
    #[serde(flatten)]
    texts: Texts<'a>,
    #[serde(flatten)]
    options: Options,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Texts<'a> {
    OpenAiEmbed { input: Vec<Input<'a>>, encoding_format: Encoding },
    TeiEmbed { inputs: Vec<Input<'a>> },
    JinaRerank { query: &'a str, documents: Vec<Input<'a>>, return_documents: bool },
    TeiRerank { query: &'a str, texts: Vec<Input<'a>> },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Input<'a> {
    Text(&'a str),
    Tokens(&'a [u32]),
}

/// OpenAI's reply of vectors, and Cohere's and Jina's of scores.
#[derive(Deserialize)]
struct Listing {
    #[serde(alias = "results")]
    data: Vec<Entry>,
    usage: Option<TokenCounts>,
}

#[derive(Deserialize)]
struct Entry {
    index: usize,
    embedding: Option<Vector<'static>>,
    #[serde(alias = "relevance_score")]
    score: Option<f32>,
}

fn input(request: &Request) -> Result<Input<'_>, Error> {
    match (&request.task, &request.prompt) {
        (Task::Embed(_), Prompt::Text(text)) | (Task::Rerank, Prompt::Pair(_, text)) => Ok(Input::Text(text)),
        (Task::Embed(_), Prompt::Tokens(ids)) => Ok(Input::Tokens(ids)),
        _ => Err(Error::invalid("an endpoint embeds a text or token ids, and reranks a pair of texts; send those")),
    }
}

fn bytes_of(request: &Request) -> usize {
    match input(request) {
        Ok(Input::Text(text)) => text.len(),
        Ok(Input::Tokens(ids)) => size_of_val(ids),
        Err(_) => 0,
    }
}

fn share_a_call(a: &Request, b: &Request) -> bool {
    let are_prompts_alike = match (&a.prompt, &b.prompt) {
        (Prompt::Pair(a, _), Prompt::Pair(b, _)) => a == b,
        (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
    };
    are_prompts_alike
        && (&a.task, &a.adapter, &a.classify) == (&b.task, &b.adapter, &b.classify)
        && (a.truncate, a.add_special_tokens) == (b.truncate, b.add_special_tokens)
}

impl<'a> Batch<'a> {
    /// Any dialect but TEI's gets OpenAI's embeddings and Jina's rerank.
    pub fn split(dialect: Dialect, requests: &'a [Request]) -> Vec<Self> {
        let is_for_tei = dialect == Dialect::Tei;
        let max_texts = if is_for_tei { TEI_TEXTS } else { OPENAI_TEXTS };
        let (mut batches, mut start) = (Vec::new(), 0);
        while let [first, others @ ..] = &requests[start..] {
            let mut bytes = bytes_of(first);
            let fits = |request: &&Request| {
                bytes += bytes_of(request);
                bytes <= BATCH_BYTES && share_a_call(first, request)
            };
            let end = start + 1 + others.iter().take(max_texts - 1).take_while(fits).count();
            batches.push(Self { start, requests: &requests[start..end], is_for_tei });
            start = end;
        }
        batches
    }

    pub fn reranks(&self) -> bool {
        self.requests[0].task == Task::Rerank
    }

    /// `model` is the name that the endpoint knows it by.
    pub fn outgoing(&self, model: Option<&str>) -> Result<Outgoing, Error> {
        let first = &self.requests[0];
        let inputs = self.requests.iter().map(input).collect::<Result<_, _>>()?;
        let texts = match (&first.prompt, self.is_for_tei) {
            (Prompt::Pair(query, _), true) => Texts::TeiRerank { query, texts: inputs },
            (Prompt::Pair(query, _), false) => Texts::JinaRerank { query, documents: inputs, return_documents: false },
            (_, true) => Texts::TeiEmbed { inputs },
            (_, false) => Texts::OpenAiEmbed { input: inputs, encoding_format: Encoding::Base64 },
        };
        let (dialect, options) = match self.is_for_tei {
            true => (Dialect::Tei, Options::for_tei(first)),
            false => (Dialect::OpenAi, Options::for_openai(first)),
        };
        let unspoken = |name| Error::invalid(format!("the dialect {dialect} cannot express {name}; leave that out"));
        let body = Body { model: first.adapter.as_deref().or(model), texts, options: options.map_err(unspoken)? };
        Ok(Outgoing::verbatim(&serde_json::to_string(&body).map_err(|_| Error::bug())?, false))
    }

    /// An answer for each request. An endpoint counts the tokens of a whole call, so the first answer has them all.
    pub fn read(&self, reply: &[u8]) -> Result<Vec<End>, Error> {
        let (num_texts, what) = (self.requests.len(), if self.reranks() { "score" } else { "vector" });
        let broken = |problem: String| {
            let message = format!("the endpoint's reply {problem}; check its route and --dialect");
            Error::new(ErrorKind::Broken, message).with_code("malformed")
        };
        // The parser's own message may quote the reply, and so a credential.
        let Listing { data, usage } = self.listing(reply).map_err(|_| broken(format!("is no list of {what}s")))?;
        let mut ends = vec![None; num_texts];
        let num_entries = data.len();
        for Entry { index, embedding, score } in data {
            let end = match self.reranks() {
                true => score.map(|probability| End {
                    labels: vec![Label { name: "score".to_owned(), probability }],
                    ..End::default()
                }),
                false => {
                    let values = embedding.and_then(Vector::into_values).filter(|values| !values.is_empty());
                    values.map(|embedding| End { embedding, ..End::default() })
                }
            };
            if let Some(place) = ends.get_mut(index) {
                *place = end;
            }
        }
        let ends: Option<Vec<End>> = ends.into_iter().collect();
        let mut ends = ends
            .filter(|_| num_entries == num_texts)
            .ok_or_else(|| broken(format!("does not have one {what} for each of {num_texts} texts")))?;
        let total = usage.and_then(|usage| usage.prompt_tokens.or(usage.total_tokens));
        for (index, end) in ends.iter_mut().enumerate() {
            end.usage.prompt_tokens = total.map(|total| if index == 0 { total } else { 0 });
        }
        Ok(ends)
    }

    fn listing(&self, reply: &[u8]) -> serde_json::Result<Listing> {
        if !self.is_for_tei {
            return serde_json::from_slice(reply);
        }
        if self.reranks() {
            return Ok(Listing { data: serde_json::from_slice(reply)?, usage: None });
        }
        let vectors: Vec<Vec<f32>> = serde_json::from_slice(reply)?;
        let entry = |(index, values): (usize, Vec<f32>)| Entry {
            index,
            embedding: Some(Vector::Floats(values.into())),
            score: None,
        };
        Ok(Listing { data: vectors.into_iter().enumerate().map(entry).collect(), usage: None })
    }
}
