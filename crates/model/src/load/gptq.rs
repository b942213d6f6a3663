//! Calibrates `int4` while a model is compiled.
//!
//! First the model, plainly rounded, writes a text. Then it reads all of that in one step, on matrices that are read
//! when they are needed. Each is rounded by GPTQ for the rows that it meets, multiplies them as it will when it is
//! served, and is written out. So that step holds the text's activations and one layer, whatever the number of layers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use tailrace_arch::{CacheSpec, ModelSpec};
use tailrace_backend::{Batch, Epilogue, KvType, Want};
use tailrace_kernels::{Cpu, Format, Matrix, Rows, kv_block_bytes, state_bytes};

use super::assemble::Assembler;
use super::calibrate::unread_weights;
use super::capacity::{BlockCounts, StepLimits, capacity};
use super::corpus::{self, CorpusSize};
use super::find::Found;
use super::matrix::FoundMatrix;
use super::stored::Located;
use crate::cpu::{CpuDevice, CpuMatrix, Processor};
use crate::rank::Rank;
use crate::runner::Runner;
use crate::shard::{self, Shard};
use crate::{Calibration, Error, Precision, memory};

const SEQUENCE_TOKENS: usize = 256;
/// A wider model has more correlations to measure, and so writes more text, up to the two limits below.
const TOKENS_PER_HIDDEN_FEATURE: usize = 16;
const MAX_TOKENS: usize = 12_288;
const MAX_ACTIVATION_BYTES: usize = 4 << 30;
/// An expert that gets fewer rows is rounded plainly.
const FEWEST_ROWS: usize = 256;
/// The text is only a sample, so its KV cache may be the smallest.
const WRITING_KV_TYPE: KvType = KvType::Int8;

/// A packed matrix and its name.
type Packed = Result<(String, Matrix), Error>;

pub(super) struct Calibrator<'a> {
    model: &'a Located<'a>,
    found: &'a Found,
    calibration: &'a Calibration,
    size: CorpusSize,
}

impl<'a> Calibrator<'a> {
    /// Returns `None` unless the model is to be `int4`, and can write text.
    pub fn new(model: &'a Located<'a>, calibration: &'a Calibration) -> Result<Option<Self>, Error> {
        let Some((spec, found, Precision::Int4)) = model.in_checkpoint() else { return Ok(None) };
        if spec.pooler().is_some() {
            return Ok(None);
        }
        let affordable = MAX_ACTIVATION_BYTES / activation_bytes(spec);
        let tokens = (TOKENS_PER_HIDDEN_FEATURE * spec.hidden_size).min(MAX_TOKENS).min(affordable);
        let len = SEQUENCE_TOKENS.min(spec.context);
        let calibrator =
            Self { model, found, calibration, size: CorpusSize { num_sequences: tokens.div_ceil(len).max(1), len } };
        calibrator.check_memory(memory::available()).map(|()| Some(calibrator))
    }

    /// A shortage is an error, since the codes must not depend on the machine.
    fn check_memory(&self, available: Option<usize>) -> Result<(), Error> {
        let spec = self.model.spec;
        let weight_bytes = self.model.outline()?.bytes::<Processor>();
        let to_write = weight_bytes + cache_bytes(spec, self.size.of_batch(), WRITING_KV_TYPE);
        let rounded = self.found.matrices().filter(|matrix| matrix.shape(Precision::Int4).format == Format::Int4);
        let widest = rounded.map(|matrix| matrix.spec.in_features).max().unwrap_or(0);
        let hessian_bytes = widest * widest / 2 * size_of::<f32>();
        let to_read = self.size.num_tokens() * activation_bytes(spec)
            + cache_bytes(&spec.with_shared_cache_layers(), self.size, KvType::F16)
            + hessian_bytes;
        match (to_write.max(to_read), available) {
            (needed, Some(available)) if needed > available => Err(Error::Settings(format!(
                "calibrating int4 needs {:.1} GB of memory, and {:.1} GB is free; add --calibrate off",
                needed as f64 / 1e9,
                available as f64 / 1e9
            ))),
            _ => Ok(()),
        }
    }

    pub fn num_tokens(&self) -> usize {
        self.size.num_tokens()
    }

