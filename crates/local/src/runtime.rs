//! SageMaker Runtime: passes an invocation on to an instance, within AWS's limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tailrace_aws::root_cause;
use tailrace_wire::Reply;
use tailrace_wire::sagemaker::{self, EVENT_STREAM, RuntimeError};
use tokio::time::{Instant, sleep, timeout_at};

use crate::Cloud;
use crate::headers::header;
use crate::hosting::{Lease, Pool};
use crate::protocol::{Fault, read_body};

const WHOLE_LIMIT: Duration = Duration::from_secs(60);
const STREAM_LIMIT: Duration = Duration::from_secs(480);
const TIMED_OUT: &str = "Your invocation timed out while waiting for a response from container primary.";
const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";
const PASSED_ON: [&str; 4] =
    ["content-type", CUSTOM_ATTRIBUTES, "x-amzn-sagemaker-inference-id", "x-amzn-sagemaker-session-id"];

enum Content {
    Whole(Vec<u8>),
    Streamed(reqwest::Response),
}

pub(crate) async fn answer(cloud: &Arc<Cloud>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let (endpoint, is_streamed) = match Vec::from_iter(head.uri.path().split('/'))[..] {
        ["", "endpoints", name, "invocations"] if head.method == Method::POST => (name, false),
        ["", "endpoints", name, "invocations-response-stream"] if head.method == Method::POST => (name, true),
        ["", "endpoints", _, "async-invocations"] => return Fault::unsupported("sagemaker:InvokeEndpointAsync").json(),
        _ => return Fault::unsupported(format!("sagemaker: {} {}", head.method, head.uri.path())).json(),
    };
    invoke(cloud, endpoint, is_streamed, &head.headers, body).await.unwrap_or_else(
        |RuntimeError { error_type, reply }| {
            let headers = [("x-amzn-errortype", error_type), ("content-type", reply.content_type)];
            (StatusCode::from_u16(reply.status).unwrap_or_default(), headers, reply.body).into_response()
        },
    )
}

async fn invoke(
    cloud: &Arc<Cloud>,
    endpoint: &str,
    is_streamed: bool,
    headers: &HeaderMap,
    body: Body,
) -> Result<Response, RuntimeError> {
    let (began, limit) = (Instant::now(), cloud.options.max_body_bytes);
    let too_large = || RuntimeError::validation(&format!("Request has oversized body: the limit is {limit} bytes."));
    let body = Bytes::from(read_body(body, limit).await.ok_or_else(too_large)?);
    RuntimeError::check_headers(|name| headers.get(name).map(HeaderValue::as_bytes))?;
    let for_others = [
        "X-Amzn-SageMaker-Target-Model",
        "X-Amzn-SageMaker-Inference-Component",
        "X-Amzn-SageMaker-Target-Container-Hostname",
    ];
    if let Some(name) = for_others.into_iter().find(|name| headers.contains_key(*name)) {
        return Err(RuntimeError::validation(&format!("{name} is not allowed for an endpoint with one model.")));
    }
    let deadline = began + if is_streamed { STREAM_LIMIT } else { WHOLE_LIMIT };
    let mut tally = Tally {
        cloud: Arc::clone(cloud),
        endpoint: endpoint.to_owned(),
        began,
        sent: None,
        status: 200,
        has_failed: false,
    };
    let exchange = async {
        let reply = send(&mut tally, headers, is_streamed, body).await?;
        let (status, headers) = (reply.status(), reply.headers().clone());
        if status.is_success() && is_streamed {
            return Ok((headers, Content::Streamed(reply)));
        }
        match read_body(Body::from_stream(reply.bytes_stream()), limit).await {
            Some(bytes) if status.is_success() => Ok((headers, Content::Whole(bytes))),
            Some(bytes) => Err(tally.model_error(status.as_u16(), bytes)),
            None => {
                Err(tally.model_error(0, format!("The response broke off, or is over the limit of {limit} bytes.")))
            }
        }
    };
    let (given, content) = match timeout_at(deadline, exchange).await {
        Ok(exchanged) => exchanged?,
        Err(_) if tally.sent.is_none() => {
            return Err(RuntimeError::unavailable("No instance came into service in time."));
        }
        Err(_) => return Err(tally.model_error(0, TIMED_OUT)),
    };
    let variant = tally.sent.as_ref().and_then(|sent| sent.variant.as_str().try_into().ok());
    let (mut response, type_header) = match content {
        Content::Whole(bytes) => (Response::new(bytes.into()), "content-type"),
        Content::Streamed(reply) => {
            let frames =
                pumped(framed(reply.bytes_stream(), deadline, move || tally.fail()), deadline).map(Ok::<_, Infallible>);
            (
                ([(CONTENT_TYPE, EVENT_STREAM)], Body::from_stream(frames)).into_response(),
                "x-amzn-sagemaker-content-type",
            )
        }
    };
    let added = [
        (type_header, given.get(CONTENT_TYPE).cloned()),
        (CUSTOM_ATTRIBUTES, given.get(CUSTOM_ATTRIBUTES).cloned()),
        ("x-amzn-invoked-production-variant", variant),
    ];
    for (name, value) in added.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        response.headers_mut().insert(name, value);
    }
    Ok(response)
}

