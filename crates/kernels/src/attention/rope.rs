//! Rotary position embedding (RoPE): dimension `i` of a head rotates together with `i + frequencies.len()`.

pub(super) struct Rope {
    frequencies: Box<[f32]>,
    scale: f32,
    /// The batch's angles are held as `[row, cosines then sines]`.
    angles: Vec<f32>,
}

impl Rope {
    pub fn new(frequencies: &[f32], scale: f32, max_rows: usize) -> Self {
        Self { frequencies: frequencies.into(), scale, angles: Vec::with_capacity(max_rows * 2 * frequencies.len()) }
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
}
