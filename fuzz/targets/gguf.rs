//! A GGUF file: its settings, its tokenizer and its tensors.

#![no_main]

use tailrace_fuzz::{folder_with, load_and_run};

/// This stands in for the tensors' data, which the seeds leave out so that mutations fall on the header.
static FILLING: [u8; 128 << 10] = [0xbc; _];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&variant, header)) = bytes.split_first() else { return };
    let is_cut_off = variant >= 128;
    let file = [header, if is_cut_off { &[] } else { &FILLING }].concat();
    load_and_run(&folder_with(&[("model.gguf", &file)]).join("model.gguf"), variant);
});
