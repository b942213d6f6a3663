//! Continuous batching with chunked prefill: decides what each step runs.
//!
//! The scheduler is a plain state machine. It is told the time, and it never waits.
//!
//! A step is scheduled for one [`Class`]: the live sequences if there are any, or else the background ones. Background
//! rows may then join a live step, as far as [`SpareTime`] allows.

mod admission;
mod background;
mod entries;
mod fairness;
mod pacing;

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use fairness::Ticket;
use tailrace_backend::{Batch, Capacity};
use tailrace_core::Stats;

use self::background::SpareTime;
use self::entries::{Running, Waiting};
use self::fairness::{Shares, Standing};
use self::pacing::{Pacer, StepLoad};
use crate::cache::CacheManager;
use crate::sequence::Sequence;
use crate::tenant::Class;

/// For so long after a live request, background steps stay short, so that the next one need not wait for a long one.
const ALERT_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Scheduler {
    /// Another model on the same cores has live requests.
    pub is_live_elsewhere: bool,
    /// The running sequences are in order of admission.
    running: Vec<Running>,
    waiting: Vec<Waiting>,
    caches: CacheManager,
    shares: Shares,
    pacer: Pacer,
    /// What the step that is under way runs.
    load: StepLoad,
    /// The class whose sequences are being given rows.
    class: Class,
    /// When the step that is under way was scheduled.
    now: Option<Instant>,
    last_live: Option<Instant>,
    spare_time: SpareTime,
    /// The live streams and the background rows of this step, if it could have such rows.
    sharing: Option<(usize, usize)>,
    num_arrivals: u64,
    num_preemptions: usize,
    capacity: Capacity,
    stall_limit: Duration,
}

impl Scheduler {
    pub fn new(capacity: &Capacity, draft: Option<&Capacity>, stall_limit: Duration) -> Self {
        Self {
            is_live_elsewhere: false,
            running: Vec::with_capacity(capacity.max_batch),
            waiting: Vec::new(),
            caches: CacheManager::new(capacity, draft),
            shares: Shares::default(),
            pacer: Pacer::new(capacity),
            load: StepLoad::default(),
            class: Class::Live,
            now: None,
            last_live: None,
            spare_time: SpareTime::default(),
            sharing: None,
            num_arrivals: 0,
            num_preemptions: 0,
            capacity: capacity.clone(),
            stall_limit,
        }
    }

    pub fn add(&mut self, sequence: Sequence, ticket: Ticket) {
        self.add_line(VecDeque::from([sequence]), ticket);
    }

    /// Adds sequences that are admitted in their order. However many they are, they take one place in the queue.
    pub fn add_line(&mut self, mut line: VecDeque<Sequence>, ticket: Ticket) {
        let Some(first) = line.pop_front() else { return };
        self.num_arrivals += 1;
        self.enqueue(first, Standing::new(ticket, self.num_arrivals)).followers = line;
    }

    /// The running sequences of this step's class, in order of admission.
    pub fn running(&mut self) -> impl Iterator<Item = &mut Sequence> {
        let class = self.class;
        self.running.iter_mut().filter(move |it| it.standing.class() == class).map(|running| &mut running.sequence)
    }

