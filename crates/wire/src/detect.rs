//! Tells a request's dialect from its route and its body.

use serde_json::{Value, json};
use tailrace_core::{Error, Request};

use crate::fields::{Fields, body_text, broken_json, malformed};
use crate::retrieval::rerank::{self, Flavour};
use crate::retrieval::{self, embed, predict, score};
use crate::tokenizer::{self, TokensWriter};
use crate::tokens::Wrapping;
use crate::{
    Call, Context, Dialect, adapters, anthropic, converse, jumpstart, known, labels, lmi, openai, ray, responses, text,
    tgi,
};

const SHAPES: [&str; 5] = ["inputs", "messages", "prompt", "text_inputs", "instances"];
/// Beside `inputs`, these say that the body is not for an embedder or a classifier.
const OF_GENERATION: [&str; 6] = ["max_new_tokens", "max_tokens", "do_sample", "temperature", "details", "stream"];
/// These say that it is for an embedder.
const OF_EMBEDDING: [&str; 2] = ["normalize", "dimensions"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Any body will do.
    Invocations,
    Chat,
    Completions,
    /// OpenAI's.
    Responses,
    /// Anthropic's.
    Messages,
    /// Bedrock's.
    Converse,
    ConverseStream,
    Generate,
    GenerateStream,
    /// OpenAI's.
    Embeddings,
    /// TEI's.
    Embed,
    /// TEI's.
    Predict,
    /// TEI's or Jina's, as the body shows.
    Rerank,
    CohereRerank,
    Score,
    /// `/tokenize` and `/detokenize`, which ask for no answer.
    Tokenizer,
}

/// What a body needs its model to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Anything,
    Generate,
    ReadImages,
    Classify,
    Embed,
    Rerank,
    /// A reranker or an embedder will do.
    Score,
}

/// A request's body, parsed far enough to choose a model for it.
pub struct Body {
    route: Route,
    /// Plain text is a string.
    value: Value,
}

impl Body {
    pub fn parse(route: Route, content_type: Option<&str>, bytes: &[u8]) -> Result<Self, Error> {
        let text = body_text(bytes)?;
        let media_type = content_type.unwrap_or_default().split(';').next().unwrap_or_default().trim();
        let is_labelled_text =
            ["text/plain", "application/x-text"].iter().any(|known| known.eq_ignore_ascii_case(media_type));
        let value = match serde_json::from_str(text) {
            parsed if route != Route::Invocations => parsed.map_err(broken_json)?,
            Ok(prompt @ Value::String(_)) => prompt,
            Ok(value @ (Value::Object(_) | Value::Array(_))) if !is_labelled_text => value,
            // Broken JSON must not become a prompt.
            Err(error) if !is_labelled_text && is_meant_as_json(text) => return Err(broken_json(error)),
            _ => text.into(),
        };
        Ok(Self { route, value })
    }

    /// The model that it names. AWS's examples send an empty name, which names none.
    pub fn model(&self) -> Option<&str> {
        self.value["model"].as_str().filter(|name| !name.is_empty())
    }

    /// The first adapter that it names in a field of its own.
    pub fn adapter(&self) -> Option<&str> {
        let given = self.parameters()?;
        let named = given.value(given.spelling(&adapters::KEYS))?;
        let names = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
        names.iter().filter_map(Value::as_str).find(|name| !name.is_empty())
    }

    pub fn need(&self) -> Need {
        let has_any =
            |keys: &[&str]| self.parameters().is_some_and(|it| keys.iter().any(|key| it.value(key).is_some()));
        match self.route_by_shape() {
            Route::Embeddings | Route::Embed => Need::Embed,
            Route::Rerank | Route::CohereRerank => Need::Rerank,
            Route::Score => Need::Score,
            Route::Predict => Need::Classify,
            _ if self.has_images() => Need::ReadImages,
            Route::Chat | Route::Completions | Route::Generate | Route::GenerateStream => Need::Generate,
            Route::Responses | Route::Messages | Route::Converse | Route::ConverseStream => Need::Generate,
            Route::Tokenizer if self.has("messages") => Need::Generate,
            Route::Tokenizer => Need::Anything,
            _ if has_any(&SHAPES[1..]) || has_any(&OF_GENERATION) => Need::Generate,
            _ if has_any(&OF_EMBEDDING) => Need::Embed,
            _ => Need::Anything,
        }
    }

