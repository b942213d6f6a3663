//! A back end that follows a script, for testing everything above the model.

use std::collections::HashSet;

use tailrace_backend::{
    BLOCK_TOKENS, Backend, Batch, CacheCapacity, Capacity, Error, Logits, Output, Placement, Sink, StateSegment, Want,
};

pub const VOCAB_SIZE: usize = 32;
const EMPTY_DIGEST: u64 = 1;

/// Its first cache group is one of full attention that holds the tokens themselves, and each row reads its whole past
/// through its block table. So a block that is lost, stale or wrongly shared changes the output. Further groups hold
/// digests of all tokens so far, which must agree with that past.
pub struct Scripted<F> {
    capacity: Capacity,
    tokens: Vec<u32>,
    /// By group: a digest for each position of a window's blocks, or for each slot of recurrent state.
    digests: Vec<Vec<u64>>,
    /// From a sequence to its next token; `None` is a NaN.
    script: F,
    /// The same, for its built-in drafter.
    pub draft_script: fn(&[u32]) -> u32,
    /// The addresses that the drafter has written to, and no step since.
    drafted: HashSet<usize>,
}

impl<F: FnMut(&[u32]) -> Option<u32> + Send> Scripted<F> {
    pub fn new(capacity: Capacity, script: F) -> Self {
        let len = |cache: &CacheCapacity| match *cache {
            CacheCapacity::Paged { blocks, .. } => blocks * BLOCK_TOKENS,
            CacheCapacity::Recurrent { slots } | CacheCapacity::DraftState { slots } => slots,
        };
        let digests = capacity.caches.iter().map(|cache| vec![0; len(cache)]).collect();
        let tokens = vec![u32::MAX; len(&capacity.caches[0])];
        Self { tokens, digests, capacity, script, draft_script: |_| 0, drafted: HashSet::new() }
    }
}

pub fn capacity(kv_blocks: usize, max_batch: usize) -> Capacity {
    Capacity {
        kv_type: tailrace_backend::KvType::F16,
        vocab_size: VOCAB_SIZE,
        context: 2048,
        caches: vec![CacheCapacity::Paged { blocks: kv_blocks, window: None }],
        max_batch,
        step_tokens: 2 * max_batch + 7,
        indivisible_rows: 0,
        runs_whole_texts: false,
        draws_tokens: false,
        workers: 1,
        weight_bytes: 1000,
        attention_break_even: 1000,
        drafter: None,
    }
}

/// The scripted token has probability 1/2, and the others share the rest.
pub fn with_logits<R>(token: u32, using: impl FnOnce(Logits<'_>) -> R) -> R {
    let mut values = [(0.5 / (VOCAB_SIZE - 1) as f32).ln(); VOCAB_SIZE];
    values[token as usize] = 0.5f32.ln();
    using(Logits { values: &values, arg_max: token, log_sum_exp: 0.0 })
}

fn digest(before: u64, token: u32) -> u64 {
    before.wrapping_mul(1_000_003).wrapping_add(token.into())
}

fn address(blocks: &[u32], position: usize) -> usize {
    blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
}

/// Writes the positions from `first_new` on, and checks all that the first of them sees.
fn slide_window(cache: &mut [u64], window: usize, blocks: &[u32], tokens: &[u32], first_new: usize) {
    let mut state = EMPTY_DIGEST;
    for (position, &token) in tokens.iter().enumerate() {
        state = digest(state, token);
        if position >= first_new {
            cache[address(blocks, position)] = state;
        } else if first_new - position < window {
            assert_eq!(cache[address(blocks, position)], state, "the window lost position {position}");
        }
    }
}

fn step_state(states: &mut [u64], segment: &StateSegment<'_>, tokens: &[u32], is_optional: bool) {
    let (past, new) = tokens.split_at(tokens.len() - segment.rows.len());
    let mut state = past.iter().copied().fold(EMPTY_DIGEST, digest);
    let may_lack = past.is_empty() || is_optional && past.len().is_multiple_of(BLOCK_TOKENS);
    let is_right = segment.source.map_or(may_lack, |slot| states[slot as usize] == state);
    assert!(is_right, "the recurrent state is not that of the past");
    for (num_rows, &token) in (1..).zip(new) {
        state = digest(state, token);
        for save in segment.saves.iter().filter(|save| save.num_rows == num_rows) {
            states[save.slot as usize] = state;
        }
    }
}

impl<F: FnMut(&[u32]) -> Option<u32> + Send> Backend for Scripted<F> {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn placement(&self) -> Placement {
        Placement::on_cpu("a script".to_owned(), 1)
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        self.run(batch, false, sink);
        Ok(())
    }

    fn draft(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        assert_eq!(batch.tokens().len(), batch.segments().len());
        self.run(batch, true, sink);
        Ok(())
    }
}

impl<F: FnMut(&[u32]) -> Option<u32> + Send> Scripted<F> {
    fn run(&mut self, batch: &Batch, is_draft: bool, sink: Sink<'_>) {
        assert!(batch.tokens().len() <= self.capacity.step_tokens && batch.segments().len() <= self.capacity.max_batch);
        for (index, (segment, table)) in batch.segments().iter().zip(batch.attention_segments(0)).enumerate() {
            for (row, position) in segment.rows.clone().zip(segment.position..) {
                let address = address(table.blocks, position);
                self.tokens[address] = batch.tokens()[row];
                _ = if is_draft { self.drafted.insert(address) } else { self.drafted.remove(&address) };
            }
            let len = segment.position + segment.rows.len();
            let tokens = Vec::from_iter((0..len).map(|position| self.tokens[address(table.blocks, position)]));
            let is_drafted = |position| self.drafted.contains(&address(table.blocks, position));
            assert!(is_draft || !(0..len).any(is_drafted), "a step read what the drafter wrote");

            for (group, (cache, digests)) in self.capacity.caches.iter().zip(&mut self.digests).enumerate().skip(1) {
                match *cache {
                    CacheCapacity::Paged { window, .. } => {
                        let blocks = batch.attention_segments(group).nth(index).unwrap().blocks;
                        slide_window(digests, window.unwrap(), blocks, &tokens, segment.position);
                    }
                    CacheCapacity::Recurrent { .. } | CacheCapacity::DraftState { .. } => {
                        let is_optional = matches!(cache, CacheCapacity::DraftState { .. });
                        step_state(digests, &batch.state_segments(group).nth(index).unwrap(), &tokens, is_optional);
                    }
                }
            }
            for (row, position) in segment.rows.clone().zip(segment.position..) {
                let want = batch.wants()[row];
                if want == Want::Nothing {
                    continue;
                }
                let past = &tokens[..=position];
                match if is_draft { Some((self.draft_script)(past)) } else { (self.script)(past) } {
                    None => sink(0, row, Output::NotFinite),
                    Some(token) if want == Want::ArgMax => sink(0, row, Output::ArgMax(token)),
                    Some(token) => with_logits(token, |logits| sink(0, row, Output::Logits(logits))),
                }
            }
        }
    }
}
