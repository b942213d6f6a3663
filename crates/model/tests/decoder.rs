//! The forward pass against transformers, and against itself in other batches.

mod support;

use std::fs;

use fastrand::Rng;
use serde_json::json;
use support::{
    CLASSIFIERS, FAMILIES, MODELS, assert_matches, assert_refused, edited, load, logits_of, on_each_isa, open, run,
    tiny, tokens,
};
use tailrace_backend::{Batch, Output, Want};
use tailrace_model::{Options, Precision};

#[test]
fn logits_match_transformers() {
    for (name, isa) in on_each_isa(MODELS.into_iter().chain(FAMILIES)) {
        let mut backend = load(&tiny(name), Options { isa: Some(isa), ..Options::default() }).unwrap();
        assert_matches(&tiny(name).join("expected.json"), isa, |tokens| {
            run(&mut *backend, &[tokens], || 150).remove(0)
        });
    }
}

#[test]
fn classifiers_match_transformers_alone_and_in_company() {
    for (name, isa) in on_each_isa(CLASSIFIERS) {
        let mut backend = load(&tiny(name), Options { isa: Some(isa), ..Options::default() }).unwrap();
        let mut classify = |texts: &[&[u32]]| support::classify(&mut *backend, texts);
        assert_matches(&tiny(name).join("expected.json"), isa, |tokens| {
            assert_eq!(classify(&[&tokens[9..50], &tokens[..70]]), classify(&[&tokens[..70]]));
            (1..=tokens.len()).map(|len| classify(&[&tokens[..len]])).collect()
        });
    }
}

#[test]
fn every_family_gives_the_same_bits_in_decode_in_company_and_compiled() {
    let tokens = tokens();
    let mut rng = Rng::with_seed(2);
    let compiled = tempfile::tempdir().unwrap();
    for (name, precision) in FAMILIES.into_iter().flat_map(|name| [(name, Precision::Exact), (name, Precision::Int8)]) {
        let options = |threads| Options { precision: Some(precision), threads, ..Options::default() };
        let prefilled = run(&mut *load(&tiny(name), options(1)).unwrap(), &[&tokens], || 150).remove(0);
        open(&tiny(name)).unwrap().compile(compiled.path(), &options(2), &mut |_, _| ()).unwrap();
        let mut backend = load(compiled.path(), options(2)).unwrap();
        assert!(run(&mut *backend, &[&tokens], || 1)[0] == prefilled, "{name} {precision} in decode");
        let together = run(&mut *backend, &[&tokens[50..], &tokens, &tokens[200..]], || rng.usize(..40));
        assert!(together[1] == prefilled, "{name} {precision} in company");
    }
}

#[test]
fn logits_are_the_same_bits_in_any_batch_chunks_and_threads() {
    let tokens = tokens();
    let mut rng = Rng::with_seed(1);
    let exact = MODELS.map(|name| (name, None));
    let rounded = [(MODELS[1], Some(Precision::Int8)), (MODELS[2], Some(Precision::Int4))];
    let cases = on_each_isa(exact.into_iter().chain(rounded));
    for ((name, precision), isa) in cases {
        let backend =
            |threads| load(&tiny(name), Options { precision, isa: Some(isa), threads, ..Options::default() }).unwrap();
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
    let tokens = tokens();
    let want = |position| match position {
        20 => Want::ArgMax,
        35 | 36 => Want::Logits,
        _ => Want::Nothing,
    };
    for name in FAMILIES {
        let all = logits_of(&tiny(name)).unwrap();
        let mut backend = load(&tiny(name), Options::default()).unwrap();
        let mut batch = Batch::new(backend.capacity());
        let mut seen = Vec::new();
        for positions in [0..10, 10..37] {
            batch.clear();
            batch.push_with_blocks(0, &[3], [(1, Want::Nothing)]);
            batch.push_with_blocks(positions.start, &[2, 0, 1], positions.clone().map(|at| (tokens[at], want(at))));
            let mut check = |row: usize, output: Output<'_>| {
                let position = positions.start + row - 1;
                let expected = &all[position];
                seen.push(position);
                match output {
                    Output::ArgMax(id) => {
                        assert!(expected.iter().all(|&logit| logit <= expected[id as usize]), "{name}")
                    }
                    Output::Logits(logits) => assert_eq!(logits.values, expected, "{name}"),
                    other => panic!("{other:?}"),
                }
            };
            backend.step_serially(&batch, &mut check).unwrap();
        }
        assert_eq!(seen, [20, 35, 36]);
    }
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
fn configs_from_older_transformers_give_the_same_logits() {
    let phi3 = json!({"type": "su", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 7.0]});
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 64});
    for (name, mut old) in [
        ("gpt_neox", json!({"rotary_pct": 0.5, "rotary_emb_base": 100})),
        ("qwen2", json!({"layer_types": null, "rope_theta": 400, "rope_scaling": yarn, "max_position_embeddings": 64})),
        ("phi3", json!({"rope_theta": 300, "partial_rotary_factor": 0.75, "rope_scaling": phi3})),
        ("gemma2", json!({"layer_types": null, "hidden_act": "gelu"})),
        (
            "gemma3_text",
            json!({
                "layer_types": null, "sliding_window_pattern": 2, "rope_theta": 900, "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 4},
            }),
        ),
    ] {
        old["rope_parameters"] = json!(null);
        let logits =
            |folder: &std::path::Path| run(&mut *load(folder, Options::default()).unwrap(), &[&tokens()[..99]], || 99);
        assert!(logits(edited(name, old).path()) == logits(&tiny(name)), "{name}");
    }
}

