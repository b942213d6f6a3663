//! Counts what is open: requests, connections or batches.

use tokio::sync::watch;

#[derive(Clone, Default)]
pub(crate) struct Tally(watch::Sender<()>);

/// Counted until it is dropped.
pub(crate) struct Entered {
    _receiver: watch::Receiver<()>,
}

impl Tally {
    pub fn enter(&self) -> Entered {
        Entered { _receiver: self.0.subscribe() }
    }

    pub fn count(&self) -> usize {
        self.0.receiver_count()
    }

    pub async fn emptied(&self) {
        self.0.closed().await;
    }
}
