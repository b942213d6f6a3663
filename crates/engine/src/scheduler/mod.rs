//! Decides what each step runs. It is a plain state machine: it is told the time, and it never waits.

mod blocks;
mod sequence;
#[cfg(test)]
mod simulation;
mod slots;
mod window;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use blocks::BlockPool;
pub(crate) use sequence::{Ending, Score, Sequence, Update, Updates};
use tailrace_core::{Stats, filled};
use tailrace_model::{Batch, Capacity, Output};

use crate::Options;
use crate::sampler::Sampler;

pub(crate) struct Scheduler {
    /// In order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// Sequences whose clients are not reading, and whose places others needed.
    set_aside: Vec<Sequence>,
    pool: BlockPool,
    /// For each row of this step: its sequence in `running`, and its position.
    rows: Vec<(usize, usize)>,
    sampler: Sampler,
    capacity: Capacity,
    stall_limit: Duration,
}

impl Scheduler {
    pub fn new(capacity: Capacity, options: &Options) -> Self {
        Self {
            running: Vec::with_capacity(capacity.max_batch),
            waiting: VecDeque::new(),
            set_aside: Vec::new(),
            pool: BlockPool::new(capacity, options.prefix_cache),
            rows: Vec::with_capacity(capacity.step_tokens),
            sampler: Sampler::new(capacity.vocab_size),
            capacity,
            stall_limit: options.stall_limit,
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.set_aside.is_empty()
    }

    pub fn stats(&self) -> Stats {
        filled!(Stats {
            running: self.running.len(),
            waiting: self.waiting.len() + self.set_aside.len(),
            kv_blocks_used: self.pool.num_used(),
            kv_blocks_total: self.capacity.kv_blocks + self.capacity.window.map_or(0, |window| window.blocks),
        })
    }

    /// Plans a token of every decoding sequence, and fills the rest of the budget with prompts.
    pub fn plan(&mut self, now: Instant) {
        self.remove_finished(now);
        self.make_room();
        let decoding = self.running.iter_mut().filter(|sequence| sequence.is_decoding());
        let decoding: usize = decoding.map(|sequence| sequence.take_rows(1)).sum();
        self.share_among_prompts(self.capacity.step_tokens - decoding);
    }

    /// The planned sequences, if each runs just its newest token and nobody waits: then there may be time to spare.
    pub fn only_decoding(&mut self) -> Option<(&mut [Sequence], &mut BlockPool)> {
        let is_calm = self.waiting.is_empty() && !self.running.is_empty();
        (is_calm && self.running.iter().all(Sequence::runs_newest_token)).then_some((&mut self.running, &mut self.pool))
    }

    pub fn fill(&mut self, batch: &mut Batch) {
        batch.clear();
        self.rows.clear();
        for (index, sequence) in self.running.iter().enumerate() {
            self.rows.extend(sequence.enter(batch).map(|position| (index, position)));
        }
    }

    /// Half goes to the shortest prompt, so that a long one holds nobody up, and the rest to the oldest.
    fn share_among_prompts(&mut self, mut budget: usize) {
        let shortest_running = self.running.iter().map(Sequence::num_pending).filter(|&pending| pending > 0).min();
        if self.waiting.front().zip(shortest_running).is_some_and(|(next, shortest)| next.num_pending() < shortest) {
            self.admit();
        }
        let prompts = self.running.iter_mut().filter(|sequence| sequence.num_pending() > 0);
        if let Some(shortest) = prompts.min_by_key(|sequence| sequence.num_pending()) {
            budget -= shortest.take_rows(budget / 2);
        }
        let mut index = 0;
        while budget > 0 && (index < self.running.len() || self.admit()) {
            budget -= self.running[index].take_rows(budget);
            index += 1;
        }
    }

    /// Takes the output of one row of the batch.
    pub fn accept(&mut self, row: usize, output: Output<'_>) {
        let (index, position) = self.rows[row];
        self.running[index].alone(|sequence| sequence.accept(position, output, &mut self.sampler));
    }

    pub fn finish_step(&mut self) {
        for sequence in &mut self.running {
            sequence.finish_step(&mut self.pool);
        }
    }

    fn remove_finished(&mut self, now: Instant) {
        self.set_aside.iter_mut().for_each(|sequence| sequence.watch_reader(now, self.stall_limit));
        self.waiting.extend(self.set_aside.extract_if(.., |sequence| sequence.is_over() || !sequence.is_stalled()));
        self.waiting.retain(|sequence| !sequence.is_over());
        self.running.retain_mut(|sequence| {
            sequence.watch_reader(now, self.stall_limit);
            let is_over = sequence.is_over();
            if is_over {
                sequence.give_back(&mut self.pool);
            }
            !is_over
        });
        if !self.waiting.is_empty() {
            for mut stalled in self.running.extract_if(.., |sequence| sequence.is_stalled()) {
                stalled.give_back(&mut self.pool);
                self.set_aside.push(stalled);
            }
        }
    }

    /// Gives each running sequence a slot for its newest token. When blocks run out, the youngest
    /// gives its own back, to be recomputed later. The oldest always fits, so all finish in the end.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.pool) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.give_back(&mut self.pool);
                self.waiting.push_front(youngest);
            }
        }
    }

    fn admit(&mut self) -> bool {
        // Leaving a block for each running sequence keeps the newcomer from being pre-empted at once.
        let reserve = self.running.len();
        if reserve == self.capacity.max_batch {
            return false;
        }
        let admitted = self.waiting.pop_front_if(|next| next.start(&mut self.pool, reserve));
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }
}
