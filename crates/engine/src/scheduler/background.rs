//! How many rows background work may add to the steps of live streams.
//!
//! A decode step mostly waits for the weights to be read, so its first few extra rows cost little. How little is
//! measured, against the same streams' steps without them, and paid for out of a small share of the streams' time.

use std::time::Duration;

/// The share by which background rows may lengthen the steps of live streams. A stream may be slowed by a tenth in all, and it
/// also waits for the background step that is under way when it arrives.
const TIME_SHARE: f32 = 0.03;
/// After so many steps with background rows, one goes without, so that the time to compare with stays fresh.
const MAX_SHARED_STEPS: u32 = 7;
/// How far a longer step moves the estimate of a step without background rows. A shorter one replaces it.
const RISE_RATE: f32 = 0.1;
/// Unspent time is saved up over at most so many steps.
const MAX_SAVED_STEPS: f32 = 4.0;

#[derive(Clone, Copy)]
struct Unshared {
    streams: usize,
    seconds: f32,
}

#[derive(Default)]
pub(super) struct SpareTime {
    /// The time of a step of the live streams alone.
    unshared: Option<Unshared>,
    /// What background rows may still take. It is negative after they have taken too much.
    credit_seconds: f32,
    /// The rows to try beyond the first.
    extra_rows: usize,
    num_shared_steps: u32,
}

impl SpareTime {
    /// The background rows for a step in which so many live `streams` decode, and nothing else runs.
    pub fn rows_beside(&self, streams: usize) -> usize {
        let is_timed = self.unshared_seconds(streams).is_some() && self.num_shared_steps < MAX_SHARED_STEPS;
        if is_timed && self.credit_seconds >= 0.0 { 1 + self.extra_rows } else { 0 }
    }

    fn unshared_seconds(&self, streams: usize) -> Option<f32> {
        self.unshared.filter(|step| step.streams == streams).map(|step| step.seconds)
    }

    /// Learns from such a step.
    pub fn observe(&mut self, streams: usize, background_rows: usize, took: Duration) {
        let seconds = took.as_secs_f32();
        let alone = self.unshared_seconds(streams).unwrap_or(seconds);
        if background_rows == 0 {
            // A step that was interrupted would make background rows look free, so the estimate rises only slowly.
            self.unshared = Some(Unshared { streams, seconds: seconds.min(alone + RISE_RATE * (seconds - alone)) });
            self.credit_seconds += TIME_SHARE * seconds;
            self.num_shared_steps = 0;
        } else {
            let unspent = (1.0 + TIME_SHARE) * alone - seconds;
            self.credit_seconds += unspent;
            self.extra_rows = if unspent >= 0.0 { background_rows } else { self.extra_rows / 2 };
            self.num_shared_steps += 1;
        }
        self.credit_seconds = self.credit_seconds.min(MAX_SAVED_STEPS * TIME_SHARE * alone);
    }
}
