//! The model's head: from the residual stream to the outputs of the rows that want them.

use std::ops::Range;

use tailrace_arch::{Dense, ModelSpec, Pooler, Pooling, Task};
use tailrace_backend::{Activation, Area, Batch, Capacity, Device, Epilogue, Error, Sink, Want};

use crate::linear::Linears;
use crate::shard::Shard;

pub(crate) struct HeadRunner<D: Device> {
    /// The outputs of one chunk, as `[LOGIT_ROWS, outputs]`.
    logits: D::Rows,
    /// Each of a pooler's layers but the last has rows here for its product, and for the norm of that.
    layer_rows: Vec<[D::Rows; 2]>,
    /// A sequence's wanted rows give one output together.
    pools: bool,
    /// The batch's rows that want an output.
    wanted_rows: Vec<usize>,
    /// For each output: which of the wanted rows it is made from, the last of those in the batch, what that wants, and
    /// its segment.
    sources: Vec<Range<usize>>,
    rows: Vec<usize>,
    wants: Vec<Want>,
    owners: Vec<usize>,
    /// Ranges of rows, for one call of the device.
    ranges: Vec<Range<usize>>,
}

impl<D: Device> HeadRunner<D> {
    pub fn new(device: &mut D, spec: &ModelSpec, capacity: &Capacity) -> Result<Self, Error> {
        let layers = spec.pooler().and_then(|pooler| pooler.layers.split_last()).map_or(&[][..], |(_, others)| others);
        let mut layer_rows = Vec::new();
        for layer in layers {
            let mut rows = || device.new_rows(D::LOGIT_ROWS, spec.matrix(layer.proj).out_features(), true);
            layer_rows.push([rows()?, rows()?]);
        }
        Ok(Self {
            logits: device.new_rows(D::LOGIT_ROWS, spec.num_outputs(), false)?,
            layer_rows,
            pools: spec.pooler().is_some_and(|pooler| matches!(pooler.pooling, Pooling::All(_))),
            wanted_rows: Vec::with_capacity(capacity.step_tokens),
            sources: Vec::with_capacity(capacity.step_tokens),
            rows: Vec::with_capacity(capacity.step_tokens),
            wants: Vec::with_capacity(capacity.step_tokens),
            owners: Vec::with_capacity(capacity.step_tokens),
            ranges: Vec::with_capacity(D::LOGIT_ROWS),
        })
    }

    pub fn begin_step(&mut self, batch: &Batch) {
        self.wanted_rows.clear();
        self.sources.clear();
        self.rows.clear();
        self.wants.clear();
        self.owners.clear();
        for (owner, segment) in batch.segments().iter().enumerate() {
            let first = self.wanted_rows.len();
            self.wanted_rows.extend(segment.rows.clone().filter(|&row| batch.wants()[row] != Want::Nothing));
            let rows_per_output = if self.pools { (self.wanted_rows.len() - first).max(1) } else { 1 };
            for start in (first..self.wanted_rows.len()).step_by(rows_per_output) {
                let row = self.wanted_rows[start + rows_per_output - 1];
                self.sources.push(start..start + rows_per_output);
                self.rows.push(row);
                self.wants.push(batch.wants()[row]);
                self.owners.push(owner);
            }
        }
    }

    pub fn wanted_rows(&self) -> &[usize] {
        &self.wanted_rows
    }

    /// The shard's residual stream must have the wanted rows alone.
    pub fn run(&mut self, spec: &ModelSpec, shard: &mut Shard<D>, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        let mut later_draws = batch.draws();
        for first in (0..self.rows.len()).step_by(D::LOGIT_ROWS) {
            let chunk = first..self.rows.len().min(first + D::LOGIT_ROWS);
            self.compute(spec, shard, batch, chunk.clone());

            self.ranges.clear();
            for run in self.owners[chunk.clone()].chunk_by(PartialEq::eq) {
                let start = self.ranges.last().map_or(0, |previous| previous.end);
                self.ranges.push(start..start + run.len());
            }
            let rows = &self.rows[chunk.clone()];
            let sink: Sink<'_> = &|worker, index, output| sink(worker, rows[index], output);
            let wants = &self.wants[chunk];
            let num_draws = wants.iter().filter(|&&want| want == Want::Draw).count();
            let draws = later_draws.split_off(..num_draws).expect("each row that wants a draw has one");
            shard.device.outputs(&self.logits, wants, draws, &self.ranges, sink)?;
        }
        Ok(())
    }

    /// Fills `logits` with a chunk of the outputs.
    fn compute(&mut self, spec: &ModelSpec, shard: &mut Shard<D>, batch: &Batch, chunk: Range<usize>) {
        let adapted_index = shard.adapted_index();
        let Shard { device, weights, residual, inputs, result, .. } = shard;
        let linears = Linears { weights, batch, shard: adapted_index, kept_rows: &self.rows[chunk.clone()] };
        let rows = self.sources[chunk.start].start..self.sources[chunk.end - 1].end;
        let normed = &mut inputs[0];
        match spec.head.norm {
            Some(norm) => device.norm(residual, rows.clone(), weights.norm(norm), normed),
            None => {
                let all = Area::new(rows.len(), 0, spec.hidden_size);
                device.clear(normed, rows.len());
                device.add_area(residual, Area { rows: rows.clone(), ..all.clone() }, 1.0, normed, all);
            }
        }
        let mut features = &*normed;
        match spec.head.task {
            Task::Lm { output, scale, cap } => {
                // Scaling the features scales the logits, and there are far fewer of them.
                if scale != 1.0 {
                    device.clear(result, rows.len());
                    device.add(normed, scale, result);
                    features = result;
                }
                let epilogue = cap.map_or(Epilogue::Store, |cap| Epilogue::Activate(Activation::Tanh { cap }));
                linears.project_in_f32(device, features, output, epilogue, &mut self.logits);
            }
            Task::Pool(Pooler { pooling, ref layers, .. }) => {
                if let Pooling::All(reduction) = pooling {
                    let among_normed = |source: &Range<usize>| source.start - rows.start..source.end - rows.start;
                    self.ranges.clear();
                    self.ranges.extend(self.sources[chunk.clone()].iter().map(among_normed));
                    device.pool(normed, &self.ranges, reduction, result);
                    features = result;
                }
                let epilogue = |layer: &Dense| layer.activation.map_or(Epilogue::Store, Epilogue::Activate);
                for (layer, [product, normed]) in layers.iter().zip(&mut self.layer_rows) {
                    linears.project_in_f32(device, features, layer.proj, epilogue(layer), product);
                    features = product;
                    if let Some(norm) = layer.norm {
                        device.norm(product, 0..chunk.len(), weights.norm(norm), normed);
                        features = normed;
                    }
                }
                match layers.last() {
                    Some(last) => linears.project_in_f32(device, features, last.proj, epilogue(last), &mut self.logits),
                    None => {
                        device.clear(&mut self.logits, chunk.len());
                        device.add(features, 1.0, &mut self.logits);
                    }
                }
            }
            Task::Project => unreachable!("no row of a vision tower wants an output"),
        }
    }
}
