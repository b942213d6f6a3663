//! Adapters, embeddings, pictures, drafters and the int8 cache.

use std::fs;
use std::path::Path;

use serde_json::json;
use tailrace_backend::{AdapterWeights, Backend, Batch, ImageEncoder, KvType, Output, Tile, Want};
use tailrace_model::{Drafting, Loaded, Options, Precision};

use crate::machine::{AMPLE_MIB, Machine, exact, large_differences, logits, options};
use crate::support::drafts::{draft_and_verify, with_head};
use crate::support::{
    Logits, assert_as_accurate, largest_difference, load, open, random_llama, relative_error, run_adapted, tiny, tokens,
};

fn on_cpu(folder: &Path, options: Options) -> Loaded {
    open(folder).unwrap().load_with_draft(None, &options).unwrap()
}

/// Two sequences with the adapter, around one without.
fn adapted_logits(loaded: &mut Loaded, base: &str) -> Logits {
    let (adapter, _) = loaded.adapter_loader.load(&tiny("../adapters").join(base)).unwrap();
    let tokens = tokens();
    let mut chunks = [40, 20, 9].into_iter();
    let sequences = [&tokens[..44], &tokens[100..124], &tokens[50..63]];
    run_adapted(&mut *loaded.model, &sequences, &[Some(&adapter), None, Some(&adapter)], || chunks.next().unwrap_or(1))
        .concat()
}

#[test]
fn adapters_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB * 2; 2]);
    let bases =
        ["f32-biased", "bf16-tied", "phi3", "gpt2", "gptj", "gpt_neox", "lfm2", "gemma4", "qwen3_5", "deepseek_v3"];
    for (base, shards) in bases.map(|base| (base, 1)).into_iter().chain([("f32-biased", 2), ("deepseek_v3", 2)]) {
        let settings = Options { context: Some(300), ..options(shards, Precision::Exact) };
        let mut loaded = machine.load_all(&tiny(base), settings.clone()).unwrap();
        let expected = adapted_logits(&mut on_cpu(&tiny(base), settings), base);
        assert_eq!(large_differences(&adapted_logits(&mut loaded, base), &expected), [], "{base}");
    }
}

#[test]
fn an_adapter_that_the_gpu_has_no_room_for_is_read_from_the_host() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let settings = Options { context: Some(300), ..exact() };
    let mut loaded = machine.load_all(&tiny("phi3"), settings.clone()).unwrap();
    let expected = adapted_logits(&mut on_cpu(&tiny("phi3"), settings), "phi3");
    let mut copies = |taken: usize| {
        fs::write(machine.file("taken"), taken.to_string()).unwrap();
        let report =
            machine.report(|| assert_eq!(large_differences(&adapted_logits(&mut loaded, "phi3"), &expected), []));
        report.iter().filter(|line| *line == "launch copy_pieces").count()
    };
    assert!(copies(0) > 0);
    assert_eq!(copies(1300 << 20), 0);
}

/// The outputs of two texts in one step, all of whose rows want one.
fn pooled(backend: &mut dyn Backend) -> Logits {
    let tokens = tokens();
    let mut batch = Batch::new(backend.capacity());
    for (first, text) in [(0, &tokens[..40]), (3, &tokens[50..57])] {
        batch.push_with_blocks(0, &[first, first + 1, first + 2], text.iter().map(|&token| (token, Want::Logits)));
    }
    let mut outputs = Vec::new();
    let mut keep = |row, output: Output<'_>| match output {
        Output::Logits(logits) => outputs.push((row, logits.values.to_vec())),
        other => panic!("{other:?}"),
    };
    backend.step_serially(&batch, &mut keep).unwrap();
    outputs.sort_by_key(|&(row, _)| row);
    outputs.into_iter().map(|(_, values)| values).collect()
}

#[test]
fn embedders_and_rerankers_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB; 2]);
    let folders = Vec::from_iter(fs::read_dir(tiny("../embedders")).unwrap().map(|entry| (entry.unwrap().path(), 1)));
    assert!(folders.len() >= 10);
    for (folder, shards) in folders.into_iter().chain([(tiny("../embedders/mpnet"), 2)]) {
        let on_gpu = pooled(&mut *machine.load_all(&folder, options(shards, Precision::Exact)).unwrap().model);
        assert_eq!(large_differences(&on_gpu, &pooled(&mut *on_cpu(&folder, exact()).model)), [], "{folder:?}");
    }
}

fn encode(encoder: &mut dyn ImageEncoder, tile: &Tile, adapter: Option<&AdapterWeights>) -> Vec<f32> {
    encoder.begin(tile, adapter).unwrap();
    std::iter::repeat_with(|| encoder.advance().unwrap()).flatten().next().unwrap().to_vec()
}

