//! Loads a model and runs it.

use std::num::NonZero;
use std::path::Path;
use std::sync::LazyLock;

use tailrace_backend::{AdapterWeights, Backend, Batch, Want};
use tailrace_checkpoint::Source;
use tailrace_model::{Error, Isa, Model, Options, Precision, Shards};

use crate::allow_refusal;

/// The defaults are made once, since they read the machine's topology.
static SMALL: LazyLock<Options> = LazyLock::new(|| Options {
    threads: 1,
    topology: None,
    kv_cache_bytes: Some(1 << 20),
    max_batch: 1,
    calibration: None,
    ..Options::default()
});

/// Options for a small load. The bits of `variant` choose the precision, the shards and the instruction set.
pub fn options(variant: u8) -> Options {
    let precisions = [Precision::Auto, Precision::Exact, Precision::Int8, Precision::Int4];
    Options {
        precision: Some(precisions[usize::from(variant & 3)]),
        shards: if variant & 4 == 0 { Shards::AsNeeded } else { Shards::Exactly(NonZero::new(2).unwrap()) },
        isa: (variant & 8 != 0).then_some(Isa::PORTABLE),
        ..SMALL.clone()
    }
}

/// Whatever loads must also run.
pub fn load_and_run(path: &Path, variant: u8) {
    let load = || -> Result<_, Error> {
        let model = Model::open(Source::local(path)?)?;
        _ = model.text_files();
        model.load(&options(variant))
    };
    if let Some(mut backend) = allow_refusal(load()) {
        run(&mut *backend, None);
    }
}

/// Runs a prompt that has the first token and the last, which reach both ends of every table.
pub fn run(backend: &mut dyn Backend, adapter: Option<&AdapterWeights>) {
    let capacity = backend.capacity();
    let rows = [(capacity.vocab_size as u32 - 1, Want::Logits), (0, Want::Logits)];
    let mut batch = Batch::new(capacity);
    batch.push_with_blocks(0, &[0], rows.into_iter().take(capacity.context));
    batch.set_adapter(adapter);
    backend.step(&batch, &|_, _, _| ()).unwrap();
}
