//! Recurrent state: one value of a fixed size that sums up all tokens so far, and cannot be rewound.
//!
//! So the state after each draft token gets a slot of its own, and `commit` picks one. For the prefix cache, snapshots
//! are saved where later prompts are likely to resume. Both use the slots that running sequences leave, and go without
//! if there are none.

use std::ops::Range;

use tailrace_backend::{BLOCK_TOKENS, Batch, Capacity, StateSave};

use super::group::{CacheGroup, ResumePoints, SequenceId, Usage};
use super::pool::Pool;
use super::prefix::PrefixId;
use super::slots::Eviction;

/// An answer gets a snapshot after every so many blocks. Each is a copy of the whole state, and with one for every block
/// those copies would slow decoding.
const ANSWER_SNAPSHOT_BLOCKS: usize = 4;

pub(super) struct RecurrentGroup {
    pool: Pool,
    states: Vec<States>,
    is_optional: bool,
}

/// One sequence's slots.
#[derive(Clone, Default)]
struct States {
    /// The state after the known tokens that have been run. It is written in place.
    own: Option<u32>,
    /// The snapshot that the sequence resumes from, until its first step.
    resumed_from: Option<u32>,
    /// The position that has a state of zero before it. It is 0, unless the sequence resumed without a snapshot.
    blank_at: usize,
    /// Whether rows have been run since the last `commit`.
    has_run: bool,
    /// The known tokens, as of the last `reserve`.
    num_known: usize,
    /// The state after each draft token of this step.
    after_drafts: Vec<u32>,
    /// This step's snapshots, each with the number of blocks that it follows.
    snapshots: Vec<(usize, u32)>,
    resume_points: Option<ResumePoints>,
    /// The answer's newest snapshot, which its next one replaces.
    answer_snapshot: Option<PrefixId>,
}

impl RecurrentGroup {
    pub fn new(slots: usize, capacity: &Capacity) -> Self {
        Self { pool: Pool::new(slots), states: vec![States::default(); capacity.max_batch], is_optional: false }
    }

    pub fn optional(slots: usize, capacity: &Capacity) -> Self {
        Self { is_optional: true, ..Self::new(slots, capacity) }
    }
}

impl States {
    /// The slot for the state after `num_tokens`, which is at least the number of tokens that have been committed.
    fn slot_after(&self, num_tokens: usize) -> Option<u32> {
        match num_tokens.checked_sub(self.num_known + 1) {
            Some(draft) => Some(self.after_drafts[draft]),
            None => self.own,
        }
    }

    /// The slot that a row at `position` goes on from. There is none if its state is zero.
    fn source(&self, position: usize) -> Option<u32> {
        self.resumed_from.or(self.slot_after(position)).filter(|_| position > self.blank_at)
    }

    fn is_in_answer(&self, blocks: usize) -> bool {
        self.resume_points.is_some_and(|points| blocks > points.prompt_end)
    }

    fn wants_snapshot(&self, blocks: usize) -> bool {
        self.resume_points.is_some_and(|points| {
            let is_due =
                blocks.checked_sub(points.prompt_end).is_some_and(|since| since.is_multiple_of(ANSWER_SNAPSHOT_BLOCKS));
            is_due || blocks == points.divergence || points.landmarks.contains(&blocks)
        })
    }
}

impl CacheGroup for RecurrentGroup {
    fn longest_hit(&self, prefixes: &[PrefixId]) -> usize {
        prefixes.iter().rposition(|prefix| self.pool.has(prefix)).map_or(0, |last| last + 1)
    }

    fn is_optional(&self) -> bool {
        self.is_optional
    }

    fn start(&mut self, id: SequenceId, hit: &[PrefixId], resume_points: Option<ResumePoints>) {
        let states = &mut self.states[id.0];
        let snapshot = hit.last().filter(|prefix| !self.is_optional || self.pool.has(prefix));
        states.resumed_from = snapshot.map(|prefix| self.pool.hold_cached(prefix));
        states.blank_at = if snapshot.is_some() { 0 } else { hit.len() * BLOCK_TOKENS };
        states.resume_points = resume_points;
        // A landmark behind the hit is not read now, but must not age while its chat goes on.
        for blocks in resume_points.into_iter().flat_map(|points| points.landmarks) {
            if let Some(prefix) = hit.get(..blocks).and_then(<[_]>::last) {
                self.pool.refresh(prefix);
            }
        }
        states.answer_snapshot = None;
    }

