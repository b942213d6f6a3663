//! Standard error: plain lines, or a server's log. A server's events come through `tracing`.

mod format;
mod queue;

use std::fmt::Display;
use std::io::{self, Write};
use std::panic;
use std::sync::OnceLock;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, registry};

pub use self::format::Format;
use self::queue::Queue;

/// Only a server has one.
static QUEUE: OnceLock<Queue> = OnceLock::new();

struct ToStandardError(Format);

impl<S: Subscriber> Layer<S> for ToStandardError {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let line = self.0.event(event);
        match QUEUE.get() {
            Some(queue) => queue.send(line),
            None => write(line),
        }
    }
}

/// A closed standard error is no reason to stop.
fn write(line: impl Display) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// In a server it is an event, whose level its first word gives, and it never blocks.
pub fn note(line: impl Display) {
    if QUEUE.get().is_none() {
        return write(line);
    }
    let line = line.to_string();
    match line.split_once(": ") {
        Some(("error", rest)) => tracing::error!("{rest}"),
        Some(("warning" | "WARNING", rest)) => tracing::warn!("{rest}"),
        _ => tracing::info!("{line}"),
    }
}

/// Other crates' events are left out, since some quote URLs or credentials. The exporter's say why spans are lost.
fn subscribe(format: Format, level: Level) {
    let targets = Targets::new().with_target("tailrace", level).with_target("opentelemetry", Level::ERROR);
    // A process that opens several models subscribes once.
    _ = tracing::subscriber::set_global_default(registry().with(ToStandardError(format)).with(targets));
}

/// For a process that uses the server's routes, and is no server itself.
pub fn show_warnings() {
    subscribe(Format::Text, Level::WARN);
}

/// Starts a server's log. A panic's message may quote a prompt, so only `may_quote` shows more than its place.
pub fn start(format: Format, level: Level, may_quote: bool) -> io::Result<()> {
    let queue = Queue::spawn(format)?;
    QUEUE.get_or_init(|| queue);
    subscribe(format, level);
    panic::set_hook(Box::new(move |panic| match panic.location().filter(|_| !may_quote) {
        Some(place) => tracing::error!("a thread panicked at {place}"),
        None => tracing::error!("a thread {panic}"),
    }));
    Ok(())
}

/// Waits for the records so far to be written, for as long as somebody reads them.
pub fn flush() {
    QUEUE.get().inspect(|queue| queue.flush());
}
