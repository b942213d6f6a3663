//! From a model's files to a back end, or to a compiled model.

use std::path::Path;

use tailrace_checkpoint::{Classifier, ModelSpec, Source, TextFiles};
use tailrace_kernels::Cpu;

use crate::compiled::{self, Compiled, Staging};
use crate::cpu::Processor;
use crate::device::Hardware;
use crate::pack::{Found, Packer};
use crate::plan::{Outline, Planner, Remedies};
use crate::stored::{Located, Stored};
use crate::weights::Weights;
use crate::{Backend, Capacity, Error, Options, Precision, WindowCache};

/// A checkpoint or a compiled model whose weights have not been touched yet.
pub struct Model {
    source: Source,
    spec: ModelSpec,
    compiled: Option<Compiled>,
}

pub struct Loaded {
    pub model: Box<dyn Backend>,
    /// It shares the model's threads, and has as many KV blocks.
    pub draft: Option<Box<dyn Backend>>,
}

impl Model {
    pub fn open(source: Source) -> Result<Self, Error> {
        let source = match source.folder_with(&[])?.and_then(compiled::set_aside_in) {
            Some(whole) => Source::open(&whole.to_string_lossy(), None, tailrace_checkpoint::HubSettings::from_env())?,
            None => source,
        };
        let compiled = Compiled::open(&source)?;
        Ok(Self { spec: source.spec()?, source, compiled })
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        Ok(self.source.text_files()?)
    }

    pub fn classifier(&self) -> Option<&Classifier> {
        self.spec.classifier.as_ref()
    }

    /// On the CPU.
    pub fn load(&self, options: &Options) -> Result<Box<dyn Backend>, Error> {
        Ok(self.load_with_draft(None, options)?.model)
    }

    /// On the CPU.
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
        let own = self.locate(options.precision)?;
        // A draft's errors cost only time, and int8 saves more than that.
        let draft = draft.map(|draft| draft.locate(draft.compiled.is_none().then_some(Precision::Int8))).transpose()?;
        // A classifier reads each text in one step.
        let step_tokens = H::STEP_TOKENS.max(2 * options.max_batch).max(self.classifier().map_or(0, |_| context));
        let planner = Planner {
            model: own.outline()?,
            draft: draft.as_ref().map(Located::outline).transpose()?,
            smaller: &|| self.smaller_forms(),
            context,
            step_tokens,
        };
        let plan = planner.plan::<H>(&hardware.memory()?, options)?;
        let [kv_blocks, window_blocks] = plan.blocks;
        let cpu = Cpu::new(own.precision().isa(options.isa), options.threads)?;

        let load = |located: Located<'_>, shards, blocks| {
            let capacity = Capacity {
                vocab_size: located.spec.vocab_size,
                context: context.min(located.spec.context),
                kv_blocks,
                window: located.spec.window.as_ref().map(|window| WindowCache { tokens: window.tokens, blocks }),
                max_batch: options.max_batch,
                step_tokens,
                weight_bytes: located.bytes(),
            };
            located.load::<H>(hardware.open(shards, step_tokens, &cpu)?, cpu.with_same_threads(), capacity)
        };
        let model = load(own, plan.shards, window_blocks)?;
        Ok(Loaded { model, draft: draft.map(|draft| load(draft, 1, kv_blocks)).transpose()? })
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
        let (staging, files) = (Staging::begin(target)?, self.source.small_files()?);
        let (found, precision) =
            (Found::find(&self.spec, &self.source.tensors()?)?, options.precision.unwrap_or_default());
        let (cpu, total) = (&mut Cpu::new(precision.isa(options.isa), options.threads)?, found.bytes(precision));
        compiled::write(staging, &files, &found, Packer::new(&self.spec, &found, precision, cpu)?, &mut |done| {
            progress(done, total)
        })
    }

    fn smaller_forms(&self) -> Result<Remedies<'_>, Error> {
        let (verb, weights) =
            (if self.compiled.is_some() { "compile it with" } else { "use" }, Weights::of(&self.spec));
        let form = |&precision: &Precision| {
            let shapes = weights.map(|matrix| Ok(matrix.assumed_shape(precision)))?;
            Ok((format!("{verb} --weights {precision}"), Outline { spec: &self.spec, shapes }))
        };
        Precision::ALL[1..].iter().map(form).collect()
    }

    /// From the config alone. An exact checkpoint that is not in bf16 takes more.
    pub fn least_bytes(&self, precision: Precision) -> usize {
        self.bytes_on::<Processor>(Some(precision))
    }

    /// The same, on any hardware. `None` is exact, or whatever a compiled model holds.
    pub fn bytes_on<H: Hardware>(&self, precision: Option<Precision>) -> usize {
        let precision = precision.or(self.compiled.as_ref().map(|compiled| compiled.precision)).unwrap_or_default();
        Weights::of(&self.spec).matrices().map(|matrix| H::matrix_bytes(matrix.assumed_shape(precision))).sum()
    }

    /// On a CPU. It is the true size where that takes no download.
    pub fn expected_bytes(&self, precision: Option<Precision>) -> Result<usize, Error> {
        match self.compiled.is_some() || self.source.is_gguf() {
            true => Ok(self.locate(precision)?.bytes()),
            false => Ok(self.least_bytes(precision.unwrap_or_default())),
        }
    }

    /// Where it is, if it is compiled.
    pub fn compiled_folder(&self) -> Option<&Path> {
        self.compiled.as_ref().map(|compiled| &*compiled.folder)
    }

    fn locate(&self, precision: Option<Precision>) -> Result<Located<'_>, Error> {
        let Some(compiled) = &self.compiled else {
            let found = Found::find(&self.spec, &self.source.tensors()?)?;
            return Ok(Located {
                spec: &self.spec,
                weights: Stored::Checkpoint(found.into(), precision.unwrap_or_default()),
            });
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
