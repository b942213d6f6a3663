//! From a model's files to a back end, or to a compiled model.

mod adapter;
mod assemble;
mod budget;
mod calibrate;
pub(crate) mod capacity;
mod corpus;
mod drafter;
pub(crate) mod find;
mod gptq;
pub(crate) mod matrix;
pub(crate) mod pack;
mod plan;
mod stored;
mod survey;
mod tower;
pub(crate) mod vector;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tailrace_arch::{ModelSpec, Pooler, Vision};
use tailrace_backend::{AdapterLoader, Backend, Device, KvType};
use tailrace_checkpoint::{Adapter, Source, TextFiles};
use tailrace_kernels::{Cpu, Pinning};

use self::adapter::{Loader, LoraLayers};
use self::assemble::Assembler;
use self::capacity::StepLimits;
use self::find::Found;
use self::gptq::Calibrator;
use self::pack::Packer;
pub use self::plan::MemorySplit;
use self::plan::{Outline, Planner, Remedies};
use self::stored::{Located, Stored};
pub use self::survey::{Footprint, Survey};
pub use self::tower::{LoadedVision, NoVision};
use crate::compiled::{self, Compiled, Staging, Writer};
use crate::cpu::Processor;
use crate::hardware::Hardware;
use crate::{Drafting, Error, Options, Precision};

/// A checkpoint or a compiled model whose weights have not been touched yet.
pub struct Model {
    source: Source,
    spec: ModelSpec,
    /// The spec of its draft copy, once that has been asked for.
    copy_spec: OnceLock<ModelSpec>,
    vision: Result<Vision, NoVision>,
    compiled: Option<Compiled>,
    /// The layers of its own adapter, while that is being compiled into its weights.
    merged: LoraLayers,
}

pub struct Loaded {
    pub model: Box<dyn Backend>,
    /// The draft shares the model's threads, and has cache groups of its own.
    pub draft: Option<Box<dyn Backend>>,
    pub vision: Result<LoadedVision, NoVision>,
    pub adapter_loader: Arc<dyn AdapterLoader>,
    pub memory: MemorySplit,
}

impl Model {
    pub fn open(source: Source) -> Result<Self, Error> {
        let source = match source.folder_with(&[])?.and_then(compiled::set_aside_in) {
            Some(whole) => Source::local(&whole)?,
            None => source,
        };
        let compiled = Compiled::open(&source)?;
        let spec = source.spec()?;
        let vision = match source.vision(&spec) {
            Some(vision) => vision.map_err(|error| error.to_string()),
            None => Err("it has no vision tower".to_owned()),
        };
        Ok(Self { spec, copy_spec: OnceLock::new(), vision, source, compiled, merged: LoraLayers::new() })
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        Ok(self.source.text_files()?)
    }

    /// The head of a model that classifies, embeds or reranks.
    pub fn pooler(&self) -> Option<&Pooler> {
        self.spec.pooler()
    }

    /// The folder of the adapter that the model is, if it is one. What is loaded is then its base.
    pub fn adapter_folder(&self) -> Result<Option<PathBuf>, Error> {
        Ok(self.source.adapter().map(Adapter::folder).transpose()?)
    }

    /// Refuses an adapter that was made for another model, without loading either.
    pub fn check_adapter(&self, folder: &Path) -> Result<(), Error> {
        adapter::find_layers(&Adapter::local(folder)?, std::iter::once(&self.spec)).map(drop)
    }

