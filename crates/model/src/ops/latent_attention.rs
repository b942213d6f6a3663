//! Multi-head latent attention (DeepSeek-AI, 2024). A token caches one latent vector `c` and one rotated key, which all
//! heads share. The matrices that would expand `c` to keys and values are applied to the query and to the result
//! instead:
//!
//! ```text
//! k_rope, c  = kv_down(x)
//! q, q_rope  = q_proj(norm(q_down(x)))
//! score      = rope(q_rope) · rope(k_rope) + (key_upᵀ q) · norm(c)
//! y          = o_proj(value_up(softmax(scale * score) norm(c)))
//! ```
//!
//! To the device that is attention with a single KV head. Prompts take this form too, so that they get the same bits.
//! The first shard runs all of it.

use std::ops::Range;

use tailrace_arch::{LatentAttention, ModelSpec};
use tailrace_backend::{Area, AttentionLayer, Device, Epilogue, Grouping, Repeat};

use super::context::{Buffer, Cache, Context};

/// The sizes of one head.
struct Sizes {
    heads: usize,
    plain: usize,
    rope: usize,
    latent: usize,
    value: usize,
}

impl Sizes {
    fn of(op: &LatentAttention, spec: &ModelSpec) -> Self {
        let key_up = spec.matrix(op.key_up[0]);
        let latent = key_up.out_features();
        let rope = spec.paged_cache(op.cache).heads.dim - latent;
        Self {
            heads: op.key_up.len(),
            plain: key_up.in_features,
            rope,
            latent,
            value: spec.matrix(op.value_up[0]).out_features(),
        }
    }
}

pub(super) fn buffers(op: &LatentAttention, spec: &ModelSpec) -> [Buffer; 10] {
    let Sizes { heads, plain, rope, latent, value } = Sizes::of(op, spec);
    [
        Buffer::input("low-rank query", op.q_down.map_or(0, |(proj, _)| spec.matrix(proj).out_features())),
        Buffer::output("queries", heads * (plain + rope)),
        Buffer::output("compressed", rope + latent),
        Buffer::output("qkv", (heads + 2) * (rope + latent)),
        Buffer::output("attended latents", heads * (rope + latent)),
        Buffer::input("attended", heads * value),
        // These are `[head, row]`, so that each head's rows meet its own matrix.
        Buffer::input("queries by head", plain).times(heads),
        Buffer::output("latent queries by head", latent).times(heads),
        Buffer::input("latents by head", latent).times(heads),
        Buffer::output("values by head", value).times(heads),
    ]
}

pub(super) fn forward<D: Device>(op: &LatentAttention, context: Context<'_, D>) {
    let Context { spec, device, weights, linears, input, sum, num_rows, .. } = context;
    let Cache::Paged(cache) = &mut context.caches[op.cache.group] else { return };
    let [
        low_rank,
        queries,
        compressed,
        qkv,
        latents,
        attended,
        head_queries,
        head_latent_queries,
        head_latents,
        head_values,
    ] = context.buffers.get(buffers(op, spec));
    let Sizes { heads, plain, rope, latent, value } = Sizes::of(op, spec);
    let dim = rope + latent;

    let mut query_input = input;
    if let Some((proj, norm)) = op.q_down {
        let rank = spec.matrix(proj).out_features();
        linears.project(device, input, proj, Epilogue::Store, low_rank);
        device.norm_groups(low_rank, 0..rank, weights.group_norm(norm, rank));
        query_input = low_rank;
    }
    linears.project(device, query_input, op.q_proj, Epilogue::Store, queries);
    linears.project(device, input, op.kv_down, Epilogue::Store, compressed);
    device.norm_groups(compressed, rope..dim, weights.group_norm(op.latent_norm, latent));

    let by_head = Grouping::Even(heads);
    let rows = HeadRows { heads, num_rows };
    rows.split(device, queries, 0..plain, plain, head_queries);
    linears.project_groups(device, head_queries, by_head, |it| op.key_up[it], Epilogue::Store, head_latent_queries);
    device.clear(qkv, num_rows);
    rows.join(device, head_latent_queries, qkv, rope..dim, dim);
    let each_head = Repeat { count: heads, from_step: [0, rope], to_step: [0, dim] };
    device.add_areas(
        queries,
        Area::new(num_rows, heads * plain, rope),
        1.0,
        qkv,
        Area::new(num_rows, 0, rope),
        each_head,
    );
    // The compressed vector is both the key and the value.
    device.add_area(compressed, Area::new(num_rows, 0, dim), 1.0, qkv, Area::new(num_rows, heads * dim, 2 * dim));

    let layer = AttentionLayer::plain(op.cache.index, spec.paged_cache(op.cache).heads);
    let only_stores = context.kept_rows.is_some_and(<[_]>::is_empty);
    device.attend(cache, AttentionLayer { score_scale: op.score_scale, only_stores, ..layer }, qkv, latents);
    if let Some(kept) = context.kept_rows {
        device.retain(latents, kept);
    }

    let rows = HeadRows { heads, num_rows: context.kept_rows.map_or(num_rows, <[_]>::len) };
    rows.split(device, latents, rope..dim, dim, head_latents);
    linears.project_groups(device, head_latents, by_head, |it| op.value_up[it], Epilogue::Store, head_values);
    device.clear(attended, rows.num_rows);
    rows.join(device, head_values, attended, 0..value, value);
    linears.project(device, attended, op.o_proj, Epilogue::Add, sum);
}

/// Moves between `[row, head, feature]` and `[head, row, feature]`. In the former, the first head has the given
/// `columns`, and each other head is `step` columns further on.
struct HeadRows {
    heads: usize,
    num_rows: usize,
}

impl HeadRows {
    fn split<D: Device>(&self, device: &mut D, x: &D::Rows, columns: Range<usize>, step: usize, out: &mut D::Rows) {
        let Self { heads, num_rows } = *self;
        let to = Area::new(num_rows, 0, columns.len());
        let each_head = Repeat { count: heads, from_step: [0, step], to_step: [num_rows, 0] };
        device.clear(out, heads * num_rows);
        device.add_areas(x, Area { rows: 0..num_rows, columns }, 1.0, out, to, each_head);
    }

    /// Adds to `out`.
    fn join<D: Device>(&self, device: &mut D, x: &D::Rows, out: &mut D::Rows, columns: Range<usize>, step: usize) {
        let Self { heads, num_rows } = *self;
        let from = Area::new(num_rows, 0, columns.len());
        let each_head = Repeat { count: heads, from_step: [num_rows, 0], to_step: [0, step] };
        device.add_areas(x, from, 1.0, out, Area { rows: 0..num_rows, columns }, each_head);
    }
}
