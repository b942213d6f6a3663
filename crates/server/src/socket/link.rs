//! A client's socket, and how long it has kept the server waiting.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

/// Longer than load balancers keep a connection, or they would send requests into one that is closing.
const IDLE_TIME: Duration = Duration::from_secs(650);
/// When all connections are taken.
const CROWDED_IDLE_TIME: Duration = Duration::from_secs(5);
/// For a reply of which the client takes nothing.
const STALL_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Link {
    state: Arc<Mutex<State>>,
    pub requests: TaskTracker,
}

struct State {
    socket: TcpStream,
    last_active: Instant,
    /// A new connection is taken to have begun one.
    head_began: Option<Instant>,
    has_read: bool,
    blocked_since: Option<Instant>,
}

impl Link {
    pub fn new(socket: TcpStream) -> Self {
        // Otherwise a token would wait for the acknowledgement of the one before it.
        _ = socket.set_nodelay(true);
        let now = Instant::now();
        let state = State { socket, last_active: now, head_began: Some(now), has_read: false, blocked_since: None };
        Self { state: Arc::new(Mutex::new(state)), requests: TaskTracker::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn end_head(&self) {
        self.state().head_began = None;
    }

    /// Says whether to hang up. A client whose headers are late is told so first.
    pub fn is_over(&self, read_timeout: Duration, is_crowded: bool) -> bool {
        let state = self.state();
        if state.blocked_since.is_some_and(|since| since.elapsed() > STALL_TIME) {
            return true;
        }
        if !self.requests.is_empty() {
            // hyper does not look for the end of a socket while it holds bytes that came after the request.
            let ready = state.socket.ready(Interest::READABLE).now_or_never();
            return ready.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()));
        }
        let is_late = state.head_began.is_some_and(|began| began.elapsed() > read_timeout);
        if is_late && state.has_read {
            let text = format!("the headers took over {read_timeout:?}; send them sooner, or raise --read-timeout\n");
            let head =
                format!("HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", text.len());
            _ = state.socket.try_write((head + &text).as_bytes());
        }
        is_late || state.last_active.elapsed() > if is_crowded { CROWDED_IDLE_TIME } else { IDLE_TIME }
    }

    fn write<T>(&self, write: impl FnOnce(Pin<&mut TcpStream>) -> Poll<T>) -> Poll<T> {
        let (mut state, now) = (self.state(), Instant::now());
        let written = write(Pin::new(&mut state.socket));
        (state.last_active, state.blocked_since) =
            (now, written.is_pending().then(|| state.blocked_since.unwrap_or(now)));
        written
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut state, before) = (self.state(), buffer.filled().len());
        let read = Pin::new(&mut state.socket).poll_read(context, buffer);
        if buffer.filled().len() > before && self.requests.is_empty() {
            state.head_began.get_or_insert_with(Instant::now);
            state.has_read = true;
        }
        read
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.write(|socket| socket.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(|socket| socket.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A socket has no buffer of its own.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.state().socket).poll_shutdown(context)
    }
}
