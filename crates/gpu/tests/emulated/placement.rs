//! Finding GPUs, and choosing among them.

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use tailrace_backend::BLOCK_TOKENS;
use tailrace_gpu::{Gpus, Search};
use tailrace_kernels::Cpu;
use tailrace_model::hardware::{Hardware, Memory};
use tailrace_model::{Error, Isa, Options, Precision, Shards};
use tempfile::TempDir;

use crate::machine::{AMPLE_MIB, Machine, install, options, search};
use crate::support::{random_llama, tiny};

/// A block has keys and values of 16 tokens in 15 layers, for 2 heads that are padded to 32.
const BLOCK_BYTES: usize = 2 * 16 * 15 * 2 * 32 * size_of::<u16>();
/// What a GPU holds back for the model below, and that model's weights.
const HELD_BACK_MIB: usize = 1067;
const WEIGHTS_MIB: usize = 26;

/// 8,192 tokens of it take 30 MiB, and its whole context four times that.
fn model() -> TempDir {
    random_llama(json!({
        "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 15, "tie_word_embeddings": true,
        "max_position_embeddings": 32_768,
    }))
}

/// A GPU that has so much to spare for a cache, if it holds the whole model.
fn with_spare(mebibytes: usize) -> usize {
    HELD_BACK_MIB + WEIGHTS_MIB + mebibytes
}

/// The shards that the model gets, and the tokens of its cache.
fn placed(machine: &Machine, options: Options) -> Result<(usize, usize), Error> {
    let backend = machine.load_all(model().path(), options)?.model;
    Ok((backend.placement().shards, backend.capacity().cached_tokens_limit()))
}

fn lacking_nccl(mebibytes: &[usize]) -> Machine {
    let machine = Machine::new(mebibytes);
    // An empty file, so that a library of the machine's own cannot stand in.
    fs::remove_file(machine.file("libnccl.so.2")).unwrap();
    fs::write(machine.file("libnccl.so.2"), "").unwrap();
    machine
}

#[test]
fn a_model_takes_the_fewest_gpus_that_hold_it_and_a_useful_context() {
    let roomy = Machine::new(&[with_spare(80); 3]);
    assert!(matches!(placed(&roomy, Options::default()), Ok((1, 8192..))));
    assert!(matches!(placed(&roomy, Options { context: Some(32_768), ..Options::default() }), Ok((2, 32_768..))));
    let all = Options { shards: Shards::AtMost(NonZero::new(12).unwrap()), ..Options::default() };
    assert!(matches!(placed(&roomy, all), Ok((3, _))));

    let tight = Machine::new(&[with_spare(20); 3]);
    assert!(matches!(placed(&tight, Options::default()), Ok((2, 8192..))));
    assert!(matches!(placed(&tight, Options { kv_cache_bytes: Some(1 << 17), ..Options::default() }), Ok((1, _))));

    let small = Machine::new(&[with_spare(0) - 3]);
    let Err(Error::UnfitDevice(cause)) = placed(&small, Options::default()) else { panic!() };
    assert!(cause.contains("of GPU memory") && cause.contains("use --weights int8"), "{cause}");
    let Err(Error::UnfitDevice(cause)) = placed(&small, options(2, Precision::Exact)) else { panic!() };
    assert!(cause.contains("needs as many GPUs, and there are 1"), "{cause}");
}

#[test]
fn without_nccl_a_model_that_fits_one_gpu_runs_there() {
    assert!(matches!(placed(&lacking_nccl(&[with_spare(20); 2]), Options::default()), Ok((1, _))));
    let Err(Error::UnfitDevice(cause)) = placed(&lacking_nccl(&[with_spare(0) - 6; 2]), Options::default()) else {
        panic!()
    };
    assert!(cause.contains("libnccl.so.2"), "{cause}");
}

#[test]
fn a_busy_gpu_is_passed_over() {
    let machine = Machine::new(&[100, with_spare(80), with_spare(400), with_spare(398)]);
    let Memory::Own(free) = machine.gpus.memory().unwrap() else { panic!() };
    assert_eq!(free, [with_spare(400), with_spare(398), with_spare(80), 100].map(|mebibytes| mebibytes << 20));
    assert!(matches!(placed(&machine, Options::default()), Ok((1, 80_000..))));
}

