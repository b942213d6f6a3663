//! Sends each row to its experts, in a mixture of them.

use std::ops::Range;

use crate::Rows;

/// Which rows each expert has, and with what weight.
pub struct Routing {
    picks: Vec<(usize, usize, f32)>,
    scores: Vec<f32>,
    ranking: Vec<usize>,
    active: usize,
    renormalises: bool,
}

impl Routing {
    /// Each row takes its `active` likeliest experts. If it `renormalises`, their weights add up to 1.
    pub fn new(max_rows: usize, experts: usize, active: usize, renormalises: bool) -> Self {
        assert!((1..=experts).contains(&active));
        let picks = Vec::with_capacity(max_rows * active);
        Self { picks, scores: vec![0.0; experts], ranking: (0..experts).collect(), active, renormalises }
    }

    /// Picks each row's experts. `logits` is `[row, expert]`.
    pub fn route(&mut self, logits: &Rows) {
        let Self { picks, scores, ranking, .. } = self;
        picks.clear();
        for row in 0..logits.count() {
            logits.read(row, 0, scores);
            // The sign of a NaN depends on the processor. Positive, it ranks first and so fails the request.
            scores.iter_mut().filter(|score| score.is_nan()).for_each(|score| *score = f32::NAN);
            ranking.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let weight = |&expert: &usize| libm::expf(scores[expert] - scores[ranking[0]]);
            let chosen = &ranking[..self.active];
            let total: f32 = if self.renormalises { chosen } else { &ranking[..] }.iter().map(weight).sum();
            picks.extend(chosen.iter().map(|expert| (*expert, row, weight(expert) / total)));
        }
        picks.sort_unstable_by_key(|&(expert, row, _)| (expert, row));
    }

    /// Returns every pick as `(expert, row, weight)`, sorted by expert and then by row.
    pub fn picks(&self) -> &[(usize, usize, f32)] {
        &self.picks
    }

    /// Returns the range of [`Routing::picks`] that belongs to one expert.
    pub fn range_of(&self, expert: usize) -> Range<usize> {
        let first = |expert| self.picks.partition_point(|pick| pick.0 < expert);
        first(expert)..first(expert + 1)
    }

    /// Copies an expert's rows of `x` into `out`. Says whether it has any.
    pub fn gather(&self, expert: usize, x: &Rows, out: &mut Rows) -> bool {
        let picks = &self.picks[self.range_of(expert)];
        out.clear(picks.len());
        picks.iter().enumerate().for_each(|(index, &(_, row, _))| out.add(index, 1.0, x, row));
        !picks.is_empty()
    }

    /// Adds an expert's weighted results to the rows that they belong to.
    pub fn scatter(&self, expert: usize, results: &Rows, out: &mut Rows) {
        for (index, &(_, row, weight)) in self.picks[self.range_of(expert)].iter().enumerate() {
            out.add(row, weight, results, index);
        }
    }
}
