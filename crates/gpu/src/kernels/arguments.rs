//! The kernels' arguments, and the records that they read. A pointer that a kernel can do without may be null.

use super::layout::{Field, Kernel, declare, rust_type};

declare! {
    /// The forms in which a kernel is to write its rows. It must be the first of that kernel's arguments.
    struct Outputs {
        values: Out<f32>,
        /// The rows as a product reads them, and what each was divided by for that.
        halves: Out<u32>,
        scales: Out<f32>,
        /// The halves are for `int8` or `int4` weights: multiplied by these smoothing factors, and then rotated.
        factors: In<f32>,
        width: i32,
    }

    /// A matrix, or a run of its columns that has one coding. See `weights.cu`.
    struct Weights {
        codes: In<u32>,
        scales: In<f16>,
        offsets: In<f16>,
        column_scales: In<f32>,
        bias: In<f32>,
        factors: In<f32>,
        /// The input feature at each depth.
        order: In<i32>,
        /// For each of the 16 nibbles, a byte that is 128 more than its level.
        low_levels: u64,
        high_levels: u64,
        groups: i32,
        /// `16 << scale_shift` depths share a scale.
        scale_shift: i32,
        first_column: i32,
        columns: i32,
    }

    struct Epilogue {
        activation: i32,
        is_gated: flag,
        cap: f32,
        alpha: f32,
    }

    /// What cuBLAS has left of a product, as `[row, columns]` in f32 or in f16, and what it still lacks.
    struct Sums {
        wide: In<f32>,
        narrow: In<f16>,
        row_scales: In<f32>,
        column_scales: In<f32>,
        bias: In<f32>,
        updates: In<f32>,
        columns: i32,
    }

    /// The group and the token of each row: listed for experts' picks, or else in groups of `rows_each`.
    struct RowGroups {
        experts: In<i32>,
        tokens: In<i32>,
        rows_each: i32,
    }

    struct CopyRows for copy_rows {
        out: Outputs,
        x: In<f32>,
        /// The row of `x` that each row is a copy of.
        from: In<i32>,
        order: In<i32>,
        /// Each group's matrix, whose factors and order then count.
        table: In<Weights>,
        row_groups: RowGroups,
    }

    struct FinishProduct for finish_product {
        out: Outputs,
        sums: Sums,
        epilogue: Epilogue,
    }

    struct AddAndNorm for add_and_norm {
        out: Outputs,
        x: Out<f32>,
        /// `factor` times one of these is added.
        addend: In<f32>,
        sums: Sums,
        factor: f32,
        epsilon: f32,
        weight: In<f32>,
        bias: In<f32>,
    }

    struct NormGroups for norm_groups {
        x: Out<f32>,
        weight: In<f32>,
        weight_len: i32,
        stride: i32,
        size: i32,
        scale: f32,
        epsilon: f32,
    }

    struct SumGroups for sum_groups {
        x: In<f32>,
        out: Out<f32>,
        stride: i32,
        out_stride: i32,
        size: i32,
        factor: f32,
    }

    struct Gate for gate {
        x: Out<f32>,
        gates: In<f32>,
        width: i32,
        gates_stride: i32,
        group: i32,
        function: i32,
    }

    struct MapValues for map_values {
        x: Out<f32>,
        bias: In<f32>,
        scale: In<f32>,
        low: In<f32>,
        high: In<f32>,
        scale_len: i32,
        width: i32,
    }

    /// A step is the distance from one repeat to the next, in values.
    struct AddAreas for add_areas {
        x: In<f32>,
        out: Out<f32>,
        rows: i32,
        x_columns: i32,
        x_stride: i32,
        x_step: i32,
        out_columns: i32,
        out_stride: i32,
        out_step: i32,
        factor: f32,
    }

    struct Pool for pool {
        x: In<f32>,
        ranges: In<i32>,
        out: Out<f32>,
        width: i32,
        is_mean: flag,
    }

    struct Piece {
        from: In<u32>,
        to: Out<u32>,
        words: i32,
    }

    struct CopyPieces for copy_pieces {
        pieces: In<Piece>,
    }

    /// Some rows of one group.
    struct Tile {
        group: i32,
        first_row: i32,
        end_row: i32,
    }

    struct Product for
        multiply_f16, multiply_bytes, multiply_e4m3, multiply_nibbles,
        low_groups_f16, low_groups_bytes, low_groups_e4m3, low_groups_nibbles,
        tall_groups_f16, tall_groups_bytes, tall_groups_e4m3, tall_groups_nibbles
    {
        /// A plain product has `weights` and `rows`, and one of groups has `table` and `tiles`.
        weights: Weights,
        table: In<Weights>,
        tiles: In<Tile>,
        x: In<Octet>,
        row_scales: In<f32>,
        /// What adapters add, as `[row, columns]`.
        updates: In<f32>,
        out: Out<f32>,
        rows: i32,
        columns: i32,
        /// A row of `out` has this many values.
        width: i32,
        adds: flag,
        epilogue: Epilogue,
    }

    struct Expand for expand_bytes, expand_e4m3, expand_nibbles {
        weights: Weights,
        out: Out<Octet>,
        first_column: i32,
    }

    struct Embed for embed_f16, embed_bytes, embed_e4m3, embed_nibbles {
        weights: Weights,
        ids: In<i32>,
        out: Out<f32>,
        width: i32,
    }

    struct Outlier {
        depth: i32,
        weight: f32,
    }

    /// Some panels of a matrix as the CPU packs it, and the `weights` that they become from `first_column` on.
    struct Unpack for unpack_floats, unpack_bytes, unpack_e4m3, unpack_nibbles {
        weights: Weights,
        planes: In<u8>,
        scales: In<u8>,
        high_bytes: In<u8>,
        /// The outliers are sorted by column. The list of where each column's end starts with a zero.
        outliers: In<Outlier>,
        outlier_ends: In<i32>,
        column_factors: In<f32>,
        first_column: i32,
        plane_bytes: i32,
        /// One slab has so many bytes in each plane, and so many of scales.
        piece_bytes: i32,
        scales_bytes: i32,
        format: i32,
        code_bits: i32,
        scale_type: i32,
        offsets: i32,
        /// The integer code whose level here is zero.
        middle_code: i32,
        /// A checkpoint's level is so many times the one here.
        level_unit: f32,
    }

    struct Pick {
        expert: i32,
        /// Its index among all picks, once they are sorted by expert.
        place: i32,
        weight: f32,
    }

    struct Route for route {
        logits: In<f32>,
        choice_bias: In<f32>,
        expert_scales: In<f32>,
        /// `[row, active]`.
        picks: Out<Pick>,
        experts: i32,
        active: i32,
        groups: i32,
        active_groups: i32,
        is_sigmoid: flag,
        renormalises: flag,
        epsilon: f32,
        scale: f32,
    }

    struct SortPicks for sort_picks {
        picks: Out<Pick>,
        /// The token and the expert at each place.
        tokens: Out<i32>,
        experts: Out<i32>,
        tiles: Out<Tile>,
        num_picks: i32,
        num_experts: i32,
        num_tiles: i32,
        tile_rows: i32,
        active: i32,
    }

    struct Scatter for scatter {
        picks: In<Pick>,
        results: In<f32>,
        out: Out<f32>,
        active: i32,
        width: i32,
    }

    struct HalfPanel {
        first_rank: i32,
        end_rank: i32,
        first_line: i32,
    }

    /// An adapter's update of one matrix. It has no ranks if there is none.
    struct LowRank {
        down: In<Octet>,
        scales: In<f32>,
        up: In<Octet>,
        halves: In<HalfPanel>,
        ranks: i32,
    }

    struct Adapt for shrink_rows, expand_rows {
        /// `[slot, group]`, where each token has the slot of its adapter.
        table: In<LowRank>,
        slots: In<i32>,
        row_groups: RowGroups,
        x: In<f32>,
        shrunk: Out<f32>,
        out: Out<f32>,
        num_groups: i32,
        width: i32,
        most_ranks: i32,
        columns: i32,
    }

    /// One row of a batch.
    struct Token {
        /// Its sequence's block table.
        table: In<i32>,
        position: i32,
        /// The token attends to the positions `first_seen..end_seen`.
        first_seen: i32,
        end_seen: i32,
        /// Each of the token's queries has a partial result for each span, unless there is only one.
        first_part: i32,
        spans: i32,
        /// Its place on RoPE's axes.
        time: i32,
        height: i32,
        width: i32,
        query_factor: f32,
    }

    /// One warp's work, for each KV head. Queries are counted by row, and then within the KV head's group.
    struct WarpTask {
        table: In<i32>,
        first_query: i32,
        end_query: i32,
        first_block: i32,
        end_block: i32,
        span: i32,
    }

    struct ComputeAngles for compute_angles {
        tokens: In<Token>,
        frequencies: In<f32>,
        axes: In<i32>,
        angles: Out<f32>,
        pairs: i32,
        /// Unless this is zero, the angles are those at the start of the token's group of so many positions.
        group: i32,
        scale: f32,
    }

    struct Rotate for rotate_heads {
        /// With no rows, it reads the sums.
        qkv: In<f32>,
        sums: Sums,
        tokens: In<Token>,
        angles: In<f32>,
        query_norm: In<f32>,
        key_norm: In<f32>,
        queries: Out<f16>,
        cache: Out<f16>,
        qkv_stride: i32,
        query_heads: i32,
        /// The KV heads, or none in a layer that reuses those of another.
        stored_heads: i32,
        head_dim: i32,
        dim: i32,
        rope_pairs: i32,
        is_int8: flag,
        epsilon: f32,
    }

    struct Attend for
        attend_32, attend_64, attend_96, attend_128, attend_256, attend_any, attend_128_int8, attend_any_int8, merge_parts
    {
        out: Outputs,
        tokens: In<Token>,
        tasks: In<WarpTask>,
        queries: In<Octet>,
        cache: In<f16>,
        parts: Out<Pair>,
        sinks: In<f32>,
        position_bias: In<f32>,
        /// `[row, block]`: a bit for each position that an indexer has selected.
        selected: In<u16>,
        selected_stride: i32,
        kv_heads: i32,
        group: i32,
        head_dim: i32,
        dim: i32,
        score_scale: f32,
        /// The soft cap on scores, or zero if there is none.
        score_cap: f32,
    }

    struct Index for index_tokens, index_groups, score_groups, select_groups {
        tokens: In<Token>,
        qk: In<f32>,
        key_norm: In<f32>,
        angles: In<f32>,
        group_angles: In<f32>,
        keys: Out<f32>,
        queries: Out<f32>,
        scores: Out<u32>,
        selected: Out<u16>,
        selected_stride: i32,
        /// The last two kernels take some rows at a time, from this one on.
        first_row: i32,
        heads: i32,
        dim: i32,
        group: i32,
        budget: i32,
        rope_pairs: i32,
        epsilon: f32,
    }

    struct Save {
        num_rows: i32,
        slot: i32,
    }

    /// A segment of a recurrent layer, or its tokens from `first_token` on.
    struct StateTask {
        /// They are in the order of their rows.
        saves: In<Save>,
        num_saves: i32,
        first_row: i32,
        num_rows: i32,
        first_token: i32,
        has_source: flag,
        source: i32,
    }

    struct Convolve for convolve {
        tasks: In<StateTask>,
        x: In<f32>,
        kernel: In<f32>,
        bias: In<f32>,
        states: Out<f32>,
        out: Out<f32>,
        x_stride: i32,
        channels: i32,
        kernel_size: i32,
        dilation: i32,
        is_gated: flag,
    }

    struct Scan for scan_128, scan_512 {
        tasks: In<StateTask>,
        qkv: In<f32>,
        gates: In<f32>,
        a_log: In<f32>,
        dt_bias: In<f32>,
        /// Mamba-2 has this, and the delta rule has not.
        skip: In<f32>,
        states: Out<f32>,
        out: Out<f32>,
        qkv_stride: i32,
        gates_stride: i32,
        first_query: i32,
        first_key: i32,
        first_value: i32,
        first_dt: i32,
        key_heads: i32,
        key_dim: i32,
        value_heads: i32,
        value_dim: i32,
        least_dt: f32,
        most_dt: f32,
    }

    struct Adjustment {
        token: i32,
        bias: f32,
        repetition: f32,
        penalty: f32,
        /// The kernel keeps the token's logit here.
        original: f32,
    }

    /// See [`tailrace_backend::Draw`]. A filter that is off keeps every token.
    struct Draw {
        adjustments: Out<Adjustment>,
        allowed: In<u8>,
        uniform: f64,
        num_adjustments: i32,
        is_flat: flag,
        is_random: flag,
        scale: f32,
        top_k: i32,
        top_p: f32,
        min_p: f32,
        typical_p: f32,
        is_given: flag,
        given: i32,
        num_top: i32,
        first_result: i32,
    }

    struct Sample for sample {
        draws: In<Draw>,
        logits: Out<f32>,
        results: Out<u32>,
        width: i32,
    }
}
