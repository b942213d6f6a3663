//! Gemma 4's per-layer embeddings. A token brings a small input `e` of its own to each layer:
//!
//! ```text
//! e = table_scale * table[token] + norm(projection(embedding))
//! y = out_proj(act(gate_proj(x)) * e[layer])
//! ```
//!
//! The first shard runs all of it.

use tailrace_arch::{ModelSpec, PerLayerEmbedding, PerLayerInput};
use tailrace_backend::{Device, Epilogue, Error, GateFunction, Gating};

use super::context::{Buffer, Context};

pub(super) fn embedding_buffers(embedding: PerLayerEmbedding, spec: &ModelSpec) -> [Buffer; 1] {
    [Buffer::output("looked up", spec.matrix(embedding.table).in_features)]
}

/// Makes every layer's input from the tokens, and from their embeddings in `context.sum`.
pub(crate) fn embed<D: Device>(embedding: PerLayerEmbedding, context: Context<'_, D>) -> Result<(), Error> {
    let Context { spec, batch, device, weights, linears, table_row, sum, num_rows, .. } = context;
    let Some(inputs) = &mut context.carried.per_layer else { return Ok(()) };
    let [looked_up] = context.buffers.get(embedding_buffers(embedding, spec));

    linears.project(device, sum, embedding.projection, Epilogue::Store, inputs);
    let norm = weights.group_norm(embedding.norm, spec.vector_len(embedding.norm.weight));
    device.norm_groups(inputs, 0..spec.matrix(embedding.table).in_features, norm);
    device.clear(looked_up, num_rows);
    for (row, &token) in batch.tokens().iter().enumerate() {
        let token = batch.image_values(row).map_or(token as usize, |_| embedding.image_token);
        device.write(table_row.look_up(weights.table(embedding.table), token)?, looked_up, row, 0);
    }
    device.add(looked_up, embedding.table_scale, inputs);
    Ok(())
}

pub(super) fn buffers(op: &PerLayerInput, spec: &ModelSpec) -> [Buffer; 1] {
    [Buffer::input("gated input", spec.matrix(op.out_proj).in_features)]
}

pub(super) fn forward<D: Device>(op: &PerLayerInput, context: Context<'_, D>) {
    let Context { spec, device, linears, input, sum, .. } = context;
    let Some(inputs) = &context.carried.per_layer else { return };
    let [gated] = context.buffers.get(buffers(op, spec));

    linears.project(device, input, op.gate_proj, Epilogue::Activate(op.activation), gated);
    device.gate(gated, inputs, Gating::each(GateFunction::Identity, op.first));
    linears.project(device, gated, op.out_proj, Epilogue::Add, sum);
}
