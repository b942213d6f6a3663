//! Attention over a prompt, and then for several sequences that decode beside another prompt.

use tailrace_backend::{
    AttentionLayer, AttentionMask, AttentionSegment, AttentionSpec, CacheRoom, Epilogue, Heads, IndexerSpec, KvType,
    MAX_BIASED_DISTANCE, Norm, QueryScaling,
};
use tailrace_kernels::Format;

use super::probe::{INTEGER_TOLERANCE, MAX_ROWS, Probe, TOLERANCE};
use crate::Error;
use crate::hardware::Load;

/// The inputs and the outputs of the products on either side of it.
const FEATURES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Plain,
    /// With a window, a soft cap, QK-norm, sinks and scaled queries.
    Windowed,
    Int8Cache,
    PositionBias,
    Sparse,
}

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>, head_dims: &[usize]) -> Result<(), Error> {
    use Variant::{Int8Cache, Plain, PositionBias, Sparse, Windowed};
    let own_kernels = head_dims.iter().copied().zip([Plain, Windowed].into_iter().cycle());
    let others = [(160, Plain), (128, Int8Cache), (64, Int8Cache), (16, PositionBias), (16, Sparse)];
    own_kernels.chain(others).try_for_each(|(dim, variant)| attention(probe, dim, variant))
}

fn attention<D: Load>(probe: &mut Probe<'_, D>, dim: usize, variant: Variant) -> Result<(), Error> {
    let is = |other| variant == other;
    let heads = Heads { query: 2, kv: 1, dim };
    let frequencies = probe.values(dim.div_ceil(4));
    let indexer = IndexerSpec { heads: 2, dim, group: 4, budget: 3 };
    let spec = AttentionSpec {
        kv_type: if is(Variant::Int8Cache) { KvType::Int8 } else { KvType::F16 },
        rotary_scale: 1.1,
        mask: if is(Variant::Windowed) { AttentionMask::SlidingWindow(20) } else { AttentionMask::Causal },
        score_cap: is(Variant::Windowed).then_some(2.0),
        query_scaling: is(Variant::Windowed).then_some(QueryScaling { beta: 0.3, length: 16 }),
        indexer: is(Variant::Sparse).then_some(indexer),
        ..AttentionSpec::causal(heads, 2, &frequencies)
    };
    let mut cache =
        probe.device.new_kv_cache(spec, CacheRoom { num_blocks: 6, max_rows: MAX_ROWS, max_table_entries: 6 })?;
    let norm_weights = [probe.vector(dim)?, probe.vector(dim)?];
    let norms = norm_weights.each_ref().map(|weight| Norm { weight, bias: None, epsilon: 0.1 });
    // It serves as the sinks, and as a position bias, of a shard whose heads begin with the second.
    let of_heads = probe.vector(3 * (2 * MAX_BIASED_DISTANCE + 1))?;
    let layer = AttentionLayer {
        score_scale: 1.0 / (dim as f32).sqrt(),
        qk_norm: is(Variant::Windowed).then_some(norms),
        sinks: is(Variant::Windowed).then_some((&of_heads, 1)),
        position_bias: is(Variant::PositionBias).then_some((&of_heads, 1)),
        ..AttentionLayer::plain(1, heads)
    };
    let qkv_proj = probe.matrix(Format::F16, heads.qkv_size(), FEATURES)?;
    let o_proj = probe.matrix(Format::F16, FEATURES, heads.query * dim)?;

    let prompts = [AttentionSegment::new(0, 37, &[4, 0, 3]), AttentionSegment::new(0, 2, &[5])];
    // A GPU splits the positions of the first, which goes on with two draft tokens.
    let [long, short] =
        [(prompts[0], 3), (prompts[1], 1)].map(|(it, rows)| AttentionSegment::new(it.num_tokens, rows, it.blocks));
    let steps = [&prompts[..], &[long, short, AttentionSegment::new(0, 3, &[2])]];
    for segments in steps {
        let count = segments.iter().map(|segment| segment.num_tokens).sum();
        let [x, indexer_qk] = [probe.rows(count, FEATURES)?, probe.rows(count, (indexer.heads + 1) * dim)?];
        let [mut qkv, mut attended, mut out] =
            [probe.room(heads.qkv_size())?, probe.room(heads.query * dim)?, probe.room(FEATURES)?];
        probe.device.begin_attention(&mut cache, segments.iter().copied());
        if is(Variant::Sparse) {
            probe.device.select_keys(&mut cache, layer.index, norms[0], &indexer_qk);
        }
        // A GPU's attention reads a prompt's sums itself, in f16 or in f32.
        let project = if is(Variant::Windowed) { D::project_in_f32 } else { D::project };
        project(probe.device, &x, &qkv_proj, Epilogue::Store, &mut qkv);
        probe.device.attend(&mut cache, layer, &qkv, &mut attended);
        probe.device.project(&attended, &o_proj, Epilogue::Store, &mut out);
        let name = format!("attention of {count} rows, with heads of {dim} ({variant:?})");
        let tolerance = if is(Variant::Int8Cache) { INTEGER_TOLERANCE } else { TOLERANCE };
        probe.note(&name, tolerance, &attended)?;
        probe.note(&format!("product after {name}"), tolerance, &out)?;
    }
    Ok(())
}
