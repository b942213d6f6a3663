//! The input of one step: a row for each new token, and where each sequence's state lies.

use std::ops::Range;

use crate::adapter::AdapterWeights;
use crate::attention::Coordinates;
use crate::capacity::{CacheCapacity, Capacity};
use crate::draw::Draw;
use crate::vision::{Encoding, ImageRows};

/// What a row asks of the model's head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    Nothing,
    ArgMax,
    Logits,
    /// The row has a [`Draw`] in the batch. See [`Capacity::draws_tokens`].
    Draw,
}

/// One sequence's share of a batch.
#[derive(Clone, Debug)]
pub struct Segment {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub position: usize,
    pub adapter: Option<AdapterWeights>,
    /// Its pictures are this range of [`Batch::image_positions`].
    images: Range<usize>,
}

/// A segment, as a paged KV cache sees it. Segments take up consecutive rows.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSegment<'a> {
    pub num_tokens: usize,
    /// The position of the first new token.
    pub position: usize,
    /// The sequence's block table, up to at least its last new token. Entries behind a sliding window may be any.
    pub blocks: &'a [u32],
    /// Each new token's place for RoPE. With none, that is its position.
    pub coordinates: &'a [Coordinates],
    /// The positions of each picture's tokens in this step, in order.
    pub images: &'a [Range<usize>],
}

impl<'a> AttentionSegment<'a> {
    /// A segment of plain text.
    pub fn new(position: usize, num_tokens: usize, blocks: &'a [u32]) -> Self {
        Self { num_tokens, position, blocks, coordinates: &[], images: &[] }
    }

    /// Some of its tokens, which count from its first.
    pub fn part(self, tokens: Range<usize>) -> Self {
        let coordinates = self.coordinates.get(tokens.clone()).unwrap_or_default();
        Self { num_tokens: tokens.len(), position: self.position + tokens.start, coordinates, ..self }
    }
}

/// A segment, as a cache of recurrent states sees it.
#[derive(Clone, Debug)]
pub struct StateSegment<'a> {
    pub rows: Range<usize>,
    /// The slot that has the state before the first row. At the start of a sequence there is none, and the state is
    /// zero.
    pub source: Option<u32>,
    /// The source is read before any of these is written, so one of them may be the source. One follows the last row.
    pub saves: &'a [StateSave],
}

/// Asks for the state after the segment's first `num_rows` to be stored in `slot`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateSave {
    pub num_rows: usize,
    pub slot: u32,
}

/// Where a segment's state lies in one cache group.
#[derive(Debug)]
enum Table {
    Blocks(Range<usize>),
    States { source: Option<u32>, saves: Range<usize> },
}

/// It is cleared and refilled, so a step allocates nothing.
#[derive(Debug)]
pub struct Batch {
    tokens: Vec<u32>,
    token_types: Vec<u32>,
    coordinates: Vec<Coordinates>,
    wants: Vec<Want>,
    /// The first `num_draws` are in use. The others keep their memory for later steps.
    draws: Vec<Draw>,
    num_draws: usize,
    segments: Vec<Segment>,
    image_rows: Vec<ImageRows>,
    /// The positions that each of `image_rows` has in its sequence.
    image_positions: Vec<Range<usize>>,
    caches: Vec<CacheCapacity>,
    /// `[segment, cache group]`. The ranges point into `blocks` and `saves`.
    tables: Vec<Table>,
    blocks: Vec<u32>,
    saves: Vec<StateSave>,
}