    /// The running sequences of both classes.
    pub fn all_running(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().map(|running| &running.sequence)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether a live request wants steps. One whose client has stopped reading does not.
    pub fn has_live(&self) -> bool {
        let running = self.running.iter().map(|running| (&running.standing, &running.sequence));
        let mut all = running.chain(self.waiting.iter().map(|waiting| (&waiting.standing, &waiting.sequence)));
        all.any(|(standing, sequence)| standing.class() == Class::Live && !sequence.is_stalled() && !sequence.is_over())
    }

    pub fn stats(&self) -> Stats {
        let usage = self.caches.target.usage();
        let running = self.running.iter().filter(|running| running.standing.class() == Class::Live).count();
        let waiting = self.waiting.iter().filter(|waiting| waiting.standing.class() == Class::Live).count();
        Stats {
            running,
            waiting,
            background: self.running.len() + self.waiting.len() - running - waiting,
            preemptions: self.num_preemptions,
            kv_blocks_used: usage.used,
            kv_blocks_total: usage.total,
            ..Stats::default()
        }
    }

    /// Gives a row to every decoding sequence, and the rest of the step to prompts.
    pub fn schedule(&mut self, now: Instant) {
        self.now = Some(now);
        self.remove_finished(now);
        self.reserve_for_running();
        let max_rows = self.choose_class(now);
        let decoding = self.running().filter(|sequence| sequence.num_pending() == 1);
        let decode_rows = decoding.take(max_rows).map(|sequence| sequence.take_rows(1)).sum();
        let furthest = self.prefilling().map(|(_, running)| running.sequence.num_computed()).max().unwrap_or(0);
        self.schedule_prefills(self.pacer.prefill_budget(decode_rows, furthest).min(max_rows - decode_rows));
    }

    /// Settles whose step this is, and returns the most rows that it may have.
    fn choose_class(&mut self, now: Instant) -> usize {
        if self.is_live_elsewhere || self.has_live() {
            self.class = Class::Live;
            self.last_live = Some(now);
            return usize::MAX;
        }
        self.class = Class::Background;
        let quiet = self.last_live.map(|last| now - last).filter(|&quiet| quiet < ALERT_TIME);
        quiet.map_or(usize::MAX, |quiet| self.pacer.unnoticed_rows(quiet))
    }

    /// The scheduled sequences, if all of their class decode, and none of it waits for anything but a place in the batch.
    /// Then there may be time to spare for speculation.
    pub fn only_decoding(&mut self) -> Option<(Vec<&mut Running>, &mut CacheManager)> {
        let is_full = self.running().count() == self.capacity.max_batch;
        let is_calm = is_full || self.waiting.iter().all(|waiting| waiting.standing.class() != self.class);
        let own = Vec::from_iter(self.running.iter_mut().filter(|running| running.standing.class() == self.class));
        let all_decode = !own.is_empty() && own.iter().all(|running| running.sequence.is_decoding());
        (is_calm && all_decode).then_some((own, &mut self.caches))
    }

    /// Adds background rows to a step in which live streams decode without draft tokens. Says whether it added any.
    pub fn fill_spare_time(&mut self) -> bool {
        self.sharing = None;
        let Stats { waiting, background, .. } = self.stats();
        if self.class != Class::Live || waiting > 0 || background == 0 {
            return false;
        }
        let Some((streams, _)) = self.only_decoding() else { return false };
        if streams.iter().any(|stream| stream.sequence.num_scheduled() + stream.sequence.proposal.rows().len() > 1) {
            return false;
        }
        let streams = streams.len();
        self.class = Class::Background;
        let rows = self.give_to_oldest(self.spare_time.rows_beside(streams).min(self.pacer.free_rows(streams)));
        self.class = Class::Live;
        self.sharing = Some((streams, rows));
        rows > 0
    }

    /// Fills the batch with a segment for each sequence that has rows. Returns those sequences, in the same order.
    pub fn fill(&mut self, batch: &mut Batch, capacity: &Capacity) -> impl Iterator<Item = &mut Sequence> + use<'_> {
        batch.clear();
        self.load = StepLoad::default();
        for Running { sequence, id, .. } in self.running.iter_mut().filter(|running| running.has_rows()) {
            self.caches.target.push_segment(*id, sequence.rows(capacity.draws_tokens), batch);
            sequence.describe_rows(batch);
            if capacity.draws_tokens {
                sequence.describe_draws(batch, capacity.vocab_size);
            }
            match sequence.is_decoding() {
                true => self.load.decoding += 1,
                false => self.pacer.add_prefill(&mut self.load, sequence.num_computed(), sequence.num_scheduled()),
            }
        }
        self.running.iter_mut().filter(|running| running.has_rows()).map(|running| &mut running.sequence)
    }

    /// Commits what the step has computed and accepted. Its forward pass `took` so long.
    pub fn finish_step(&mut self, took: Duration) {
        self.pacer.observe(self.load, took);
        if let Some((streams, background_rows)) = self.sharing {
            self.spare_time.observe(streams, background_rows, took);
        }
        for Running { sequence, id, .. } in &mut self.running {
            sequence.finish_step();
            self.caches.commit(*id, sequence.num_computed(), &sequence.prefixes);
        }
    }

