//! From a model's files to a back end, or to a compiled model.

mod budget;
mod calibrate;
mod capacity;
pub(crate) mod find;
pub(crate) mod matrix;
pub(crate) mod pack;
mod plan;
mod stored;
pub(crate) mod vector;

use std::path::Path;

use tailrace_arch::{Classifier, MatrixSpec, ModelSpec};
use tailrace_backend::{Backend, Device};
use tailrace_checkpoint::{Dtype, Source, TextFiles};
use tailrace_kernels::{Cpu, Shape};

use self::capacity::{StepLimits, capacity};
use self::find::Found;
use self::pack::Packer;
use self::plan::{Outline, Planner, Remedies};
use self::stored::{Located, Stored};
use crate::compiled::{self, Compiled, Staging};
use crate::cpu::Processor;
use crate::hardware::Hardware;
use crate::weights::packed_shape;
use crate::{Error, Options, Precision};

/// A checkpoint or a compiled model whose weights have not been touched yet.
pub struct Model {
    source: Source,
    spec: ModelSpec,
    compiled: Option<Compiled>,
}

pub struct Loaded {
    pub model: Box<dyn Backend>,
    /// The draft shares the model's threads, and has cache groups of its own.
    pub draft: Option<Box<dyn Backend>>,
}

impl Model {
    pub fn open(source: Source) -> Result<Self, Error> {
        let source = match source.folder_with(&[])?.and_then(compiled::set_aside_in) {
            Some(whole) => Source::local(&whole)?,
            None => source,
        };
        let compiled = Compiled::open(&source)?;
        Ok(Self { spec: source.spec()?, source, compiled })
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        Ok(self.source.text_files()?)
    }

    pub fn classifier(&self) -> Option<&Classifier> {
        self.spec.classifier()
    }

    /// Loads the model on the CPU.
    pub fn load(&self, options: &Options) -> Result<Box<dyn Backend>, Error> {
        Ok(self.load_with_draft(None, options)?.model)
    }

    /// Loads the model, and its draft if it has one, on the CPU.
    pub fn load_with_draft(&self, draft: Option<&Self>, options: &Options) -> Result<Loaded, Error> {
        self.load_on(&Processor, draft, options)
    }

