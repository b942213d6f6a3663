//! The one forward pass. A model that is not split is one shard, whose sums have nothing to add.

use tailrace_checkpoint::{ModelSpec, Residual};
use tailrace_kernels::{Activation, Epilogue};

use crate::device::Device;
use crate::shard::{Shard, Sublayer, activation};
use crate::weights::Ends;
use crate::{Backend, Batch, Capacity, Error, Output, Placement, Want};

pub(crate) struct Decoder<D: Device> {
    spec: ModelSpec,
    capacity: Capacity,
    /// On the first shard's device, as are the logits.
    ends: Ends<D::Matrix, D::Vector>,
    /// `[LOGIT_ROWS, outputs]`.
    logits: D::Rows,
    shards: Vec<Shard<D>>,
    /// The batch's rows that want an output, and what each of them wants.
    wanted: Vec<usize>,
    wants: Vec<Want>,
    ids: Vec<u32>,
}

impl<D: Device> Decoder<D> {
    pub fn new(
        spec: &ModelSpec,
        capacity: Capacity,
        ends: Ends<D::Matrix, D::Vector>,
        mut shards: Vec<Shard<D>>,
    ) -> Result<Self, Error> {
        Ok(Self {
            spec: spec.clone(),
            capacity,
            ends,
            logits: shards[0].device.new_rows(D::LOGIT_ROWS, spec.num_outputs(), false)?,
            shards,
            wanted: Vec::with_capacity(capacity.step_tokens),
            wants: Vec::with_capacity(capacity.step_tokens),
            ids: Vec::with_capacity(capacity.step_tokens),
        })
    }
}

impl<D: Device> Backend for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn placement(&self) -> Placement {
        let shards = self.shards.len();
        Placement { description: self.shards[0].device.describe(shards), shards, is_on_gpu: D::IS_GPU }
    }

    fn step(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, Output<'_>)) -> Result<(), Error> {
        self.begin(batch);
        for layer in 0..self.spec.layers.len() {
            self.run_layer(layer)?;
        }
        D::start(&mut self.shards, |shard| &mut shard.device);
        self.tell(sink)?;
        self.shards.iter_mut().try_for_each(|shard| shard.device.finish())
    }
}

impl<D: Device> Decoder<D> {
    fn begin(&mut self, batch: &Batch) {
        let Self { spec, ends, shards, wanted, wants, ids, .. } = self;
        wanted.clear();
        wanted.extend((0..batch.tokens().len()).filter(|&row| batch.wants()[row] != Want::Nothing));
        wants.clear();
        wants.extend(wanted.iter().map(|&row| batch.wants()[row]));
        shards.iter_mut().for_each(|shard| shard.begin(batch));

        shards[0].add_embedding(&ends.embedding, batch.tokens(), spec.embedding_scale);
        if let Some(table) = &ends.token_types {
            shards[0].add_embedding(table, batch.token_types(), 1.0);
        }
        if let Some(table) = &ends.positions {
            ids.clear();
            ids.extend(
                batch.segments().flat_map(|it| ((spec.first_position + it.position) as u32..).take(it.rows.len())),
            );
            shards[0].add_embedding(table, ids, 1.0);
        }
        D::sum(shards, |shard| (&mut shard.device, &mut shard.residual));
    }

    fn run_layer(&mut self, layer: usize) -> Result<(), Error> {
        let Self { spec, shards, wanted, .. } = self;
        let is_parallel = spec.residual == Residual::Parallel;
        for shard in shards.iter_mut() {
            shard.norm(spec, layer, Sublayer::Attention);
            shard.attend(spec, layer);
            if layer + 1 == spec.layers.len() {
                // The other rows have left their keys and values, which is all they are for.
                shard.retain(wanted);
            }
            if is_parallel {
                shard.norm(spec, layer, Sublayer::Mlp);
            }
            shard.give_attention(layer);
        }
        reduce(shards, spec, layer, Sublayer::Attention);

        if !is_parallel {
            shards.iter_mut().for_each(|shard| shard.norm(spec, layer, Sublayer::Mlp));
        }
        if spec.layers[layer].has_experts {
            shards.iter_mut().for_each(|shard| shard.score_experts(layer));
            D::start(shards, |shard| &mut shard.device);
            shards.iter_mut().try_for_each(|shard| shard.give_experts(spec, layer))?;
        } else {
            shards.iter_mut().for_each(|shard| shard.give_mlp(spec, layer));
        }
        reduce(shards, spec, layer, Sublayer::Mlp);
        Ok(())
    }

    fn tell(&mut self, sink: &mut dyn FnMut(usize, Output<'_>)) -> Result<(), Error> {
        let Self { spec, ends, logits, wanted, .. } = self;
        let Shard { device, residual, normed, result, .. } = &mut self.shards[0];
        let output = ends.output.as_ref().unwrap_or(&ends.embedding);
        let epilogue = spec.logit_cap.map_or(Epilogue::Store, |cap| Epilogue::Activate(Activation::Tanh { cap }));
        for (first, wants) in (0..).step_by(D::LOGIT_ROWS).zip(self.wants.chunks(D::LOGIT_ROWS)) {
            device.norm(residual, first..first + wants.len(), &ends.final_norm, spec.norm_epsilon, normed);
            let mut features = &*normed;
            if let Some((pooler, classifier)) = ends.pooler.as_ref().zip(spec.classifier.as_ref()) {
                device.project_in_f32(normed, pooler, Epilogue::Activate(activation(classifier.activation)), result);
                features = result;
            }
            device.project_in_f32(features, output, epilogue, logits);
            device.outputs(logits, wants, &mut |index, output| sink(wanted[first + index], output))?;
        }
        Ok(())
    }
}

/// Sums what the shards gave, and leaves each with the whole residual stream.
fn reduce<D: Device>(shards: &mut [Shard<D>], spec: &ModelSpec, layer: usize, sublayer: Sublayer) {
    if spec.names.result_norms.is_none() {
        return D::sum(shards, |shard| (&mut shard.device, &mut shard.residual));
    }
    D::sum(shards, |shard| (&mut shard.device, &mut shard.result));
    shards.iter_mut().for_each(|shard| shard.add_result(spec, layer, sublayer));
}
