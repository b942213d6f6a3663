//! The model's head: from the residual stream to the logits of the rows that want them.

use std::ops::Range;

use tailrace_arch::{ModelSpec, Task};
use tailrace_backend::{Activation, Area, Batch, Capacity, Device, Epilogue, Error, Sink, Want};

use crate::shard::Shard;

pub(crate) struct HeadRunner<D: Device> {
    /// The logits of one chunk of rows, as `[LOGIT_ROWS, outputs]`.
    logits: D::Rows,
    /// The batch's rows that want an output. `wants` and `owners` have what each wants, and its segment.
    rows: Vec<usize>,
    wants: Vec<Want>,
    owners: Vec<usize>,
    /// The rows of `logits` that each sequence has.
    sequences: Vec<Range<usize>>,
}

impl<D: Device> HeadRunner<D> {
    pub fn new(device: &mut D, spec: &ModelSpec, capacity: &Capacity) -> Result<Self, Error> {
        Ok(Self {
            logits: device.new_rows(D::LOGIT_ROWS, spec.num_outputs(), false)?,
            rows: Vec::with_capacity(capacity.step_tokens),
            wants: Vec::with_capacity(capacity.step_tokens),
            owners: Vec::with_capacity(capacity.step_tokens),
            sequences: Vec::with_capacity(D::LOGIT_ROWS),
        })
    }

    pub fn begin_step(&mut self, batch: &Batch) {
        self.rows.clear();
        self.wants.clear();
        self.owners.clear();
        for (owner, segment) in batch.segments().iter().enumerate() {
            for row in segment.rows.clone().filter(|&row| batch.wants()[row] != Want::Nothing) {
                self.rows.push(row);
                self.wants.push(batch.wants()[row]);
                self.owners.push(owner);
            }
        }
    }

    pub fn wanted_rows(&self) -> &[usize] {
        &self.rows
    }

    /// The shard's residual stream must have the wanted rows alone.
    pub fn run(&mut self, spec: &ModelSpec, shard: &mut Shard<D>, sink: Sink<'_>) -> Result<(), Error> {
        for first in (0..self.rows.len()).step_by(D::LOGIT_ROWS) {
            let chunk = first..self.rows.len().min(first + D::LOGIT_ROWS);
            self.compute_logits(spec, shard, chunk.clone())?;

            self.sequences.clear();
            for run in self.owners[chunk.clone()].chunk_by(PartialEq::eq) {
                let start = self.sequences.last().map_or(0, |previous| previous.end);
                self.sequences.push(start..start + run.len());
            }
            let rows = &self.rows[chunk.clone()];
            let sink: Sink<'_> = &|worker, index, output| sink(worker, rows[index], output);
            shard.device.outputs(&self.logits, &self.wants[chunk], &self.sequences, sink)?;
        }
        Ok(())
    }

    fn compute_logits(&mut self, spec: &ModelSpec, shard: &mut Shard<D>, rows: Range<usize>) -> Result<(), Error> {
        let head = &spec.head;
        let Shard { device, weights, residual, inputs, result, .. } = shard;
        let normed = &mut inputs[0];
        match head.norm {
            Some(norm) => device.norm(residual, rows.clone(), weights.norm(norm), normed),
            None => {
                let all = Area::new(rows.len(), 0, spec.hidden_size);
                device.clear(normed, rows.len());
                device.add_area(residual, Area { rows: rows.clone(), ..all.clone() }, 1.0, normed, all)?;
            }
        }
        let output = weights.matrix(head.output);
        match head.task {
            Task::Lm { scale, cap } => {
                let mut features = &*normed;
                // Scaling the features scales the logits, and there are far fewer of them.
                if scale != 1.0 {
                    device.clear(result, rows.len());
                    device.add(normed, scale, result);
                    features = result;
                }
                let epilogue = cap.map_or(Epilogue::Store, |cap| Epilogue::Activate(Activation::Tanh { cap }));
                device.project_in_f32(features, output, epilogue, &mut self.logits);
            }
            Task::Classify { pooler, activation, .. } => {
                device.project_in_f32(normed, weights.matrix(pooler), Epilogue::Activate(activation), result);
                device.project_in_f32(result, output, Epilogue::Store, &mut self.logits);
            }
        }
        Ok(())
    }
}
