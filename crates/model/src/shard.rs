//! One device's part in a layer. Every shard holds the whole residual stream, and gives its share of what is added.

use tailrace_checkpoint::{self as checkpoint, MlpNames, ModelSpec, Residual};
use tailrace_kernels::{Activation, Epilogue};

use crate::caches::Caches;
use crate::device::{Attending, Device};
use crate::share::Share;
use crate::weights::Layer;
use crate::{Batch, Capacity, Error};

#[derive(Clone, Copy)]
pub(crate) enum Sublayer {
    Attention,
    Mlp,
}

/// Rows are as wide as the model, unless it says otherwise.
pub(crate) struct Shard<D: Device> {
    layers: Vec<Layer<D::Matrix, D::Vector>>,
    caches: Caches<D>,
    is_first: bool,
    num_rows: usize,
    pub residual: D::Rows,
    pub normed: D::Rows,
    /// A result on its way into the residual stream.
    pub result: D::Rows,
    /// `[row, (heads + 2 * kv_heads) * head_dim]`, of this shard's heads.
    qkv: D::Rows,
    /// `[row, heads * head_dim]`.
    attended: D::Rows,
    /// `[row, this shard's hidden columns]`.
    hidden: D::Rows,
    experts: Option<Experts<D>>,
    pub device: D,
}

struct Experts<D: Device> {
    routing: D::Routing,
    /// `[row, expert]`.
    scores: D::Rows,
    /// One expert's rows.
    picked: D::Rows,
    /// `[row, this shard's hidden columns of an expert]`.
    hidden: D::Rows,
}

pub(crate) fn activation(activation: checkpoint::Activation) -> Activation {
    match activation {
        checkpoint::Activation::Silu => Activation::Silu,
        checkpoint::Activation::Gelu => Activation::Gelu,
        checkpoint::Activation::GeluTanh => Activation::GeluTanh,
        checkpoint::Activation::Relu => Activation::Relu,
        checkpoint::Activation::Tanh => Activation::Tanh { cap: 1.0 },
    }
}

fn activating(spec: &ModelSpec) -> Epilogue {
    match spec.names.mlp {
        MlpNames::Plain { .. } => Epilogue::Activate(activation(spec.activation)),
        MlpNames::Gated { .. } | MlpNames::Stacked { .. } => Epilogue::Gate(activation(spec.activation)),
    }
}

/// The widths of all the rows that a shard works on, added up.
pub(crate) fn values_per_row(spec: &ModelSpec, share: &Share) -> usize {
    let heads = share.heads(spec);
    4 * spec.width + 2 * (heads.query + heads.kv) * heads.dim + share.hidden.len() + share.expert_hidden.len()
}

impl<D: Device> Shard<D> {
    pub fn new(
        mut device: D,
        spec: &ModelSpec,
        (index, share): (usize, &Share),
        layers: Vec<Layer<D::Matrix, D::Vector>>,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let (rows, heads) = (capacity.step_tokens, share.heads(spec));
        let experts = |mixture| -> Result<_, Error> {
            Ok(Experts {
                routing: device.new_routing(rows, mixture)?,
                scores: device.new_rows(rows, mixture.experts, false)?,
                picked: device.new_rows(rows, spec.width, true)?,
                hidden: device.new_rows(rows, share.expert_hidden.len(), true)?,
            })
        };
        Ok(Self {
            layers,
            is_first: index == 0,
            num_rows: 0,
            experts: spec.mixture.map(experts).transpose()?,
            residual: device.new_rows(rows, spec.width, false)?,
            normed: device.new_rows(rows, spec.width, true)?,
            result: device.new_rows(rows, spec.width, true)?,
            qkv: device.new_rows(rows, (heads.query + 2 * heads.kv) * heads.dim, false)?,
            attended: device.new_rows(rows, heads.query * heads.dim, true)?,
            hidden: device.new_rows(rows, share.hidden.len(), true)?,
            caches: Caches::new(&mut device, spec, heads, capacity)?,
            device,
        })
    }

    pub fn begin(&mut self, batch: &Batch) {
        self.num_rows = batch.tokens().len();
        self.caches.begin(&mut self.device, batch);
        self.device.clear(&mut self.residual, self.num_rows);
    }

    pub fn add_embedding(&mut self, table: &D::Matrix, ids: &[u32], scale: f32) {
        self.device.embed(table, ids, &mut self.result);
        self.device.add(&self.result, scale, &mut self.residual);
    }