    fn parameters(&self) -> Option<Fields<'_>> {
        self.value.is_object().then(|| Fields::of("body", &self.value).and_then(Fields::parameters).ok())?
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value[key].is_null()
    }

    fn has_images(&self) -> bool {
        let chat = if self.route == Route::Responses { "input" } else { "messages" };
        lists_an_image(&self.value[chat])
    }

    /// Its own route, or for an invocation the retrieval route whose body it has.
    fn route_by_shape(&self) -> Route {
        match self.route {
            Route::Invocations if SHAPES.iter().chain(&["text"]).any(|key| self.has(key)) => self.route,
            Route::Invocations if self.has("input") => Route::Embeddings,
            Route::Invocations if self.has("query") => Route::Rerank,
            Route::Invocations if self.has("queries") || self.has("text_1") => Route::Score,
            route => route,
        }
    }

    /// The names of its settings that mean nothing to any server that Tailrace stands in for.
    pub fn unknown_fields(&self) -> impl Iterator<Item = &str> {
        let rows = self.value.as_array().map_or(std::slice::from_ref(&self.value), Vec::as_slice);
        let places = rows.iter().flat_map(|row| [row, &row["parameters"], &row["instances"][0]]);
        let configuration = keys(&self.value["instances"][0]["configuration"]);
        let respelled = configuration.filter(|key| !known::is_known(&text::snake_case(key)));
        let may_generate = matches!(self.need(), Need::Generate | Need::ReadImages);
        let own = match self.route {
            Route::Responses => responses::FIELDS,
            Route::Messages => anthropic::FIELDS,
            Route::Converse | Route::ConverseStream => converse::FIELDS,
            _ if may_generate => &[],
            _ => &retrieval::FIELDS[..],
        };
        let is_known = move |key: &str| known::is_known(key) || own.contains(&key);
        places.flat_map(keys).filter(move |key| !is_known(key)).chain(respelled)
    }

    /// The `inputs` of TGI's `/tokenize`.
    pub fn inputs(&self) -> Result<&str, Error> {
        tgi::inputs(Fields::of("body", &self.value)?)
    }

    /// vLLM's `/tokenize`.
    pub fn read_tokenize(&self) -> Result<(Request, TokensWriter), Error> {
        tokenizer::read_tokenize(Fields::of("body", &self.value)?)
    }

    /// The request of Responses or Messages whose tokens are to be counted.
    pub fn read_to_count(&self) -> Result<Request, Error> {
        match self.route {
            Route::Messages => anthropic::read_prompt(&self.value),
            _ => responses::read(&self.value, Context::default())?.requests.pop().ok_or_else(Error::bug),
        }
    }

    /// For a line of a batch, which is answered whole whatever it says.
    pub fn unstreamed(mut self) -> Self {
        if let Some(fields) = self.value.as_object_mut() {
            fields.remove("stream");
        }
        self
    }

    /// The token ids of `/detokenize`.
    pub fn read_detokenize(&self) -> Result<Vec<u32>, Error> {
        tokenizer::read_detokenize(Fields::of("body", &self.value)?)
    }

    /// An error comes with the dialect to report it in.
    pub fn read(&self, mut context: Context<'_>) -> Result<Call, (Dialect, Error)> {
        context.always_stream |= self.route == Route::GenerateStream;
        let (value, fields) = (&self.value, || Fields::of("body", &self.value));
        let settings = || fields().and_then(|body| Ok(body.or(body.object("parameters")?)));
        let documents = |flavour| settings().and_then(|body| rerank::read_documents(body, flavour, context));
        let is_for_embedder = match self.need() {
            Need::Anything => context.embeds,
            need => need == Need::Embed && !context.classifies,
        };
        let is_for_tei = context.classifies && context.profile.dialect == Dialect::Tei && self.has("inputs");
        let (dialect, call) = match self.route_by_shape() {
            Route::Invocations if is_for_embedder => (Dialect::Tei, embed_invocation(value)),
            Route::Invocations if is_for_tei => (Dialect::Tei, settings().and_then(|it| predict::read(it, context))),
            Route::Invocations => invocation(value, context),
            Route::Embeddings => (Dialect::OpenAi, settings().and_then(|body| embed::read_openai(body, context))),
            Route::Embed => (Dialect::Tei, settings().and_then(embed::read_tei)),
            Route::Predict => (Dialect::Tei, settings().and_then(|body| predict::read(body, context))),
            Route::Rerank if self.has("texts") => (Dialect::Tei, settings().and_then(rerank::read_tei)),
            Route::Rerank => (Dialect::OpenAi, documents(Flavour::Jina)),
            Route::CohereRerank => (Dialect::OpenAi, documents(Flavour::Cohere)),
            Route::Score => (Dialect::OpenAi, settings().and_then(|body| score::read(body, context))),
            Route::Tokenizer => (Dialect::OpenAi, Err(Error::bug())),
            Route::Chat => (Dialect::OpenAi, fields().and_then(|body| openai::chat(body, context))),
            Route::Completions => (Dialect::OpenAi, fields().and_then(|body| openai::completion(body, context))),
            Route::Responses => (Dialect::Responses, responses::read(value, context)),
            Route::Messages => (Dialect::Messages, anthropic::read(value, context)),
            Route::Converse => (Dialect::Converse, converse::read(value, false)),
            Route::ConverseStream => (Dialect::Converse, converse::read(value, true)),
            Route::Generate | Route::GenerateStream => {
                (Dialect::Tgi, fields().and_then(|body| tgi::read(body, Wrapping::Bare, context)))
            }
        };
        call.map_err(|error| (dialect, error))
    }
}

