//! Qwen4's n-gram embeddings. Hashes of the latest tokens choose rows `e` of a large table, and each residual stream
//! takes as much of them as suits it:
//!
//! ```text
//! gate     = sigmoid(signed_sqrt(norm(key_proj(e)) · norm(stream) / √hidden_size))
//! gated    = gate * value_proj(e)
//! streams += gated + silu(conv(norm(gated)))
//! ```
//!
//! Every shard has the streams, and runs all of it.

use tailrace_arch::{ModelSpec, NgramEmbedding, NgramHash};
use tailrace_backend::{ConvKind, Device, Epilogue, Error, GateFunction, Gating};

use super::context::{Buffer, Cache, Context};
use super::streams::areas;

pub(super) fn buffers(op: &NgramEmbedding, spec: &ModelSpec) -> [Buffer; 5] {
    let key_proj = spec.matrix(op.key_proj);
    [
        Buffer::input("n-grams", key_proj.in_features),
        Buffer::output("n-gram keys", key_proj.out_features()),
        Buffer::output("n-gram values", spec.hidden_size),
        Buffer::output("n-gram work", key_proj.out_features()),
        Buffer::output("n-gram gates", key_proj.out_features() / spec.hidden_size),
    ]
}

pub(super) fn forward<D: Device>(op: &NgramEmbedding, mut context: Context<'_, D>) -> Result<(), Error> {
    look_up(op, &mut context)?;
    let Context { spec, batch, device, weights, linears, num_rows, .. } = context;
    let Cache::Recurrent { states, .. } = &mut context.caches[op.conv.cache.group] else { return Ok(()) };
    let Some(streams) = &mut context.carried.streams else { return Ok(()) };
    let [ngrams, keys, values, work, gates] = context.buffers.get(buffers(op, spec));
    let [one, all] = areas(spec, num_rows);
    let each_stream = |norm| weights.group_norm(norm, spec.hidden_size);

    linears.project(device, ngrams, op.key_proj, Epilogue::Store, keys);
    device.norm_groups(keys, all.columns.clone(), each_stream(op.key_norm));
    device.clear(work, num_rows);
    device.add(streams, 1.0, work);
    device.norm_groups(work, all.columns.clone(), each_stream(op.query_norm));
    device.gate(work, keys, Gating::each(GateFunction::Identity, 0));
    device.sum_groups(work, (spec.hidden_size as f32).sqrt().recip(), gates);

    linears.project(device, ngrams, op.value_proj, Epilogue::Store, values);
    device.clear(work, num_rows);
    device.add_area(values, one, 1.0, work, all.clone());
    device.gate(work, gates, Gating::groups(GateFunction::SigmoidOfRoot, spec.hidden_size));
    device.add(work, 1.0, streams);

    let convolved = keys;
    device.norm_groups(work, all.columns, each_stream(op.conv_norm));
    let segments = batch.state_segments(op.conv.cache.group);
    device.convolve(states, weights.conv(op.conv, ConvKind::Silu), segments, work, convolved);
    device.add(convolved, 1.0, streams);
    Ok(())
}

/// Gives each row its heads' rows of the table, side by side. It loads and saves the segments' latest tokens.
fn look_up<D: Device>(op: &NgramEmbedding, context: &mut Context<'_, D>) -> Result<(), Error> {
    let Context { spec, batch, weights, num_rows, .. } = *context;
    let Cache::Recurrent { tokens: saved, .. } = &mut context.caches[op.conv.cache.group] else { return Ok(()) };
    let [ngrams, ..] = context.buffers.get(buffers(op, spec));
    let piece = spec.matrix(op.table[0]);
    let piece_rows = piece.out_features();
    let ngram = op.hash.multipliers.len();
    let layers = spec.caches[op.conv.cache.group].as_recurrent().map_or(0, |cache| cache.spec.layers);
    let history_of = |slot: u32| {
        let start = (slot as usize * layers + op.conv.cache.index) * (ngram - 1);
        start..start + ngram - 1
    };

    context.device.clear(ngrams, num_rows);
    for segment in batch.state_segments(op.conv.cache.group) {
        let latest = &mut [op.hash.end_token; NgramHash::MAX_NGRAM][..ngram];
        if let Some(slot) = segment.source {
            latest[..ngram - 1].copy_from_slice(&saved[history_of(slot)]);
        }
        for (num_rows, row) in (1..).zip(segment.rows) {
            latest.rotate_right(1);
            latest[0] = batch.tokens()[row];
            for (head, index) in table_rows(&op.hash, latest).enumerate() {
                let values =
                    context.table_row.look_up(weights.table(op.table[index / piece_rows]), index % piece_rows)?;
                context.device.write(values, ngrams, row, head * piece.in_features);
            }
            if latest[0] == op.hash.end_token {
                latest.fill(op.hash.end_token);
            }
            for save in segment.saves.iter().filter(|save| save.num_rows == num_rows) {
                saved[history_of(save.slot)].copy_from_slice(&latest[..ngram - 1]);
            }
        }
    }
    Ok(())
}

/// Each head's row of the table. `latest` has the newest token first.
fn table_rows(hash: &NgramHash, latest: &[u32]) -> impl Iterator<Item = usize> {
    let heads_per_ngram = hash.head_sizes.len() / (latest.len() - 1);
    let mut first_row = 0;
    hash.head_sizes.iter().enumerate().map(move |(head, &size)| {
        let ngram = latest[..2 + head / heads_per_ngram].iter().zip(&hash.multipliers);
        let mixed = ngram.fold(0, |mixed, (&token, multiplier)| mixed ^ (u64::from(token) * multiplier));
        first_row += size;
        (first_row - size + mixed % size) as usize
    })
}
