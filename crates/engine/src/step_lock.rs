//! Keeps the models of one process from running steps at the same time, in which their threads would spin against each other.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

/// Models that hold clones of this take their steps one at a time, first come, first served.
#[derive(Clone, Debug, Default)]
pub struct StepLock(Arc<Mutex<()>>);

impl StepLock {
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.0.blocking_lock()
    }
}
