//! Drafts with a checkpoint's multi-token prediction head. See [`MtpHead`].
//!
//! The head's row at a position reads that position's token and the model's hidden state at the one before, so its keys
//! and values depend on no later token, and the prefix cache can keep them with the model's. The head has two cache
//! groups, which follow the model's: its keys and values, and each sequence's latest hidden state.
//!
//! Every step writes the head's keys and values for its rows, and runs no more of the head than that. A draft step runs
//! all of it, and leaves the head's own hidden state for the next one to go on from.

use std::ops::Range;

use tailrace_arch::{MtpHead, Norm, WeightId};
use tailrace_backend::{
    Area, Backend, Batch, CacheCapacity, Capacity, Device, Epilogue, Error, Placement, Sink, StateSegment,
};

use crate::runner::Runner;
use crate::shard::Shard;

pub(crate) struct WithMtp<D: Device> {
    model: Runner<D>,
    /// The head is not split. Its device is a sibling of the model's first, and the two take turns.
    head: Runner<D>,
    /// The capacity of both together.
    capacity: Capacity,
    /// The norms of the embedding and of the hidden state.
    norms: [Norm; 2],
    proj: WeightId,
    hidden_size: usize,
    /// `[row, hidden_size]`: the normed last hidden states of this step.
    hidden: D::Rows,
    /// `[row, hidden_size]`: the same, of the position before each row's.
    previous: D::Rows,
    /// `[row, 2 * hidden_size]`: each row's embedding beside `previous`, both normed.
    joined: D::Rows,
    /// `[slot, hidden_size]`: the cache group of hidden states.
    states: D::Rows,
}

impl<D: Device> WithMtp<D> {
    pub fn new(model: Runner<D>, mut head: Runner<D>, spec: &MtpHead, slots: usize) -> Result<Self, Error> {
        let mut capacity = model.capacity().clone();
        head.first_shard().first_group = capacity.caches.len();
        head.first_shard().takes_adapters = false;
        capacity.caches.extend(&head.capacity().caches);
        capacity.caches.push(CacheCapacity::DraftState { slots });

        let hidden_size = spec.spec.hidden_size;
        let device = &mut head.first_shard().device;
        Ok(Self {
            hidden: device.new_rows(capacity.step_tokens, hidden_size, false)?,
            previous: device.new_rows(capacity.step_tokens, hidden_size, false)?,
            joined: device.new_rows(capacity.step_tokens, 2 * hidden_size, true)?,
            states: device.new_rows(slots, hidden_size, false)?,
            norms: [spec.embedding_norm, spec.hidden_norm],
            proj: spec.proj,
            hidden_size,
            model,
            head,
            capacity,
        })
    }

    fn state_segments<'a>(&self, batch: &'a Batch) -> impl Iterator<Item = StateSegment<'a>> + use<'a, D> {
        batch.state_segments(self.capacity.caches.len() - 1)
    }

    /// Fills `previous`. A segment's first row has it from its sequence's state, and the others from `hidden`.
    fn shift_hidden(&mut self, batch: &Batch) {
        let segments = self.state_segments(batch);
        let device = &mut self.head.first_shard().device;
        device.clear(&mut self.previous, batch.tokens().len());
        for StateSegment { rows: Range { start, end }, source, .. } in segments {
            if let Some(slot) = source.map(|slot| slot as usize) {
                device.copy_rows(&self.states, slot..slot + 1, &mut self.previous, start);
            }
            device.copy_rows(&self.hidden, start..end - 1, &mut self.previous, start + 1);
        }
    }

    /// This ends a step of the head.
    fn save_hidden(&mut self, batch: &Batch) -> Result<(), Error> {
        let segments = self.state_segments(batch);
        let device = &mut self.head.first_shard().device;
        for segment in segments {
            for save in segment.saves {
                let row = segment.rows.start + save.num_rows - 1;
                device.copy_rows(&self.hidden, row..row + 1, &mut self.states, save.slot as usize);
            }
        }
        device.finish()
    }

    /// Leaves the head's input in its residual stream.
    fn begin_head(&mut self, batch: &Batch) -> Result<(), Error> {
        self.shift_hidden(batch);
        self.head.begin_step(batch)?;
        let Shard { device, weights, residual, result, .. } = self.head.first_shard();
        let num_rows = batch.tokens().len();
        let half = |index: usize| Area::new(num_rows, index * self.hidden_size, self.hidden_size);
        device.clear(&mut self.joined, num_rows);
        for (index, (x, norm)) in [&*residual, &self.previous].into_iter().zip(self.norms).enumerate() {
            device.norm(x, 0..num_rows, weights.norm(norm), result);
            device.add_area(result, half(0), 1.0, &mut self.joined, half(index));
        }
        device.project(&self.joined, weights.matrix(self.proj), Epilogue::Store, residual);
        Ok(())
    }
}

impl<D: Device> Backend for WithMtp<D> {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn placement(&self) -> Placement {
        self.model.placement().with("its MTP head")
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        let _step = self.model.first_shard().device.begin_step();
        self.model.begin_step(batch)?;
        self.model.finish_with_hidden(batch, &mut self.hidden, sink)?;
        self.begin_head(batch)?;
        self.head.finish_caches(batch)?;
        self.save_hidden(batch)
    }

    fn draft(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        let _step = self.head.first_shard().device.begin_step();
        self.begin_head(batch)?;
        self.head.finish_with_hidden(batch, &mut self.hidden, sink)?;
        self.save_hidden(batch)
    }
}
