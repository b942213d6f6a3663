//! The one forward pass.

use tailrace_checkpoint::{self as checkpoint, MlpNames, ModelSpec, Residual};

use crate::caches::Caches;
use crate::device::{Activation, Attending, Device, Epilogue};
use crate::weights::{Layer, Norm, Weights};
use crate::{Backend, Batch, Capacity, Error, Output, Want};

/// Rows whose logits are held at once. Scoring a prompt wants them for every row of a step.
const LOGIT_ROWS: usize = 32;

pub(crate) struct Decoder<D: Device> {
    weights: Weights<D::Matrix, D::Vector>,
    pass: Pass<D>,
    capacity: Capacity,
}

/// All that a step works on. Rows are as wide as the model, unless it says otherwise.
struct Pass<D: Device> {
    device: D,
    spec: ModelSpec,
    caches: Caches<D>,
    /// The batch's rows that want an output.
    wanted: Vec<usize>,
    ids: Vec<u32>,
    num_rows: usize,
    residual: D::Rows,
    normed: D::Rows,
    /// A result on its way into the residual stream.
    result: D::Rows,
    /// `[row, (heads + 2 * kv_heads) * head_dim]`.
    qkv: D::Rows,
    /// `[row, heads * head_dim]`.
    attended: D::Rows,
    /// `[row, mlp_width]`.
    hidden: D::Rows,
    experts: Option<Experts<D>>,
    /// `[LOGIT_ROWS, outputs]`.
    logits: D::Rows,
}

struct Experts<D: Device> {
    routing: D::Routing,
    /// `[row, expert]`.
    scores: D::Rows,
    /// One expert's rows.
    picked: D::Rows,
    /// `[row, an expert's mlp_width]`.
    hidden: D::Rows,
}

fn activation(activation: checkpoint::Activation) -> Activation {
    match activation {
        checkpoint::Activation::Silu => Activation::Silu,
        checkpoint::Activation::Gelu => Activation::Gelu,
        checkpoint::Activation::GeluTanh => Activation::GeluTanh,
        checkpoint::Activation::Relu => Activation::Relu,
        checkpoint::Activation::Tanh => Activation::Tanh { cap: 1.0 },
    }
}

impl<D: Device> Decoder<D> {
    pub fn new(
        mut device: D,
        spec: &ModelSpec,
        weights: Weights<D::Matrix, D::Vector>,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let rows = capacity.step_tokens;
        let pass = Pass {
            spec: spec.clone(),
            caches: Caches::new(&mut device, spec, capacity)?,
            wanted: Vec::with_capacity(rows),
            ids: Vec::with_capacity(rows),
            num_rows: 0,
            residual: device.new_rows(rows, spec.width, false),
            normed: device.new_rows(rows, spec.width, true),
            result: device.new_rows(rows, spec.width, true),
            qkv: device.new_rows(rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim, false),
            attended: device.new_rows(rows, spec.num_heads * spec.head_dim, true),
            hidden: device.new_rows(rows, spec.mlp_width, true),
            experts: spec.mixture.map(|mixture| Experts {
                routing: device.new_routing(rows, mixture),
                scores: device.new_rows(rows, mixture.experts, false),
                picked: device.new_rows(rows, spec.width, true),
                hidden: device.new_rows(rows, mixture.mlp_width, true),
            }),
            logits: device.new_rows(LOGIT_ROWS, spec.num_outputs(), false),
            device,
        };
        Ok(Self { weights, pass, capacity })
    }
}

impl<D: Device> Backend for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self) -> String {
        self.pass.device.describe()
    }

    fn step(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, Output<'_>)) {
        let Self { weights, pass, .. } = self;
        pass.begin(batch, weights);
        for (index, layer) in weights.layers.iter().enumerate() {
            pass.norm(&layer.attention_norm);
            pass.attend(index, layer);
            if index + 1 == weights.layers.len() {
                // The other rows have left their keys and values, which is all they are for.
                pass.keep_wanted();
            }
            if pass.spec.residual == Residual::Parallel {
                pass.norm(&layer.mlp_norm);
                pass.add_attention(layer);
            } else {
                pass.add_attention(layer);
                pass.norm(&layer.mlp_norm);
            }
            pass.add_mlp(layer);
        }
        pass.finish(batch, weights, sink);
    }
}

impl<D: Device> Pass<D> {
    fn begin(&mut self, batch: &Batch, weights: &Weights<D::Matrix, D::Vector>) {
        self.num_rows = batch.tokens().len();
        let Self { device, spec, ids, residual, result, .. } = self;
        self.wanted.clear();
        self.wanted.extend((0..self.num_rows).filter(|&row| batch.wants()[row] != Want::Nothing));
        self.caches.begin(device, batch);

        device.clear(residual, self.num_rows);
        let mut look_up = |table, ids: &[u32], scale| {
            device.embed(table, ids, result);
            device.add(result, scale, residual);
        };
        look_up(&weights.embedding, batch.tokens(), spec.embedding_scale);
        if let Some(table) = &weights.token_types {
            ids.clear();
            ids.resize(self.num_rows, 0);
            look_up(table, ids, 1.0);
        }
        if let Some(table) = &weights.positions {
            ids.clear();
            ids.extend(
                batch.segments().flat_map(|it| ((spec.first_position + it.position) as u32..).take(it.rows.len())),
            );
            look_up(table, ids, 1.0);
        }
    }