#[test]
fn the_cache_takes_nine_tenths_of_what_is_free_once_the_weights_are_loaded() {
    let cache_bytes = |spare: usize, overhead: usize| {
        let machine = Machine::with(&[with_spare(spare)], &[("overhead", &overhead.to_string())]);
        placed(&machine, Options::default()).unwrap().1 / BLOCK_TOKENS * BLOCK_BYTES
    };
    let usual = cache_bytes(200, 0);
    assert!((cache_bytes(300, 0) - usual).abs_diff(90 << 20) < 1 << 20);
    // The 61 matrices and 31 vectors take up to a MiB more each than the plan says.
    assert!((60 << 20..95 << 20).contains(&(usual - cache_bytes(200, 1 << 20))));
}

#[test]
fn a_driver_that_does_not_work_is_a_fault_only_if_there_is_a_gpu() {
    let find = |change: &dyn Fn(&Path), has_device_file| {
        let folder = install(&[AMPLE_MIB]);
        change(folder.path());
        match Gpus::find(Search { has_device_file, ..search(folder.path()) }, None).map(drop).unwrap_err() {
            Error::NoDevice(cause) => format!("none: {cause}"),
            Error::Device(cause) => format!("fault: {cause}"),
            other => panic!("{other}"),
        }
    };
    let damaged = |folder: &Path| fs::write(folder.join("libcuda.so.1"), "").unwrap();
    let status = |status: &'static str| move |folder: &Path| fs::write(folder.join("status"), status).unwrap();
    assert!(find(&damaged, false).starts_with("none: cannot load libcuda.so.1"));
    assert!(find(&damaged, true).starts_with("fault: cannot load libcuda.so.1"));
    assert!(find(&status("34"), false).starts_with("none: libcuda.so.1 is the CUDA toolkit's stub"));
    assert!(find(&status("34"), true).starts_with("fault: libcuda.so.1 is the CUDA toolkit's stub"));
    assert!(find(&status("100"), true).starts_with("none: "));
    // The library and the kernel's driver are of different versions.
    assert!(find(&status("803"), false).starts_with("fault: cuInit failed"));
}

#[test]
fn the_driver_is_sought_where_kubernetes_mounts_it() {
    assert!(Search::from_env().usual.contains(&"/usr/local/nvidia/lib64".into()));
}

#[test]
fn nccl_has_a_deadline() {
    let mut machine = Machine::with(&[AMPLE_MIB; 2], &[("stuck", "")]);
    machine.gpus.nccl_deadline = Duration::from_millis(50);
    let Err(Error::Device(cause)) = machine.load(&tiny("qwen3"), options(2, Precision::Exact)) else { panic!() };
    assert!(cause.starts_with("NCCL has not connected 2 GPUs within 50ms"), "{cause}");
}

fn compilations(machine: &Machine) -> usize {
    fs::read_to_string(machine.file("compilations")).unwrap().lines().count()
}

#[test]
fn kernels_are_compiled_once_and_again_if_their_file_is_damaged() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let cpu = Cpu::new(Isa::PORTABLE, 1).unwrap();
    let start = || machine.find(true).open(1, Precision::Exact, &cpu).map(|_| compilations(&machine)).unwrap();
    assert_eq!([start(), start()], [1, 1]);
    let cached = fs::read_dir(machine.file("cache")).unwrap().next().unwrap().unwrap().path();
    assert!(cached.to_str().unwrap().ends_with("-sm_90-nvrtc12.0"));
    fs::write(&cached, &fs::read(&cached).unwrap()[1..]).unwrap();
    assert_eq!([start(), start()], [2, 2]);
}

#[test]
fn more_gpus_and_a_draft_repeat_neither_compiling_nor_checking() {
    let machine = Machine::new(&[AMPLE_MIB; 2]);
    let cpu = Cpu::new(Isa::PORTABLE, 1).unwrap();
    let gpus = machine.find(false);
    // Only the check downloads anything.
    let report = |shards| machine.report(|| gpus.open(shards, Precision::Exact, &cpu).map(drop).unwrap()).join("\n");
    let together = report(2);
    let alone = report(1);
    let again = report(1);
    assert!(together.contains("download") && !together.contains("graph"));
    assert!(alone.contains("graph"), "{alone}");
    assert_eq!(again, "");
    assert_eq!(compilations(&machine), 1);
}