    /// Everything that can be checked is checked before any weight is read.
    pub fn load_on<H: Hardware<Device: 'static>>(
        &self,
        hardware: &H,
        draft: Option<&Self>,
        options: &Options,
    ) -> Result<Loaded, Error> {
        let context = options.context.unwrap_or(self.spec.default_context());
        if context > self.spec.context {
            let message = format!("--context {context} is more than the model's {} tokens", self.spec.context);
            return Err(Error::Settings(message));
        }
        let mut needed_ops = [Some(self), draft].into_iter().flatten().flat_map(|model| model.spec.optional_ops());
        if let Some(lacking) = needed_ops.find(|&op| !H::Device::supports(op)) {
            return Err(lacking.refusal().into());
        }
        let own = self.locate(options.precision)?;
        // A draft's errors cost only time, and int8 saves more than that.
        let draft = draft.map(|draft| draft.locate(draft.compiled.is_none().then_some(Precision::Int8))).transpose()?;
        // A classifier reads each text in one step.
        let step_tokens = H::STEP_TOKENS.max(2 * options.max_batch).max(self.classifier().map_or(0, |_| context));
        let limits = StepLimits { context, max_batch: options.max_batch, step_tokens, workers: options.threads.max(1) };
        let planner = Planner {
            model: own.outline()?,
            draft: draft.as_ref().map(Located::outline).transpose()?,
            smaller: &|| self.smaller_forms(),
            limits,
        };
        let plan = planner.plan::<H>(&hardware.memory()?, options)?;
        let cpu = Cpu::new(own.precision().isa(options.isa), options.threads)?;

        let load = |located: Located<'_>, shards| {
            let capacity = capacity(located.spec, limits, plan.blocks, located.outline()?.bytes::<Processor>());
            located.load::<H>(hardware.open(shards, step_tokens, &cpu)?, cpu.with_same_threads(), capacity)
        };
        let model = load(own, plan.shards)?;
        Ok(Loaded { model, draft: draft.map(|draft| load(draft, 1)).transpose()? })
    }

    /// Returns the size of the packed weights. `progress` is told the bytes written and expected.
    pub fn compile(
        &self,
        target: &Path,
        options: &Options,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<usize, Error> {
        if self.compiled.is_some() {
            return Err(Error::Compiled(format!("{} is compiled already; name its checkpoint", self.source.name())));
        }
        let staging = Staging::begin(target)?;
        let files = self.source.small_files()?;
        let found = Found::find(&self.spec, &self.source.tensors()?)?;
        let precision = options.precision.unwrap_or_default();
        let mut cpu = Cpu::new(precision.isa(options.isa), options.threads)?;
        let packer = Packer::new(&self.spec, &found, precision, &mut cpu)?;
        let total = found.bytes(precision);
        compiled::write(staging, &files, &found, packer, &mut |done| progress(done, total))
    }

    fn smaller_forms(&self) -> Remedies<'_> {
        let verb = if self.compiled.is_some() { "compile it with" } else { "use" };
        let form = |&precision: &Precision| (format!("{verb} --weights {precision}"), self.assumed_outline(precision));
        Precision::ALL[1..].iter().map(form).collect()
    }

    fn assumed_outline(&self, precision: Precision) -> Outline<'_> {
        Outline {
            spec: &self.spec,
            shapes: self.spec.matrices().map(|matrix| assumed_shape(matrix, precision)).collect(),
        }
    }

    /// Estimates the size of the weights on a CPU, from the config alone. An exact checkpoint that is not in bf16 takes
    /// more.
    pub fn least_bytes(&self, precision: Precision) -> usize {
        self.bytes_on::<Processor>(Some(precision))
    }

    /// Estimates the size of the weights on any hardware, from the config alone. `None` is exact, or whatever a
    /// compiled model holds.
    pub fn bytes_on<H: Hardware>(&self, precision: Option<Precision>) -> usize {
        let precision = precision.or(self.compiled.as_ref().map(|compiled| compiled.precision)).unwrap_or_default();
        self.assumed_outline(precision).bytes::<H>()
    }

    /// Returns the size of the weights on a CPU. It is the true size for a compiled or a quantised model.
    pub fn expected_bytes(&self, precision: Option<Precision>) -> Result<usize, Error> {
        match self.compiled.is_some() || self.source.may_be_quantized()? {
            true => Ok(self.locate(precision)?.outline()?.bytes::<Processor>()),
            false => Ok(self.least_bytes(precision.unwrap_or_default())),
        }
    }

    /// Returns the model's folder, if it is a compiled model.
    pub fn compiled_folder(&self) -> Option<&Path> {
        self.compiled.as_ref().map(|compiled| &*compiled.folder)
    }

    fn locate(&self, precision: Option<Precision>) -> Result<Located<'_>, Error> {
        let Some(compiled) = &self.compiled else {
            let found = Found::find(&self.spec, &self.source.tensors()?)?;
            return Ok(Located { spec: &self.spec, weights: Stored::Checkpoint(found, precision.unwrap_or_default()) });
        };
        match precision.filter(|&asked| asked != compiled.precision) {
            None => Ok(Located { spec: &self.spec, weights: Stored::Compiled(compiled) }),
            Some(asked) => Err(Error::Settings(format!(
                "{} was compiled with --weights {}; for {asked}, name its checkpoint or compile that again",
                self.source.name(),
                compiled.precision
            ))),
        }
    }
}

/// The shape of a matrix without a look at the checkpoint, which is taken to be in bf16.
fn assumed_shape(matrix: &MatrixSpec, precision: Precision) -> Shape {
    packed_shape(matrix, precision.format(Dtype::Bf16, matrix))
}