    fn norm(&mut self, norm: &Norm<D::Vector>) {
        self.device.norm(&self.residual, 0..self.num_rows, norm, self.spec.norm_epsilon, &mut self.normed);
        if self.spec.residual == Residual::Normed {
            self.device.clear(&mut self.residual, self.num_rows);
            self.device.add(&self.normed, 1.0, &mut self.residual);
        }
    }

    fn attend(&mut self, number: usize, layer: &Layer<D::Matrix, D::Vector>) {
        self.device.project(&self.normed, &layer.qkv, Epilogue::Store, &mut self.qkv);
        let ((cache, index), score_scale) = (self.caches.of(number), self.spec.layers[number].score_scale);
        let attending =
            Attending { index, score_scale, head_norms: layer.head_norms.as_ref(), epsilon: self.spec.norm_epsilon };
        self.device.attend(cache, attending, &self.qkv, &mut self.attended);
    }

    fn keep_wanted(&mut self) {
        self.device.retain(&mut self.residual, &self.wanted);
        self.device.retain(&mut self.attended, &self.wanted);
        self.num_rows = self.wanted.len();
    }

    fn add_attention(&mut self, layer: &Layer<D::Matrix, D::Vector>) {
        let Some([norm, _]) = &layer.result_norms else {
            return self.device.project(&self.attended, &layer.attention_out, Epilogue::Add, &mut self.residual);
        };
        self.device.project(&self.attended, &layer.attention_out, Epilogue::Store, &mut self.result);
        self.add_result(norm);
    }

    fn add_mlp(&mut self, layer: &Layer<D::Matrix, D::Vector>) {
        let Self { device, spec, residual, normed, result, hidden, .. } = self;
        let activate = match spec.names.mlp {
            MlpNames::Plain { .. } => Epilogue::Activate(activation(spec.activation)),
            MlpNames::Gated { .. } | MlpNames::Stacked { .. } => Epilogue::Gate(activation(spec.activation)),
        };
        if let Some((router, Experts { routing, scores, picked, hidden })) =
            layer.router.as_ref().zip(self.experts.as_mut())
        {
            device.project(normed, router, Epilogue::Store, scores);
            device.route(routing, scores);
            for (expert, mlp) in layer.mlps.iter().enumerate() {
                if device.gather(routing, expert, normed, picked) {
                    device.project(picked, &mlp.up, activate, hidden);
                    device.project(hidden, &mlp.down, Epilogue::Store, result);
                    device.scatter(routing, expert, result, residual);
                }
            }
            return;
        }
        let mlp = &layer.mlps[0];
        device.project(normed, &mlp.up, activate, hidden);
        let Some([_, norm]) = &layer.result_norms else {
            return device.project(hidden, &mlp.down, Epilogue::Add, residual);
        };
        device.project(hidden, &mlp.down, Epilogue::Store, result);
        self.add_result(norm);
    }

    fn add_result(&mut self, norm: &Norm<D::Vector>) {
        self.device.norm(&self.result, 0..self.num_rows, norm, self.spec.norm_epsilon, &mut self.normed);
        self.device.add(&self.normed, 1.0, &mut self.residual);
    }

    fn finish(
        &mut self,
        batch: &Batch,
        weights: &Weights<D::Matrix, D::Vector>,
        sink: &mut dyn FnMut(usize, Output<'_>),
    ) {
        let Self { device, spec, normed, result, logits, .. } = self;
        let output = weights.output.as_ref().unwrap_or(&weights.embedding);
        let epilogue = spec.logit_cap.map_or(Epilogue::Store, |cap| Epilogue::Activate(Activation::Tanh { cap }));
        for (first, group) in (0..).step_by(LOGIT_ROWS).zip(self.wanted.chunks(LOGIT_ROWS)) {
            device.norm(&self.residual, first..first + group.len(), &weights.final_norm, spec.norm_epsilon, normed);
            let mut features = &*normed;
            if let Some((pooler, classifier)) = weights.pooler.as_ref().zip(spec.classifier.as_ref()) {
                device.project(normed, pooler, Epilogue::Activate(activation(classifier.activation)), result);
                features = result;
            }
            device.project(features, output, epilogue, logits);
            for (index, &row) in group.iter().enumerate() {
                sink(row, device.output(logits, index, batch.wants()[row]));
            }
        }
    }
}
