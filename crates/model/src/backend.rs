//! The narrow waist below the engine. The engine never sees a tensor, and a back end never sees a request.

use std::ops::Range;

pub use tailrace_kernels::BLOCK_TOKENS;

use crate::Error;

pub trait Backend: Send {
    fn capacity(&self) -> Capacity;

    fn placement(&self) -> Placement;

    /// Runs the batch's tokens, leaving their keys and values in their blocks. Calls `sink`, in
    /// order, with each row that wants something and what it wants.
    ///
    /// A row's output depends on its sequence's tokens alone: not on the rest of the batch, on how
    /// the sequence was cut into steps, or on which blocks it has. On a GPU that holds only up to rounding.
    ///
    /// An error is the device's, and final.
    fn step(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, Output<'_>)) -> Result<(), Error>;
}

/// What a back end runs on.
#[derive(Clone, Debug)]
pub struct Placement {
    /// For people to read.
    pub description: String,
    pub shards: usize,
    pub is_on_gpu: bool,
}

/// What a back end was built to hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub vocab_size: usize,
    pub context: usize,
    pub kv_blocks: usize,
    pub window: Option<WindowCache>,
    /// Sequences in one step.
    pub max_batch: usize,
    /// Rows in one step; more than `max_batch`.
    pub step_tokens: usize,
    /// What a step reads, and so a first guess at how long it takes.
    pub weight_bytes: usize,
}

/// The layers that see only the last `tokens` have blocks of their own, which they need no longer than that.
#[derive(Clone, Copy, Debug)]
pub struct WindowCache {
    pub tokens: usize,
    pub blocks: usize,
}

impl WindowCache {
    /// The most of its blocks that one sequence needs in a step.
    pub fn span(self, step_tokens: usize) -> usize {
        (self.tokens + step_tokens).div_ceil(BLOCK_TOKENS) + 1
    }

    /// The index of the first block that the token at `position` sees.
    pub fn first_block(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.tokens) / BLOCK_TOKENS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    Nothing,
    ArgMax,
    Logits,
}

#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    ArgMax(u32),
    Logits(Logits<'a>),
    /// A logit was NaN or infinite.
    NotFinite,
}

#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    /// One for each token, or for each of a classifier's labels.
    pub values: &'a [f32],
    pub arg_max: u32,
    /// A token's log-probability is its logit less this.
    pub log_sum_exp: f32,
}

/// One sequence's share of a batch.
#[derive(Clone, Debug)]
pub struct Segment<'a> {
    pub rows: Range<usize>,
    /// Of its first row.
    pub position: usize,
    pub blocks: &'a [u32],
    /// In the window's cache. Those that are behind the window may be any.
    pub window_blocks: &'a [u32],
}

/// The rows of one step: one for each new token. It is cleared and refilled, so a step allocates nothing.
#[derive(Debug)]
pub struct Batch {
    tokens: Vec<u32>,
    token_types: Vec<u32>,
    wants: Vec<Want>,
    blocks: Vec<u32>,
    /// Rows, position, and the places of its two block tables in `blocks`.
    segments: Vec<(Range<usize>, usize, [Range<usize>; 2])>,
}

impl Batch {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            tokens: Vec::with_capacity(capacity.step_tokens),
            token_types: Vec::with_capacity(capacity.step_tokens),
            wants: Vec::with_capacity(capacity.step_tokens),
            blocks: Vec::with_capacity(capacity.table_entries() << usize::from(capacity.window.is_some())),
            segments: Vec::with_capacity(capacity.max_batch),
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.token_types.clear();
        self.wants.clear();
        self.blocks.clear();
        self.segments.clear();
    }

    /// Adds a sequence's new tokens, the first at `position`. `blocks` must reach to the last of them.
    pub fn push(&mut self, position: usize, blocks: &[u32], rows: impl IntoIterator<Item = (u32, Want)>) {
        let (first_row, first_block) = (self.tokens.len(), self.blocks.len());
        for (token, want) in rows {
            self.tokens.push(token);
            self.token_types.push(0);
            self.wants.push(want);
        }
        self.blocks.extend_from_slice(blocks);
        let table = first_block..self.blocks.len();
        self.segments.push((first_row..self.tokens.len(), position, [table.clone(), table]));
    }

    /// Gives the last sequence other blocks in the window's cache than it has in the main one.
    pub fn set_window_blocks(&mut self, blocks: &[u32]) {
        if let Some((.., [_, table])) = self.segments.last_mut() {
            *table = self.blocks.len()..self.blocks.len() + blocks.len();
            self.blocks.extend_from_slice(blocks);
        }
    }

    /// Gives the last rows these token types, which must be ones that the model has. Other rows have type 0.
    pub fn set_token_types(&mut self, types: &[u32]) {
        let first_row = self.token_types.len() - types.len();
        self.token_types[first_row..].copy_from_slice(types);
    }

    pub fn token_types(&self) -> &[u32] {
        &self.token_types
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn wants(&self) -> &[Want] {
        &self.wants
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment<'_>> {
        self.segments.iter().cloned().map(|(rows, position, [table, window_table])| Segment {
            rows,
            position,
            blocks: &self.blocks[table],
            window_blocks: &self.blocks[window_table],
        })
    }
}

impl Capacity {
    /// The most blocks that the tables of one batch can list.
    pub(crate) fn table_entries(self) -> usize {
        self.max_batch * self.context.div_ceil(BLOCK_TOKENS).min(self.kv_blocks)
    }
}
