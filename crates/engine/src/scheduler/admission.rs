//! Moves sequences between waiting and running: which one is admitted next, and which is pre-empted to make room.

use std::collections::VecDeque;

use tailrace_backend::BLOCK_TOKENS;

use super::Scheduler;
use super::entries::{Running, Waiting};
use super::fairness::Standing;
use crate::cache::{Eviction, SequenceId};
use crate::sequence::Sequence;
use crate::tenant::Class;

impl Scheduler {
    pub(super) fn admit_next(&mut self) -> Option<usize> {
        self.admit(self.next_waiting(|_| true, |_| 0)?)
    }

    /// The waiting sequence to admit next, of those that are `eligible`. Among those whose turn it is, the lowest
    /// `cost` wins, and then the oldest.
    pub(super) fn next_waiting(
        &self,
        eligible: impl Fn(&Waiting) -> bool,
        cost: fn(&Waiting) -> usize,
    ) -> Option<usize> {
        if self.waiting.is_empty() {
            return None;
        }
        // What prompts share is read once: the others wait until they can find it in the prefix cache.
        let being_read = Vec::from_iter(self.running.iter().filter_map(Running::block_being_read));
        let is_ready = |waiting: &Waiting| {
            waiting.standing.class() == self.class
                && !waiting.sequence.is_paused()
                && !being_read.iter().any(|block| waiting.waits_for(block))
        };
        let ready = self.waiting.iter().enumerate().filter(|(_, waiting)| eligible(waiting) && is_ready(waiting));
        let key = |waiting: &Waiting| (self.shares.turn(&waiting.standing), cost(waiting), waiting.standing.arrival);
        ready.min_by_key(|(_, waiting)| key(waiting)).map(|(index, _)| index)
    }

    /// Starts a waiting sequence, and returns its index in `running`. If there is no room, it takes that of requests
    /// which have more than their share.
    pub(super) fn admit(&mut self, index: usize) -> Option<usize> {
        let id = self.take_caches(index).or_else(|| self.take_caches_from_others(index))?;
        let Waiting { mut sequence, standing, followers, .. } = self.waiting.swap_remove(index);
        sequence.start(self.caches.target.num_read(id));
        sequence.scheduled_at = sequence.scheduled_at.or(self.now);
        self.shares.admit(&standing, self.waiting.iter_mut().map(|waiting| &mut waiting.standing));
        // The request's other sequences go to the back of the queue, so that requests take turns even at one place.
        self.num_arrivals += 1;
        for sibling in self.waiting.iter_mut().filter(|waiting| waiting.standing.is_of_same_request(&standing)) {
            sibling.standing.arrival = self.num_arrivals;
        }
        self.add_line(followers, standing.ticket());
        self.running.push(Running { sequence, id, standing });
        Some(self.running.len() - 1)
    }

    /// Takes room for all tokens of a waiting sequence, cached ones first.
    fn take_caches(&mut self, index: usize) -> Option<SequenceId> {
        let sequence = &self.waiting[index].sequence;
        let id = self.caches.start(&sequence.prefixes, sequence.num_reusable())?;
        let watermark = self.watermark(self.running.len());
        if self.caches.target.reserve(id, sequence.tokens().len(), 0, watermark) {
            return Some(id);
        }
        self.caches.release(id, Eviction::Last);
        None
    }

    /// A block for each running answer keeps a newcomer from being pre-empted at once.
    fn watermark(&self, num_running: usize) -> usize {
        if self.capacity.runs_whole_texts { 0 } else { num_running }
    }

    /// Pre-empts sequences that must yield until a waiting one fits. If it would not fit even then, none is disturbed.
    fn take_caches_from_others(&mut self, index: usize) -> Option<SequenceId> {
        let Waiting { sequence, standing, .. } = &self.waiting[index];
        let running = self.running.iter().rev().map(|running| (&running.standing, running.id));
        let yielding = self.shares.yielding(running, standing);
        let watermark = self.watermark(self.running.len() - yielding.len());
        if yielding.is_empty() || !self.caches.target.would_fit(sequence.tokens().len(), &yielding, watermark) {
            return None;
        }
        loop {
            let newcomer = &self.waiting[index].standing;
            let victim = self.weakest(|running| self.shares.must_yield(running, newcomer))?;
            self.preempt(victim);
            if let Some(id) = self.take_caches(index) {
                return Some(id);
            }
        }
    }

    /// The running sequence with the weakest claim to its room, of those that `may_go`.
    pub(super) fn weakest(&self, may_go: impl Fn(&Standing) -> bool) -> Option<usize> {
        let candidates = self.running.iter().enumerate().filter(|(_, running)| may_go(&running.standing));
        candidates.max_by_key(|(_, running)| self.shares.weakness(&running.standing)).map(|(index, _)| index)
    }

    /// Takes a sequence's room away. What the prefix cache has not kept of it is recomputed later.
    pub(super) fn preempt(&mut self, index: usize) {
        let Running { sequence, mut standing, .. } = self.stop(index);
        standing.count_preemption();
        self.num_preemptions += 1;
        self.enqueue(sequence, standing);
    }

    pub(super) fn stop(&mut self, index: usize) -> Running {
        let running = self.running.remove(index);
        // A large batch must not push the prefixes of live chats out of the cache.
        let eviction = if running.standing.class() == Class::Background { Eviction::First } else { Eviction::Last };
        self.caches.release(running.id, eviction);
        self.shares.release(&running.standing);
        running
    }

    pub(super) fn enqueue(&mut self, mut sequence: Sequence, standing: Standing) -> &mut Waiting {
        sequence.start(0);
        let cached_blocks = self.caches.target.longest_hit(sequence.prefixes.within(sequence.num_reusable()));
        let num_uncached = sequence.tokens().len() - cached_blocks * BLOCK_TOKENS;
        self.waiting.push_mut(Waiting { sequence, standing, followers: VecDeque::new(), num_uncached })
    }
}