    /// A running sequence never needs more than its own slot, so there is no watermark to keep.
    fn reserve(&mut self, id: SequenceId, tokens: usize, drafts: usize, _watermark: usize) -> bool {
        let states = &mut self.states[id.0];
        let missing_drafts = drafts.saturating_sub(states.after_drafts.len());
        if usize::from(states.own.is_none()) + missing_drafts > self.pool.available() {
            return false;
        }
        states.num_known = tokens;
        states.own.get_or_insert_with(|| self.pool.take());
        states.after_drafts.extend((0..missing_drafts).map(|_| self.pool.take()));
        true
    }

    fn would_fit(&self, _tokens: usize, leaving: &[SequenceId], _watermark: usize) -> bool {
        self.pool.available() + leaving.len() > 0
    }

    fn push_table(&mut self, id: SequenceId, positions: Range<usize>, batch: &mut Batch) {
        let states = &mut self.states[id.0];
        let Range { start, end } = positions;
        let source = states.source(start);

        let first_snapshot = states.snapshots.len();
        for blocks in start / BLOCK_TOKENS + 1..=end / BLOCK_TOKENS {
            if states.wants_snapshot(blocks) && self.pool.available() > 0 {
                states.snapshots.push((blocks, self.pool.take()));
            }
        }
        let save = |num_tokens: usize, slot| StateSave { num_rows: num_tokens - start, slot };
        let snapshots =
            states.snapshots[first_snapshot..].iter().map(|&(blocks, slot)| save(blocks * BLOCK_TOKENS, slot));
        // Any of these may be where the sequence goes on: after its last known token here, or after a draft token.
        let ends = states.num_known.clamp(start + 1, end)..=end;
        let resumable = ends.filter_map(|num_tokens| Some(save(num_tokens, states.slot_after(num_tokens)?)));
        batch.push_states(source, snapshots.chain(resumable));
        states.has_run = true;
    }

    /// The drafter keeps its state in the first draft token's slot, which the step that follows writes over.
    fn push_draft_table(&self, id: SequenceId, position: usize, batch: &mut Batch) {
        let states = &self.states[id.0];
        let slot = states.after_drafts[0];
        let source = if position < states.num_known { states.source(position) } else { Some(slot) };
        batch.push_states(source, [StateSave { num_rows: 1, slot }]);
    }

    fn commit(&mut self, id: SequenceId, accepted: usize, prefixes: &[PrefixId]) {
        let states = &mut self.states[id.0];
        if std::mem::take(&mut states.has_run) {
            if let Some(snapshot) = states.resumed_from.take() {
                self.pool.release(snapshot);
            }
            if let Some((own, draft)) = states.own.as_mut().zip(accepted.checked_sub(states.num_known + 1)) {
                std::mem::swap(own, &mut states.after_drafts[draft]);
            }
        }
        states.after_drafts.drain(..).for_each(|slot| self.pool.release(slot));

        for index in 0..states.snapshots.len() {
            let (blocks, mut slot) = states.snapshots[index];
            // A snapshot that follows a rejected draft token has no prefix.
            if let Some(&prefix) = prefixes.get(blocks - 1).filter(|prefix| !self.pool.has(prefix)) {
                slot = self.pool.publish(slot, prefix);
                if states.is_in_answer(blocks)
                    && let Some(previous) = states.answer_snapshot.replace(prefix)
                {
                    self.pool.evict(&previous);
                }
            }
            self.pool.release(slot);
        }
        states.snapshots.clear();
    }

    fn release(&mut self, id: SequenceId, eviction: Eviction) {
        let states = &mut self.states[id.0];
        let snapshots = states.snapshots.drain(..).map(|(_, slot)| slot);
        let others = states.after_drafts.drain(..).chain(states.own.take()).chain(states.resumed_from.take());
        snapshots.chain(others).for_each(|slot| self.pool.release_as(slot, eviction));
        states.has_run = false;
    }

    fn usage(&self) -> Usage {
        self.pool.usage()
    }
}
