//! What a step launches and copies, as the emulator counts it.

use std::fs;
use std::sync::atomic::Ordering;

use serde_json::json;
use tailrace_backend::{Backend, Batch, Filters, Output, Want};
use tailrace_model::{Drafting, Options, Precision};

use crate::machine::{AMPLE_MIB, Machine, TOLERANCE, exact, large_differences, options};
use crate::support::{self, MODELS, edited, load, open, random_llama, run, tiny, tokens};

const STREAMS: u32 = 64;

/// Has each stream sample its token at `position`, with the filters that chat models come with.
fn decode(backend: &mut dyn Backend, streams: u32, position: usize) {
    let mut batch = Batch::new(backend.capacity());
    for stream in 0..streams {
        batch.push_with_blocks(position, &[stream], [((stream + position as u32) % 70, Want::Draw)]);
        let uniform = f64::from(stream) / f64::from(streams);
        batch.push_draw().filters =
            Filters { scale: Some(2.0), top_k: Some(20), top_p: Some(0.9), uniform, ..Filters::default() };
    }
    let mut num_drawn = 0;
    backend.step_serially(&batch, &mut |_, output| num_drawn += u32::from(matches!(output, Output::Drawn(_)))).unwrap();
    assert_eq!(num_drawn, streams);
}

#[test]
fn a_sampled_step_of_64_streams_is_one_graph_that_copies_back_a_kilobyte() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let wide = random_llama(json!({"vocab_size": 20_000, "num_hidden_layers": 1}));
    let families =
        ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4", "nemotron_h", "qwen4_moe"].map(tiny);
    for model in [wide.path().to_owned()].into_iter().chain(families) {
        let mut backend = machine.load(&model, exact()).unwrap();
        (0..3).for_each(|position| decode(&mut *backend, STREAMS, position));
        let mut report = machine.report(|| decode(&mut *backend, STREAMS, 3));
        report.retain(|line| !line.starts_with("upload"));
        assert_eq!(report, ["graph", "download 1024"], "{model:?}");
    }
}

#[test]
fn greedy_steps_replay_as_graphs_and_take_the_cpus_tokens() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let tokens = tokens();
    let expected = run(&mut *load(&tiny("qwen3"), exact()).unwrap(), &[&tokens[..26]], || 26);
    let mut backend = machine.load(&tiny("qwen3"), exact()).unwrap();
    let mut batch = Batch::new(backend.capacity());
    let report = machine.report(|| {
        for positions in [0..10, 10..20].into_iter().chain((20..26).map(|at| at..at + 1)) {
            batch.clear();
            let want = |at| if at + 1 == positions.end && at > 10 { Want::ArgMax } else { Want::Nothing };
            batch.push_with_blocks(positions.start, &[3, 1], positions.clone().map(|at| (tokens[at], want(at))));
            let mut check = |row: usize, output: Output<'_>| {
                let (Output::ArgMax(id), expected) = (output, &expected[0][positions.start + row]) else { panic!() };
                assert!(expected.iter().all(|&logit| logit < expected[id as usize] + TOLERANCE));
            };
            backend.step_serially(&batch, &mut check).unwrap();
        }
    });
    let count = |text: &str| report.iter().filter(|line| line.starts_with(text)).count();
    // The first step of a token is only seen.
    assert_eq!([count("graph"), count("download 16"), count("download")], [5, 7, 7]);
}

/// What the second of three layers launches in a step of one sequence.
fn launches_of_a_layer(machine: &Machine, precision: Precision, rows: usize) -> Vec<String> {
    // So many heads fill a GPU with a short prompt, as a long one does with fewer.
    let sizes = json!({"num_hidden_layers": 3, "num_attention_heads": 128, "num_key_value_heads": 128, "head_dim": 2});
    let mut backend = machine.load(random_llama(sizes).path(), options(1, precision)).unwrap();
    let report = machine.report(|| drop(run(&mut *backend, &[&[7].repeat(rows)], || rows)));
    let names = Vec::from_iter(report.iter().map(|line| line.trim_start_matches("launch ").to_owned()));
    let norms = Vec::from_iter((0..names.len()).filter(|&index| names[index] == "add_and_norm"));
    names[norms[2]..norms[4]].to_vec()
}

#[test]
fn a_layer_has_no_kernel_that_only_moves_its_activations() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    assert_eq!(
        launches_of_a_layer(&machine, Precision::Exact, 290).join(", "),
        "add_and_norm, gemm f32, rotate_heads, attend_32, gemm f32, add_and_norm, gemm f32, finish_product, gemm f32"
    );
    assert_eq!(
        launches_of_a_layer(&machine, Precision::Bf16, 290).join(", "),
        "add_and_norm, gemm f16, rotate_heads, attend_32, gemm f32, add_and_norm, gemm f16, finish_product, gemm f16"
    );
    // One row's gate is spread over many blocks, so its halves take a kernel of their own.
    assert_eq!(
        launches_of_a_layer(&machine, Precision::Exact, 1).join(", "),
        "add_and_norm, multiply_f16, rotate_heads, attend_32, multiply_f16, add_and_norm, multiply_f16, \
         copy_rows, multiply_f16"
    );
}