    fn remove_finished(&mut self, now: Instant) {
        self.waiting.retain_mut(|waiting| {
            waiting.sequence.watch(now, self.stall_limit);
            while waiting.sequence.is_over()
                && let Some(next) = waiting.followers.pop_front()
            {
                waiting.sequence = next;
            }
            !waiting.sequence.is_over()
        });
        let is_contended = self.waiting.iter().any(|waiting| !waiting.sequence.is_stalled());
        for index in (0..self.running.len()).rev() {
            let sequence = &mut self.running[index].sequence;
            sequence.watch(now, self.stall_limit);
            if sequence.is_over() {
                self.stop(index);
            } else if sequence.is_stalled() && is_contended {
                // Its client is not reading, and others need its place.
                let Running { sequence, standing, .. } = self.stop(index);
                self.enqueue(sequence, standing);
            }
        }
        if self.is_idle() {
            self.shares.forget_tenants();
        }
    }

    /// Gives each running sequence room for its newest token. When blocks run out, the one with the weakest claim is
    /// pre-empted. A sequence alone always fits, so all finish in the end.
    fn reserve_for_running(&mut self) {
        let mut index = 0;
        while let Some(Running { sequence, id, .. }) = self.running.get(index) {
            if self.caches.target.reserve(*id, sequence.tokens().len(), 0, 0) {
                index += 1;
            } else if let Some(victim) = self.weakest(|_| true) {
                self.preempt(victim);
                index -= usize::from(victim < index);
            }
        }
    }

    /// Half of the budget goes to the shortest prompts, running or waiting, so that a long one holds nobody up. The
    /// rest goes to prompts in order of admission, so that a long one never starves.
    fn schedule_prefills(&mut self, mut budget: usize) {
        if budget > 0 && self.prefilling().next().is_none() {
            self.admit_next();
        }
        // Each whole text takes one step, so none can hold another up for long.
        let mut short_budget = if self.capacity.runs_whole_texts { 0 } else { budget / 2 };
        while short_budget > 0
            && let Some(index) = self.shortest_prompt()
        {
            let rows = self.running[index].sequence.take_rows(short_budget);
            short_budget = short_budget.saturating_sub(rows);
            budget = budget.saturating_sub(rows);
        }
        self.give_to_oldest(budget);
    }

    /// Gives out rows in order of admission, and says how many were taken.
    fn give_to_oldest(&mut self, budget: usize) -> usize {
        let mut taken = 0;
        while taken < budget
            && let Some(index) = self.oldest_prompt()
        {
            taken += self.running[index].sequence.take_rows(budget - taken);
        }
        taken
    }

    /// The sequences of this step's class that could take more rows, each with its index.
    fn prefilling(&self) -> impl Iterator<Item = (usize, &Running)> {
        let own = self.running.iter().enumerate().filter(|(_, running)| running.standing.class() == self.class);
        own.filter(|(_, running)| running.sequence.num_pending() > 0)
    }

    /// The running prompt that was admitted first, or else the next in turn of those that wait.
    fn oldest_prompt(&mut self) -> Option<usize> {
        let running = self.prefilling().next().map(|(index, _)| index);
        running.or_else(|| self.admit_next())
    }

    /// The shortest prompt of the best priority. Of the waiting ones that would beat all that run, the next in turn is
    /// admitted first.
    fn shortest_prompt(&mut self) -> Option<usize> {
        let to_beat = self.shortest_running().map(|(key, _)| key);
        let is_shorter = |waiting: &Waiting| {
            let key = (self.urgency(&waiting.standing), waiting.num_uncached);
            self.shares.is_overdue(&waiting.standing) || to_beat.is_none_or(|to_beat| key < to_beat)
        };
        if let Some(index) = self.next_waiting(is_shorter, |waiting| waiting.num_uncached) {
            self.admit(index);
        }
        self.shortest_running().map(|(_, index)| index)
    }

    /// How a priority compares with the best of its tenant's running prompts. Between tenants it means nothing.
    fn urgency(&self, standing: &Standing) -> Ordering {
        let own = self.prefilling().map(|(_, running)| &running.standing).filter(|it| it.is_of_same_tenant(standing));
        own.map(Standing::priority).min().map_or(Ordering::Equal, |best| standing.priority().cmp(&best))
    }

    /// The urgency and the pending tokens of that prompt, and its index.
    fn shortest_running(&self) -> Option<((Ordering, usize), usize)> {
        let key = |running: &Running| (self.urgency(&running.standing), running.sequence.num_pending());
        self.prefilling().map(|(index, running)| (key(running), index)).min()
    }
}
