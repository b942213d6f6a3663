//! The forward pass against transformers, and against itself in other batches.

mod support;

use std::fs;

use fastrand::Rng;
use serde_json::json;
use support::{MODELS, assert_refused, edited, load, logits_of, read_json, run, tiny, tokens};
use tailrace_model::{Batch, Isa, Options, Output, Precision, Want};

/// Logits are about 1 in size, and f16 keys and values keep 11 bits.
const TOLERANCE: f64 = 0.01;

#[test]
fn logits_match_transformers() {
    for name in MODELS {
        let expected = read_json(&tiny(name).join("expected.json"));
        let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
        for isa in Isa::available() {
            let mut backend = load(&tiny(name), Options { isa, ..Options::default() }).unwrap();
            let logits = run(&mut *backend, &[&tokens], || 150).remove(0);
            for (position, row) in expected["logits"].as_object().unwrap() {
                let pairs = logits[position.parse::<usize>().unwrap()].iter().zip(row.as_array().unwrap());
                let errors: Vec<_> =
                    pairs.map(|(&ours, theirs)| (f64::from(ours) - theirs.as_f64().unwrap()).abs()).collect();
                assert!(
                    errors.len() == 70 && errors.iter().all(|&error| error < TOLERANCE),
                    "{name} {isa} at {position}: {errors:?}"
                );
            }
        }
    }
}

#[test]
fn logits_are_the_same_bits_in_any_batch_chunks_and_threads() {
    let (tokens, mut rng) = (tokens(), Rng::with_seed(1));
    let exact = MODELS.map(|name| (name, None));
    let rounded = [(MODELS[1], Some(Precision::Int8)), (MODELS[2], Some(Precision::Int4))];
    let cases = exact.into_iter().chain(rounded).flat_map(|case| Isa::available().map(move |isa| (case, isa)));
    for ((name, precision), isa) in cases {
        let backend = |threads| load(&tiny(name), Options { precision, isa, threads, ..Options::default() }).unwrap();
        let alone = run(&mut *backend(1), &[&tokens], || 150).remove(0);
        for (threads, chunk) in [(1, 1), (2, 5), (3, 16), (5, 37)] {
            let mut backend = backend(threads);
            assert!(run(&mut *backend, &[&tokens], || chunk)[0] == alone, "{name} {isa} in chunks of {chunk}");
            let mut company: Vec<&[u32]> = (0..8).map(|_| &tokens[rng.usize(1..299)..]).collect();
            company[threads] = &tokens;
            let together = run(&mut *backend, &company, || [0, 1, 1, rng.usize(..24)][rng.usize(..4)]);
            assert!(together[threads] == alone, "{name} {isa} in company on {threads} threads");
        }
    }
}

#[test]
fn rows_that_want_nothing_change_nothing() {
    let (tokens, all) = (tokens(), logits_of(&tiny(MODELS[0])).unwrap());
    let mut backend = load(&tiny(MODELS[0]), Options::default()).unwrap();
    let want = |position| match position {
        20 => Want::ArgMax,
        36 => Want::Logits,
        _ => Want::Nothing,
    };
    let (mut batch, mut seen) = (Batch::new(backend.capacity()), Vec::new());
    for positions in [0..10, 10..37] {
        batch.clear();
        batch.push(positions.start, &[2, 0, 1], positions.clone().map(|at| (tokens[at], want(at))));
        backend.step(&batch, &mut |row, output| {
            let expected = &all[positions.start + row];
            seen.push(positions.start + row);
            match output {
                Output::ArgMax(id) => assert!(expected.iter().all(|&logit| logit <= expected[id as usize])),
                Output::Logits(logits) => assert_eq!(logits.values, expected),
                Output::NotFinite => panic!(),
            }
        });
    }
    assert_eq!(seen, [20, 36]);
}

#[test]
fn every_spelling_of_rope_gives_the_same_logits() {
    let with = |changes| logits_of(edited("bf16-tied", changes).path()).unwrap();
    let old = |scaling| json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": scaling});
    let scaled = with(json!({}));
    assert!(with(old(json!({"type": "linear", "factor": 2}))) == scaled);
    assert!(with(old(json!({"rope_type": "linear", "factor": 2.0}))) == scaled);
    let unscaled = with(old(json!(null)));
    assert!(unscaled != scaled);
    assert!(with(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 500}})) == unscaled);
    assert!(with(json!({"rope_parameters": null})) != unscaled);
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let (folder, clean) = (edited("bf16-tied", json!({})), logits_of(&tiny("bf16-tied")));
    let path = folder.path().join("config.json");
    let windows = format!("\u{feff}{}\r\n\r\n", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    for bytes in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&path, bytes).unwrap();
        assert!(logits_of(folder.path()) == clean);
    }
}

#[test]
fn an_unusable_config_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"rope_scaling": {"type": "wobbly", "factor": 2}}), "`wobbly` is not supported"),
        (json!({"model_type": "mamba"}), "`mamba` is not supported; supported: llama"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"hidden_act": "gelu"}), "`gelu`"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "gptq"),
        (json!({"tie_word_embeddings": false}), "no tensor `lm_head.weight`"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` must be from 1"),
        (json!({"num_key_value_heads": 4}), "cannot share"),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"intermediate_size": 73}), "gate_proj.weight` has the shape [72, 48]"),
    ] {
        assert_refused(edited("bf16-tied", changes), cause);
    }
}

#[test]
fn the_index_decides_where_each_tensor_comes_from() {
    let folder = edited("f16-sharded", json!({}));
    fs::copy(tiny("bf16-tied").join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    assert!(logits_of(folder.path()).unwrap() == logits_of(&tiny("f16-sharded")).unwrap());
    fs::remove_file(folder.path().join("model-00002-of-00002.safetensors")).unwrap();
    assert_refused(&folder, "has no model-00002-of-00002.safetensors");
    let escape = json!({"weight_map": {"lm_head.weight": "../model.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), escape.to_string()).unwrap();
    assert_refused(&folder, "outside");
}

#[test]
fn damaged_weights_are_refused_by_name() {
    let folder = edited("bf16-tied", json!({}));
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], "model.safetensors: cut off"),
        (&whole[..100], "model.safetensors: cut off"),
        (b"", "model.safetensors: cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{]", "damaged safetensors header"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&folder, cause);
    }
}
