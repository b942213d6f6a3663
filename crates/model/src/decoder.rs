//! The one forward pass.

use tailrace_checkpoint::ModelSpec;

use crate::device::{Device, Epilogue};
use crate::weights::Weights;
use crate::{Backend, Batch, Capacity, Error, Output, Want};

/// Rows whose logits are held at once. Scoring a prompt wants them for every row of a step.
const LOGIT_ROWS: usize = 32;

pub(crate) struct Decoder<D: Device> {
    device: D,
    weights: Weights<D::Matrix, D::Vector>,
    attention: D::Attention,
    scratch: Scratch<D::Rows>,
    /// The batch's rows that want an output.
    wanted: Vec<usize>,
    norm_epsilon: f32,
    capacity: Capacity,
}

struct Scratch<Rows> {
    /// `[row, width]`.
    residual: Rows,
    /// `[row, width]`.
    normed: Rows,
    /// `[row, (heads + 2 * kv_heads) * head_dim]`.
    qkv: Rows,
    /// `[row, heads * head_dim]`.
    attended: Rows,
    /// `[row, mlp_width]`.
    gated: Rows,
    /// `[LOGIT_ROWS, vocab_size]`.
    logits: Rows,
}

impl<D: Device> Decoder<D> {
    pub fn new(
        mut device: D,
        spec: &ModelSpec,
        weights: Weights<D::Matrix, D::Vector>,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let rows = capacity.step_tokens;
        let scratch = Scratch {
            residual: device.new_rows(rows, spec.width),
            normed: device.new_rows(rows, spec.width),
            qkv: device.new_rows(rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim),
            attended: device.new_rows(rows, spec.num_heads * spec.head_dim),
            gated: device.new_rows(rows, spec.mlp_width),
            logits: device.new_rows(LOGIT_ROWS, spec.vocab_size),
        };
        let attention = device.new_attention(spec, capacity)?;
        Ok(Self {
            device,
            weights,
            attention,
            scratch,
            wanted: Vec::with_capacity(rows),
            norm_epsilon: spec.norm_epsilon,
            capacity,
        })
    }
}

impl<D: Device> Backend for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self) -> String {
        self.device.describe()
    }

    fn step(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, Output<'_>)) {
        let Self { device, weights, attention, scratch, wanted, norm_epsilon: epsilon, .. } = self;
        let Scratch { residual, normed, qkv, attended, gated, logits } = scratch;
        let mut rows = 0..batch.tokens().len();
        wanted.clear();
        wanted.extend(rows.clone().filter(|&row| batch.wants()[row] != Want::Nothing));

        device.begin_attention(attention, batch);
        device.embed(&weights.embedding, batch.tokens(), residual);
        for (index, layer) in weights.layers.iter().enumerate() {
            device.norm(residual, rows.clone(), &layer.attention_norm, *epsilon, normed);
            device.project(normed, &layer.qkv, Epilogue::Store, qkv);
            device.attend(attention, index, qkv, attended);
            if index + 1 == weights.layers.len() {
                // The other rows have left their keys and values, which is all they are for.
                device.retain(residual, wanted);
                device.retain(attended, wanted);
                rows = 0..wanted.len();
            }
            device.project(attended, &layer.attention_out, Epilogue::Add, residual);
            device.norm(residual, rows.clone(), &layer.mlp_norm, *epsilon, normed);
            device.project(normed, &layer.gate_up, Epilogue::GatedSilu, gated);
            device.project(gated, &layer.down, Epilogue::Add, residual);
        }

        let output = weights.output.as_ref().unwrap_or(&weights.embedding);
        for (first, group) in rows.step_by(LOGIT_ROWS).zip(wanted.chunks(LOGIT_ROWS)) {
            device.norm(residual, first..first + group.len(), &weights.final_norm, *epsilon, normed);
            device.project(normed, output, Epilogue::Store, logits);
            for (index, &row) in group.iter().enumerate() {
                sink(row, device.output(logits, index, batch.wants()[row]));
            }
        }
    }
}
