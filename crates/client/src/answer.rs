//! Turns a reply's bytes into events. It reads only when it is asked for more, so a slow caller slows the endpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use tailrace_aws::root_cause;
use tailrace_core::{End, Error, ErrorKind, Event, EventStream, FinishReason, Piece, Request, Start, StopFilter};
use tailrace_wire::sagemaker::EVENT_STREAM;
use tailrace_wire::{DecodeError, Decoder, Dialect, Outgoing};

use crate::{Options, Secrets};

/// For the few bytes after an answer's end mark. Once they are read, the connection can serve again.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) fn idle(limit: Duration) -> Error {
    Error::new(
        ErrorKind::TimedOut,
        format!("the endpoint sent nothing for {limit:?}; raise --idle-timeout if it needs longer"),
    )
}

/// A reply that has begun well.
pub(crate) struct Reply {
    pub response: Response,
    /// Those of its request.
    pub secrets: Arc<Secrets>,
}

impl Reply {
    /// The production variant that answers, on SageMaker.
    pub fn variant(&self) -> Option<String> {
        let name = self.response.headers().get("x-amzn-invoked-production-variant")?.to_str().ok()?;
        Some(self.secrets.hide(name).into_owned())
    }
}

pub(crate) struct Listener {
    /// Until the answer is over.
    response: Option<Response>,
    decoder: Decoder,
    secrets: Arc<Secrets>,
    /// The caller wrote the body, which may ask for several answers.
    allows_other_answers: bool,
    /// TGI states it in a header, when it does not stream.
    prompt_tokens: Option<usize>,
    idle_timeout: Duration,
    echo: Echo,
    stop_strings: Vec<String>,
    stops: StopFilter,
    /// The endpoint knows them too, and should end with its counts.
    heeds_stops: bool,
    stopped_at: Option<String>,
    pieces: Vec<Piece>,
    ready: VecDeque<Result<Event, Error>>,
    _in_use: Arc<()>,
}

impl Listener {
    pub fn new(
        reply: Reply,
        dialect: Dialect,
        request: Request,
        outgoing: Outgoing,
        options: &Options,
        in_use: Arc<()>,
    ) -> Self {
        let (variant, Reply { response, secrets }) = (reply.variant(), reply);
        let header = |name| response.headers().get(name)?.to_str().ok();
        let prompt_tokens = header("x-prompt-tokens").and_then(|count| count.parse().ok());
        // TorchServe's streamer has sent raw text too.
        let decoder = Decoder::new(options.dialect.filter(|&told| told != Dialect::TorchServe));
        let decoder = decoder.listing_tokens(request.logprobs.is_some());
        let is_framed = header(CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with(EVENT_STREAM));
        // Only OpenAI's dialect can say all about where to stop.
        let stops = if dialect == Dialect::OpenAi { Vec::new() } else { request.stop };
        Self {
            response: Some(response),
            decoder: if is_framed { decoder.framed(true) } else { decoder },
            secrets,
            allows_other_answers: options.verbatim,
            prompt_tokens,
            idle_timeout: options.idle_timeout,
            echo: Echo { prompt: outgoing.echo, held: String::new() },
            stop_strings: stops.clone(),
            stops: StopFilter::new(stops, request.keep_stop),
            heeds_stops: outgoing.has_stop_strings,
            stopped_at: None,
            pieces: Vec::new(),
            ready: [Ok(Event::Start(Start { seed: request.sampling.seed, variant, ..Start::default() }))].into(),
            _in_use: in_use,
        }
    }

    pub fn into_stream(self) -> EventStream {
        stream::unfold(self, async |mut listener| Some((listener.next().await?, listener))).boxed()
    }

