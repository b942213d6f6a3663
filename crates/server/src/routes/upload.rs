//! `POST /v1/files`: a multipart form, whose file goes to the disk as it comes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use multer::{Field, Multipart};
use serde_json::{Value, json};
use tailrace_batch::Upload;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::Dialect;
use tokio::time::timeout;

use super::describe;
use super::stored::{apart, with_store};
use crate::caller::Caller;
use crate::{Server, body, unix_time};

/// OpenAI's own limit for a batch is 200 MB.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// The parser holds a form's other fields and its headers in memory, and as much of the file as has arrived at once.
const MAX_UNWRITTEN_BYTES: u64 = 32 << 20;
/// Each part of a body has --read-timeout, and the whole has so many times that.
const TIMEOUTS_FOR_A_FILE: u32 = 120;
const NO_FORM: &str = "send a multipart form with a `file` and the `purpose` batch";

#[derive(Default)]
struct Form {
    file: Option<(String, Upload)>,
    purpose: Option<String>,
    lifetime: Option<u64>,
}

struct Receiver<'a> {
    server: &'a Server,
    /// What has arrived since the last write.
    unwritten: Arc<AtomicU64>,
}

pub(super) async fn create(
    State(server): State<Server>,
    Extension(caller): Extension<Caller>,
    head: Parts,
    body: Body,
) -> Response {
    if let Err(error) = server.batches().and_then(|_| check_size(body.size_hint().lower())) {
        body::decline(&head, body, &server.options).await;
        return describe(Dialect::OpenAi, Err(error));
    }
    let mut chunks = body.into_data_stream();
    let receiver = Receiver { server: &server, unwritten: Arc::default() };
    let in_all = server.options.read_timeout.saturating_mul(TIMEOUTS_FOR_A_FILE);
    let stored = match within(in_all, receiver.read_form(&head, &mut chunks)).await.flatten() {
        Ok(form) => store(form, caller).await,
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            return body::whole(Dialect::OpenAi.error_with_status(&error, 408));
        }
        Err(error) => {
            body::discard(chunks, &server.options).await;
            Err(error)
        }
    };
    describe(Dialect::OpenAi, stored)
}

async fn store(Form { file, purpose, lifetime }: Form, caller: Caller) -> Result<Value, Error> {
    let (name, upload) = file.ok_or_else(|| Error::invalid(NO_FORM))?;
    if purpose.as_deref() != Some("batch") {
        return Err(Error::invalid("`purpose` must be batch, since this server has no other use for files"));
    }
    apart(move || upload.finish(&caller.owner, &name, lifetime, unix_time())).await.map(|file| json!(file))
}

impl Receiver<'_> {
    async fn read_form(&self, head: &Parts, chunks: &mut BodyDataStream) -> Result<Form, Error> {
        let boundary = multer::parse_boundary(body::content_type(&head.headers).unwrap_or_default());
        let unwritten = Arc::clone(&self.unwritten);
        let chunks = chunks.map_err(|error| error.to_string()).map(move |chunk| {
            let len = chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            let is_held = unwritten.fetch_add(len, Ordering::Relaxed) <= MAX_UNWRITTEN_BYTES;
            if is_held { chunk } else { Err("its headers or its other fields are too large".to_owned()) }
        });
        // The parser reads for as long as anything is ready, so each chunk makes it wait once. The empty one does so
        // before the end: the parser takes a form for incomplete if its first chunk and its end come together.
        let chunks = chunks.chain(stream::iter([Ok(Bytes::new())])).then(async |chunk| {
            tokio::task::yield_now().await;
            chunk
        });
        let mut fields = Multipart::new(chunks, boundary.map_err(|_| Error::invalid(NO_FORM))?);
        let mut form = Form::default();
        while let Some(field) = self.next(fields.next_field()).await? {
            match field.name().unwrap_or_default() {
                "file" if form.file.is_none() => form.file = Some(self.read_file(field).await?),
                "file" => return Err(Error::invalid("the form has two files; send each on its own")),
                "purpose" => form.purpose = Some(self.next(field.text()).await?),
                "expires_after[seconds]" => {
                    let seconds = self.next(field.text()).await?.parse();
                    form.lifetime =
                        Some(seconds.map_err(|_| Error::invalid("`expires_after.seconds` must be a whole number"))?);
                }
                _ => {}
            }
        }
        Ok(form)
    }

    async fn read_file(&self, mut field: Field<'_>) -> Result<(String, Upload), Error> {
        let (mut upload, mut len) = (with_store(self.server, Upload::begin).await?, 0);
        while let Some(chunk) = self.next(field.chunk()).await? {
            len += chunk.len() as u64;
            check_size(len)?;
            self.unwritten.store(0, Ordering::Relaxed);
            upload = apart(move || upload.write(&chunk).map(|()| upload)).await?;
        }
        Ok((field.file_name().unwrap_or("file").to_owned(), upload))
    }

    async fn next<T>(&self, part: impl Future<Output = multer::Result<T>>) -> Result<T, Error> {
        let unreadable = |error: multer::Error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::new(ErrorKind::Malformed, format!("the form could not be read: {cause}"))
        };
        within(self.server.options.read_timeout, part).await?.map_err(unreadable)
    }
}

fn check_size(bytes: u64) -> Result<(), Error> {
    match bytes <= MAX_FILE_BYTES {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::TooLarge, format!("a file may have {} MiB; split it", MAX_FILE_BYTES >> 20)))
        }
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Error> {
    let late = |_| Error::new(ErrorKind::TimedOut, "the file came too slowly; send it sooner, or raise --read-timeout");
    timeout(limit, work).await.map_err(late)
}
