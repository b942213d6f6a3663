//! What each route does when there is no model yet, or when an answer breaks off. No socket is needed.

use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::http::Request as HttpRequest;
use futures_util::future::join;
use futures_util::{FutureExt, StreamExt, stream};
use tailrace_core::{
    BoxFuture, End, Error, ErrorKind, Event, EventStream, Generate, ModelInfo, Piece, Request, Start, Stats,
};
use tailrace_server::{Options, Served, Server};
use tower::ServiceExt;

struct BreaksOff(ModelInfo);

impl Generate for BreaksOff {
    fn generate(&self, _: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        let piece = Piece { text: " so far ".to_owned(), ..Piece::default() };
        let events = [
            Ok(Event::Start(Start::default())),
            Ok(Event::Piece(piece)),
            Err(Error::new(ErrorKind::Failed, "snapped")),
        ];
        std::future::ready(Ok(stream::iter(events).boxed())).boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.0
    }

    fn health(&self) -> Result<Stats, Error> {
        Ok(Stats::default())
    }
}

fn loading() -> Server {
    Server::new(Options { max_body_bytes: Some(100), ..Options::default() })
}

/// The status, and the body unless the connection would have been broken.
async fn send(server: &Server, method: &str, path: &str, body: &str) -> (u16, Option<String>) {
    let request = HttpRequest::builder().method(method).uri(path).body(Body::from(body.to_owned())).unwrap();
    let response = server.router().oneshot(request).await.unwrap();
    let status = response.status().as_u16();
    (
        status,
        to_bytes(response.into_body(), usize::MAX).await.ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
    )
}

#[tokio::test]
async fn nothing_is_healthy_before_the_model_is_loaded() {
    let server = loading();
    for (method, path) in
        [("GET", "/ping"), ("GET", "/health"), ("POST", "/invocations"), ("POST", "/endpoints/e/invocations")]
    {
        assert_eq!(send(&server, method, path, "Hi").await.0, 503, "{path}");
    }
    server.set_models(vec![Served::new(Arc::new(BreaksOff(ModelInfo::default())))]).unwrap();
    for (method, path) in [("GET", "/ping"), ("POST", "/ping"), ("GET", "/health")] {
        assert_eq!(send(&server, method, path, "").await.0, 200, "{path}");
    }
}

#[tokio::test]
async fn a_broken_answer_never_looks_like_a_short_one() {
    let server = loading();
    server.set_models(vec![Served::new(Arc::new(BreaksOff(ModelInfo::default())))]).unwrap();
    for (path, body, status, expected) in [
        ("/v1/completions", r#"{"prompt": "a"}"#, 500, &["snapped"][..]),
        (
            "/v1/completions",
            r#"{"prompt": "a", "stream": true}"#,
            200,
            &["so far", r#"data: {"error":{"message":"snapped""#, "[DONE]"],
        ),
        ("/invocations", r#"{"inputs": "a"}"#, 424, &["snapped"]),
        (
            "/invocations",
            r#"{"inputs": "a", "stream": true}"#,
            200,
            &["so far", r#"snapped","error_type":"generation"}"#],
        ),
        ("/endpoints/e/invocations", "a", 424, &["INTERNAL_FAILURE_FROM_MODEL", "snapped"]),
        ("/endpoints/e/invocations-response-stream", "a", 200, &["a so far ", "ModelStreamError", "snapped"]),
    ] {
        let (actual, reply) = send(&server, "POST", path, body).await;
        let reply = reply.unwrap();
        let in_order = expected.iter().try_fold(reply.as_str(), |rest, text| Some(rest.split_once(text)?.1));
        assert!(actual == status && in_order.is_some(), "{path} {body}: {actual} {reply}");
    }
    assert_eq!(send(&server, "POST", "/invocations", "raw text has no way to say it").await, (200, None));
}

struct Stalls(ModelInfo);

impl Generate for Stalls {
    fn generate(&self, _: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        std::future::ready(Ok(stream::pending().boxed())).boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.0
    }

    fn health(&self) -> Result<Stats, Error> {
        Ok(Stats::default())
    }
}

#[tokio::test]
async fn a_response_timeout_ends_the_wait() {
    let (server, mut served) = (loading(), Served::new(Arc::new(Stalls(ModelInfo::default()))));
    served.response_timeout = Some(std::time::Duration::from_millis(20));
    server.set_models(vec![served]).unwrap();
    for (path, status) in [("/generate", 504), ("/generate_stream", 200)] {
        let (actual, reply) = send(&server, "POST", path, r#"{"inputs": "a"}"#).await;
        assert!(actual == status && reply.unwrap().contains("timeout of 20ms"), "{path}");
    }
}

/// Notes how many requests it is given at a time.
struct Counting(ModelInfo, Mutex<Vec<usize>>);

impl Generate for Counting {
    fn generate(&self, _: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        unreachable!("the server gives a call's requests together")
    }

    fn generate_all(&self, requests: Vec<Request>) -> BoxFuture<'_, Result<Vec<EventStream>, Error>> {
        self.1.lock().unwrap().push(requests.len());
        let answers = requests.iter().map(|_| stream::iter([Ok(Event::End(End::default()))]).boxed()).collect();
        async { Ok(answers) }.boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.0
    }

    fn health(&self) -> Result<Stats, Error> {
        Ok(Stats::default())
    }
}

#[tokio::test]
async fn a_call_for_many_answers_is_one_request_to_the_model() {
    let model = Arc::new(Counting(ModelInfo { max_batch: Some(64), ..ModelInfo::default() }, Mutex::default()));
    let server = loading();
    server.set_models(vec![Served::new(model.clone())]).unwrap();
    let [many, one] = [r#"{"prompt": "many", "n": 100}"#, r#"{"prompt": "one"}"#];
    let replies = join(send(&server, "POST", "/v1/completions", many), send(&server, "POST", "/v1/completions", one));
    assert!(matches!(replies.await, ((200, _), (200, _))));
    assert_eq!(*model.1.lock().unwrap(), [100, 1]);
}
