//! Rotary position embedding (RoPE): dimension `i` of a head rotates together with `i + frequencies.len()`.

use tailrace_backend::{AttentionSpec, QueryScaling};

pub(super) struct Rope {
    frequencies: Box<[f32]>,
    scale: f32,
    query_scaling: Option<QueryScaling>,
    /// The batch's angles are held as `[row, cosines then sines]`.
    angles: Vec<f32>,
}

impl Rope {
    pub fn new(spec: &AttentionSpec<'_>, max_rows: usize) -> Self {
        Self {
            frequencies: spec.frequencies.into(),
            scale: spec.rotary_scale,
            query_scaling: spec.query_scaling,
            angles: Vec::with_capacity(max_rows * 2 * spec.frequencies.len()),
        }
    }

    /// Takes the position of each row of a batch.
    pub fn begin(&mut self, positions: impl Iterator<Item = usize>) {
        self.angles.clear();
        for position in positions {
            for function in [libm::cosf, libm::sinf] {
                let at_frequency = |frequency| self.scale * function(position as f32 * frequency);
                self.angles.extend(self.frequencies.iter().map(at_frequency));
            }
        }
    }

    #[inline(always)]
    pub fn rotate(&self, row: usize, head: &mut [f32]) {
        let half = self.frequencies.len();
        let (cosines, sines) = self.angles[row * 2 * half..][..2 * half].split_at(half);
        let (first, second) = head.split_at_mut(half);
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }

    /// What the query at `position` is multiplied by.
    #[inline(always)]
    pub fn query_factor(&self, position: usize) -> f32 {
        let factor = |QueryScaling { beta, length }| 1.0 + beta * libm::logf((1 + position / length) as f32);
        self.query_scaling.map_or(1.0, factor)
    }
}
