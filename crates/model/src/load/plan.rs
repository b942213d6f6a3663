//! How many shards a model gets, and how many KV blocks fit beside them.

use tailrace_arch::{CacheSpec, MatrixSpec, ModelSpec, Role};
use tailrace_backend::{BLOCK_TOKENS, Device, DrafterKind, window_span};
use tailrace_checkpoint::Dtype;
use tailrace_kernels::{Shape, indexer_block_bytes, state_bytes};

use super::budget::Budget;
use super::capacity::{BlockCounts, StepLimits};
use crate::cpu::Processor;
use crate::hardware::{Hardware, Memory, StepSize};
use crate::rank::Rank;
use crate::weights::packed_shape;
use crate::{Error, Options, Precision, Shards, shard, vision};

/// Unless `--context` asks for more, a model is not split for the sake of a context longer than this.
const USEFUL_CONTEXT: usize = 8192;

pub(super) struct MemoryPlan {
    pub shards: usize,
    pub blocks: BlockCounts,
    pub memory: MemorySplit,
}

/// What a model takes, over all of its devices.
#[derive(Clone, Copy)]
pub struct MemorySplit {
    /// With the buffers of a step.
    pub model_bytes: usize,
    pub cache_bytes: usize,
}

impl MemoryPlan {
    fn new(shards: usize, blocks: BlockCounts, budgets: &[Budget]) -> Self {
        let caches = |Budget { block_bytes: [full, window], state_bytes, .. }: &Budget| {
            full * blocks.full + window * blocks.window + state_bytes * blocks.states
        };
        let memory = MemorySplit {
            model_bytes: budgets.iter().map(|budget| budget.weight_bytes + budget.working_bytes).sum(),
            cache_bytes: budgets.iter().map(caches).sum(),
        };
        Self { shards, blocks, memory }
    }
}

/// A model, as far as its size goes.
pub(super) struct Outline<'a> {
    pub spec: &'a ModelSpec,
    /// Each matrix of the spec has its shape here.
    pub shapes: Vec<Shape>,
}

/// What to do for smaller weights, and the model then, largest first.
pub(super) type Remedies<'a> = Vec<(String, Outline<'a>)>;

pub(super) struct Planner<'a> {
    pub model: Outline<'a>,
    /// The draft runs whole, on the first device.
    pub draft: Option<Outline<'a>>,
    /// The built-in drafter, less what it shares with the model.
    pub drafter: Option<(DrafterKind, &'a Outline<'a>)>,
    /// The vision tower runs whole, on the first device.
    pub tower: Option<Outline<'a>>,
    /// The smaller forms are asked for only if the model does not fit.
    pub smaller: &'a dyn Fn() -> Remedies<'a>,
    pub limits: StepLimits,
}

impl<'a> Outline<'a> {
    /// The outline without a look at the checkpoint, which is taken to be in bf16.
    pub fn assumed(spec: &'a ModelSpec, precision: Precision) -> Self {
        Self::of_dtype(spec, Dtype::Bf16, precision)
    }

    /// The outline of a checkpoint whose weights all have one type.
    pub fn of_dtype(spec: &'a ModelSpec, dtype: Dtype, precision: Precision) -> Self {
        let shape = |matrix| packed_shape(matrix, precision.format(dtype, matrix));
        Self { spec, shapes: spec.matrices().map(shape).collect() }
    }

    /// The same, but that the matrices with a row for each token are empty. A drafter uses those of its model.
    pub fn without_vocabularies(mut self) -> Self {
        let shapes = self.spec.matrices().zip(&mut self.shapes);
        shapes.filter(|(matrix, _)| matrix.role == Role::Vocabulary).for_each(|(_, shape)| shape.out_features = 0);
        self
    }

    /// The size on a CPU of all but an embedding that is only looked up.
    pub fn bytes_of_step(&self) -> usize {
        let output = self.spec.matrix(self.spec.lm_head());
        let is_read = |matrix: &MatrixSpec| matrix == output || !matches!(matrix.role, Role::Vocabulary | Role::Table);
        let read = self.spec.matrices().zip(&self.shapes).filter(|(matrix, _)| is_read(matrix));
        read.map(|(_, &shape)| Processor::matrix_bytes(shape)).sum()
    }

    /// The size of the weights in one device's memory, which leaves out the tables.
    pub fn bytes<H: Hardware>(&self) -> usize {
        let held = self.spec.matrices().zip(&self.shapes).filter(|(matrix, _)| matrix.role != Role::Table);
        held.map(|(_, &shape)| H::matrix_bytes(shape)).sum()
    }

