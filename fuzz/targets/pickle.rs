//! A PyTorch checkpoint, in the zip format or the older one.

#![no_main]

use tailrace_fuzz::{folder_with, load_and_run};

const CONFIG: &[u8] = include_bytes!("../../crates/model/tests/tiny/bf16-tied/config.json");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    load_and_run(&folder_with(&[("config.json", CONFIG), ("pytorch_model.bin", bytes)]), 0);
});
