use std::sync::Arc;

use tokio::sync::Mutex;

/// Models that hold clones of this take their steps in turn, first come, first served. Two steps at
/// once would spin against each other.
#[derive(Clone, Debug, Default)]
pub struct Cores(Arc<Mutex<()>>);

impl Cores {
    pub(crate) fn in_turn<T>(&self, step: impl FnOnce() -> T) -> T {
        let _turn = self.0.blocking_lock();
        step()
    }
}