#[test]
fn a_capture_that_fails_is_counted_and_its_step_still_runs() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let mut backend = machine.load(&tiny("qwen3"), exact()).unwrap();
    let failures = backend.placement().failed_graph_captures;
    let mut counts = |file: &str, text: &str, streams| {
        fs::write(machine.file(file), text).unwrap();
        let report = machine.report(|| (0..4).for_each(|position| decode(&mut *backend, streams, position)));
        fs::remove_file(machine.file(file)).unwrap();
        (report.iter().filter(|line| *line == "graph").count(), failures.load(Ordering::Relaxed))
    };
    assert_eq!(counts("taken", "0", 1), (3, 0));
    assert_eq!(counts("no-graphs", "", 2), (0, 1));
    assert_eq!(counts("taken", &(1300 << 20).to_string(), 3), (0, 2));
}

#[test]
fn a_weight_that_is_not_finite_fails_its_own_sequence_and_no_later_one() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let folder = edited("f32-biased", json!({}));
    let path = folder.path().join("model.safetensors");
    let config = support::read_json(&folder.path().join("config.json"));
    let mut file = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&file[8..data]).unwrap();
    let table = data + header["model.embed_tokens.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
    file[table + 5 * 4 * config["hidden_size"].as_u64().unwrap() as usize..][..4]
        .copy_from_slice(&f32::INFINITY.to_le_bytes());
    fs::write(path, file).unwrap();

    let mut backend = machine.load(folder.path(), exact()).unwrap();
    let mut are_finite = |sequences: &[(u32, &[u32])]| {
        let mut batch = Batch::new(backend.capacity());
        let mut found = Vec::new();
        for (block, tokens) in sequences {
            batch.push_with_blocks(0, &[*block], tokens.iter().map(|&token| (token, Want::ArgMax)));
        }
        let mut note = |row, output: Output<'_>| found.push((row, !matches!(output, Output::NotFinite)));
        backend.step_serially(&batch, &mut note).unwrap();
        // Sequences finish on different threads, in any order.
        found.sort_unstable();
        Vec::from_iter(found.into_iter().map(|(_, is_finite)| is_finite))
    };
    assert_eq!(are_finite(&[(0, &[1, 5, 2]), (1, &[1, 2])]), [true, false, false, true, true]);
    assert_eq!(are_finite(&[(0, &[3])]), [true]);
}

#[test]
fn a_gpu_that_fails_ends_the_step_on_all() {
    let machine = Machine::new(&[AMPLE_MIB; 2]);
    let mut backend = machine.load(&tiny(MODELS[0]), options(2, Precision::Exact)).unwrap();
    let mut batch = Batch::new(backend.capacity());
    batch.push_with_blocks(0, &[0], [(1, Want::ArgMax)]);
    fs::write(machine.file("unplugged"), "").unwrap();
    for _ in 0..2 {
        let error = backend.step_serially(&batch, &mut |_, output| panic!("{output:?}")).unwrap_err();
        assert!(error.to_string().contains("an illegal memory access"), "{error}");
    }
}

#[test]
fn a_long_sequence_is_split_beside_a_prompt_that_is_not() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let sizes = json!({"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048});
    let model = random_llama(sizes);
    let options = Options { context: Some(2048), max_batch: 1000, ..exact() };
    let step = |backend: &mut dyn Backend| {
        let mut batch = Batch::new(backend.capacity());
        let row = |position: u32, end: u32| {
            (position * position % 70, if position + 1 == end { Want::Logits } else { Want::Nothing })
        };
        let long = Vec::from_iter(0..100);
        batch.push_with_blocks(0, &long, (0..1500).map(|position| row(position, 0)));
        backend.step_serially(&batch, &mut |_, _| ()).unwrap();
        batch.clear();
        // The first has 47 spans, which is more than a warp has lanes, and the second one.
        batch.push_with_blocks(1500, &long, [row(1500, 1501)]);
        batch.push_with_blocks(0, &[100, 101], (0..20).map(|position| row(position, 20)));
        let mut logits = vec![Vec::new(); 2];
        let mut keep = |row: usize, output: Output<'_>| {
            let Output::Logits(output) = output else { panic!("{output:?}") };
            logits[row.min(1)] = output.values.to_vec();
        };
        backend.step_serially(&batch, &mut keep).unwrap();
        logits
    };
    let expected = step(&mut *open(model.path()).unwrap().load(&options).unwrap());
    let mut backend = machine.load_all(model.path(), options).unwrap().model;
    let report = machine.report(|| assert_eq!(large_differences(&step(&mut *backend), &expected), []));
    assert!(report.contains(&"launch merge_parts".to_owned()));
}

#[test]
fn the_steps_of_an_mtp_head_replay_whichever_slots_they_use() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let folder = support::drafts::with_head("glm4_moe");
    let mut backend = machine.load(folder.path(), Options { drafting: Drafting::Mtp, ..exact() }).unwrap();
    let caches = backend.capacity().caches.clone();
    let mut batch = Batch::new(backend.capacity());
    let mut step = |position: u32| {
        support::drafts::fill(&mut batch, &caches, position as usize, &[7], [position, position + 1]);
        backend.step_serially(&batch, &mut |_, _| ()).unwrap();
    };
    (0..3).for_each(&mut step);
    let report = machine.report(|| step(3));
    assert!(!report.iter().any(|line| line.starts_with("launch")), "{report:?}");
}
