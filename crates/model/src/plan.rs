//! How many shards a model gets, and how many KV blocks fit beside them.

use tailrace_checkpoint::ModelSpec;
use tailrace_kernels::Shape;

use crate::budget::Budget;
use crate::device::{Device, Hardware, Memory, StepSize};
use crate::share::Share;
use crate::weights::{Layer, Weights};
use crate::{BLOCK_TOKENS, Error, Options, Shards, WindowCache, caches, shard};

pub(crate) struct Plan {
    pub shards: usize,
    /// Of the main cache and of the window's.
    pub blocks: [usize; 2],
}

/// A model, as far as its size goes.
pub(crate) struct Outline<'a> {
    pub spec: &'a ModelSpec,
    pub shapes: Weights<Shape, ()>,
}

/// What to do for smaller weights, and the model then, largest first.
pub(crate) type Remedies<'a> = Vec<(String, Outline<'a>)>;

pub(crate) struct Planner<'a> {
    pub model: Outline<'a>,
    /// It runs whole, on the first device.
    pub draft: Option<Outline<'a>>,
    /// Asked only if the model does not fit.
    pub smaller: &'a dyn Fn() -> Result<Remedies<'a>, Error>,
    pub context: usize,
    pub step_tokens: usize,
}

impl Outline<'_> {
    /// Of each shard.
    fn budgets<H: Hardware>(&self, shards: usize, step_tokens: usize) -> Result<Vec<Budget>, Error> {
        let Self { spec, shapes } = self;
        let window = spec.window.as_ref().map(|window| WindowCache { tokens: window.tokens, blocks: 0 });
        let budget = |(index, share): (usize, &Share)| {
            let layers = Vec::from_iter(shapes.layers.iter().map(|layer| share.of(spec, layer)));
            let pieces = layers.iter().flat_map(Layer::matrices).map(|(whole, piece)| piece.shape(**whole));
            let matrices = Vec::from_iter(pieces.chain(shapes.ends.matrices().filter(|_| index == 0).copied()));
            let logits = if index == 0 { H::Device::LOGIT_ROWS * spec.num_outputs() } else { 0 };
            let step = StepSize {
                tokens: step_tokens,
                values: step_tokens * shard::values_per_row(spec, share) + logits,
                deepest: matrices.iter().map(|matrix| matrix.depth).fold(spec.width, usize::max),
                has_integers: matrices.iter().any(|matrix| matrix.format.is_integer()),
                heads: share.heads(spec),
                caches: 1 + usize::from(window.is_some()),
            };
            Ok(Budget {
                available: None,
                is_dedicated: false,
                weight_bytes: matrices.into_iter().map(H::matrix_bytes).sum(),
                working_bytes: H::working_bytes(step),
                block_bytes: caches::block_bytes::<H>(spec, share.heads(spec))?,
                window_span: window.map_or(0, |window| window.span(step_tokens)),
            })
        };
        Share::all(spec, shards).iter().enumerate().map(budget).collect()
    }
}

impl Planner<'_> {
    pub fn plan<H: Hardware>(&self, memory: &Memory, options: &Options) -> Result<Plan, Error> {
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
                // With room for one full context, or else for as much of one as can be had.
                let is_sized = options.kv_cache_bytes.is_some() || self.model.spec.classifier.is_some();
                let wanted = if is_sized { 0 } else { self.context.div_ceil(BLOCK_TOKENS) };
                let plans = (1..=devices).filter_map(|shards| self.with::<H>(shards, memory, options).ok());
                match plans.min_by_key(|plan| wanted.saturating_sub(plan.blocks[0])) {
                    Some(plan) => return Ok(plan),
                    // To say what is short even with all of them.
                    None => devices,
                }
            }
        };
        self.with::<H>(shards, memory, options)
    }

    fn with<H: Hardware>(&self, shards: usize, memory: &Memory, options: &Options) -> Result<Plan, Error> {
        let budgets = self.budgets::<H>(&self.model, shards, memory)?;
        if let Some(short) = budgets.iter().find(|budget| !budget.fits()) {
            let smaller = (self.smaller)()?;
            let remedy = smaller.iter().find_map(|(remedy, model)| {
                let budgets = self.budgets::<H>(model, shards, memory).ok()?;
                let needed = budgets.iter().map(Budget::needed).max()?;
                budgets.iter().all(Budget::fits).then_some((remedy.as_str(), needed))
            });
            return Err(short.shortage(shards, remedy));
        }
        if self.model.spec.classifier.is_some() {
            return Ok(Plan { shards, blocks: [self.step_tokens.div_ceil(BLOCK_TOKENS) + options.max_batch, 0] });
        }
        // A block has the same number on every device.
        let mut blocks = [usize::MAX; 2];
        for budget in budgets.iter().filter(|budget| budget.block_bytes != [0; 2]) {
            let [main, window] = budget.kv_blocks(options.kv_cache_bytes, self.context)?;
            blocks = [blocks[0].min(main), blocks[1].min(window)];
        }
        Ok(Plan { shards, blocks })
    }

    /// One for each memory that the model would be in.
    fn budgets<H: Hardware>(&self, model: &Outline<'_>, shards: usize, memory: &Memory) -> Result<Vec<Budget>, Error> {
        let mut budgets = model.budgets::<H>(shards, self.step_tokens)?;
        if let Some(draft) = &self.draft {
            // All of a draft's layers go by the main cache's blocks.
            let draft = draft.budgets::<H>(1, self.step_tokens)?.remove(0);
            budgets[0].take_in(&Budget { block_bytes: [draft.block_bytes.iter().sum(), 0], ..draft });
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