#[test]
fn a_residual_stream_beyond_the_range_of_f16_changes_nothing() {
    // Norms undo the scale, and a power of two is exact. The stream gets to about 2^17 times 1.
    let [plain, scaled] = [0, 17].map(|power: i32| {
        let folder = edited("f32-biased", json!({"rms_norm_eps": 2f32.powi(2 * power - 20)}));
        let path = folder.path().join("model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        let header_len = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let (header, data) = bytes[8..].split_at_mut(header_len);
        for (name, tensor) in serde_json::from_slice::<serde_json::Map<_, _>>(header).unwrap() {
            if ["embed_tokens", "o_proj", "down_proj"].iter().any(|writer| name.contains(writer)) {
                let [start, end] = serde_json::from_value(tensor["data_offsets"].clone()).unwrap();
                let values = data[start..end].as_chunks_mut().0;
                values
                    .iter_mut()
                    .for_each(|value| *value = (f32::from_le_bytes(*value) * 2f32.powi(power)).to_le_bytes());
            }
        }
        fs::write(&path, bytes).unwrap();
        logits_of(folder.path()).unwrap()
    });
    assert!(plain == scaled);
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let folder = edited("bf16-tied", json!({}));
    let clean = logits_of(&tiny("bf16-tied"));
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
        (
            json!({"rope_scaling": {"type": "wobbly", "factor": 2}}),
            "`wobbly`, which is not supported; supported: default, linear",
        ),
        (json!({"model_type": "mamba"}), "`mamba` is not supported; supported: llama"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"hidden_act": "mish"}), "`mish`"),
        (json!({"add_cross_attention": true}), "`add_cross_attention` is true"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        (json!({"tie_word_embeddings": false}), "no tensor `lm_head.weight`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is 0.5"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` must be from 1"),
        (json!({"num_key_value_heads": 4}), "cannot share"),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"intermediate_size": 73}), "gate_proj.weight` has the shape [72, 48]"),
    ] {
        assert_refused(edited("bf16-tied", changes), cause);
    }
    assert_refused(edited("f16-sharded", json!({"tie_word_embeddings": true})), "`lm_head.weight` differs");
    let absurd = json!({"intermediate_size": 1 << 20, "num_hidden_layers": 4096});
    assert_refused(edited("phi3", absurd), "has the shape");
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
fn an_index_that_was_left_behind_is_passed_over() {
    let folder = edited("bf16-tied", json!({}));
    let index = "model.safetensors.index.json";
    fs::copy(tiny("f16-sharded").join(index), folder.path().join(index)).unwrap();
    assert!(logits_of(folder.path()) == logits_of(&tiny("bf16-tied")));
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
