//! A quantised safetensors checkpoint: its `quantization_config`, and its tensors' types, shapes and elements.

#![no_main]

use libfuzzer_sys::Corpus;
use tailrace_fuzz::{Described, allow_refusal, load_and_run, mutate_json};

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| -> Corpus {
    let Some(model) = allow_refusal(serde_json::from_slice::<Described>(bytes)) else { return Corpus::Reject };
    let Some(folder) = model.write() else { return Corpus::Reject };
    load_and_run(&folder, model.variant);
    Corpus::Keep
});
