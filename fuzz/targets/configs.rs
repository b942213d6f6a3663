//! A model's `config.json`, and the settings files of TorchServe and LMI.

#![no_main]

use tailrace_fuzz::{folder_with, hub, load_and_run};
use tailrace_package::Package;

const WEIGHTS: &[u8] = include_bytes!("../../crates/model/tests/tiny/bf16-tied/model.safetensors");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"{") {
        _ = load_and_run(&folder_with(&[("config.json", bytes), ("model.safetensors", WEIGHTS)]));
        return;
    }
    // The model that they name is not opened.
    for name in ["model-config.yaml", "serving.properties"] {
        _ = Package::open(folder_with(&[(name, bytes), ("config.json", b"{}")]).to_str(), &[], &hub());
    }
});
