//! `config.json` and the settings beside it, as people save them.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tailrace_arch::{ModelSpec, Scoring};
use tailrace_checkpoint::Source;

fn spec(text: impl AsRef<[u8]>) -> Result<ModelSpec, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), text).unwrap();
    let source = Source::local(folder.path()).unwrap();
    source.spec().map_err(|error| error.to_string())
}

/// The decoder's tests hold these checkpoints, as they are written, against transformers.
#[test]
fn every_familys_config_reads_alike_however_it_was_saved() {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("../model/tests/tiny").read_dir().unwrap();
    let texts = folders.filter_map(|folder| fs::read_to_string(folder.unwrap().path().join("config.json")).ok());
    let texts = Vec::from_iter(texts);
    assert!(texts.len() >= 16);
    for text in texts {
        let saved = format!("\u{feff}{}", text.replace('\n', " \r\n\r\n"));
        let expected = Ok(spec(&text).unwrap());
        assert_eq!(spec(&saved), expected, "{text}");
        assert_eq!(spec(Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))), expected, "{text}");
        assert_eq!(spec(Vec::from_iter(saved.encode_utf16().flat_map(u16::to_be_bytes))), expected, "{text}");
    }
}

#[test]
fn a_key_in_another_letter_case_is_another_key_as_it_is_for_transformers() {
    let rest = r#""model_type": "llama", "vocab_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1"#;
    let with = |keys: &str| spec(format!(r#"{{"hidden_size": 8, {keys} {rest}}}"#)).unwrap();
    assert_eq!(with(r#""Hidden_Size": 4, "RMS_NORM_EPS": 0.5,"#), with(""));
}

#[test]
fn an_infinite_setting_is_refused_and_not_taken_for_its_default() {
    let rest = r#""model_type": "llama", "vocab_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1"#;
    for value in ["Infinity", "-Infinity", "1e39"] {
        let error = spec(format!(r#"{{"hidden_size": 8, "rms_norm_eps": {value}, {rest}}}"#)).unwrap_err();
        assert!(error.ends_with("`rms_norm_eps` must be finite"), "{error}");
    }
}

#[test]
fn an_infinity_inside_a_list_is_no_number() {
    let config = tailrace_arch::Config::parse("config.json".into(), r#"{"factors": [1, Infinity]}"#).unwrap();
    let error = config.optional::<Vec<f32>>("factors").unwrap_err().to_string();
    assert!(error.contains("`factors` is wrong"), "{error}");
}

#[test]
fn a_key_that_transformers_writes_with_a_capital_is_read() {
    let with_width = |width: usize| open_with("lfm2", "config.json", json!({"conv_L_cache": width}), false).unwrap();
    assert_ne!(with_width(2), with_width(4));
}

/// Opens a tiny checkpoint whose `file` has these keys too.
fn open_with(model: &str, file: &str, keys: Value, is_compiled: bool) -> Result<ModelSpec, String> {
    let folder = tempfile::tempdir().unwrap();
    let config = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../model/tests/tiny/{model}/config.json"));
    fs::copy(config, folder.path().join("config.json")).unwrap();
    let path = folder.path().join(file);
    let mut fields: Map<String, Value> = serde_json::from_slice(&fs::read(&path).unwrap_or(b"{}".into())).unwrap();
    fields.extend(keys.as_object().unwrap().clone());
    fs::write(path, Value::from(fields).to_string()).unwrap();
    if is_compiled {
        fs::write(folder.path().join("tailrace.json"), "").unwrap();
    }
    let source = Source::local(folder.path()).unwrap();
    source.spec().map_err(|error| error.to_string())
}

#[test]
fn a_setting_that_is_not_honoured_is_refused_by_name_unless_it_was_compiled_already() {
    let generation = json!({
        "num_beams": 4, "penalty_alpha": 0.6, "guidance_scale": 1.5, "top_h": 0.4, "eta_cutoff": 0.001, "max_time": 9,
        "epsilon_cutoff": 0.001, "token_healing": true, "watermarking_config": {}, "dola_layers": "high",
        "exponential_decay_length_penalty": [5, 1.5], "force_words_ids": [[3]], "constraints": [{}],
        "encoder_repetition_penalty": 1.2, "encoder_no_repeat_ngram_size": 2,
    });
    let tokenizer = json!({"sanitize_control_tokens": true, "fast_tokenizer_files": ["tokenizer.4.0.json"]});
    for (file, keys) in [
        ("generation_config.json", &generation),
        ("config.json", &generation),
        ("config.json", &json!({"is_causal": false})),
        ("tokenizer_config.json", &tokenizer),
    ] {
        for (key, value) in keys.as_object().unwrap() {
            let error = open_with("qwen3", file, json!({key: value}), false).unwrap_err();
            assert!(error.contains(file) && error.contains(&format!("`{key}`")), "{error}");
            open_with("qwen3", file, json!({key: value}), true).unwrap();
        }
    }
}

#[test]
fn a_setting_that_transformers_would_not_act_on_passes() {
    let idle = json!({
        "num_beams": 1, "guidance_scale": 1.0, "eta_cutoff": 0.0, "token_healing": false, "force_words_ids": null,
        "do_sample": true, "penalty_alpha": 0.6, "length_penalty": 2.0, "cache_implementation": "hybrid", "own_key": 1,
    });
    open_with("qwen3", "generation_config.json", idle, false).unwrap();
    open_with("bert", "config.json", json!({"num_beams": 4}), false).unwrap();
}

#[test]
fn a_classifier_is_scored_as_its_problem_type_says() {
    let scoring =
        |keys| open_with("bert", "config.json", keys, false).unwrap().pooler().unwrap().classifier().unwrap().scoring;
    assert_eq!(scoring(json!({})), Scoring::Softmax);
    assert_eq!(scoring(json!({"id2label": {"0": "score"}})), Scoring::Sigmoid);
    assert_eq!(scoring(json!({"problem_type": "multi_label_classification"})), Scoring::Sigmoid);
    assert_eq!(scoring(json!({"id2label": {"0": "score"}, "problem_type": "regression"})), Scoring::Logits);
}
