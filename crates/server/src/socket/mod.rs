//! Serves the routes on a socket, within limits on connections and on how long a client may take.

mod link;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::future::{join, select};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tailrace_core::{Error, ErrorKind};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use self::link::Link;
use crate::gate::{TurnedAway, is_health_check};
use crate::{OnLoopback, Server};

/// Beyond the limit, so many more get one reply each: to a health check, or else a refusal. Further ones are closed.
const SPARE_CONNECTIONS: usize = 512;
const SPARE_TIME: Duration = Duration::from_secs(3);
const MAX_HEAD_BYTES: usize = 64 << 10;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// After an error such as too many open files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// For the last bytes of replies to leave, if less than this is left of the grace period.
const FLUSH_TIME: Duration = Duration::from_secs(2);
/// For connections that are cut to be dropped. Only a thread that is stuck takes that long.
const CUT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Listening {
    server: Server,
    router: Router,
    is_on_loopback: bool,
    closing: CancellationToken,
}

impl Server {
    /// Serves until `stop`. It then refuses new requests, health checks too, and gives open ones the grace period.
    pub async fn serve(&self, listener: TcpListener, stop: impl Future<Output = ()>) -> io::Result<()> {
        let is_on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let listening = Listening {
            server: self.clone(),
            router: self.router(),
            is_on_loopback,
            closing: CancellationToken::new(),
        };
        let drain = async {
            stop.await;
            self.is_stopping.store(true, Ordering::Relaxed);
            let end = Instant::now() + self.options.grace;
            self.open_requests.close();
            _ = timeout_at(end, self.open_requests.wait()).await;
            end
        };
        let end = tokio::select! {
            end = drain => end,
            never = listening.accept(&listener) => match never {},
        };
        drop(listener);
        listening.closing.cancel();
        self.connections.close();
        _ = timeout_at(end.max(Instant::now() + FLUSH_TIME), self.connections.wait()).await;
        Ok(())
    }

    /// Ends the requests that are still open, and the work on batches. Each is logged as it ends, so call this before the process exits.
    pub async fn cut_connections(&self) {
        self.cutting.cancel();
        self.connections.close();
        self.workers.close();
        _ = timeout(CUT_TIME, join(self.connections.wait(), self.workers.wait())).await;
    }
}

impl Listening {
    /// The connections beyond the limit, if it has been reached.
    fn excess(&self) -> Option<usize> {
        self.server.connections.len().checked_sub(self.server.options.max_connections)
    }

    async fn accept(&self, listener: &TcpListener) -> Infallible {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let excess = self.excess();
            if excess < Some(SPARE_CONNECTIONS) {
                let (listening, entered) = (self.clone(), self.server.connections.token());
                tokio::spawn(async move {
                    let conversation = listening.converse(Link::new(socket), excess.is_some());
                    listening.server.cutting.run_until_cancelled(conversation).await;
                    // The connection is counted until its request has been dropped, and so logged.
                    drop(entered);
                });
            }
        }
    }

    async fn converse(&self, link: Link, is_spare: bool) {
        let service = service_fn(|request: hyper::Request<Incoming>| {
            let entered = link.requests.token();
            link.end_head();
            async move {
                let response = self.respond(request.map(Body::new), is_spare).await;
                // The link is busy for as long as the body lives.
                let hold = move |error| (error, &entered).0;
                Ok::<_, Infallible>(response.map(|body| body.map_err(hold)))
            }
        });
        let mut http = http1::Builder::new();
        http.header_read_timeout(None).max_header_size(MAX_HEAD_BYTES).keep_alive(!is_spare);
        let mut connection = pin!(http.serve_connection(TokioIo::new(link.clone()), service));
        let mut watch = pin!(async {
            if is_spare {
                return sleep(SPARE_TIME).await;
            }
            while !link.is_over(self.server.options.read_timeout, self.excess().is_some()) {
                sleep(WATCH_INTERVAL).await;
            }
        });
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut watch => return,
            () = self.closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        select(connection, watch).await;
    }

    async fn respond(&self, mut request: Request, is_spare: bool) -> Response {
        let options = &self.server.options;
        if self.is_on_loopback {
            request.extensions_mut().insert(OnLoopback);
        }
        if is_spare && !is_health_check(request.method(), request.uri().path()) {
            let message =
                format!("{} connections are open; retry, or raise --max-connections", options.max_connections);
            request.extensions_mut().insert(TurnedAway(None, Error::new(ErrorKind::Overloaded, message)));
        }
        let Ok(response) = self.router.clone().call(request).await;
        response
    }
}
