//! One call, from admission to its last record. Dropping it, as a closed connection does, cancels the work.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, TryFutureExt, stream};
use tailrace_core::{Answer, Error, ErrorKind, Event, EventStream, Request, Task};
use tailrace_wire::{Body, Call, Dialect, Reply, Writer};
use tokio::task::spawn_blocking;

use crate::body::Share;
use crate::caller::Caller;
use crate::metrics::Outcome;
use crate::models::{Choice, no_such_adapter};
use crate::watch::CallWatch;
use crate::{Served, Server, truncation};

/// In a whole reply, where each takes most of a kilobyte while it is written.
const MAX_CANDIDATES: usize = 500_000;
/// A reply with more numbers takes long enough to write to delay other requests, so another thread writes it.
const MANY_NUMBERS: usize = 1 << 16;
/// A long prompt may be read for minutes, and proxies give up on a silent stream after one.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Exchange {
    pub streams: bool,
    choices: Vec<EventStream>,
    writer: Box<dyn Writer>,
    timeout: Option<Duration>,
    arrived: Instant,
    admitted: Instant,
}

pub(crate) enum Output {
    Record(Bytes),
    /// Ends the stream. `is_told` if the records before it have said so in their dialect.
    Failure {
        error: Error,
        is_told: bool,
    },
}

/// With the dialect to report it in.
pub(crate) type Refusal = (Dialect, Error);

impl Exchange {
    /// Admits all of the body's requests, or none.
    pub async fn begin(
        server: &Server,
        caller: &Caller,
        choice: Choice<'_>,
        body: Body,
        always_stream: bool,
    ) -> Result<Self, Refusal> {
        let (served, context) = (choice.served, choice.context(always_stream));
        let watch = CallWatch::begin(&served.metrics, caller, context.model);
        let count_refusal = |error: &Error| watch.count(Outcome::of_refusal(error));
        let mut call = body.read(context).inspect_err(|(_, error)| count_refusal(error))?;
        served.unknown_fields.log(body.unknown_fields());
        drop(body);

        let choices = match admit(server, caller, &choice, &mut call).await.inspect_err(count_refusal) {
            Ok(choices) => choices.into_iter().map(|events| watch.follow(without_panics(events))).collect(),
            Err(error) if call.stream && call.writer.refuses_in_stream(&error) => {
                vec![stream::iter([Err(error)]).boxed()]
            }
            Err(error) => return Err((call.writer.dialect(), error)),
        };
        // A batch's line may wait for as long as live requests keep the model busy.
        let timeout = served.response_timeout.filter(|_| !caller.is_background);
        let (arrived, admitted) = (watch.arrived, Instant::now());
        Ok(Self { streams: call.stream, choices, writer: call.writer, timeout, arrived, admitted })
    }

    pub fn dialect(&self) -> Dialect {
        self.writer.dialect()
    }

    pub fn stream_content_type(&self) -> &'static str {
        self.writer.stream_content_type()
    }

    pub async fn whole(self) -> Result<Reply, Refusal> {
        let (dialect, first_event) = (self.dialect(), Arc::new(OnceLock::new()));
        let candidates = Arc::new(AtomicUsize::new(0));
        let collect = |events: EventStream| {
            let (first_event, candidates) = (Arc::clone(&first_event), Arc::clone(&candidates));
            let watched = events.map(move |event| {
                first_event.get_or_init(Instant::now);
                event.and_then(|event| count_candidates(&event, &candidates).map(|()| event))
            });
            Answer::collect(watched.boxed())
        };
        let answers = within(self.timeout, try_join_all(self.choices.into_iter().map(collect))).await;
        let answers = answers.flatten().map_err(|error| (dialect, error))?;
        let tokens = answers.first().and_then(|answer| answer.end.usage.completion_tokens);
        let is_large = answers.iter().map(|answer| answer.end.embedding.len()).sum::<usize>() > MANY_NUMBERS;
        let mut writer = self.writer;
        let mut reply = match is_large {
            true => spawn_blocking(move || writer.whole(answers)).await.map_err(|_| (dialect, Error::bug()))?,
            false => writer.whole(answers),
        };
        if let Some(&first_event) = first_event.get().filter(|_| dialect == Dialect::Tgi) {
            reply.headers.extend(tgi_timings([self.arrived, self.admitted, first_event, Instant::now()], tokens));
        }
        Ok(reply)
    }

    pub fn stream(self) -> impl Stream<Item = Output> + Send + 'static {
        let numbered =
            self.choices.into_iter().enumerate().map(|(index, events)| events.map(move |event| (index, event)));
        let timeout = self.timeout;
        let events = stream::unfold(stream::select_all(numbered), move |mut events| async move {
            let next = within(timeout, events.next()).await.transpose()?;
            Some((next.and_then(|(index, event)| Ok((index, event?))), events))
        });
        let batches = stream::unfold(Some((events.boxed(), self.writer, Instant::now())), async |state| {
            // A writer may hold many events back, so silence counts from the last record.
            let (mut events, mut writer, silent_since) = state?;
            let deadline = silent_since + KEEP_ALIVE_INTERVAL;
            let (records, failure, rest) = match tokio::time::timeout_at(deadline.into(), events.next()).await {
                Ok(Some(Ok((index, event)))) => (writer.event(index, event), None, Some((events, writer))),
                Ok(Some(Err(error))) => {
                    let told = writer.failure(&error);
                    let failure = Output::Failure { error, is_told: told.is_some() };
                    (told.unwrap_or_default(), Some(failure), None)
                }
                Ok(None) => (writer.end(), None, None),
                Err(_) => (writer.keep_alive(), None, Some((events, writer))),
            };
            let now = Instant::now();
            let silent_since = if records.is_empty() && now < deadline { silent_since } else { now };
            let rest = rest.map(|(events, writer)| (events, writer, silent_since));
            Some((stream::iter(records.into_iter().map(Output::Record).chain(failure)), rest))
        });
        batches.flatten()
    }
}

