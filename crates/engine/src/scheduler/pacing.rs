//! Sizes the chunks of a prefill by their estimated time, so that a long prompt does not stall running answers.
//!
//! A row costs more the further it is into its prompt, since it attends to all before it. So work is counted in rows at
//! position 0, and the time of such a row is learnt from the steps themselves.

use std::time::Duration;

use tailrace_backend::Capacity;

/// A step with a prefill may take this many times as long as one without. The decoding is then at most a quarter of it,
/// so the prompt takes at most a third longer than it would alone.
const MAX_SLOWDOWN: f32 = 4.0;
/// A step may always take this many seconds, since nobody reads faster.
const UNNOTICED_SECONDS: f32 = 0.08;
/// A background step may take this share of the time since the last live request.
const SHARE_OF_QUIET: f32 = 0.05;
/// Smaller chunks would mostly wait for the weights to be read, and so say nothing of a row's cost either.
const MIN_CHUNK_ROWS: usize = 16;
/// How far each step moves the estimate of a row's time.
const LEARNING_RATE: f32 = 0.3;

/// What one step runs.
#[derive(Clone, Copy, Default)]
pub(super) struct StepLoad {
    /// The sequences that decode.
    pub decoding: usize,
    prefill_rows: usize,
    /// The cost of those rows, in rows at position 0.
    prefill_work: f32,
}

#[derive(Clone, Copy)]
struct DecodeStep {
    sequences: usize,
    seconds: f32,
}

pub(super) struct Pacer {
    step_tokens: usize,
    attention_break_even: f32,
    /// The last step that had no prefill.
    last_decode: Option<DecodeStep>,
    seconds_per_work: Option<f32>,
}

impl Pacer {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            step_tokens: capacity.step_tokens - capacity.indivisible_rows,
            attention_break_even: capacity.attention_break_even as f32,
            last_decode: None,
            seconds_per_work: None,
        }
    }

    fn work_per_row(&self, position: usize) -> f32 {
        1.0 + position as f32 / self.attention_break_even
    }

    pub fn add_prefill(&self, load: &mut StepLoad, position: usize, rows: usize) {
        load.prefill_rows += rows;
        load.prefill_work += rows as f32 * self.work_per_row(position + rows / 2);
    }

    /// The rows for prompts in a step in which `decoding` sequences decode, and the furthest prompt is at `position`.
    pub fn prefill_budget(&self, decoding: usize, position: usize) -> usize {
        let free_rows = self.free_rows(decoding);
        // With nobody to disturb, the largest chunk is the fastest.
        let Some(seconds_per_work) = self.seconds_per_work.filter(|_| decoding > 0) else { return free_rows };
        // A much larger batch says little about this one, so one step runs without a prefill, to be timed.
        let Some(decode) = self.last_decode.filter(|last| last.sequences <= 2 * decoding) else { return 0 };
        let spare_seconds = (MAX_SLOWDOWN * decode.seconds).max(UNNOTICED_SECONDS) - decode.seconds;
        let rows = spare_seconds / (seconds_per_work * self.work_per_row(position));
        (rows as usize).max(MIN_CHUNK_ROWS).min(free_rows)
    }

    /// The rows of a step that no live request would mind waiting for, when the last one ended so long ago. An agent
    /// sends its next request at once, so the first steps are the shortest.
    pub fn unnoticed_rows(&self, quiet: Duration) -> usize {
        let seconds = UNNOTICED_SECONDS.min(SHARE_OF_QUIET * quiet.as_secs_f32());
        let rows = self.seconds_per_work.map_or(0.0, |seconds_per_work| seconds / seconds_per_work);
        (rows as usize).max(MIN_CHUNK_ROWS)
    }

    /// The rows that a step has left beside so many.
    pub fn free_rows(&self, taken: usize) -> usize {
        self.step_tokens - taken
    }

    pub fn observe(&mut self, load: StepLoad, took: Duration) {
        let seconds = took.as_secs_f32();
        if load.prefill_rows == 0 {
            self.last_decode = Some(DecodeStep { sequences: load.decoding, seconds });
        } else if load.prefill_rows >= MIN_CHUNK_ROWS {
            let decode_seconds = self.last_decode.filter(|_| load.decoding > 0).map_or(0.0, |last| last.seconds);
            // The decode time is from another step, so it is not trusted with more than half of this one.
            let measured = (seconds - decode_seconds.min(seconds / 2.0)) / load.prefill_work;
            let estimate = self.seconds_per_work.get_or_insert(measured);
            *estimate += LEARNING_RATE * (measured - *estimate);
        }
    }
}
