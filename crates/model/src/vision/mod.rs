//! A vision tower. Its blocks run in the one runner, one at a time, with a tile's patches as a sequence.

mod patches;
mod projector;

use tailrace_arch::{ModelSpec, Vision};
use tailrace_backend::{
    AdapterWeights, BLOCK_TOKENS, Backend, Batch, Device, Encoding, Epilogue, Error, GateFunction, Gating,
    ImageEncoder, Tile, Want,
};

use self::patches::Grid;
use crate::hardware::Load;
use crate::linear::{Adapter, Linears};
use crate::load::capacity::one_sequence;
use crate::rank::Rank;
use crate::runner::Runner;
use crate::shard::{self, Shard};
use crate::weights::ShardWeights;

/// The activations for up to this many patches are kept for the next tile.
const KEPT_PATCHES: usize = 4096;

pub(crate) struct Tower<D: Load> {
    vision: Vision,
    weights: ShardWeights<D::Matrix, D::Vector>,
    /// It loaded the weights. Each `Work` has a sibling of it.
    device: D,
    /// It is sized for the latest tile.
    work: Option<Work<D>>,
}

struct Work<D: Load> {
    runner: Runner<D>,
    batch: Batch,
    num_blocks_run: usize,
    /// Each projector's result as `[token, hidden_size]`, once its block has been run.
    planes: Vec<Vec<f32>>,
}

impl<D: Load> Tower<D> {
    pub fn new(vision: Vision, weights: ShardWeights<D::Matrix, D::Vector>, device: D) -> Self {
        Self { vision, weights, device, work: None }
    }

    fn new_work(&self, num_patches: usize) -> Result<Work<D>, Error> {
        let tower = &self.vision.tower;
        let needed = working_bytes::<D>(tower, num_patches);
        if self.device.free_bytes().is_some_and(|free| free < needed) {
            return Err(Error(format!(
                "encoding it needs {} MiB of free memory; send a smaller one, or lower --kv-cache",
                needed >> 20
            )));
        }
        let capacity = one_sequence(tower, num_patches, 1);
        let batch = Batch::new(&capacity);
        let runner = Runner::on(vec![self.device.sibling()], tower, vec![self.weights.clone()], capacity)?;
        Ok(Work { runner, batch, num_blocks_run: 0, planes: Vec::new() })
    }
}

/// What encoding a tile takes: its activations, and about as much again for the projectors and the products' own copies.
/// A GPU holds the products' sums too.
fn working_bytes<D: Device>(tower: &ModelSpec, num_patches: usize) -> usize {
    (2 + usize::from(D::IS_GPU)) * num_patches * shard::values_per_row(tower, Rank::ALONE) * size_of::<f32>()
}

/// What a tower sets aside between pictures. A CPU keeps only the activations, and finds the rest in what its caches leave.
pub(crate) fn kept_bytes<D: Device>(tower: &ModelSpec) -> usize {
    let bytes = working_bytes::<D>(tower, KEPT_PATCHES);
    if D::IS_GPU { bytes } else { bytes / 2 }
}

impl<D: Load> ImageEncoder for Tower<D> {
    fn begin(&mut self, tile: &Tile, adapter: Option<&AdapterWeights>) -> Result<(), Error> {
        let grid = Grid::new(self.vision.patches, tile);
        let large_enough = self.work.take().filter(|work| work.runner.capacity().step_tokens >= grid.len());
        let mut work = large_enough.map_or_else(|| self.new_work(grid.len()), Ok)?;
        work.num_blocks_run = 0;
        work.planes = vec![Vec::new(); self.vision.projectors.len()];

        let blocks = Vec::from_iter(0..grid.len().div_ceil(BLOCK_TOKENS) as u32);
        work.batch.clear();
        work.batch.push_with_blocks(0, &blocks, std::iter::repeat_n((0, Want::Nothing), grid.len()));
        work.batch.set_coordinates(|patch| {
            let [row, column] = grid.place(patch);
            [0, row as u32, column as u32]
        });
        work.batch.set_adapter(adapter.and_then(|it| it.downcast_ref::<Adapter<D::LowRank>>()?.tower.as_ref()));
        work.embed(&self.vision, tile, grid)?;
        self.work = Some(work);
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Encoding>, Error> {
        let Self { vision, work, device, .. } = self;
        let Some(Work { runner, batch, num_blocks_run, planes }) = work else {
            return Err(Error("no tile has been begun".to_owned()));
        };
        let _step = device.begin_step();
        runner.first_shard().begin_attention(batch);
        runner.advance(*num_blocks_run, batch)?;
        *num_blocks_run += 1;

        let shard = runner.first_shard();
        let kept_rows = &vec![0; batch.tokens().len()];
        let linears = Linears { weights: &shard.weights, batch, shard: shard.adapted_index(), kept_rows };
        for ((after_blocks, stages), plane) in vision.projectors.iter().zip(&mut *planes) {
            if after_blocks == num_blocks_run {
                *plane = projector::project(vision, stages, &mut shard.device, &linears, &shard.residual)?;
            }
        }
        shard.device.finish()?;
        if *num_blocks_run < vision.tower.blocks.len() {
            return Ok(None);
        }
        let encoding = interleave(&std::mem::take(planes), batch.tokens().len() / vision.patches.merge.pow(2));
        // The batch holds on to the adapter.
        batch.clear();
        work.take_if(|work| work.runner.capacity().step_tokens > KEPT_PATCHES);
        Ok(Some(encoding))
    }
}

impl<D: Load> Work<D> {
    /// `x = patch_proj(patch) + position`.
    fn embed(&mut self, vision: &Vision, tile: &Tile, grid: Grid) -> Result<(), Error> {
        let input = &vision.tower.input;
        self.runner.begin_empty_step(&self.batch);
        let adapted_index = self.runner.first_shard().adapted_index();
        let Shard { device, weights, residual, result, .. } = self.runner.first_shard();
        let mut values = vec![0.0; vision.patches.num_values()];
        let mut patches = device.new_rows(grid.len(), values.len(), true)?;
        let mut factors = device.new_rows(grid.len(), 1, false)?;

        device.clear(&mut patches, grid.len());
        for patch in 0..grid.len() {
            grid.read(tile, patch, &mut values);
            device.write(&values, &mut patches, patch, 0);
        }
        let linears = Linears { weights, batch: &self.batch, shard: adapted_index, kept_rows: &[] };
        linears.project(device, &patches, input.embedding, Epilogue::Add, residual);

        let table = weights.matrix(input.positions.expect("every tower has a table of positions"));
        let positions = Vec::from_iter((0..grid.len()).map(|patch| grid.position(patch)));
        device.clear(&mut factors, grid.len());
        for term in (0..4).filter(|&term| positions.iter().any(|position| position[term].1 != 0.0)) {
            for (patch, position) in positions.iter().enumerate() {
                device.write(&[position[term].1], &mut factors, patch, 0);
            }
            device.embed(table, &Vec::from_iter(positions.iter().map(|position| position[term].0 as u32)), result);
            device.gate(result, &factors, Gating::groups(GateFunction::Identity, vision.tower.hidden_size));
            device.add(result, 1.0, residual);
        }
        // The rows above must outlive their use.
        device.finish()
    }
}

/// Lays planes out as `[token, plane, hidden_size]`.
fn interleave(planes: &[Vec<f32>], num_tokens: usize) -> Encoding {
    let hidden_size = planes[0].len() / num_tokens;
    let of_token = |token: usize| planes.iter().flat_map(move |plane| &plane[token * hidden_size..][..hidden_size]);
    (0..num_tokens).flat_map(of_token).copied().collect()
}