impl Batch {
    pub fn new(capacity: &Capacity) -> Self {
        let groups = capacity.caches.len();
        Self {
            tokens: Vec::with_capacity(capacity.step_tokens),
            token_types: Vec::with_capacity(capacity.step_tokens),
            coordinates: Vec::with_capacity(capacity.step_tokens),
            image_rows: Vec::with_capacity(capacity.step_tokens),
            image_positions: Vec::with_capacity(capacity.step_tokens),
            wants: Vec::with_capacity(capacity.step_tokens),
            draws: Vec::new(),
            num_draws: 0,
            segments: Vec::with_capacity(capacity.max_batch),
            caches: capacity.caches.clone(),
            tables: Vec::with_capacity(groups * capacity.max_batch),
            blocks: Vec::with_capacity(groups * capacity.table_entries()),
            // A row's state may be saved both to go on from, and as a snapshot.
            saves: Vec::with_capacity(groups * 2 * capacity.step_tokens),
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.token_types.clear();
        self.coordinates.clear();
        self.image_rows.clear();
        self.image_positions.clear();
        self.wants.clear();
        self.num_draws = 0;
        self.segments.clear();
        self.tables.clear();
        self.blocks.clear();
        self.saves.clear();
    }

    /// Adds a sequence's new tokens, the first at `position`. A table for each cache group must follow, in their order.
    pub fn push_segment(&mut self, position: usize, rows: impl IntoIterator<Item = (u32, Want)>) {
        let first_row = self.tokens.len();
        for ((token, want), position) in rows.into_iter().zip(position as u32..) {
            self.coordinates.push([position; 3]);
            self.tokens.push(token);
            self.token_types.push(0);
            self.wants.push(want);
        }
        let images = self.image_rows.len()..self.image_rows.len();
        self.segments.push(Segment { rows: first_row..self.tokens.len(), position, adapter: None, images });
    }

    /// Adds the draw of the next row that wants one. It takes the likeliest token, until the caller fills it in.
    pub fn push_draw(&mut self) -> &mut Draw {
        self.num_draws += 1;
        self.draws.resize_with(self.draws.len().max(self.num_draws), Draw::default);
        let draw = &mut self.draws[self.num_draws - 1];
        let mut edits = std::mem::take(&mut draw.edits);
        edits.clear();
        *draw = Draw { edits, ..Draw::default() };
        draw
    }

    /// Runs the last segment with an adapter.
    pub fn set_adapter(&mut self, adapter: Option<&AdapterWeights>) {
        self.segments.last_mut().expect("a segment has been pushed").adapter = adapter.cloned();
    }

    /// Gives each row of the last segment its place for RoPE, by its position.
    pub fn set_coordinates(&mut self, coordinates_of: impl Fn(usize) -> Coordinates) {
        let segment = self.segments.last().expect("a segment has been pushed");
        for (row, position) in segment.rows.clone().zip(segment.position..) {
            self.coordinates[row] = coordinates_of(position);
        }
    }

    /// Supplies the rows of the last segment that belong to a tile, whose tokens have these positions in the sequence.
    /// Tiles must come in order.
    pub fn push_tile(&mut self, tile: Range<usize>, encoding: &Encoding) {
        let segment = self.segments.last_mut().expect("a segment has been pushed");
        let positions = tile.start.max(segment.position)..tile.end.min(segment.position + segment.rows.len());
        if positions.is_empty() {
            return;
        }
        let first_row = segment.rows.start + positions.start - segment.position;
        self.image_rows.push(ImageRows {
            rows: first_row..first_row + positions.len(),
            encoding: Encoding::clone(encoding),
            first_token: positions.start - tile.start,
            num_tokens: tile.len(),
        });
        self.image_positions.push(positions);
        segment.images.end += 1;
    }

    pub fn has_images(&self) -> bool {
        !self.image_rows.is_empty()
    }

    /// All planes that a vision tower has supplied for a row, if that is a picture's.
    pub fn image_values(&self, row: usize) -> Option<&[f32]> {
        let image = self.image_rows.get(self.image_rows.partition_point(|image| image.rows.end <= row))?;
        image.rows.contains(&row).then(|| image.values(row))
    }

    /// Adds the last segment's table for a paged group.
    pub fn push_blocks(&mut self, blocks: &[u32]) {
        let start = self.blocks.len();
        self.blocks.extend_from_slice(blocks);
        self.tables.push(Table::Blocks(start..self.blocks.len()));
    }

    /// Adds the last segment's table for a recurrent group.
    pub fn push_states(&mut self, source: Option<u32>, saves: impl IntoIterator<Item = StateSave>) {
        let start = self.saves.len();
        self.saves.extend(saves);
        self.tables.push(Table::States { source, saves: start..self.saves.len() });
    }

    /// Adds a segment with all its tables, for a caller that has no cache manager. The sequence has `blocks` in each
    /// paged group, and in a recurrent one the slot that has the number of its first block.
    pub fn push_with_blocks(&mut self, position: usize, blocks: &[u32], rows: impl IntoIterator<Item = (u32, Want)>) {
        let first_row = self.tokens.len();
        self.push_segment(position, rows);
        let save = StateSave { num_rows: self.tokens.len() - first_row, slot: blocks[0] };
        for group in 0..self.caches.len() {
            match self.caches[group] {
                CacheCapacity::Paged { .. } => self.push_blocks(blocks),
                CacheCapacity::Recurrent { .. } | CacheCapacity::DraftState { .. } => {
                    self.push_states((position > 0).then_some(save.slot), [save])
                }
            }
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

    /// There is one for each row that wants it, in their order.
    pub fn draws(&self) -> &[Draw] {
        &self.draws[..self.num_draws]
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The index of the segment that `row` is in.
    pub fn segment_of(&self, row: usize) -> usize {
        self.segments.partition_point(|segment| segment.rows.end <= row)
    }

    /// The segments with their tables in `group`, which must be a paged one.
    pub fn attention_segments(&self, group: usize) -> impl Iterator<Item = AttentionSegment<'_>> {
        self.tables_of(group).map(|(segment, table)| {
            let Table::Blocks(blocks) = table else { unreachable!("the group is paged") };
            AttentionSegment {
                num_tokens: segment.rows.len(),
                position: segment.position,
                blocks: &self.blocks[blocks.clone()],
                coordinates: &self.coordinates[segment.rows.clone()],
                images: &self.image_positions[segment.images.clone()],
            }
        })
    }

    /// The segments with their tables in `group`, which must be a recurrent one.
    pub fn state_segments(&self, group: usize) -> impl Iterator<Item = StateSegment<'_>> + Clone + Sync {
        self.tables_of(group).map(|(segment, table)| {
            let Table::States { source, saves } = table else { unreachable!("the group is recurrent") };
            StateSegment { rows: segment.rows.clone(), source: *source, saves: &self.saves[saves.clone()] }
        })
    }

    fn tables_of(&self, group: usize) -> impl Iterator<Item = (&Segment, &Table)> + Clone + Sync {
        assert_eq!(self.tables.len(), self.segments.len() * self.caches.len(), "a segment lacks a table");
        self.segments.iter().zip(self.tables.iter().skip(group).step_by(self.caches.len()))
    }
}