    /// Brings all of its files to this machine, and checks that they hold its weights.
    pub fn fetch(&self) -> Result<(), Error> {
        self.adapter_folder()?;
        self.locate(None).map(drop)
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
    pub fn load_on<H: Hardware>(
        &self,
        hardware: &H,
        draft_model: Option<&Self>,
        options: &Options,
    ) -> Result<Loaded, Error> {
        let context = self.context(options)?;
        let own = self.locate(options.precision)?;
        let drafter = self.locate_drafter::<H>(&own, options.drafting)?;
        // A draft's errors cost only time, and int8 saves more than that.
        let draft =
            draft_model.map(|draft| draft.locate(draft.compiled.is_none().then_some(Precision::Int8))).transpose()?;
        let tower = self.locate_tower(own.precision(), options);
        let limits = self.step_limits::<H>(context, own.precision(), tower.as_ref().ok().map(|it| it.vision), options);
        let planner = Planner {
            model: own.outline()?,
            draft: draft.as_ref().map(Located::outline).transpose()?,
            drafter: drafter.as_ref().map(|drafter| (drafter.kind(), &drafter.outline)),
            tower: tower.as_ref().ok().map(|tower| tower.located.outline()).transpose()?,
            smaller: &|| self.smaller_forms(),
            limits,
        };
        let plan = match planner.plan(hardware, &hardware.memory()?, options) {
            // A head that was not asked for must not be why a model does not fit.
            Err(_) if drafter.is_some() && options.drafting == Drafting::Auto => {
                return self.load_on(hardware, draft_model, &Options { drafting: Drafting::Off, ..options.clone() });
            }
            // Nor must a vision tower.
            Err(error) if tower.is_ok() => {
                let no_vision = Some(format!("its vision tower was left out, since {error}"));
                return self.load_on(hardware, draft_model, &Options { no_vision, ..options.clone() });
            }
            plan => plan?,
        };
        let pinning = options.topology.as_ref().filter(|_| !H::Device::IS_GPU).map(|cores| cores.pin(options.threads));
        let cpu = Cpu::pinned(own.precision().isa(options.isa), pinning.unwrap_or(Pinning::none(options.threads)))?;
        // This thread packs a share of each matrix, which must land on the first NUMA node.
        let _pinned = cpu.pin_caller();

        let assembler = Assembler { hardware, cpu, limits };
        let model = assembler.load(&own, drafter.as_ref(), plan.shards)?;
        let draft = draft.as_ref().map(|draft| assembler.load(draft, None, 1)).transpose()?;
        let vision = match &tower {
            Ok(tower) => Ok(tower.load(hardware, &assembler.cpu)?),
            Err(cause) => Err(cause.clone()),
        };
        let plan = planner.after_loading::<H>(plan, &hardware.memory()?, options)?;
        let tower = self.vision.as_ref().ok().map(|vision| vision.tower.clone());
        Ok(Loaded {
            model: model.with_caches(plan.blocks)?,
            draft: draft.map(|draft| draft.with_caches(plan.blocks)).transpose()?,
            vision,
            adapter_loader: Arc::new(Loader { spec: self.spec.clone(), tower, shards: plan.shards }),
            memory: plan.memory,
        })
    }

    /// Returns the size of the packed weights. `progress` is told the work done and expected, which is the bytes
    /// written unless it calibrates.
    pub fn compile(
        &self,
        target: &Path,
        options: &Options,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<usize, Error> {
        if self.compiled.is_some() {
            return Err(Error::Compiled(format!("{} is compiled already; name its checkpoint", self.source.name())));
        }
        if let Some(adapter) = self.source.adapter().filter(|_| self.merged.is_empty()) {
            let specs = [&self.spec].into_iter().chain(self.vision.iter().map(|vision| &vision.tower));
            let merged = Self { merged: adapter::find_layers(adapter, specs)?, ..Self::open(self.source.clone())? };
            return merged.compile(target, options, progress);
        }
        let staging = Staging::begin(target)?;
        let files = self.source.small_files()?;
        let own = self.locate(options.precision)?;
        let drafters = self.drafters_to_compile(&own, options.drafting)?;
        let tower = self.locate_tower(own.precision(), options).ok().map(|tower| tower.located);
        let parts = [&own].into_iter().chain(drafters.iter().map(|drafter| &drafter.located)).chain(&tower);
        let parts = Vec::from_iter(parts.filter_map(Located::in_checkpoint));
        let drafter_bytes: usize = drafters.iter().map(|drafter| drafter.outline.bytes::<Processor>()).sum();
        let tower_bytes =
            tower.as_ref().map(Located::outline).transpose()?.map_or(0, |tower| tower.bytes::<Processor>());
        let total = parts[0].1.bytes(own.precision()) + drafter_bytes + tower_bytes;

        let mut cpu = Cpu::new(own.precision().isa(options.isa), options.threads)?;
        let calibrator = options.calibration.as_ref().map(|it| Calibrator::new(&own, it)).transpose()?.flatten();
        // Writing the text takes about half as long as all that follows.
        let text_work = calibrator.as_ref().map_or(0, |_| total / 2);
        let mut progress = |done| progress(done, text_work + total);
        let text = calibrator.as_ref().map(|calibrator| {
            calibrator.write_text(&cpu, &mut |tokens| progress(text_work * tokens / calibrator.num_tokens()))
        });
        let text = text.transpose()?;

        let mut progress = |bytes| progress(text_work + bytes);
        let mut writer = Writer::begin(staging, own.precision(), &mut progress)?;
        if let Some((calibrator, text)) = calibrator.zip(text) {
            calibrator.pack(&cpu, &text, |name, matrix| writer.add_matrix(name, matrix))?;
        }
        for (spec, found, precision) in parts {
            writer.add_weights(found, Packer::new(spec, found, precision, &mut cpu)?)?;
        }
        writer.finish(&files)
    }

    fn context(&self, options: &Options) -> Result<usize, Error> {
        let context = options.context.unwrap_or(self.spec.default_context());
        if context > self.spec.context {
            let message = format!("--context {context} is more than the model's {} tokens", self.spec.context);
            return Err(Error::Settings(message));
        }
        Ok(context)
    }

    fn step_limits<H: Hardware>(
        &self,
        context: usize,
        precision: Precision,
        vision: Option<&Vision>,
        options: &Options,
    ) -> StepLimits {
        let indivisible_rows = match vision {
            _ if self.spec.runs_whole_texts() => context,
            Some(vision) if self.spec.paged_caches().any(|cache| cache.images_see_ahead) => vision.max_tile_tokens(),
            _ => 0,
        };
        let step_tokens = H::STEP_TOKENS.max(2 * options.max_batch) + indivisible_rows;
        let kv_type = options.kv_type.unwrap_or(if H::Device::IS_GPU { KvType::F16 } else { precision.kv_type() });
        let workers = options.threads.max(1);
        StepLimits { context, max_batch: options.max_batch, step_tokens, indivisible_rows, workers, kv_type }
    }

    fn smaller_forms(&self) -> Remedies<'_> {
        let verb = if self.compiled.is_some() { "compile it with" } else { "use" };
        let form =
            |&precision: &Precision| (format!("{verb} --weights {precision}"), Outline::assumed(&self.spec, precision));
        Precision::ALL[1..].iter().map(form).collect()
    }

    /// Estimates the size of the weights on a CPU, from the config alone. An exact checkpoint that is not in bf16 takes
    /// more.
    pub fn least_bytes(&self, precision: Precision) -> usize {
        self.bytes_on::<Processor>(Some(precision))
    }

    /// Estimates the size of the weights on any hardware, from the config alone. `None` is exact, or whatever a
    /// compiled model holds.
    pub fn bytes_on<H: Hardware>(&self, precision: Option<Precision>) -> usize {
        let asked = precision.filter(|&asked| asked != Precision::Auto);
        let precision = asked.or(self.compiled.as_ref().map(|compiled| compiled.precision)).unwrap_or_default();
        Outline::assumed(&self.spec, precision).bytes::<H>()
    }

    /// See [`Model::expected_bytes_on`].
    pub fn expected_bytes(&self, precision: Option<Precision>) -> Result<usize, Error> {
        self.expected_bytes_on::<Processor>(precision)
    }

    /// Returns the size of the weights. For a compiled or a quantised model, it goes by their true formats.
    pub fn expected_bytes_on<H: Hardware>(&self, precision: Option<Precision>) -> Result<usize, Error> {
        match self.compiled.is_some() || self.source.may_be_quantized()? {
            true => Ok(self.locate(precision)?.outline()?.bytes::<H>()),
            false => Ok(self.bytes_on::<H>(precision)),
        }
    }

    /// Returns the model's folder, if it is a compiled model.
    pub fn compiled_folder(&self) -> Option<&Path> {
        self.compiled.as_ref().map(|compiled| &*compiled.folder)
    }

    /// Locates a drafter or a tower, which shares the model's files.
    fn locate_part<'a>(&'a self, spec: &'a ModelSpec, precision: Precision) -> Result<Located<'a>, Error> {
        let weights = match &self.compiled {
            Some(compiled) => Stored::Compiled(compiled, precision),
            None => Stored::Checkpoint(Found::find(spec, &self.source.tensors()?, &self.merged)?, precision),
        };
        Ok(Located { spec, weights })
    }

    fn locate(&self, precision: Option<Precision>) -> Result<Located<'_>, Error> {
        let Some(compiled) = &self.compiled else {
            let found = Found::find(&self.spec, &self.source.tensors()?, &self.merged)?;
            let precision = found.precision(precision);
            return Ok(Located { spec: &self.spec, weights: Stored::Checkpoint(found, precision) });
        };
        let asked = precision.unwrap_or_default();
        match compiled.precision.run_as(asked) {
            Some(precision) => Ok(Located { spec: &self.spec, weights: Stored::Compiled(compiled, precision) }),
            None => Err(Error::Settings(format!(
                "{} was compiled with --weights {}; for {asked}, name its checkpoint or compile that again",
                self.source.name(),
                compiled.precision
            ))),
        }
    }
}
