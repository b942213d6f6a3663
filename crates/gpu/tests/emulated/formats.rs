//! Quantised files and compiled models, which a GPU unpacks by itself.

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use tailrace_backend::scheme::{Levels, Offsets, ScaleType, Scheme};
use tailrace_gpu::Gpus;
use tailrace_kernels::{Format, Shape};
use tailrace_model::hardware::Hardware;
use tailrace_model::{Options, Precision};

use crate::machine::{AMPLE_MIB, Machine, exact, large_differences, logits, options};
use crate::support::{load, open, random_llama, relative_error, run, tiny, tokens};

fn entries(folder: &str) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(tiny(folder)).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

#[test]
fn quantised_checkpoints_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB; 2]);
    let checkpoints = entries("../formats/quantized");
    assert!(checkpoints.len() >= 19);
    checkpoints.iter().for_each(|folder| machine.assert_like_cpu(folder, 1, Precision::Exact));
    for name in ["modelopt-nvfp4", "gptq-4-act-order"] {
        machine.assert_like_cpu(&tiny("../formats/quantized").join(name), 2, Precision::Exact);
    }
}

#[test]
fn gguf_files_are_much_nearer_to_their_decoded_weights_than_on_a_cpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    for name in ["IQ4_XS", "MXFP4_MOE", "Q2_K", "Q3_K_M", "Q4_1", "Q4_K_M", "Q5_K_M", "Q8_0", "gpt_oss-mxfp4"] {
        let file = tiny(&format!("../formats/gguf/{name}.gguf"));
        let decoded = logits(&mut *load(&file, exact()).unwrap());
        let on_cpu = relative_error(&logits(&mut *load(&file, Options::default()).unwrap()), &decoded);
        let on_gpu = relative_error(&logits(&mut *machine.load(&file, options(1, Precision::Auto)).unwrap()), &decoded);
        assert!(on_gpu < on_cpu / 2.0, "{name}: {on_gpu} against {on_cpu}");
    }
}

#[test]
fn quantised_weights_stay_quantised() {
    let machine = Machine::new(&[AMPLE_MIB]);
    machine.load(&tiny("qwen3"), exact()).unwrap();
    for (file, coding) in [
        ("quantized/fp8-blocks", "e4m3"),
        ("quantized/awq", "nibbles"),
        ("quantized/compressed-nvfp4", "nibbles"),
        ("quantized/mxfp4-experts", "nibbles"),
        ("gguf/Q4_K_M.gguf", "nibbles"),
        ("gguf/Q8_0.gguf", "bytes"),
    ] {
        let mut backend = machine.load(&tiny("../formats").join(file), exact()).unwrap();
        let report = machine.report(|| drop(run(&mut *backend, &[&[1]], || 1)));
        let multiplies_codes = |line: &String| line.ends_with(coding) && !line.contains("embed");
        assert!(
            report.iter().any(multiplies_codes) && !report.iter().any(|line| line.contains("expand")),
            "{file}: {report:?}"
        );
    }

    let bits = |levels, scale, group, offsets| {
        let format = Format::Scaled(Scheme { levels, scale, group, offsets, is_reordered: false });
        let bytes = Gpus::matrix_bytes(Shape { format, out_features: 4096, in_features: 4096, has_bias: false });
        (bytes as f32 * 800.0 / (4096.0 * 4096.0)).floor() / 100.0
    };
    // A group has 16 bits of scale, and 16 more if it has an offset. Each column has 64 bits of its own.
    assert_eq!(bits(Levels::E4m3, ScaleType::F32, 64, Offsets::None), 8.26);
    assert_eq!(bits(Levels::Integer(4), ScaleType::F16, 64, Offsets::ZeroPoints), 4.51);
    assert_eq!(bits(Levels::E2m1, ScaleType::E4m3, 16, Offsets::None), 5.01);

    // A deployment is sized by those formats, and not as if the file were in bf16.
    let model = open(&tiny("../formats/gguf/Q4_K_M.gguf")).unwrap();
    let [expected, in_bf16] = [model.expected_bytes_on::<Gpus>(None).unwrap(), model.bytes_on::<Gpus>(None)];
    assert!(expected < in_bf16 * 2 / 3, "{expected} of {in_bf16}");
}

#[test]
fn the_first_releases_compiled_models_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    for name in ["Q2_K", "Q3_K_M", "Q4_K_M", "exact"] {
        machine.assert_like_cpu(&tiny("../compiled-1").join(name), 1, Precision::Exact);
    }
}

#[test]
fn a_compiled_model_goes_to_the_gpu_as_it_is_stored() {
    let machine = Machine::new(&[AMPLE_MIB]);
    // The last matrix but one takes more than one batch.
    let sizes = json!({"hidden_size": 1024, "intermediate_size": 6000, "num_hidden_layers": 1});
    let compiled = tempfile::tempdir().unwrap();
    let stored_bytes = open(random_llama(sizes).path())
        .unwrap()
        .compile(compiled.path(), &Options::default(), &mut |_, _| ())
        .unwrap();
    machine.load(&tiny("qwen3"), exact()).unwrap();

    let mut backend = None;
    let report = machine.report(|| backend = machine.load(compiled.path(), exact()).ok());
    let uploads = Vec::from_iter(report.iter().filter_map(|line| line.strip_prefix("upload ")?.parse::<usize>().ok()));
    // It is stored in 12 bits, and would be 16 had the CPU unpacked it. The emulator takes only pinned memory.
    assert!(uploads.iter().sum::<usize>().abs_diff(stored_bytes) < stored_bytes / 50, "{uploads:?} for {stored_bytes}");
    assert!(uploads.iter().all(|&bytes| bytes < stored_bytes * 3 / 4), "{uploads:?}");

    let prompt = &tokens()[..3];
    let on_cpu = run(&mut *load(compiled.path(), exact()).unwrap(), &[prompt], || 3).remove(0);
    assert_eq!(large_differences(&run(&mut *backend.unwrap(), &[prompt], || 3).remove(0), &on_cpu), []);
}