/// Waits for an instance, and goes on to another if one is gone before it was reached.
async fn send(
    tally: &mut Tally,
    headers: &HeaderMap,
    is_streamed: bool,
    body: Bytes,
) -> Result<reqwest::Response, RuntimeError> {
    loop {
        if let Some(sent) = choose(&tally.cloud, &tally.endpoint, header(headers, "x-amzn-sagemaker-target-variant"))? {
            let mut request = tally.cloud.http.post(format!("http://127.0.0.1:{}/invocations", sent.lease.port));
            for (name, value) in PASSED_ON.into_iter().filter_map(|name| Some((name, headers.get(name)?))) {
                request = request.header(name, value);
            }
            if let Some(wanted) = headers.get(if is_streamed { "x-amzn-sagemaker-accept" } else { "accept" }) {
                request = request.header(ACCEPT, wanted);
            }
            tally.sent = Some(sent);
            match request.header("content-length", body.len()).body(body.clone()).send().await {
                Err(error) if error.is_connect() => tally.sent = None,
                sent => {
                    return sent.map_err(|error| {
                        tally.model_error(0, format!("The container gave no response: {}", root_cause(&error)))
                    });
                }
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}

fn choose(cloud: &Cloud, endpoint: &str, variant: Option<&str>) -> Result<Option<Sent>, RuntimeError> {
    let fleet = cloud.hosted.fleet(endpoint).ok_or_else(|| RuntimeError::no_such_endpoint(endpoint))?;
    let unknown = || {
        RuntimeError::validation(&format!("Variant {} not found for endpoint {endpoint}.", variant.unwrap_or_default()))
    };
    let pool @ Pool { variant, .. } =
        variant.map_or_else(|| fleet.pool_by_weight(), |name| fleet.pool(name)).ok_or_else(unknown)?;
    let lease = pool.lease().map_err(|reason| RuntimeError::unavailable(&reason))?;
    Ok(lease.map(|lease| Sent {
        lease,
        variant: variant.name.clone(),
        instances: variant.instances,
        at: Instant::now(),
    }))
}

/// Each chunk is a part, and a failure is a last frame.
fn framed<E: std::error::Error>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
    deadline: Instant,
    on_failure: impl FnMut() + Send + 'static,
) -> impl Stream<Item = Bytes> {
    stream::unfold(Some((chunks.boxed(), on_failure)), move |open| async move {
        let (mut chunks, mut on_failure) = open?;
        let failure = match timeout_at(deadline, chunks.next()).await.transpose()? {
            Ok(Ok(chunk)) if Instant::now() < deadline => {
                return Some((sagemaker::part(&chunk), Some((chunks, on_failure))));
            }
            Ok(Err(error)) => {
                sagemaker::stream_error(&format!("The container's stream broke off: {}", root_cause(&error)))
            }
            _ => sagemaker::stream_timeout(&format!("The response took more than {} seconds.", STREAM_LIMIT.as_secs())),
        };
        on_failure();
        Some((failure, None))
    })
}

/// On a task of its own, so that a caller who stops reading holds the instance only until the deadline.
fn pumped(frames: impl Stream<Item = Bytes> + Send + 'static, deadline: Instant) -> impl Stream<Item = Bytes> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            () = frames.for_each(async |frame| _ = sender.send(frame).await) => {}
            () = sender.closed() => {}
            () = tokio::time::sleep_until(deadline + WHOLE_LIMIT) => {}
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

struct Sent {
    lease: Lease,
    variant: String,
    instances: usize,
    at: Instant,
}

/// Records an invocation's metrics however it ends.
struct Tally {
    cloud: Arc<Cloud>,
    endpoint: String,
    began: Instant,
    sent: Option<Sent>,
    /// The container's, or 0 if it gave none.
    status: u16,
    has_failed: bool,
}

impl Tally {
    fn fail(&mut self) {
        self.has_failed = true;
    }

    fn model_error(&mut self, status: u16, body: impl Into<Bytes>) -> RuntimeError {
        (self.status, self.has_failed) = (status, true);
        RuntimeError::from_container(&self.endpoint, &Reply::new(status, "text/plain", body))
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let Some(Sent { variant, instances, at, .. }) = &self.sent else { return };
        let values = [
            ("Invocations", 1.0),
            ("InvocationsPerInstance", 1.0 / *instances as f64),
            ("Invocation4XXErrors", f64::from(self.status / 100 == 4)),
            ("Invocation5XXErrors", f64::from(self.status / 100 == 5)),
            ("InvocationModelErrors", f64::from(self.has_failed)),
            ("ModelLatency", at.elapsed().as_micros() as f64),
            ("OverheadLatency", (*at - self.began).as_micros() as f64),
        ];
        self.cloud.metrics.record(&self.endpoint, variant, values);
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_stream_that_keeps_coming_is_cut_at_its_deadline() {
    let chunks =
        stream::repeat(()).then(|()| sleep(Duration::from_millis(5))).map(|()| Ok::<_, Infallible>("x".into()));
    let mut frames: Vec<_> = framed(chunks, Instant::now() + Duration::from_millis(100), || {}).collect().await;
    assert!(String::from_utf8_lossy(&frames.pop().unwrap()).contains("ModelInvocationTimeExceeded"));
    assert!(frames.iter().all(|frame| *frame == sagemaker::part(b"x")));
}
