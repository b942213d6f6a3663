//! Tokenizers that come without a `tokenizer.json`, against what `tests/reference/tokenizer.py` wrote.

use std::collections::BTreeMap;

use tailrace_checkpoint::{HubSettings, Source};
use tailrace_engine::Text;
use tokenizers::Tokenizer;

#[test]
fn sentencepiece_gives_the_ids_that_its_own_tools_do() {
    let expected: BTreeMap<String, BTreeMap<String, Vec<u32>>> =
        serde_json::from_str(include_str!("tokenized.json")).unwrap();
    for (model, texts) in expected {
        let path = format!("{}/tests/{model}", env!("CARGO_MANIFEST_DIR"));
        let files = Source::open(&path, None, HubSettings::from_env()).unwrap().text_files().unwrap();
        let tokenizer: Tokenizer = files.tokenizer.parse().unwrap();
        for (text, ids) in texts {
            assert_eq!(tokenizer.encode(text.as_str(), true).unwrap().get_ids(), ids, "{model}: {text:?}");
        }
        Text::new(files).unwrap();
    }
}

#[test]
fn settings_are_found_where_transformers_finds_them() {
    let folder = tempfile::tempdir().unwrap();
    let read_with = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        Source::open(folder.path().to_str().unwrap(), None, HubSettings::from_env()).unwrap().text_files()
    };
    read_with("tokenizer.json", "{}").unwrap();
    read_with("special_tokens_map.json", r#"{"bos_token": "old"}"#).unwrap();
    assert_eq!(
        read_with("tokenizer_config.json", r#"{"bos_token": "new"}"#).unwrap().special_tokens["bos_token"],
        "old"
    );
    let described = r#"{"bos_token": "new", "added_tokens_decoder": {}}"#;
    assert_eq!(read_with("tokenizer_config.json", described).unwrap().special_tokens["bos_token"], "new");
    assert_eq!(read_with("additional_chat_templates/tool_use.jinja", "a").unwrap().tool_template.unwrap(), "a");
    read_with("generation_config.json", r#"{"suppress_tokens": [], "no_repeat_ngram_size": 0}"#).unwrap();
    let error = read_with("generation_config.json", r#"{"suppress_tokens": [5]}"#).unwrap_err();
    assert!(error.to_string().contains("`suppress_tokens`"));
}
