//! How much memory a model needs at each precision and context, from its settings and its tensors' shapes alone.

use tailrace_backend::Device;
use tailrace_checkpoint::Dtype;

use super::Model;
use super::capacity::capacity;
use super::plan::{Outline, Planner};
use crate::cpu::Processor;
use crate::hardware::{Hardware, Memory};
use crate::{Error, Options, Precision};

/// A chat and a long document. The model's own context joins them.
const USUAL_CONTEXTS: [usize; 2] = [4096, 32_768];

pub struct Survey {
    pub parameters: usize,
    /// The last is the model's own, or the one that was asked for.
    pub contexts: Vec<usize>,
    pub reads_images: bool,
    pub is_on_gpu: bool,
    /// Over all devices, where the system says.
    pub free_bytes: Option<usize>,
    pub footprints: Vec<Footprint>,
}

/// The model at one precision, without its drafter.
pub struct Footprint {
    pub precision: Precision,
    pub weight_bytes: usize,
    /// All that one sequence needs, at each of the survey's contexts.
    pub needed_bytes: Vec<usize>,
    /// The context that it would get on this machine, or `None` if it does not fit.
    pub fitting_context: Option<usize>,
}

impl Model {
    /// Surveys the model on the CPU.
    pub fn survey(&self, options: &Options) -> Result<Survey, Error> {
        self.survey_on(&Processor, options)
    }

    pub fn survey_on<H: Hardware>(&self, hardware: &H, options: &Options) -> Result<Survey, Error> {
        let (context, memory) = (self.context(options)?, hardware.memory()?);
        let contexts = Vec::from_iter(USUAL_CONTEXTS.into_iter().filter(|&usual| usual < context).chain([context]));
        let vision = self.vision.as_ref().ok().filter(|_| options.no_vision.is_none());
        let dtype = self.source.stated_dtype()?;

        let footprint = |(precision, model): (Precision, Outline<'_>)| {
            let limits = self.step_limits::<H>(context, precision, vision, options);
            let of_tower = if precision.keeps_codes() { precision } else { Precision::Bf16 };
            let tower = vision.map(|vision| Outline::of_dtype(&vision.tower, dtype, of_tower));
            let planner = Planner { model, draft: None, drafter: None, tower, smaller: &Vec::new, limits };
            let budget = planner.unsplit_budget::<H>()?;
            let plan = planner.plan(hardware, &memory, options).ok();
            Ok(Footprint {
                precision,
                weight_bytes: budget.weight_bytes,
                needed_bytes: contexts.iter().map(|&tokens| budget.needed_for(tokens)).collect(),
                fitting_context: plan
                    .map(|plan| capacity(&self.spec, limits, plan.blocks, 0).cached_tokens_limit().min(context)),
            })
        };
        Ok(Survey {
            footprints: self.outlines(dtype)?.into_iter().map(footprint).collect::<Result<_, Error>>()?,
            parameters: self.spec.matrices().map(|matrix| matrix.out_features() * matrix.in_features).sum(),
            contexts,
            reads_images: vision.is_some(),
            is_on_gpu: H::Device::IS_GPU,
            free_bytes: match memory {
                Memory::Shared(free) => free,
                Memory::Own(each) => Some(each.iter().sum()),
            },
        })
    }

    /// For each `--weights` that it can run with, the default first.
    fn outlines(&self, dtype: Dtype) -> Result<Vec<(Precision, Outline<'_>)>, Error> {
        let of_config = |precision| (precision, Outline::of_dtype(&self.spec, dtype, precision));
        let mut outlines = Vec::from(Precision::ALL.map(of_config));
        // Only the tensors themselves tell which are quantised, and how.
        if self.compiled.is_some() || self.source.may_be_quantized()? {
            let own = self.locate(None)?;
            outlines[0] = (own.precision(), own.outline()?);
        }
        outlines.truncate(if self.compiled.is_some() { 1 } else { Precision::ALL.len() });
        Ok(outlines)
    }
}
