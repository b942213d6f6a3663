//! Lines on their way to standard error. A log must not hold up requests, so a thread of its own writes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use tracing::Level;

use super::format::Format;
use super::write;

/// The records that may wait for a slow reader of the log. More are dropped and counted. A server that stops logs all
/// its open requests at once, and there is room for those.
const BACKLOG_BYTES: usize = 64 << 20;
/// At exit, a reader that takes nothing for this long is given up on.
const STALL_TIME: Duration = Duration::from_secs(1);
/// One that goes on reading gets this long.
const FLUSH_TIME: Duration = Duration::from_secs(10);

pub(super) struct Queue {
    entries: Sender<Entry>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    num_dropped: AtomicUsize,
}

enum Entry {
    Line(String),
    /// Dropped once all before it are written.
    Mark(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>),
}

impl Queue {
    pub fn spawn(format: Format) -> io::Result<Self> {
        let ((entries, waiting), backlog) = (mpsc::channel(), Arc::<Backlog>::default());
        let queue = Self { entries, backlog: Arc::clone(&backlog) };
        thread::Builder::new().name("log".to_owned()).spawn(move || {
            for entry in waiting {
                if let Entry::Line(line) = entry {
                    write(&line);
                    backlog.bytes.fetch_sub(line.len(), Ordering::Relaxed);
                }
                if let count @ 1.. = backlog.num_dropped.swap(0, Ordering::Relaxed) {
                    let message = format!("{count} records were dropped, since the log is read too slowly");
                    write(format.message(Level::WARN, &message));
                }
            }
        })?;
        Ok(queue)
    }

    fn waiting_bytes(&self) -> usize {
        self.backlog.bytes.load(Ordering::Relaxed)
    }

    pub fn send(&self, line: String) {
        if self.waiting_bytes() > BACKLOG_BYTES {
            self.backlog.num_dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        self.backlog.bytes.fetch_add(line.len(), Ordering::Relaxed);
        _ = self.entries.send(Entry::Line(line));
    }

    pub fn flush(&self) {
        let (mark, written) = mpsc::channel();
        _ = self.entries.send(Entry::Mark(mark));
        let began = Instant::now();
        while began.elapsed() < FLUSH_TIME {
            let waiting = self.waiting_bytes();
            let is_done = written.recv_timeout(STALL_TIME) != Err(RecvTimeoutError::Timeout);
            if is_done || self.waiting_bytes() == waiting {
                return;
            }
        }
    }
}
