//! The two signals that ask a command to end.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Ends at Ctrl-C or SIGTERM. From this call on, neither of them ends the process by itself.
pub fn interruption() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
