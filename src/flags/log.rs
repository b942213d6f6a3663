//! Standard error: plain lines, or a server's log.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{panic, thread};

use chrono::{SecondsFormat, Utc};
use serde_json::{Map, Value, json};

/// The records that may wait for a slow reader of the log. More are dropped and counted: a log must not hold up
/// requests. A server that stops logs all its open requests at once, and there is room for those.
const BACKLOG_BYTES: usize = 64 << 20;
/// At exit, a reader that takes nothing for this long is given up on.
const STALL_TIME: Duration = Duration::from_secs(1);
/// One that goes on reading gets this long.
const FLUSH_TIME: Duration = Duration::from_secs(10);

static LOG: OnceLock<Log> = OnceLock::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);
static WAITING_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Log {
    is_json: bool,
    entries: Sender<Entry>,
}

enum Entry {
    Line(String),
    /// Dropped once all before it are written.
    Mark(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>),
}

/// A closed standard error is no reason to stop.
fn write(line: impl Display) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// In a server it never blocks.
pub fn note(line: impl Display) {
    match LOG.get() {
        Some(log) => log.send(log.spell(line)),
        None => write(line),
    }
}

impl Log {
    fn spell(&self, note: impl Display) -> String {
        let as_json = |line| stamped(json!({"message": line})).to_string();
        let note = note.to_string();
        if self.is_json { Vec::from_iter(note.lines().map(as_json)).join("\n") } else { note }
    }

    fn send(&self, line: String) {
        if WAITING_BYTES.load(Ordering::Relaxed) > BACKLOG_BYTES {
            DROPPED.fetch_add(1, Ordering::Relaxed);
            return;
        }
        WAITING_BYTES.fetch_add(line.len(), Ordering::Relaxed);
        _ = self.entries.send(Entry::Line(line));
    }
}

fn stamped(fields: Value) -> Value {
    let mut all = Map::from_iter([("time".to_owned(), Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true).into())]);
    all.extend(fields.as_object().cloned().unwrap_or_default());
    all.into()
}

/// A panic's message may quote a prompt, so only `may_quote` shows more than its place.
pub fn start(is_json: bool, may_quote: bool) -> io::Result<()> {
    let (entries, queue) = mpsc::channel();
    thread::Builder::new().name("log".to_owned()).spawn(move || {
        for entry in queue {
            if let Entry::Line(line) = entry {
                write(&line);
                WAITING_BYTES.fetch_sub(line.len(), Ordering::Relaxed);
            }
            match DROPPED.swap(0, Ordering::Relaxed) {
                0 => {}
                count => write(
                    LOG.wait()
                        .spell(format_args!("warning: {count} records were dropped, since the log is read too slowly")),
                ),
            }
        }
    })?;
    LOG.get_or_init(|| Log { is_json, entries });
    panic::set_hook(Box::new(move |panic| match panic.location().filter(|_| !may_quote) {
        Some(place) => note(format_args!("error: a thread panicked at {place}")),
        None => note(format_args!("error: a thread {panic}")),
    }));
    Ok(())
}

/// Never blocks. As text, each value is still written as JSON, so that none can forge a line or command a terminal.
pub fn record(fields: Value) {
    let (Some(log), fields) = (LOG.get(), stamped(fields)) else { return };
    let pairs = || fields.as_object().into_iter().flatten().map(|(name, value)| format!("{name}={value}"));
    log.send(if log.is_json { fields.to_string() } else { Vec::from_iter(pairs()).join(" ") });
}

/// Waits for the records so far to be written, for as long as somebody reads them.
pub fn flush() {
    let Some(log) = LOG.get() else { return };
    let (mark, written) = mpsc::channel();
    _ = log.entries.send(Entry::Mark(mark));
    let began = Instant::now();
    while began.elapsed() < FLUSH_TIME {
        let waiting = WAITING_BYTES.load(Ordering::Relaxed);
        let is_done = written.recv_timeout(STALL_TIME) != Err(RecvTimeoutError::Timeout);
        if is_done || WAITING_BYTES.load(Ordering::Relaxed) == waiting {
            return;
        }
    }
}
