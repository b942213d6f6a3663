//! How many shards a model gets, and how many KV blocks fit beside them.

use tailrace_arch::{CacheSpec, ModelSpec, Role};
use tailrace_backend::{BLOCK_TOKENS, Device, window_span};
use tailrace_kernels::{Shape, indexer_block_bytes, state_bytes};

use super::budget::Budget;
use super::capacity::{BlockCounts, StepLimits};
use crate::hardware::{Hardware, Memory, StepSize};
use crate::rank::Rank;
use crate::{Error, Options, Shards, shard};

pub(super) struct MemoryPlan {
    pub shards: usize,
    pub blocks: BlockCounts,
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
    /// The smaller forms are asked for only if the model does not fit.
    pub smaller: &'a dyn Fn() -> Remedies<'a>,
    pub limits: StepLimits,
}

impl Outline<'_> {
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
            has_integers: matrices.iter().any(|matrix| matrix.format.is_integer()),
            caches: spec.paged_caches().map(|cache| rank.heads(cache)).collect(),
        };
        let [mut full_bytes, mut window_bytes] = [0, 0];
        for cache in spec.paged_caches().filter(|cache| rank.heads(cache).kv > 0) {
            let total = if cache.mask.window().is_some() { &mut window_bytes } else { &mut full_bytes };
            *total += H::block_bytes(rank.heads(cache), cache.layers)?;
            *total += cache.indexer.map_or(0, |indexer| indexer_block_bytes(indexer, cache.layers));
        }
        let recurrent_caches = spec.caches.iter().filter_map(CacheSpec::as_recurrent).filter(|cache| rank.runs(cache));
        let widest_window = spec.paged_caches().filter_map(|cache| cache.mask.window()).max();
        Ok(Budget {
            available: None,
            is_dedicated: false,
            weight_bytes: matrices.into_iter().map(H::matrix_bytes).sum(),
            working_bytes: H::working_bytes(&step),
            state_bytes: recurrent_caches.map(|cache| state_bytes(cache.spec)).sum(),
            block_bytes: [full_bytes, window_bytes],
            window_span: widest_window.map_or(0, |window| window_span(window, limits.step_tokens)),
        })
    }
}

impl Planner<'_> {
    pub fn plan<H: Hardware>(&self, memory: &Memory, options: &Options) -> Result<MemoryPlan, Error> {
        let devices = match memory {
            Memory::Shared(_) => 1,
            Memory::Own(free) => free.len(),
        };
        let shards = match (options.shards, memory) {
            (Shards::Exactly(asked), Memory::Own(_)) if asked.get() > devices => {
                return Err(Error::Device(format!(
                    "--tensor-parallel {asked} needs as many GPUs, and there are {devices}"
                )));
            }
            (Shards::Exactly(asked), _) => asked.get(),
            (Shards::AtMost(asked), _) => asked.get().min(devices),
            (Shards::AsNeeded, _) => {
                // Take the fewest shards with room for one full context, or else for as much of one as can be had.
                let is_sized = options.kv_cache_bytes.is_some() || self.model.spec.classifier().is_some();
                let wanted = if is_sized { 0 } else { self.limits.context.div_ceil(BLOCK_TOKENS) };
                let plans = (1..=devices).filter_map(|shards| self.with::<H>(shards, memory, options).ok());
                match plans.min_by_key(|plan| wanted.saturating_sub(plan.blocks.full)) {
                    Some(plan) => return Ok(plan),
                    // Planning with all devices gives the error that says what is short.
                    None => devices,
                }
            }
        };
        self.with::<H>(shards, memory, options)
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
        if self.model.spec.classifier().is_some() {
            // One step holds all that a classifier ever needs.
            let full = self.limits.step_tokens.div_ceil(BLOCK_TOKENS) + options.max_batch;
            return Ok(MemoryPlan { shards, blocks: BlockCounts { full, window: 0, states: 0 } });
        }
        // A block has the same number on every device.
        let states = budgets.iter().map(|budget| budget.state_slots(options.max_batch)).min().unwrap_or(0);
        let mut blocks = BlockCounts { full: usize::MAX, window: usize::MAX, states };
        for budget in budgets.iter().filter(|budget| budget.block_bytes != [0; 2]) {
            let [full, window] = budget.with_states(states).kv_blocks(options.kv_cache_bytes, self.limits.context)?;
            blocks = BlockCounts { full: blocks.full.min(full), window: blocks.window.min(window), states };
        }
        Ok(MemoryPlan { shards, blocks })
    }

    /// Returns a budget for each memory that the model would be in.
    fn budgets<H: Hardware>(&self, model: &Outline<'_>, shards: usize, memory: &Memory) -> Result<Vec<Budget>, Error> {
        let budgets = Rank::all(shards).map(|rank| model.budget::<H>(rank, self.limits));
        let mut budgets = budgets.collect::<Result<Vec<_>, _>>()?;
        if let Some(draft) = &self.draft {
            let draft = draft.budget::<H>(Rank::ALONE, self.limits)?;
            budgets[0].take_in(&draft);
            budgets[0].working_bytes += if H::Device::IS_GPU { draft.working_bytes } else { 0 };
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