/// Among messages, their parts, or the parts of a tool's result, in any dialect.
fn lists_an_image(list: &Value) -> bool {
    list.as_array().into_iter().flatten().any(|item| {
        openai::is_image(item)
            || matches!(item["type"].as_str(), Some("input_image" | "image"))
            || item["image"].is_object()
            || [&item["content"], &item["output"], &item["toolResult"]["content"]].into_iter().any(lists_an_image)
    })
}

/// Those of an object that are not null.
fn keys(value: &Value) -> impl Iterator<Item = &str> {
    let entries = value.as_object().into_iter().flatten();
    entries.filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
}

/// TEI's body, or else the inputs alone, as plain text is.
fn embed_invocation(value: &Value) -> Result<Call, Error> {
    match value.is_object() {
        true => Fields::of("body", value).and_then(Fields::parameters).and_then(embed::read_tei),
        false => embed::read_tei(Fields::of("body", &json!({"inputs": value}))?),
    }
}

fn invocation(value: &Value, context: Context<'_>) -> (Dialect, Result<Call, Error>) {
    let profile = context.profile.dialect;
    let refuse = |message: String| (profile, Err(malformed(message)));
    let shapes = || format!("`{}`", SHAPES.join("`, `"));
    let body = match (Fields::of("body", value), value) {
        (Ok(body), _) => body,
        _ if context.classifies => return (Dialect::Labels, labels::read(value)),
        (_, Value::String(prompt)) => return (Dialect::Text, Ok(text::read(prompt, context))),
        (_, Value::Array(rows)) if rows.first().is_some_and(|row| row.get("text").is_some()) => {
            return (Dialect::Text, ray::read(rows));
        }
        _ => {
            return refuse(format!(
                "the body must be plain text, a list of objects with `text`, or an object with one of {}",
                shapes()
            ));
        }
    };
    let inputs = &value["inputs"];
    match Vec::from_iter(SHAPES.into_iter().filter(|key| body.value(key).is_some()))[..] {
        ["messages"] => (Dialect::OpenAi, openai::chat(body, context)),
        ["prompt"] => (Dialect::OpenAi, openai::completion(body, context)),
        ["text_inputs"] => (Dialect::JumpStart, jumpstart::read_text_inputs(body)),
        ["instances"] => (Dialect::Text, text::read_instance(body, context)),
        ["inputs"] if context.classifies => (Dialect::Labels, labels::read(value)),
        [] if context.classifies && body.value("text").is_some() => (Dialect::Labels, labels::read(value)),
        ["inputs"] => match profile {
            _ if inputs[0].is_array() => (Dialect::JumpStart, jumpstart::read_dialogs(body)),
            Dialect::JumpStart => (profile, jumpstart::read(body)),
            _ if inputs.is_array() || profile == Dialect::LmiOutputs => {
                (Dialect::LmiOutputs, lmi::read_batch(body, context))
            }
            Dialect::Lmi => (profile, lmi::read(body, context)),
            _ => (Dialect::Tgi, tgi::read(body, Wrapping::InArray, context)),
        },
        [] => refuse(format!("the body must be plain text, or a JSON object with one of {}", shapes())),
        ref several => refuse(format!("the body has `{}`; send only one of them", several.join("` and `"))),
    }
}

/// `[INST] hi` is a prompt; `[{"text": ` is not.
fn is_meant_as_json(body: &str) -> bool {
    let body = body.trim_start();
    body.starts_with('{') || body.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '[', '"']))
}
