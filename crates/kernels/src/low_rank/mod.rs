//! LoRA (Hu et al., 2021): a product gains `scale * up (down x)`, where each row may have an update of its own.
//!
//! As in Punica (Chen et al., 2023), one job *shrinks* all rows to their updates' ranks. They are then *expanded* in the
//! product's own tasks, so an update comes before the activation and costs no pass over the output.

mod expand;
mod pack;
mod shrink;

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};

pub use pack::{LowRankPacker, LowRankTerm};

use crate::memory::Mapped;
use crate::pool::{Disjoint, Pool};
use crate::rows::{Rows, WIDTH};
use crate::simd::{Isa, dispatch};

/// `down` is cut into groups of this many ranks, the widest vector.
const GROUP: usize = 16;
/// `up` is cut into half panels, since a gated panel has a layer of its own in each half.
const HALF: usize = WIDTH / 2;
/// One task shrinks at most this many rows.
const TASK_ROWS: usize = 16;

/// The f16 weights of one input in a group, and those of one rank in a half panel.
type DownLine = [u8; 2 * GROUP];
type UpLine = [u8; 2 * HALF];

/// An adapter's update of one packed matrix. Clones share the weights.
///
/// The weights are f16, each layer's scaled to use that type's range. A step of many adapters is bound by reading them.
#[derive(Clone)]
pub struct LowRank(Arc<Factors>);

struct Factors {
    in_features: usize,
    /// `[rank / GROUP, input, rank % GROUP]`, with the inputs padded to whole strips.
    down: Mapped,
    /// What each shrunk value is multiplied by. Its length is the sum of the layers' ranks, in whole groups.
    scales: Box<[f32]>,
    /// `[half panel, rank, column]`, with only the ranks that each half panel has.
    up: Mapped,
    halves: Box<[HalfPanel]>,
}

struct HalfPanel {
    ranks: Range<usize>,
    first_line: usize,
}

/// An update as it lies in memory, for a device that multiplies it by itself. The fields of `Factors` say how.
pub struct LowRankParts<'a> {
    pub down: &'a [u8],
    pub scales: &'a [f32],
    pub up: &'a [u8],
    /// For each half panel: its ranks, and the index of its first line in `up`.
    pub halves: Vec<(Range<usize>, usize)>,
}

impl LowRank {
    pub fn parts(&self) -> LowRankParts<'_> {
        let Factors { down, scales, up, halves, .. } = &*self.0;
        LowRankParts { down, scales, up, halves: halves.iter().map(|it| (it.ranks.clone(), it.first_line)).collect() }
    }

    /// Tells the update apart from all others, and whether any clone of it is left, without keeping its weights.
    pub fn downgrade(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::<Factors>::downgrade(&self.0)
    }
}

/// The updates of the product that is under way.
#[derive(Default)]
pub(crate) struct Updates {
    /// Runs of rows that share an update, in order.
    runs: Vec<(Range<usize>, LowRank)>,
    /// `[row, stride]`.
    shrunk: Vec<f32>,
    stride: usize,
}

impl Updates {
    pub fn clear(&mut self) {
        self.runs.clear();
    }

    /// Takes each row's update, and shrinks the rows of `x` by them.
    pub fn shrink<'a>(
        &mut self,
        isa: Isa,
        pool: &mut Pool,
        x: &Rows,
        update_of: &dyn Fn(usize) -> Option<&'a LowRank>,
    ) {
        let Self { runs, shrunk, stride } = self;
        runs.clear();
        for (row, update) in (0..x.count()).filter_map(|row| Some((row, update_of(row)?))) {
            assert_eq!(update.0.in_features, x.width());
            match runs.last_mut() {
                Some((rows, last)) if rows.end == row && rows.len() < TASK_ROWS && Arc::ptr_eq(&last.0, &update.0) => {
                    rows.end += 1
                }
                _ => runs.push((row..row + 1, update.clone())),
            }
        }
        let Some(widest) = runs.iter().map(|(_, update)| update.0.scales.len()).max() else { return };
        *stride = widest;
        shrunk.resize(shrunk.len().max(x.count() * widest), 0.0);

        let (shrunk, groups) = (Disjoint::new(shrunk), widest / GROUP);
        pool.run(runs.len() * groups, |task| {
            let ((rows, update), group) = (&runs[task / groups], task % groups);
            let store = |row: usize, values: &[f32; GROUP]| {
                let start = row * widest + group * GROUP;
                // SAFETY: no other task has this group of this row.
                unsafe { shrunk.slice(start..start + GROUP) }.copy_from_slice(values);
            };
            if group * GROUP < update.0.scales.len() {
                dispatch!(isa, |s| shrink::shrink(s, &update.0, group, x, rows.clone(), store));
            }
        });
    }
}
