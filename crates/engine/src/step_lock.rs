//! Keeps the models of one process from running steps at the same time, in which their threads would spin against each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Mutex, MutexGuard};

/// Models that hold clones of this take their steps one at a time, first come, first served.
#[derive(Clone, Debug, Default)]
pub struct StepLock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    step: Mutex<()>,
    /// The models that have live requests. Meanwhile no other model runs a step for background work.
    num_live: AtomicUsize,
}

/// A model counts as having live requests until this is dropped.
pub(crate) struct LiveClaim<'a>(&'a AtomicUsize);

impl StepLock {
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.0.step.blocking_lock()
    }

    pub(crate) fn claim_live(&self) -> LiveClaim<'_> {
        self.0.num_live.fetch_add(1, Ordering::Relaxed);
        LiveClaim(&self.0.num_live)
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.0.num_live.load(Ordering::Relaxed) > 0
    }
}

impl Drop for LiveClaim<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
