//! What sets single families apart: the spellings of their configs, their refusals, and how their weights are held.

mod support;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use support::{FAMILIES, assert_refused, edited, load, logits_of, open, read_json, run, tiny, tokens};
use tailrace_model::{MANIFEST_FILE, Options, Precision};
use tempfile::TempDir;

/// A copy of a tiny checkpoint, with these keys of its text model's config replaced.
fn with_text_keys(name: &str, changes: Value) -> TempDir {
    let Some(Value::Object(mut text)) = read_json(&tiny(name).join("config.json")).get("text_config").cloned() else {
        return edited(name, changes);
    };
    text.extend(changes.as_object().unwrap().clone());
    edited(name, json!({"text_config": text}))
}

#[test]
fn published_spellings_give_the_logits_of_those_that_transformers_saves() {
    let yarn = json!({"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 64});
    let axes = json!({"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": true});
    let by_layer_type = json!({
        "full_attention": {"rope_type": "default", "rope_theta": 900, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50},
    });
    for (name, published) in [
        ("gemma4", json!({"per_layer_config": null, "global_head_dim": 16, "num_global_key_value_heads": 1})),
        (
            "gemma4_text-experts",
            json!({"per_layer_config": null, "global_head_dim": 16, "num_global_key_value_heads": 1}),
        ),
        ("gpt_oss", json!({"rope_parameters": null, "rope_theta": 400, "rope_scaling": yarn, "layer_types": null})),
        ("qwen3_5", json!({"layer_types": null, "full_attention_interval": 2})),
        ("qwen3_vl", json!({"rope_parameters": null, "rope_theta": 700, "rope_scaling": axes})),
        ("smollm3", json!({"layer_types": null, "no_rope_layers": null})),
        ("smollm3", json!({"use_sliding_window": false})),
        ("lfm3", json!({"rope_parameters": by_layer_type})),
        ("granitemoehybrid", json!({"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"})),
        ("nemotron_h", json!({"layers_block_type": null, "hybrid_override_pattern": "M-*EM"})),
    ] {
        // These tokens pass every window and trained length.
        let logits = |folder: &Path| run(&mut *load(folder, Options::default()).unwrap(), &[&tokens()[..120]], || 120);
        assert!(logits(with_text_keys(name, published).path()) == logits(&tiny(name)), "{name}");
    }
    assert_eq!(
        logits_of(edited("qwen4_moe", json!({"model_type": "qwen4_exp"})).path()),
        logits_of(&tiny("qwen4_moe"))
    );
}

#[test]
fn n_grams_cannot_hash_an_end_token_outside_the_vocabulary() {
    let folder = with_text_keys("qwen4_moe", json!({"eos_token_id": 70}));
    assert_refused(&folder, "`eos_token_id` must be below 70; got 70");
}

#[test]
fn a_bare_infinity_is_no_limit_and_stays_text_in_a_string() {
    let folder = edited("nemotron_h", json!({"time_step_limit": [0, 123456789], "note": "\" Infinity"}));
    let path = folder.path().join("config.json");
    let text = fs::read_to_string(&path).unwrap().replace("123456789", "Infinity");
    fs::write(&path, &text).unwrap();
    assert_eq!(logits_of(folder.path()), logits_of(&tiny("nemotron_h")));
    fs::write(&path, text.replace("\"relu2\"", "\"\\\" Infinity\"")).unwrap();
    assert_refused(&folder, "\" Infinity`");
}

#[test]
fn where_two_configs_disagree_on_tying_the_checkpoint_decides() {
    // The first has no `lm_head`, and the second one of its own.
    for name in ["qwen3_5", "qwen3_5_moe"] {
        let expected = logits_of(&tiny(name));
        for outer in [true, false] {
            let mut text = read_json(&tiny(name).join("config.json"))["text_config"].take();
            text["tie_word_embeddings"] = json!(!outer);
            let folder = edited(name, json!({"tie_word_embeddings": outer, "text_config": text}));
            assert_eq!(logits_of(folder.path()), expected, "{name}");
        }
    }
}

#[test]
fn an_option_that_would_change_the_result_is_refused_by_name() {
    for (name, changes, cause) in [
        ("qwen3_next", json!({"model_type": "qwen3_nxt"}), "the nearest is `qwen3_next`"),
        ("qwen3_next", json!({"linear_num_value_heads": 3}), "a multiple of `linear_num_key_heads`"),
        ("qwen3_5", json!({"layer_types": ["linear_attention", "sliding_attention"]}), "must give layer 1"),
        ("qwen4_moe", json!({"indexer_compress_ratio": 3}), "`indexer_compress_ratio` must divide"),
        ("qwen4_moe", json!({"seed": 7}), "layer_multipliers` is not what config.json implies"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention`"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "`num_kv_shared_layers`"),
        ("gemma4_unified", json!({"per_layer_config": {"1": {"sliding_window": 3}}}), "sets `sliding_window`"),
        ("mistral3", json!({"model_type": "mistral4"}), "`mistral4`, which is not supported; supported: mistral"),
        ("deepseek_v3", json!({"scoring_func": "softmax"}), "`scoring_func`"),
        ("glm4_moe", json!({"n_group": 3}), "`n_group`"),
        ("nemotron_h", json!({"layers_block_type": null, "hybrid_override_pattern": "MW"}), "has 'W'"),
        ("nemotron_h", json!({"time_step_limit": [2, 1]}), "`time_step_limit`"),
    ] {
        assert_refused(with_text_keys(name, changes), cause);
    }
}

#[test]
fn no_value_of_a_config_makes_a_family_panic() {
    let odd_values = [json!(0), json!(1), json!(3), json!(-1), json!(1u64 << 62), json!(null), json!([]), json!("x")];
    let options = Options { threads: 1, ..Options::default() };
    let mut rng = fastrand::Rng::with_seed(4);
    let mut outcomes = [0, 0];
    for name in FAMILIES {
        let config = read_json(&tiny(name).join("config.json"));
        for key in config.get("text_config").unwrap_or(&config).as_object().unwrap().keys() {
            let folder = with_text_keys(name, json!({key: rng.choice(&odd_values)}));
            let backend = load(folder.path(), options.clone());
            outcomes[usize::from(backend.is_ok())] += 1;
            if let Ok(mut backend) = backend {
                run(&mut *backend, &[&tokens()[..3]], || 3);
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "refused and run: {outcomes:?}");
}

#[test]
fn int4_takes_only_the_routed_experts_of_a_mixture_to_4_bits() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { precision: Some(Precision::Int4), ..Options::default() };
    open(&tiny("qwen3_5_moe")).unwrap().compile(folder.path(), &options, &mut |_, _| ()).unwrap();
    let manifest = read_json(&folder.path().join(MANIFEST_FILE));
    for (name, tensor) in manifest["tensors"].as_object().unwrap() {
        assert_eq!(tensor["layout"].as_str().unwrap().contains("int4"), name.contains(".experts."), "{name}");
    }
}

#[test]
fn a_table_is_read_from_its_file_as_it_is_used() {
    for (name, table) in [("gemma4", "embed_tokens_per_layer"), ("qwen4_moe", "ngram_embedding.shard")] {
        let folder = edited(name, json!({}));
        let mut backend = load(folder.path(), Options::default()).unwrap();
        let mut logits = || run(&mut *backend, &[&tokens()[..5]], || 5);
        let before = logits();

        let path = folder.path().join("model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        let header_len = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let (header, data) = bytes[8..].split_at_mut(header_len);
        let header: serde_json::Map<_, _> = serde_json::from_slice(header).unwrap();
        for (_, tensor) in header.iter().filter(|(name, _)| name.contains(table)) {
            let [start, end] = serde_json::from_value(tensor["data_offsets"].clone()).unwrap();
            data[start..end].fill(0);
        }
        fs::write(&path, bytes).unwrap();
        assert!(logits() != before, "{name}");
    }
}

#[test]
fn qwen3_5_counts_combining_marks_as_letters_whatever_its_tokenizer_file_says() {
    let split = json!({"type": "Split", "pattern": {"Regex": r"\p{L}+"}, "behavior": "Isolated", "invert": false});
    let tokenizer = json!({"pre_tokenizer": split, "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}});
    for (name, counts_marks) in [("qwen3_5", true), ("qwen3", false)] {
        let folder = edited(name, json!({}));
        fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        let file: Value = serde_json::from_str(&support::source(folder.path()).unwrap().tokenizer().unwrap()).unwrap();
        let pattern = file["pre_tokenizer"]["pattern"]["Regex"].as_str().unwrap();
        assert_eq!(pattern.contains(r"[\p{L}\p{M}]+"), counts_marks, "{name}");
    }
}