    fn budget<H: Hardware>(&self, rank: Rank, limits: StepLimits) -> Result<Budget, Error> {
        let Self { spec, shapes } = self;
        let pieces = spec.matrices().zip(shapes).filter_map(|(matrix, &whole)| Some(rank.piece(matrix)?.shape(whole)));
        let matrices = Vec::from_iter(pieces);
        let logits = if rank.is_first() { H::Device::LOGIT_ROWS * spec.num_outputs() } else { 0 };
        let step = StepSize {
            tokens: limits.step_tokens,
            values: limits.step_tokens * shard::values_per_row(spec, rank) + logits,
            max_in_features: matrices.iter().map(|matrix| matrix.in_features).fold(spec.hidden_size, usize::max),
            max_product: logits.max(limits.step_tokens * shard::widest_product(spec, rank)),
            is_quantized: matrices.iter().any(|matrix| matrix.format.is_quantized()),
            caches: spec.paged_caches().map(|cache| (rank.heads(cache), cache.indexer)).collect(),
            context: limits.context,
        };
        let [mut full_bytes, mut window_bytes] = [0, 0];
        for cache in spec.paged_caches().filter(|cache| rank.heads(cache).kv > 0) {
            let total = if cache.mask.window().is_some() { &mut window_bytes } else { &mut full_bytes };
            *total += H::block_bytes(rank.heads(cache), cache.layers, limits.kv_type)?;
            *total += cache.indexer.map_or(0, |indexer| indexer_block_bytes(indexer, cache.layers));
        }
        let recurrent_caches = spec.caches.iter().filter_map(CacheSpec::as_recurrent).filter(|cache| rank.runs(cache));
        let widest_window = spec.paged_caches().filter_map(|cache| cache.mask.window()).max();
        Ok(Budget {
            available: None,
            is_dedicated: false,
            weight_bytes: matrices.into_iter().map(H::matrix_bytes).sum(),
            working_bytes: H::RESERVED_BYTES + H::step_bytes(&step),
            state_bytes: recurrent_caches.map(|cache| state_bytes(cache.spec)).sum(),
            block_bytes: [full_bytes, window_bytes],
            window_span: widest_window.map_or(0, |window| window_span(window, limits.step_tokens)),
        })
    }
}

impl Planner<'_> {
    pub fn plan<H: Hardware>(&self, hardware: &H, memory: &Memory, options: &Options) -> Result<MemoryPlan, Error> {
        let devices = match memory {
            Memory::Shared(_) => 1,
            Memory::Own(free) => free.len(),
        };
        let checked = |plan: MemoryPlan| match plan.shards {
            1 => Ok(plan),
            _ => hardware.check_splitting().map(|()| plan),
        };
        let with = |shards: usize| self.with::<H>(shards, memory, options).and_then(checked);
        match (options.shards, memory) {
            (Shards::Exactly(asked), Memory::Own(_)) if asked.get() > devices => Err(Error::UnfitDevice(format!(
                "--tensor-parallel {asked} needs as many GPUs, and there are {devices}"
            ))),
            (Shards::Exactly(asked), _) => with(asked.get()),
            (Shards::AtMost(asked), _) => with(asked.get().min(devices)),
            (Shards::AsNeeded, _) => {
                // Take the fewest shards with room for the wanted context, or else for as much of it as can be had.
                let is_sized = options.kv_cache_bytes.is_some() || self.model.spec.pooler().is_some();
                let wanted = options.context.unwrap_or(USEFUL_CONTEXT.min(self.limits.context));
                let wanted = if is_sized { 0 } else { wanted.div_ceil(BLOCK_TOKENS) };
                let plans = (1..=devices).filter_map(|shards| self.with::<H>(shards, memory, options).ok());
                match plans.min_by_key(|plan| wanted.saturating_sub(plan.blocks.full)) {
                    // A shorter context on one GPU serves better than the CPU.
                    Some(plan) => checked(plan).or_else(|cause| with(1).map_err(|_| cause)),
                    // Planning with all devices gives the error that says what is short.
                    None => with(devices),
                }
            }
        }
    }

    /// Sizes the caches anew, now that the weights have shown what they take of their devices' `memory`.
    pub fn after_loading<H: Hardware>(
        &self,
        plan: MemoryPlan,
        memory: &Memory,
        options: &Options,
    ) -> Result<MemoryPlan, Error> {
        // What a machine has free says little of weights that are mapped from files.
        let Memory::Own(free) = memory else { return Ok(plan) };
        let budgets = self.budgets::<H>(&self.model, plan.shards, memory)?;
        let with_weights = budgets.iter().zip(free).map(|(budget, free)| free + budget.weight_bytes + H::OPENING_BYTES);
        self.with::<H>(plan.shards, &Memory::Own(with_weights.collect()), options)
    }

    fn with<H: Hardware>(&self, shards: usize, memory: &Memory, options: &Options) -> Result<MemoryPlan, Error> {
        let budgets = self.budgets::<H>(&self.model, shards, memory)?;
        if let Some(short) = budgets.iter().find(|budget| !budget.fits()) {
            let smaller = (self.smaller)();
            let remedy = smaller.iter().find_map(|(remedy, model)| {
                let budgets = self.budgets::<H>(model, shards, memory).ok()?;
                let needed = budgets.iter().map(Budget::needed).max()?;
                budgets.iter().all(Budget::fits).then_some((remedy.as_str(), needed))
            });
            return Err(short.shortage(shards, remedy));
        }
        // A model that does not generate needs room only for one step, and for the text that is first in the next.
        let StepLimits { step_tokens, context, .. } = self.limits;
        let of_step = (step_tokens + context).div_ceil(BLOCK_TOKENS) + options.max_batch;
        if self.model.spec.runs_whole_texts() {
            let blocks = BlockCounts { full: of_step, window: of_step, states: options.max_batch };
            return Ok(MemoryPlan::new(shards, blocks, &budgets));
        }
        // A block has the same number on every device.
        let states = budgets.iter().map(|budget| budget.state_slots(options.max_batch)).min().unwrap_or(0);
        let most =
            if self.model.spec.pooler().is_some() && options.kv_cache_bytes.is_none() { of_step } else { usize::MAX };
        let mut blocks = BlockCounts { full: most, window: most, states };
        for budget in budgets.iter().filter(|budget| budget.block_bytes != [0; 2]) {
            let [full, window] = budget.with_states(states).kv_blocks(options.kv_cache_bytes, self.limits.context)?;
            blocks = BlockCounts { full: blocks.full.min(full), window: blocks.window.min(window), states };
        }
        Ok(MemoryPlan::new(shards, blocks, &budgets))
    }

    /// The model's budget on one device, however much memory that has.
    pub fn unsplit_budget<H: Hardware>(&self) -> Result<Budget, Error> {
        Ok(self.budgets::<H>(&self.model, 1, &Memory::Shared(None))?.remove(0))
    }

    /// Returns a budget for each memory that the model would be in.
    fn budgets<H: Hardware>(&self, model: &Outline<'_>, shards: usize, memory: &Memory) -> Result<Vec<Budget>, Error> {
        let budgets = Rank::all(shards).map(|rank| model.budget::<H>(rank, self.limits));
        let mut budgets = budgets.collect::<Result<Vec<_>, _>>()?;
        match self.drafter {
            None => {}
            // A copy is split as the model is, and has no caches of its own.
            Some((DrafterKind::Copy, copy)) => {
                for (budget, rank) in budgets.iter_mut().zip(Rank::all(shards)) {
                    budget.weight_bytes += copy.budget::<H>(rank, self.limits)?.weight_bytes;
                }
            }
            Some((DrafterKind::Mtp, head)) => {
                let state_bytes = head.spec.hidden_size * size_of::<f32>();
                take_in_model::<H>(
                    &mut budgets[0],
                    Budget { state_bytes, ..head.budget::<H>(Rank::ALONE, self.limits)? },
                );
            }
        }
        if let Some(draft) = &self.draft {
            take_in_model::<H>(&mut budgets[0], draft.budget::<H>(Rank::ALONE, self.limits)?);
        }
        if let Some(tower) = &self.tower {
            budgets[0].weight_bytes += tower.bytes::<H>();
            budgets[0].working_bytes += vision::kept_bytes::<H::Device>(tower.spec);
        }
        match memory {
            Memory::Shared(available) => {
                let mut all = Budget { available: *available, ..budgets.remove(0) };
                budgets.iter().for_each(|budget| all.take_in(budget));
                Ok(vec![all])
            }
            Memory::Own(free) => {
                let own = |(budget, &free)| Budget { available: Some(free), is_dedicated: true, ..budget };
                Ok(budgets.into_iter().zip(free).map(own).collect())
            }
        }
    }
}