    async fn next(&mut self) -> Option<Result<Event, Error>> {
        while self.ready.is_empty() {
            let chunk = tokio::time::timeout(self.idle_timeout, self.response.as_mut()?.chunk()).await;
            let Self { decoder, pieces, .. } = self;
            let mut result = match chunk {
                Ok(Ok(Some(bytes))) => decoder.push(&bytes, pieces).map_err(Error::from),
                Ok(Ok(None)) => decoder.finish(pieces).map_err(Error::from),
                Ok(Err(error)) => {
                    let message = format!("the reply is truncated: {}", root_cause(&error));
                    Err(Error::new(ErrorKind::Broken, message).with_code(DecodeError::Truncated.summary()))
                }
                Err(_) => Err(idle(self.idle_timeout)),
            };
            if result.is_ok() && decoder.outcome().has_other_answers && !self.allows_other_answers {
                result = Err(DecodeError::Unsupported("several answers to a request for one".to_owned()).into());
            }
            if result.is_err() {
                _ = decoder.finish(pieces);
            }
            std::mem::take(&mut self.pieces).into_iter().for_each(|piece| self.pass_on(piece));
            if self.decoder.is_over() || self.stopped_at.is_some() && !self.heeds_stops {
                self.close(result);
            }
        }
        self.ready.pop_front()
    }

    fn pass_on(&mut self, mut piece: Piece) {
        // TGI misses a match that ends inside a token, and goes on.
        self.heeds_stops &= self.stopped_at.is_none() || piece.text.is_empty();
        if self.stopped_at.is_none() {
            // JSON of no dialect is often a complaint about the request, though its status says success.
            if self.decoder.outcome().is_unknown_json {
                piece.text = self.secrets.hide(&piece.text).into_owned();
            }
            let has_text = !piece.text.is_empty();
            (piece.text, self.stopped_at) = self.stops.push(&self.echo.strip(piece.text, piece.is_last), piece.is_last);
            // A piece that came empty is a token without text. One whose text is held back is nothing yet.
            if !has_text || piece != Piece::default() {
                self.ready.push_back(Ok(Event::Piece(piece)));
            }
        }
    }

    fn close(&mut self, result: Result<(), Error>) {
        // What goes wrong after a stop string is no part of the answer.
        let result = if self.stopped_at.is_some() { Ok(()) } else { result };
        let result = result.map_err(|error| self.secrets.hide_in(&error));
        if self.stopped_at.is_none() {
            let text;
            (text, self.stopped_at) = self.stops.push(&self.echo.strip(String::new(), true), true);
            self.ready.extend((!text.is_empty()).then(|| Ok(Event::Piece(Piece { text, ..Piece::default() }))));
        }
        if let Some(mut response) = self.response.take().filter(|_| result.is_ok() && self.decoder.is_over()) {
            tokio::spawn(tokio::time::timeout(
                LINGER,
                async move { while let Ok(Some(_)) = response.chunk().await {} },
            ));
        }
        let mut end = End::from(self.decoder.outcome().clone());
        end.usage.prompt_tokens = end.usage.prompt_tokens.or(self.prompt_tokens);
        // LMI may give the stop string that matched as its finish reason.
        let named = self.decoder.outcome().finish_reason.clone().filter(|word| self.stop_strings.contains(word));
        let named = named.filter(|_| matches!(end.reason, FinishReason::Other(_)));
        end.reason = self.stopped_at.take().or(named).map_or(end.reason, FinishReason::Stop);
        self.ready.push_back(result.and_then(|()| match &end.reason {
            FinishReason::Other(Some(word)) if word == "abort" => {
                Err(Error::new(ErrorKind::Failed, "the endpoint aborted the answer"))
            }
            _ => Ok(Event::End(end)),
        }));
    }
}

/// Takes the prompt off the front of a reply that repeats it.
struct Echo {
    /// Empty once it is known whether the reply does.
    prompt: String,
    held: String,
}

impl Echo {
    fn strip(&mut self, text: String, is_last: bool) -> String {
        if self.prompt.is_empty() {
            return text;
        }
        self.held += &text;
        let so_far = self.held.trim_start();
        let answer = match so_far.strip_prefix(&self.prompt) {
            None if self.prompt.starts_with(so_far) && !is_last => return String::new(),
            after => after.unwrap_or(&self.held).to_owned(),
        };
        self.prompt.clear();
        answer
    }
}
