//! A LoRA adapter: its settings and its tensors. It runs beside its base model, or is merged into it.

#![no_main]

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;

use libfuzzer_sys::Corpus;
use serde::Deserialize;
use tailrace_checkpoint::{Adapter, Source, stays_inside};
use tailrace_fuzz::{Described, allow_refusal, fixture, load_and_run, mutate_json, options, run};
use tailrace_model::{Error, Loaded, Model};

/// The variants from this one on merge the adapter, which takes much longer than to load it.
const FIRST_MERGING_VARIANT: u8 = 240;
/// Each base that stays loaded takes about 7 MB.
const MAX_BASES: usize = 128;

#[derive(Deserialize)]
struct Input {
    /// One of the tests' models.
    base: String,
    adapter: Described,
}

thread_local! {
    static BASES: RefCell<HashMap<(String, u8), Option<Loaded>>> = RefCell::default();
}

fn load(base: &str, variant: u8) -> Result<Loaded, Error> {
    Model::open(Source::local(&fixture(base))?)?.load_with_draft(None, &options(variant))
}

fn run_beside(base: &mut Loaded, adapter: &Path) {
    allow_refusal(base.adapter_loader.inspect(adapter));
    if let Some((weights, _)) = allow_refusal(base.adapter_loader.load(adapter)) {
        run(&mut *base.model, Some(&weights));
    }
}

fn run_merged(base: &str, adapter: &Path, variant: u8) -> Result<(), Error> {
    let source = Source::local(&fixture(base))?.with_adapter(Adapter::local(adapter)?)?;
    let merged = adapter.join("merged");
    Model::open(source)?.compile(&merged, &options(variant), &mut |_, _| ())?;
    load_and_run(&merged, variant);
    Ok(())
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| -> Corpus {
    let Some(Input { base, adapter }) = allow_refusal(serde_json::from_slice(bytes)) else { return Corpus::Reject };
    let is_a_model = stays_inside(&base) && fixture(&base).join("config.json").exists();
    let Some(folder) = adapter.write().filter(|_| is_a_model) else { return Corpus::Reject };
    if adapter.variant >= FIRST_MERGING_VARIANT {
        allow_refusal(run_merged(&base, &folder, adapter.variant));
        return Corpus::Keep;
    }
    let variant = adapter.variant % 8;
    BASES.with_borrow_mut(|bases| {
        if bases.len() > MAX_BASES {
            bases.clear();
        }
        let loaded = bases.entry((base.clone(), variant)).or_insert_with(|| allow_refusal(load(&base, variant)));
        if let Some(loaded) = loaded {
            run_beside(loaded, &folder);
        }
    });
    Corpus::Keep
});
