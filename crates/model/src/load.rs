//! From a model's files to a back end, or to a compiled model.

use std::path::Path;

use tailrace_checkpoint::{Dtype, ModelSpec, Source, TextFiles};
use tailrace_kernels::Cpu;

use crate::compiled::{self, Compiled, Staging};
use crate::cpu::CpuDevice;
use crate::decoder::Decoder;
use crate::memory::{self, Budget};
use crate::pack::{Found, Packer};
use crate::weights::{MatrixSpec, Role, Weights};
use crate::{Backend, Capacity, Error, Options, Precision};

/// Tokens in one step, unless more sequences than this run at once. More would not multiply any
/// faster, and would make running answers wait longer behind a new prompt.
const STEP_TOKENS: usize = 192;

/// A checkpoint or a compiled model whose weights have not been touched yet.
pub struct Model {
    source: Source,
    spec: ModelSpec,
    compiled: Option<Compiled>,
}

/// A model's weights, located and of the right shapes.
enum Located<'a> {
    Checkpoint(Box<Found>, Precision),
    Compiled(&'a Compiled),
}

impl Model {
    pub fn open(source: Source) -> Result<Self, Error> {
        let compiled =
            source.folder().filter(|folder| compiled::is_compiled(folder)).map(Compiled::open).transpose()?;
        Ok(Self { spec: source.spec()?, source, compiled })
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        Ok(self.source.text_files()?)
    }

    /// Everything that can be checked is checked before any weight is read.
    pub fn load(&self, options: &Options) -> Result<Box<dyn Backend>, Error> {
        let spec = &self.spec;
        let context = options.context.unwrap_or(spec.context);
        if context > spec.context {
            let message = format!("--context {context} is more than the model's {} tokens", spec.context);
            return Err(Error::Settings(message));
        }
        let located = self.locate(options.precision)?;
        let budget = Budget {
            available: memory::available(),
            weight_bytes: located.bytes(),
            block_bytes: CpuDevice::kv_block_bytes(spec),
        };
        budget.check_fit(self.smaller_forms())?;
        let capacity = Capacity {
            vocab_size: spec.vocab_size,
            context,
            kv_blocks: budget.kv_blocks(options.kv_cache_bytes, context)?,
            max_batch: options.max_batch,
            step_tokens: STEP_TOKENS.max(2 * options.max_batch),
        };
        let mut cpu = Cpu::new(options.isa, options.threads)?;
        let weights = match located {
            Located::Checkpoint(found, precision) => found.convert(&mut Packer { cpu: &mut cpu, precision })?,
            Located::Compiled(compiled) => compiled.map(spec, &mut cpu)?,
        };
        Ok(Box::new(Decoder::new(CpuDevice::new(cpu), spec, weights, capacity)?))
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
        let (cpu, total) = (&mut Cpu::new(options.isa, options.threads)?, found.bytes(precision));
        compiled::write(staging, &files, &found, Packer { cpu, precision }, &mut |done| progress(done, total))
    }

    /// What to do for smaller weights, and their size then, largest first.
    fn smaller_forms(&self) -> impl Iterator<Item = (String, usize)> {
        let verb = if self.compiled.is_some() { "compile it with" } else { "use" };
        Precision::ALL[1..].iter().map(move |&precision| {
            let format = |matrix: &MatrixSpec| precision.format(Dtype::F32, matrix.role == Role::Vocabulary);
            let size = |matrix: &MatrixSpec| format(matrix).matrix_bytes(matrix.columns(), matrix.depth);
            (format!("{verb} --weights {precision}"), Weights::of(&self.spec).matrices().map(size).sum())
        })
    }

    fn locate(&self, precision: Option<Precision>) -> Result<Located<'_>, Error> {
        let Some(compiled) = &self.compiled else {
            let found = Found::find(&self.spec, &self.source.tensors()?)?;
            return Ok(Located::Checkpoint(found.into(), precision.unwrap_or_default()));
        };
        match precision.filter(|&asked| asked != compiled.precision) {
            None => Ok(Located::Compiled(compiled)),
            Some(asked) => Err(Error::Settings(format!(
                "{} was compiled with --weights {}; for {asked}, name its checkpoint or compile that again",
                self.source.name(),
                compiled.precision
            ))),
        }
    }
}

impl Located<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Checkpoint(found, precision) => found.bytes(*precision),
            Self::Compiled(compiled) => compiled.bytes(),
        }
    }
}
