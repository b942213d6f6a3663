//! What speculation may see of a sequence.

use tailrace_model::{Batch, Logits, Want};

use super::Sequence;
use crate::sampler::Sampler;
use crate::scheduler::BlockPool;
use crate::speculation::{Guesses, MAX_GUESSES};

impl Sequence {
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn num_generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The most that its answer can still grow.
    pub fn num_left(&self) -> usize {
        self.max_len - self.tokens.len()
    }

    pub fn num_drafted(&self) -> usize {
        self.table.num_drafted
    }

    pub fn guessing(&mut self) -> (&[u32], &mut Guesses) {
        (&self.tokens, &mut self.guesses)
    }

    /// Takes blocks for guesses, if that leaves `reserve` available. Returns how many guesses it may have.
    pub fn make_room_for_guesses(&mut self, pool: &mut BlockPool, reserve: usize) -> usize {
        // The step yields one token more than it confirms.
        let most = MAX_GUESSES.min(self.num_left() - 1);
        if pool.grow(&mut self.table, self.tokens.len() + most, reserve) { most } else { 0 }
    }

    /// Puts up to `most` tokens and guesses that the draft has not read into its batch. The last wants `want`.
    pub fn enter_draft(&mut self, batch: &mut Batch, vocab_size: usize, most: usize, want: Want) {
        let start = self.table.num_drafted;
        let end = (self.tokens.len() + self.guesses.rows().len()).min(start.saturating_add(most));
        let unread = self.tokens.iter().copied().chain(self.guesses.rows()).skip(start).zip(start..end);
        // Models that share a tokenizer may pad their vocabularies differently.
        let row = |(token, at): (u32, usize)| {
            (token.min(vocab_size as u32 - 1), if at + 1 == end { want } else { Want::Nothing })
        };
        batch.push(start, self.table.blocks(), unread.map(row));
        self.table.num_drafted = end;
    }

    pub fn draw_guess(&self, sampler: &mut Sampler, logits: Logits<'_>) -> u32 {
        self.chooser.guess(sampler, logits, self.table.num_drafted)
    }
}
