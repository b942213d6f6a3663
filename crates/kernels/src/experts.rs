//! Sends each row to its experts, in a mixture of them.

use std::ops::Range;

use tailrace_backend::{ExpertScoring, Mixture, RouterLayer};

use crate::Cpu;
use crate::pool::Disjoint;
use crate::rows::{Rows, WIDTH, by_outer};
use crate::simd::dispatch;

/// Scoring and ranking one expert for one row costs as much as a pass over this many values.
const RANKING_COST: usize = 64;

/// One row's choice of one expert.
#[derive(Clone, Copy, Debug, Default)]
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
    /// Where each expert's picks end.
    ends: Vec<usize>,
    /// The same picks as `[row, rank]`.
    by_row: Vec<Pick>,
    /// Each thread has its own router.
    routers: Vec<Router>,
}

/// Picks one row's experts at a time.
struct Router {
    mixture: Mixture,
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
        Self::for_threads(1, max_rows, mixture)
    }

    /// Makes room for [`Cpu::route`] on so many threads.
    pub fn for_threads(threads: usize, max_rows: usize, mixture: Mixture) -> Self {
        assert!((1..=mixture.experts).contains(&mixture.active));
        let ranking = || Vec::with_capacity(mixture.experts);
        let router = |_| Router { mixture, scores: vec![0.0; mixture.experts], experts: ranking(), groups: ranking() };
        Self {
            mixture,
            picks: Vec::with_capacity(max_rows * mixture.active),
            ends: vec![0; mixture.experts],
            by_row: Vec::with_capacity(max_rows * mixture.active),
            routers: (0..threads).map(router).collect(),
        }
    }

    /// Picks each row's experts, on the calling thread. `logits` is `[row, expert]`.
    pub fn route(&mut self, layer: RouterLayer<'_, Rows>, logits: &Rows) {
        self.by_row.resize(logits.count() * self.mixture.active, Pick::default());
        self.routers[0].pick(layer, logits, 0, &mut self.by_row);
        self.sort();
    }

    /// Sorts by counting, which keeps each expert's rows in order.
    fn sort(&mut self) {
        let Self { picks, ends, by_row, .. } = self;
        ends.fill(0);
        by_row.iter().for_each(|pick| ends[pick.expert] += 1);
        // Each count becomes its expert's start, which then moves to its end as the picks are placed.
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        picks.resize(by_row.len(), Pick::default());
        for pick in by_row {
            picks[ends[pick.expert]] = *pick;
            ends[pick.expert] += 1;
        }
    }

    pub fn mixture(&self) -> Mixture {
        self.mixture
    }

    /// Returns every pick, sorted by expert and then by row.
    pub fn picks(&self) -> &[Pick] {
        &self.picks
    }

    /// Returns the range of [`Routing::picks`] that belongs to one expert.
    pub fn picks_of(&self, expert: usize) -> Range<usize> {
        self.ends[..expert].last().copied().unwrap_or(0)..self.ends[expert]
    }
}

impl Router {
    /// Fills `picks`, which are `[row, rank]` from `first_row` on.
    fn pick(&mut self, layer: RouterLayer<'_, Rows>, logits: &Rows, first_row: usize, picks: &mut [Pick]) {
        for (row, picks) in (first_row..).zip(picks.chunks_mut(self.mixture.active)) {
            logits.read(row, 0, &mut self.scores);
            let total = match self.mixture.scoring {
                ExpertScoring::Softmax => self.choose_by_softmax(),
                ExpertScoring::Sigmoid { groups, active_groups, epsilon } => {
                    self.choose_by_sigmoid(layer.choice_bias, groups, active_groups, epsilon)
                }
            };
            for (pick, &(_, expert)) in picks.iter_mut().zip(&self.experts) {
                let scale = self.mixture.scale * layer.expert_scales.map_or(1.0, |scales| scales.value(0, expert));
                *pick = Pick { expert, row, weight: self.scores[expert] / total * scale };
            }
        }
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

    /// See [`Router::choose_by_softmax`]. A group is as good as its two best experts.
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
}

impl Cpu {
    /// Does what [`Routing::route`] does, on all threads.
    pub fn route(&mut self, routing: &mut Routing, layer: RouterLayer<'_, Rows>, logits: &Rows) {
        let Mixture { experts, active, .. } = routing.mixture;
        routing.by_row.resize(logits.count() * active, Pick::default());
        let by_row = Disjoint::new(&mut routing.by_row);
        self.pool.run_ranges_with(&mut routing.routers, logits.count(), experts * RANKING_COST, |router, rows| {
            // SAFETY: each task has its own rows.
            router.pick(layer, logits, rows.start, unsafe { by_row.slice(rows.start * active..rows.end * active) });
        });
        routing.sort();
    }

    /// Gives each pick a copy of its row.
    pub fn gather(&mut self, routing: &Routing, x: &Rows, out: &mut Rows) {
        assert!(x.width() == out.width());
        let picks = routing.picks();
        out.reset(picks.len());
        let out = Disjoint::new(out.lines_mut());
        self.pool.run_ranges(x.strips() * picks.len(), WIDTH, |lines| {
            for (strip, own) in by_outer(lines, picks.len()) {
                // SAFETY: each task has its own lines.
                let out = unsafe { out.slice(strip * picks.len() + own.start..strip * picks.len() + own.end) };
                out.iter_mut().zip(&picks[own]).for_each(|(out, pick)| *out = x.strip(strip)[pick.row]);
            }
        });
    }

    /// Adds each pick's result, weighted, to its row. A row gets them in the order of their experts.
    pub fn scatter(&mut self, routing: &Routing, results: &Rows, out: &mut Rows) {
        assert!(results.width() == out.width() && results.count() == routing.picks.len());
        let (isa, rows) = (self.isa, out.count());
        let out = Disjoint::new(out.lines_mut());
        self.pool.run_ranges(results.strips() * rows, routing.mixture.active * WIDTH, |lines| {
            dispatch!(isa, |s| for (strip, own) in by_outer(lines, rows) {
                // SAFETY: each task has its own lines.
                let out = unsafe { out.slice(strip * rows + own.start..strip * rows + own.end) };
                for (pick, result) in routing.picks.iter().zip(results.strip(strip)) {
                    if own.contains(&pick.row) {
                        let out = &mut out[pick.row - own.start];
                        *out = out.plus(s, &result.scaled(s, pick.weight));
                    }
                }
            })
        });
    }
}
