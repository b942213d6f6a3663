//! Routes rows to experts on the GPU. The host never learns the picks, so a mixture's steps are all the same launches.

use tailrace_backend::{ExpertScoring, Grouping, Mixture, RouterLayer};
use tailrace_model::Error;

use crate::command_buffer::{CommandBuffer, GpuRows, Maker};
use crate::driver::{Address, GpuBuffer};
use crate::kernels::{
    self, CopyRows, Field, LOW_TILE, MOST_EXPERTS, Pick, Route, RowGroups, Scatter, SortPicks, TALL_TILE, Tile,
    block_threads, by_column, by_row,
};
use crate::matrix::GpuVector;

pub struct GpuRouting {
    mixture: Mixture,
    /// The rows that were last routed.
    num_rows: usize,
    picks: GpuBuffer,
    /// The token and the expert of each pick, once they are sorted by expert.
    tokens: GpuBuffer,
    experts: GpuBuffer,
    tiles: GpuBuffer,
}

/// The rows of a product, in their groups.
#[derive(Clone, Copy)]
pub(crate) struct Groups<'a> {
    pub grouping: Grouping<'a, GpuRouting>,
    pub num_rows: usize,
}

/// The most tiles that so many picks can take: each expert's last may be partly empty.
fn most_tiles(picks: usize, experts: usize, tile_rows: usize) -> usize {
    picks / tile_rows + experts.min(picks)
}

impl GpuRouting {
    pub(crate) fn new(max_rows: usize, mixture: Mixture, commands: &CommandBuffer) -> Result<Self, Error> {
        assert!(mixture.experts <= MOST_EXPERTS);
        let context = &commands.stream.context;
        let picks = max_rows * mixture.active;
        Ok(Self {
            mixture,
            num_rows: 0,
            picks: context.allocate::<u8>(picks * Pick::SIZE)?,
            tokens: context.allocate::<u32>(picks)?,
            experts: context.allocate::<u32>(picks)?,
            tiles: context.allocate::<u8>(most_tiles(picks, mixture.experts, LOW_TILE) * Tile::SIZE)?,
        })
    }

    fn groups(&self) -> Groups<'_> {
        Groups { grouping: Grouping::Experts(self), num_rows: self.num_rows * self.mixture.active }
    }

    pub(crate) fn route(&mut self, layer: RouterLayer<'_, GpuVector>, logits: &GpuRows, commands: &mut CommandBuffer) {
        self.num_rows = logits.count();
        let Mixture { experts, active, scoring, renormalises, scale } = self.mixture;
        let (groups, active_groups, epsilon) = match scoring {
            ExpertScoring::Softmax => (1, 1, 0.0),
            ExpertScoring::Sigmoid { groups, active_groups, epsilon } => (groups, active_groups, epsilon),
        };
        let route = Route {
            logits: commands.values(logits),
            choice_bias: GpuVector::address_of(layer.choice_bias),
            expert_scales: GpuVector::address_of(layer.expert_scales),
            picks: self.picks.address,
            experts,
            active,
            groups,
            active_groups,
            is_sigmoid: scoring != ExpertScoring::Softmax,
            renormalises,
            epsilon,
            scale,
        };
        commands.launch(kernels::route, ([self.num_rows, 1, 1], 32), route);

        let picks = self.groups();
        let sort = SortPicks {
            picks: self.picks.address,
            tokens: self.tokens.address,
            experts: self.experts.address,
            tiles: self.tiles.address,
            num_picks: picks.num_rows,
            num_experts: experts,
            num_tiles: picks.tiles(commands).1,
            tile_rows: picks.tile_rows(),
            active,
        };
        commands.launch(kernels::sort_picks, ([1, 1, 1], block_threads(picks.num_rows.max(experts), 1, 1024)), sort);
    }

    pub(crate) fn gather(&self, x: &GpuRows, out: &mut GpuRows, commands: &mut CommandBuffer) {
        let count = self.groups().num_rows;
        let copy = CopyRows { x: commands.values(x), from: self.tokens.address, ..CopyRows::default() };
        commands.produce((out, count), Maker::WholeRows, kernels::copy_rows, by_row(count, x.width()), copy);
    }

    pub(crate) fn scatter(&self, results: &GpuRows, out: &mut GpuRows, commands: &mut CommandBuffer) {
        let scatter = Scatter {
            picks: self.picks.address,
            results: commands.values(results),
            out: commands.values_mut(out),
            active: self.mixture.active,
            width: out.width(),
        };
        commands.launch(kernels::scatter, by_column(self.num_rows, out.width().div_ceil(8), 256), scatter);
    }
}

impl Groups<'_> {
    pub fn count(self) -> usize {
        match self.grouping {
            Grouping::Even(count) => count,
            Grouping::Experts(routing) => routing.mixture.experts,
        }
    }

    pub fn num_tokens(self) -> usize {
        match self.grouping {
            Grouping::Even(count) => self.num_rows / count,
            Grouping::Experts(routing) => routing.num_rows,
        }
    }

    pub fn rows(self) -> RowGroups {
        match self.grouping {
            Grouping::Even(_) => RowGroups { rows_each: self.num_tokens(), ..RowGroups::default() },
            Grouping::Experts(it) => RowGroups { experts: it.experts.address, tokens: it.tokens.address, rows_each: 0 },
        }
    }

    /// Tiles are tall once most groups would take several low ones.
    pub fn tile_rows(self) -> usize {
        if self.num_rows > LOW_TILE * self.count() { TALL_TILE } else { LOW_TILE }
    }

    /// Returns the list of tiles, and its length.
    pub fn tiles(self, commands: &mut CommandBuffer) -> (Address, usize) {
        let tile_rows = self.tile_rows();
        if let Grouping::Experts(routing) = self.grouping {
            return (routing.tiles.address, most_tiles(self.num_rows, self.count(), tile_rows));
        }
        let rows_each = self.num_tokens();
        let tiles_each = rows_each.div_ceil(tile_rows);
        let tile = |index: usize| {
            let group = index / tiles_each;
            let first_row = group * rows_each + index % tiles_each * tile_rows;
            Tile { group, first_row, end_row: (first_row + tile_rows).min((group + 1) * rows_each) }
        };
        let num_tiles = self.count() * tiles_each;
        (commands.list((0..num_tiles).map(tile)), num_tiles)
    }
}