#[test]
fn vision_towers_run_on_the_gpu_and_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let mut random = fastrand::Rng::with_seed(1);
    let plain = ["idefics3", "gemma3", "qwen3_vl", "qwen3_5", "gemma4"].map(|name| (name, false));
    for (name, is_adapted) in plain.into_iter().chain([("idefics3", true)]) {
        let folder = tiny("../vision").join(name);
        let ours = machine.load_all(&folder, exact()).unwrap();
        let adapter = is_adapted.then(|| ours.adapter_loader.load(&tiny("../vision/adapter/idefics3")).unwrap().0);
        let [mut ours, mut theirs] = [ours, on_cpu(&folder, exact())].map(|loaded| loaded.vision.unwrap());
        let side = ours.vision.patches.size * ours.vision.patches.merge * 2;
        let tile = Tile { width: side, height: side, rgb: (0..3 * side * side).map(|_| random.u8(..)).collect() };
        let mut encoding = Vec::new();
        let report = machine.report(|| encoding = encode(&mut *ours.encoder, &tile, adapter.as_ref()));
        assert!(report.iter().any(|line| line.starts_with("launch attend")), "{name}");
        assert_eq!(report.iter().any(|line| line == "launch shrink_rows"), is_adapted);
        let error = relative_error(&vec![encoding], &vec![encode(&mut *theirs.encoder, &tile, adapter.as_ref())]);
        assert!(error < 0.002, "{name}: {error}");
    }
}

#[test]
fn a_picture_that_the_gpu_has_no_room_for_is_refused_and_the_next_is_not() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let mut tower = machine.load_all(&tiny("../vision/qwen3_5"), exact()).unwrap().vision.unwrap();
    let side = tower.vision.patches.size * tower.vision.patches.merge;
    let tile = Tile { width: side, height: side, rgb: vec![9; 3 * side * side] };
    fs::write(machine.file("taken"), (2900_usize << 20).to_string()).unwrap();
    assert!(tower.encoder.begin(&tile, None).unwrap_err().to_string().contains("send a smaller one"));
    fs::remove_file(machine.file("taken")).unwrap();
    assert!(encode(&mut *tower.encoder, &tile, None).iter().all(|value| value.is_finite()));
}

#[test]
fn mtp_heads_draft_as_on_the_cpu_but_only_if_they_are_asked_for() {
    let machine = Machine::new(&[AMPLE_MIB * 2; 2]);
    for (name, shards) in [("glm4_moe", 1), ("qwen3_5", 1), ("nemotron_h", 1), ("deepseek_v3", 1), ("qwen3_5", 2)] {
        let folder = with_head(name);
        let settings = Options { drafting: Drafting::Mtp, ..options(shards, Precision::Exact) };
        // From the first token on, two experts of GLM's head would tie.
        let tokens = &tokens()[1..17];
        let ours = draft_and_verify(&mut *machine.load(folder.path(), settings.clone()).unwrap(), tokens);
        let theirs = draft_and_verify(&mut *load(folder.path(), settings).unwrap(), tokens);
        assert_eq!(large_differences(&ours.verified, &theirs.verified), [], "{name}");
        assert_eq!(large_differences(&ours.drafts, &theirs.drafts), [], "{name}");
    }
    assert!(machine.load(with_head("glm4_moe").path(), exact()).unwrap().capacity().drafter.is_none());
}

#[test]
fn a_draft_copy_is_as_near_to_its_model_as_on_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let model = random_llama(json!({"hidden_size": 128, "intermediate_size": 512}));
    let settings = Options { drafting: Drafting::Copy, ..exact() };
    let ours = draft_and_verify(&mut *machine.load(model.path(), settings.clone()).unwrap(), &tokens()[..31]);
    let theirs = draft_and_verify(&mut *load(model.path(), settings).unwrap(), &tokens()[..31]);
    assert_eq!(large_differences(&ours.verified, &theirs.verified), []);
    assert_as_accurate(&ours.drafts, &theirs.drafts, &theirs.verified[1..].to_vec());
    assert!(largest_difference(&ours.drafts, &ours.verified[1..].to_vec()) > 0.05);
}

#[test]
fn an_int8_cache_holds_nearly_twice_as_much_and_is_as_accurate_as_the_cpus() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let with = |kv_type| Options { kv_type: Some(kv_type), ..exact() };
    for name in ["qwen2", "gemma3_text"] {
        let mut backend = machine.load(&tiny(name), with(KvType::Int8)).unwrap();
        let [theirs, exact] = [KvType::Int8, KvType::F16].map(|it| logits(&mut *load(&tiny(name), with(it)).unwrap()));
        assert_as_accurate(&logits(&mut *backend), &theirs, &exact);
    }
    let [int8, f16] = [KvType::Int8, KvType::F16]
        .map(|it| machine.load(&tiny("qwen2"), with(it)).unwrap().capacity().cached_tokens_limit());
    // A head of 32 takes 34 bytes, and not 64.
    assert_eq!(int8 * 34 / 64 / 32, f16 / 32 - 1);
    let refusal = machine.load(&tiny("qwen2"), with(KvType::Int16)).map(drop).unwrap_err().to_string();
    assert!(refusal.contains("a GPU takes --kv f16"), "{refusal}");
}