    /// `progress` is told the tokens written so far.
    pub fn write_text(&self, cpu: &Cpu, progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<u32>>, Error> {
        let size = self.size.of_batch();
        let (limits, blocks) = room(size, size.num_sequences, WRITING_KV_TYPE, cpu);
        let assembler = Assembler { hardware: &Processor, cpu: cpu.with_same_threads(), limits };
        let mut backend = assembler.load(self.model, None, 1)?.with_caches(blocks)?;
        corpus::write(&mut *backend, self.calibration, self.size, progress)
    }

    /// Gives `keep` each matrix that the text passes through, with its name.
    pub fn pack(
        &self,
        cpu: &Cpu,
        text: &[Vec<u32>],
        mut keep: impl FnMut(&str, &Matrix) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // A matrix must be `Sync`, and `keep` need not be, so the step runs on a thread of its own.
        let (sender, receiver) = mpsc::sync_channel(0);
        let cpu = cpu.with_same_threads();
        thread::scope(|scope| {
            let step = thread::Builder::new().spawn_scoped(scope, || self.read_text(cpu, text, sender))?;
            receiver
                .into_iter()
                .try_for_each(|packed: Packed| packed.and_then(|(name, matrix)| keep(&name, &matrix)))?;
            step.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn read_text(&self, cpu: Cpu, text: &[Vec<u32>], sender: SyncSender<Packed>) -> Result<(), Error> {
        let spec = self.model.spec.with_shared_cache_layers();
        let (limits, blocks) = room(self.size, self.size.num_tokens(), KvType::F16, &cpu);
        let capacity = capacity(&spec, limits, blocks, 0);
        let mut batch = Batch::new(&capacity);
        for (sequence, tokens) in text.iter().enumerate() {
            let rows = tokens.iter().map(|&token| (token, Want::Nothing));
            batch.push_with_blocks(0, &self.size.block_table(sequence), rows);
        }
        let outlet = Outlet { sender, is_closed: AtomicBool::new(false) };
        let weights = unread_weights(self.found, |found| Pending { found, outlet: &outlet })?;
        let shard = Shard::new(CpuDevice::new(cpu), &spec, Rank::ALONE, weights, &capacity)?;
        let mut runner = Runner::new(&spec, capacity, vec![shard])?;
        runner.begin_step(&batch)?;
        Ok(runner.finish_blocks(&batch)?)
    }
}

/// The bytes of one token's activations.
fn activation_bytes(spec: &ModelSpec) -> usize {
    shard::values_per_row(spec, Rank::ALONE) * size_of::<f32>()
}

fn cache_bytes(spec: &ModelSpec, size: CorpusSize, kv_type: KvType) -> usize {
    let of_group = |cache: &CacheSpec| match cache {
        CacheSpec::Paged(cache) => size.num_blocks() * kv_block_bytes(cache.heads, cache.layers, kv_type),
        CacheSpec::Recurrent(cache) => size.num_sequences * state_bytes(cache.spec),
    };
    spec.caches.iter().map(of_group).sum()
}

/// Makes room for all sequences of a text at once.
fn room(size: CorpusSize, step_tokens: usize, kv_type: KvType, cpu: &Cpu) -> (StepLimits, BlockCounts) {
    let limits = StepLimits {
        indivisible_rows: 0,
        context: size.len,
        max_batch: size.num_sequences,
        step_tokens,
        workers: cpu.threads(),
        kv_type,
    };
    (limits, BlockCounts { full: size.num_blocks(), window: size.num_blocks(), states: size.num_sequences })
}

/// Where packed matrices go.
struct Outlet {
    sender: SyncSender<Packed>,
    /// Compiling has failed, so the rest of the step packs nothing.
    is_closed: AtomicBool,
}

/// A matrix that is packed when it is multiplied.
struct Pending<'a> {
    found: &'a FoundMatrix,
    outlet: &'a Outlet,
}

impl CpuMatrix for Pending<'_> {
    fn embed(&self, cpu: &mut Cpu, ids: &[u32], out: &mut Rows) {
        self.found.embed(cpu, ids, out);
    }

    fn multiply_in_f32(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        if self.outlet.is_closed.load(Ordering::Relaxed) {
            return out.reset(x.count());
        }
        // The matrix is packed into an arena of its own, which is freed with it.
        let own_arena = &mut cpu.with_same_threads();
        let packed = match self.found.shape(Precision::Int4).format {
            Format::Int4 if x.count() >= FEWEST_ROWS => self.found.pack_calibrated(own_arena, x),
            format => self.found.pack(own_arena, format),
        };
        match &packed {
            Ok(matrix) => cpu.matmul_in_f32(x, matrix, epilogue, out),
            Err(_) => out.reset(x.count()),
        }
        let sent = self.outlet.sender.send(packed.map(|matrix| (self.found.spec.name(), matrix)));
        self.outlet.is_closed.store(sent.is_err(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tailrace_checkpoint::Source;

    use super::*;
    use crate::Model;

    #[test]
    fn too_little_memory_is_refused_with_the_way_to_skip_calibration() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tiny/mistral");
        let model = Model::open(Source::local(&folder).unwrap()).unwrap();
        let (located, calibration) = (model.locate(Some(Precision::Int4)).unwrap(), Calibration::default());
        let calibrator = Calibrator::new(&located, &calibration).unwrap().unwrap();
        let residual_bytes = calibrator.num_tokens() * located.spec.hidden_size * size_of::<f32>();
        let refusal = calibrator.check_memory(Some(residual_bytes)).unwrap_err().to_string();
        assert!(refusal.contains("--calibrate off"), "{refusal}");
        assert!(calibrator.check_memory(Some(100 * residual_bytes)).is_ok() && calibrator.check_memory(None).is_ok());
    }
}
