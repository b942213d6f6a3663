//! Listings that wait to be asked for their next page.

use std::sync::Mutex;

use super::walk::Walk;
use crate::locked;

const MAX_PAUSED: usize = 8;

/// The walks of the latest listings that have pages to come, so that a large folder is not read again for each.
#[derive(Default)]
pub(super) struct Paused(Mutex<Vec<(PausePoint, Walk)>>);

/// A listing's bucket, prefix and delimiter, and the last that it has listed.
type PausePoint = [String; 4];

impl Paused {
    pub fn keep(&self, place: PausePoint, walk: Walk) {
        let mut paused = locked(&self.0);
        paused.insert(0, (place, walk));
        paused.truncate(MAX_PAUSED);
    }

    pub fn take(&self, place: &PausePoint) -> Option<Walk> {
        let mut paused = locked(&self.0);
        let index = paused.iter().position(|(its, _)| its == place)?;
        Some(paused.remove(index).1)
    }

    /// A walk notices that an object has gone, but not that one has come.
    pub fn forget_all(&self) {
        locked(&self.0).clear();
    }
}
