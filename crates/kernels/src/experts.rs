//! Sends each row to its experts, in a mixture of them.

use std::ops::Range;

use tailrace_backend::{ExpertScoring, Mixture, RouterLayer};

use crate::Cpu;
use crate::rows::{Rows, WIDTH};
use crate::simd::dispatch;

/// With fewer picks than this, moving their rows is not worth waking a thread.
const PARALLEL_PICKS: usize = 32;

/// One row's choice of one expert.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub expert: usize,
    pub row: usize,
    pub weight: f32,
}

/// Which rows each expert has, and with what weight.
pub struct Routing {
    mixture: Mixture,
    /// These are sorted by expert, and then by row.
    picks: Vec<Pick>,
    /// One row's logits or sigmoids, for each expert.
    scores: Vec<f32>,
    /// The experts or their groups, each with the value that it is ranked by.
    experts: Vec<(f32, usize)>,
    groups: Vec<(f32, usize)>,
}

/// Moves the `count` best to the front, in order. Of equal ones, the first wins.
fn rank(candidates: &mut [(f32, usize)], count: usize) {
    // The sign of a NaN depends on the processor. Positive, it ranks first and so fails the request.
    candidates.iter_mut().filter(|(value, _)| value.is_nan()).for_each(|(value, _)| *value = f32::NAN);
    let better = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    candidates.select_nth_unstable_by(count - 1, better);
    candidates[..count].sort_unstable_by(better);
}

impl Routing {
    pub fn new(max_rows: usize, mixture: Mixture) -> Self {
        assert!((1..=mixture.experts).contains(&mixture.active));
        Self {
            mixture,
            picks: Vec::with_capacity(max_rows * mixture.active),
            scores: vec![0.0; mixture.experts],
            experts: Vec::with_capacity(mixture.experts),
            groups: Vec::with_capacity(mixture.experts),
        }
    }

    /// Picks each row's experts. `logits` is `[row, expert]`.
    pub fn route(&mut self, layer: RouterLayer<'_, Rows>, logits: &Rows) {
        self.picks.clear();
        for row in 0..logits.count() {
            logits.read(row, 0, &mut self.scores);
            let total = match self.mixture.scoring {
                ExpertScoring::Softmax => self.choose_by_softmax(),
                ExpertScoring::Sigmoid { groups, active_groups, epsilon } => {
                    self.choose_by_sigmoid(layer.choice_bias, groups, active_groups, epsilon)
                }
            };
            for &(_, expert) in &self.experts[..self.mixture.active] {
                let scale = self.mixture.scale * layer.expert_scales.map_or(1.0, |scales| scales.value(0, expert));
                self.picks.push(Pick { expert, row, weight: self.scores[expert] / total * scale });
            }
        }
        self.picks.sort_unstable_by_key(|pick| (pick.expert, pick.row));
    }

    /// Leaves the chosen experts first in `experts`, and their weights in `scores`. Returns what those are divided by.
    fn choose_by_softmax(&mut self) -> f32 {
        let Self { mixture, scores, experts, .. } = self;
        let summed = if mixture.renormalises { mixture.active } else { mixture.experts };
        experts.clear();
        experts.extend(scores.iter().copied().zip(0..));
        rank(experts, summed);
        let mut total = 0.0;
        for &(logit, expert) in &experts[..summed] {
            scores[expert] = libm::expf(logit - experts[0].0);
            total += scores[expert];
        }
        total
    }

    /// See [`Routing::choose_by_softmax`]. A group is as good as its two best experts.
    fn choose_by_sigmoid(&mut self, bias: Option<&Rows>, num_groups: usize, active_groups: usize, epsilon: f32) -> f32 {
        let Self { mixture, scores, experts, groups, .. } = self;
        scores.iter_mut().for_each(|score| *score = 1.0 / (1.0 + libm::expf(-*score)));
        let biased = |expert: usize| (scores[expert] + bias.map_or(0.0, |bias| bias.value(0, expert)), expert);
        experts.clear();
        experts.extend((0..mixture.experts).map(biased));
        if active_groups < num_groups {
            let size = mixture.experts / num_groups;
            groups.clear();
            for (group, members) in experts.chunks_mut(size).enumerate() {
                rank(members, 2);
                groups.push((members[0].0 + members[1].0, group));
            }
            rank(groups, active_groups);
            for &(_, group) in &groups[active_groups..] {
                experts[group * size..][..size].iter_mut().for_each(|(value, _)| *value = f32::NEG_INFINITY);
            }
        }
        rank(experts, mixture.active);
        match mixture.renormalises {
            true => experts[..mixture.active].iter().map(|&(_, expert)| scores[expert]).sum::<f32>() + epsilon,
            false => 1.0,
        }
    }

    /// Returns every pick, sorted by expert and then by row.
    pub fn picks(&self) -> &[Pick] {
        &self.picks
    }

    /// Returns the range of [`Routing::picks`] that belongs to one expert.
    pub fn picks_of(&self, expert: usize) -> Range<usize> {
        let first = |expert| self.picks.partition_point(|pick| pick.expert < expert);
        first(expert)..first(expert + 1)
    }
}

impl Cpu {
    /// Gives each pick a copy of its row.
    pub fn gather(&mut self, routing: &Routing, x: &Rows, out: &mut Rows) {
        assert!(x.width() == out.width());
        out.reset(routing.picks.len());
        let out = out.share();
        self.each_strip(routing, x.strips(), |strip| {
            for (index, pick) in routing.picks.iter().enumerate() {
                // SAFETY: each task has its own strips.
                unsafe { out.piece(index, strip * WIDTH, WIDTH) }.copy_from_slice(&*x.strip(strip)[pick.row]);
            }
        });
    }

    /// Adds each pick's result, weighted, to its row. A row gets them in the order of their experts.
    pub fn scatter(&mut self, routing: &Routing, results: &Rows, out: &mut Rows) {
        assert!(results.width() == out.width() && results.count() == routing.picks.len());
        let isa = self.isa;
        let out = out.share();
        self.each_strip(routing, results.strips(), |strip| {
            dispatch!(isa, |s| for (pick, result) in routing.picks.iter().zip(results.strip(strip)) {
                // SAFETY: each task has its own strips.
                unsafe {
                    let sum = out.line(pick.row, strip * WIDTH, WIDTH).plus(s, &result.scaled(s, pick.weight));
                    out.write(pick.row, strip * WIDTH, &*sum);
                }
            })
        });
    }

    fn each_strip(&mut self, routing: &Routing, strips: usize, task: impl Fn(usize) + Sync) {
        match routing.picks.len() < PARALLEL_PICKS {
            true => (0..strips).for_each(task),
            false => self.pool.run(strips, task),
        }
    }
}
