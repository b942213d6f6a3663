//! The work that Python can ask of a model. Nothing here knows of Python.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tailrace::{Answer, Error, ErrorKind, Event, Generate, Request};
use tailrace_open::flags::targets::Target;
use tailrace_server::{ApiKeys, Options, Server};
use tailrace_wire::{Context, Route};
use tokio::time::{Instant, timeout_at};
use tower_service::Service;

use crate::feed::Sink;
use crate::records;

/// As `tailrace run` has it.
const PROMPT_MAX_TOKENS: usize = 256;
/// For a remote endpoint, whose batch is not known.
const REQUESTS_AT_ONCE: usize = 16;
/// Each chunk costs Ray most of a millisecond of the replica's own cores. So among many streams, each sends its records
/// in bunches, except for its first tokens and its end.
const PAUSE_PER_STREAM: Duration = Duration::from_millis(15);
const MOST_PAUSE: Duration = Duration::from_millis(200);
const PROMPT_CHUNKS: usize = 3;

/// The largest body, and the hosts and origins that are allowed.
pub type Guards = (Option<usize>, Vec<String>, Vec<String>);

#[derive(Clone)]
pub struct Opened {
    pub model: Arc<dyn Generate>,
    routes: Router,
}

/// `body` is an OpenAI request, so that every control is read and checked where the server does it.
fn request(body: &str) -> Result<Request, Error> {
    let given: Value =
        serde_json::from_str(body).map_err(|error| Error::invalid(format!("the request is not JSON: {error}")))?;
    let route = if given["messages"].is_null() { Route::Completions } else { Route::Chat };
    let call = tailrace_wire::Body::parse(route, None, body.as_bytes())?
        .read(Context::default())
        .map_err(|(_, error)| error)?;
    let mut request = call.requests.into_iter().next().ok_or_else(|| Error::invalid("there is no prompt"))?;
    if given["max_tokens"].is_null() {
        (request.max_tokens, request.implied.max_tokens) =
            ((route == Route::Completions).then_some(PROMPT_MAX_TOKENS), true);
        request.required_room = 0;
    }
    if given["temperature"].is_null() {
        (request.sampling.temperature, request.implied.temperature) = (Some(0.0), true);
    }
    Ok(request)
}

impl Opened {
    /// It blocks.
    pub fn open(target: &str, name: Option<&str>, flags: &[String], guards: Guards) -> Result<Self, Error> {
        let options = tailrace_open::flags::parse(flags).map_err(Error::invalid)?;
        let key = std::env::var("TAILRACE_API_KEY").ok().filter(|key| !key.is_empty());
        let api_keys = key.as_deref().map(ApiKeys::one).transpose().map_err(Error::invalid)?;
        tailrace_open::log::show_warnings();
        let served = Target::new(name, target).open(&options);
        let served = served.map_err(|error| Error::new(ErrorKind::Failed, format!("{error:#}")).with_code("open"))?;
        let (model, (max_body_bytes, allowed_hosts, allowed_origins)) = (Arc::clone(&served.model), guards);
        let server =
            Server::new(Options { max_body_bytes, api_keys, allowed_hosts, allowed_origins, ..Options::default() });
        server.set_models(vec![served]).map(|()| Self { model, routes: server.router() })
    }

    pub fn describe(&self) -> String {
        let info = self.model.model();
        json!({"id": info.id, "context": info.context, "device": info.device, "dimensions": info.embedding_size})
            .to_string()
    }

    /// Each piece, and then the whole answer.
    pub async fn stream(self, body: String, sink: Sink) -> Result<(), Error> {
        let events = self.model.generate(request(&body)?).await?;
        let sink = Arc::new(sink);
        let passing = Arc::clone(&sink);
        let events = events.and_then(move |event| {
            let (sink, record) =
                (Arc::clone(&passing), if let Event::Piece(piece) = &event { records::piece(piece) } else { None });
            async move {
                if let Some(record) = record {
                    sink.send(record).await;
                }
                Ok(event)
            }
        });
        sink.send(records::answer(&Answer::collect(events.boxed()).await?)).await;
        Ok(())
    }

    /// The answers, in order. As many run as a batch holds, so that a long list neither waits nor fills the queue.
    pub async fn generate(self, bodies: Vec<String>, sink: Sink) -> Result<(), Error> {
        let requests = bodies.iter().map(|body| request(body)).collect::<Result<Vec<_>, _>>()?;
        let answer = |(index, request)| {
            let model = Arc::clone(&self.model);
            async move { Ok::<_, Error>((index, records::answer(&Answer::collect(model.generate(request).await?).await?))) }
        };
        let at_once = self.model.model().max_batch.unwrap_or(REQUESTS_AT_ONCE);
        let mut answers: Vec<(usize, String)> =
            stream::iter(requests.into_iter().enumerate()).map(answer).buffer_unordered(at_once).try_collect().await?;
        answers.sort();
        for (_, answer) in answers {
            sink.send(answer).await;
        }
        Ok(())
    }

    /// Any request that `tailrace serve` takes: the reply's status and headers, and then its chunks.
    pub async fn answer_http(mut self, request: axum::http::Request<Body>, sink: Sink) -> Result<(), Error> {
        let Ok(response) = self.routes.call(request).await;
        let (head, body) = response.into_parts();
        let headers =
            Vec::from_iter(head.headers.iter().filter_map(|(name, value)| Some([name.as_str(), value.to_str().ok()?])));
        sink.send(json!({"status": head.status.as_u16(), "headers": headers}).to_string()).await;
        let (mut chunks, mut sent, mut due) = (body.into_data_stream().fuse(), 0, Instant::now());
        while let Some(mut chunk) = chunks.next().await {
            let mut joined = Vec::new();
            while let Ok(bytes) = &chunk {
                joined.extend_from_slice(bytes);
                let Ok(Some(next)) = timeout_at(due, chunks.next()).await else { break };
                chunk = next;
            }
            sink.send(joined).await;
            chunk.map_err(|error| Error::new(ErrorKind::Broken, error.to_string()))?;
            sent += 1;
            if sent >= PROMPT_CHUNKS {
                let others = self.model.health().map_or(0, |stats| stats.running.saturating_sub(1));
                due = Instant::now() + MOST_PAUSE.min(PAUSE_PER_STREAM * others as u32);
            }
        }
        Ok(())
    }
}
