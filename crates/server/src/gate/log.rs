//! One record for each request, made when its reply has ended.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tailrace_wire::sagemaker::request_id;
use tokio_util::task::task_tracker::TaskTrackerToken;

const MAX_ID_BYTES: usize = 128;
const MAX_PATH_CHARS: usize = 200;
/// Of each body.
const MAX_LOGGED_BYTES: usize = 64 << 10;

/// What the log says of each request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RequestLog {
    #[default]
    Off,
    On,
    /// With the starts of its body and of its reply.
    Bodies,
}

/// It has no query, header or error message, since any of those may quote a prompt or a secret.
#[derive(Default)]
struct Record {
    id: String,
    /// The name of its API key.
    key: Option<String>,
    method: String,
    path: String,
    /// `None` if the client left before the reply began.
    status: Option<u16>,
    /// The reply was handed over to its end.
    is_complete: bool,
    request_bytes: usize,
    reply_bytes: usize,
    /// The starts of the request and of the reply, if the log asks for them.
    bodies: Option<[Vec<u8>; 2]>,
}

/// Written when it is dropped, so that a request whose client leaves has one too.
pub(super) struct Open {
    record: Record,
    log: RequestLog,
    began: Instant,
}

impl Open {
    /// A caller's own id is kept, if it is fit for a log.
    pub fn new(head: &Parts, log: RequestLog) -> Self {
        let is_fit = |id: &&str| {
            (1..=MAX_ID_BYTES).contains(&id.len())
                && id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:=".contains(&it))
        };
        let given = |name| head.headers.get(name)?.to_str().ok().filter(is_fit);
        let id = ["x-request-id", "x-amzn-sagemaker-inference-id"].into_iter().find_map(given);
        let record = Record {
            id: id.map_or_else(request_id, str::to_owned),
            method: head.method.as_str().chars().take(MAX_PATH_CHARS).collect(),
            path: head.uri.path().chars().take(MAX_PATH_CHARS).collect(),
            bodies: (log == RequestLog::Bodies).then(Default::default),
            ..Record::default()
        };
        Self { record, log, began: Instant::now() }
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn saw_key(&mut self, name: Option<String>) {
        self.record.key = name;
    }

    /// For a body that goes to its route unread.
    pub fn saw_length(&mut self, body: &Body) {
        self.record.request_bytes = body.size_hint().lower() as usize;
    }

    pub fn saw_request(&mut self, bytes: &[u8]) {
        self.record.request_bytes = bytes.len();
        self.keep(0, bytes);
    }

    fn keep(&mut self, side: usize, bytes: &[u8]) {
        if let Some(bodies) = &mut self.record.bodies {
            let room = MAX_LOGGED_BYTES - bodies[side].len();
            bodies[side].extend(bytes.iter().take(room));
        }
    }

    pub fn follow(mut self, response: Response, entered: TaskTrackerToken) -> Response {
        self.record.status = Some(response.status().as_u16());
        self.record.is_complete = self.record.method == "HEAD" || response.body().is_end_stream();
        response.map(|body| Body::new(Followed { body, open: self, _entered: entered }))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let Record { id, key, method, path, status, is_complete, request_bytes, reply_bytes, bodies } = &self.record;
        let ms = self.began.elapsed().as_micros() as f64 / 1e3;
        // An event's level and the names of its fields are constants, so each kind needs a call of its own.
        macro_rules! write_record {
            ($level:ident $(, $name:ident = $body:expr)*) => {
                tracing::$level!(
                    request_id = id, key, method, path, status, complete = is_complete, ms, request_bytes, reply_bytes
                    $(, $name = &*String::from_utf8_lossy($body))*
                )
            };
        }
        match (status.is_some_and(|status| status >= 500), bodies) {
            _ if self.log == RequestLog::Off => {}
            (false, None) => write_record!(info),
            (true, None) => write_record!(warn),
            (false, Some([request, reply])) => write_record!(info, request = request, reply = reply),
            (true, Some([request, reply])) => write_record!(warn, request = request, reply = reply),
        }
    }
}

struct Followed {
    body: Body,
    open: Open,
    _entered: TaskTrackerToken,
}

impl HttpBody for Followed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(bytes) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.open.record.reply_bytes += bytes.len();
            self.open.keep(1, bytes);
        }
        self.open.record.is_complete = frame.is_none() || self.body.is_end_stream();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