/// Takes the call's requests, and gives them to the model.
async fn admit(
    server: &Server,
    caller: &Caller,
    choice: &Choice<'_>,
    call: &mut Call,
) -> Result<Vec<EventStream>, Error> {
    let (served, mut requests) = (choice.served, std::mem::take(&mut call.requests));
    let model = served.model.model();
    // Texts to classify, embed or rerank take one place together.
    let generates = !model.is_classifier && requests.iter().all(|request| request.task == Task::Predict);
    // Unlike a full queue, this would not go away with a retry.
    if let Some(limit) = model.max_requests.filter(|&limit| generates && requests.len() > limit) {
        return Err(Error::invalid(format!(
            "this server takes {limit} prompts at once; send fewer, or raise --max-queue"
        )));
    }
    for request in &mut requests {
        choice.apply_to(request);
        caller.apply_to(request)?;
    }
    let mut share = Share::of(&server.body_budget);
    server.images.fetch_all(&mut requests, served, &mut share).await?;
    match requests.pop_if(|_| call.may_drop_turns) {
        Some(request) => Ok(vec![truncation::generate(&*served.model, request).await?]),
        None => generate(served, requests).await,
    }
}

/// A model takes one adapter for a call. LMI's batch may name one for each prompt, so each of those is a call of its
/// own, made as its answer is awaited: to admit all first would hold one adapter's memory while another waits for it.
async fn generate(served: &Served, requests: Vec<Request>) -> Result<Vec<EventStream>, Error> {
    if requests.windows(2).all(|pair| pair[0].adapter == pair[1].adapter) {
        return served.model.generate_all(requests).await;
    }
    let mut adapters = requests.iter().filter_map(|request| request.adapter.as_deref());
    if let Some(name) = adapters.find(|name| !served.is_remote() && !served.has_adapter(name)) {
        return Err(no_such_adapter(name));
    }
    let deferred = |request| {
        let model = Arc::clone(&served.model);
        async move { model.generate(request).await }.try_flatten_stream().boxed()
    };
    Ok(requests.into_iter().map(deferred).collect())
}

fn count_candidates(event: &Event, total: &AtomicUsize) -> Result<(), Error> {
    let count = match event {
        Event::Start(start) => start.prompt_pieces.iter().map(|piece| piece.token.top.len()).sum(),
        Event::Piece(piece) => piece.token.top.len(),
        Event::End(_) => 0,
    };
    match total.fetch_add(count, Ordering::Relaxed) + count <= MAX_CANDIDATES {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "a whole reply may have {MAX_CANDIDATES} top log-probabilities; ask for fewer, or stream it"
        ))),
    }
}

/// So that a stream ends in an error of its dialect, and not just in a broken connection.
fn without_panics(events: EventStream) -> EventStream {
    AssertUnwindSafe(events).catch_unwind().map(|event| event.unwrap_or_else(|_| Err(Error::bug()))).boxed()
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Result<T, Error> {
    let Some(limit) = limit else { return Ok(work.await) };
    let late = |_| {
        Error::new(ErrorKind::TimedOut, format!("the model did not answer within its response timeout of {limit:?}"))
    };
    tokio::time::timeout(limit, work).await.map_err(late)
}

/// The queue's time includes reading the prompt.
fn tgi_timings([arrived, admitted, first, ended]: [Instant; 4], tokens: Option<usize>) -> Vec<(&'static str, String)> {
    let per_token = tokens.map(|tokens| ("x-time-per-token", (ended - first).div_f64(tokens.max(1) as f64)));
    let spans = [
        ("x-total-time", ended - arrived),
        ("x-validation-time", admitted - arrived),
        ("x-queue-time", first - admitted),
        ("x-inference-time", ended - first),
    ];
    let others =
        [("x-compute-type", "tailrace".to_owned()), ("x-compute-time", (ended - arrived).as_secs_f64().to_string())];
    spans.into_iter().chain(per_token).map(|(name, time)| (name, time.as_millis().to_string())).chain(others).collect()
}
