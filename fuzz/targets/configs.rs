//! The settings of a model of any family beside its tensors, and the settings files of TorchServe and LMI.

#![no_main]

use libfuzzer_sys::Corpus;
use tailrace_fuzz::{Described, allow_refusal, folder_with, hub, load_and_run, mutate_json};
use tailrace_package::Package;

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| -> Corpus {
    if bytes.starts_with(b"{") {
        let Some(model) = allow_refusal(serde_json::from_slice::<Described>(bytes)) else { return Corpus::Reject };
        let Some(folder) = model.write() else { return Corpus::Reject };
        load_and_run(&folder, model.variant);
        return Corpus::Keep;
    }
    // The model that they name is not opened.
    for name in ["model-config.yaml", "serving.properties"] {
        _ = Package::open(folder_with(&[(name, bytes), ("config.json", b"{}")]).to_str(), &[], &hub());
    }
    Corpus::Keep
});