/// Adds a second model to a budget.
fn take_in_model<H: Hardware>(budget: &mut Budget, other: Budget) {
    budget.take_in(&other);
    budget.working_bytes += other.working_bytes - H::RESERVED_BYTES;
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tailrace_checkpoint::Source;

    use super::*;

    #[test]
    fn a_drafters_weights_and_caches_count_in_the_budget() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tiny/glm4_moe");
        let spec = Source::local(&folder).unwrap().spec().unwrap();
        let budget = |drafter: Option<(DrafterKind, &ModelSpec, Precision)>| {
            let drafter = drafter.map(|(kind, spec, bits)| (kind, Outline::assumed(spec, bits).without_vocabularies()));
            let planner = Planner {
                model: Outline::assumed(&spec, Precision::Exact),
                draft: None,
                tower: None,
                drafter: drafter.as_ref().map(|(kind, outline)| (*kind, outline)),
                smaller: &Vec::new,
                limits: StepLimits {
                    indivisible_rows: 0,
                    context: 64,
                    max_batch: 1,
                    step_tokens: 8,
                    workers: 1,
                    kv_type: tailrace_backend::KvType::F16,
                },
            };
            planner.budgets::<Processor>(&planner.model, 1, &Memory::Shared(None)).unwrap()[0]
        };
        let alone = budget(None);
        let with_copy = budget(Some((DrafterKind::Copy, &spec.draft_copy(), Precision::Int4)));
        assert!(with_copy.weight_bytes > alone.weight_bytes * 4 / 3 && with_copy.block_bytes == alone.block_bytes);

        // The model has two layers, and a hidden state of 32 values.
        let with_head = budget(Some((DrafterKind::Mtp, &spec.mtp.as_ref().unwrap().spec, Precision::Exact)));
        assert!(with_head.weight_bytes > alone.weight_bytes * 3 / 2);
        assert_eq!((with_head.block_bytes[0], with_head.state_bytes), (alone.block_bytes[0] * 3 / 2, 32 * 4));
    }
}