    pub fn norm(&mut self, spec: &ModelSpec, layer: usize, sublayer: Sublayer) {
        let norm = match sublayer {
            Sublayer::Attention => &self.layers[layer].attention_norm,
            Sublayer::Mlp => &self.layers[layer].mlp_norm,
        };
        self.device.norm(&self.residual, 0..self.num_rows, norm, spec.norm_epsilon, &mut self.normed);
        if spec.residual == Residual::Normed {
            self.device.clear(&mut self.residual, self.num_rows);
            self.device.add(&self.normed, 1.0, &mut self.residual);
        }
    }

    pub fn attend(&mut self, spec: &ModelSpec, layer: usize) {
        let Layer { attention: Some(attention), head_norms, .. } = &self.layers[layer] else { return };
        self.device.project(&self.normed, &attention.up, Epilogue::Store, &mut self.qkv);
        let ((cache, index), score_scale) = (self.caches.of(layer), spec.layers[layer].score_scale);
        let attending = Attending { index, score_scale, head_norms: head_norms.as_ref(), epsilon: spec.norm_epsilon };
        self.device.attend(cache, attending, &self.qkv, &mut self.attended);
    }

    pub fn retain(&mut self, rows: &[usize]) {
        self.device.retain(&mut self.residual, rows);
        if self.layers[0].attention.is_some() {
            self.device.retain(&mut self.attended, rows);
        }
        self.num_rows = rows.len();
    }

    /// Readies the rows that the shards' results are summed in. The residual stream must be in that sum once.
    fn begin_giving(&mut self, layer: usize) {
        if self.layers[layer].result_norms.is_some() {
            self.device.clear(&mut self.result, self.num_rows);
        } else if !self.is_first {
            self.device.clear(&mut self.residual, self.num_rows);
        }
    }

    pub fn give_attention(&mut self, layer: usize) {
        self.begin_giving(layer);
        let Layer { attention: Some(attention), result_norms, .. } = &self.layers[layer] else { return };
        let sum = if result_norms.is_some() { &mut self.result } else { &mut self.residual };
        self.device.project(&self.attended, &attention.down, Epilogue::Add, sum);
    }

    pub fn give_mlp(&mut self, spec: &ModelSpec, layer: usize) {
        if let Some(mlp) = &self.layers[layer].mlps[0] {
            self.device.project(&self.normed, &mlp.up, activating(spec), &mut self.hidden);
        }
        self.begin_giving(layer);
        let Layer { mlps, result_norms, .. } = &self.layers[layer];
        let Some(mlp) = &mlps[0] else { return };
        let sum = if result_norms.is_some() { &mut self.result } else { &mut self.residual };
        self.device.project(&self.hidden, &mlp.down, Epilogue::Add, sum);
    }

    pub fn score_experts(&mut self, layer: usize) {
        if let Some((router, experts)) = self.layers[layer].router.as_ref().zip(self.experts.as_mut()) {
            self.device.project_in_f32(&self.normed, router, Epilogue::Store, &mut experts.scores);
        }
    }

    pub fn give_experts(&mut self, spec: &ModelSpec, layer: usize) -> Result<(), Error> {
        self.begin_giving(layer);
        let Self { device, residual, normed, result, .. } = self;
        let Some(Experts { routing, scores, picked, hidden }) = &mut self.experts else { return Ok(()) };
        device.route(routing, scores)?;
        for (expert, mlp) in self.layers[layer].mlps.iter().enumerate() {
            if let Some(mlp) = mlp
                && device.gather(routing, expert, normed, picked)
            {
                device.project(picked, &mlp.up, activating(spec), hidden);
                device.project(hidden, &mlp.down, Epilogue::Store, result);
                device.scatter(routing, expert, result, residual);
            }
        }
        Ok(())
    }

    /// Norms the summed result, in a model that does so, and adds it to the residual stream.
    pub fn add_result(&mut self, spec: &ModelSpec, layer: usize, sublayer: Sublayer) {
        let Some(norms) = &self.layers[layer].result_norms else { return };
        self.device.norm(
            &self.result,
            0..self.num_rows,
            &norms[sublayer as usize],
            spec.norm_epsilon,
            &mut self.normed,
        );
        self.device.add(&self.normed, 1.0, &mut self.residual);
    }
}
