//! Tokenizers in each format and under each setting, against what the scripts in `tests/reference` wrote.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tailrace_checkpoint::Source;
use tailrace_engine::Text;
use tokenizers::Tokenizer;

#[test]
fn sentencepiece_gives_the_ids_that_its_own_tools_do() {
    let expected: BTreeMap<String, BTreeMap<String, Vec<u32>>> =
        serde_json::from_str(include_str!("tokenized.json")).unwrap();
    for (model, texts) in expected {
        let path = format!("{}/tests/{model}", env!("CARGO_MANIFEST_DIR"));
        let files = Source::local(path.as_ref()).unwrap().text_files().unwrap();
        let tokenizer: Tokenizer = files.tokenizer.parse().unwrap();
        for (text, ids) in texts {
            assert_eq!(tokenizer.encode(text.as_str(), true).unwrap().get_ids(), ids, "{model}: {text:?}");
        }
        Text::new(files).unwrap();
    }
}

fn open(folder: &Path) -> Source {
    Source::local(folder).unwrap()
}

/// A folder with the files of one of `vocabularies`, and these beside them.
fn folder_with(vocabulary: &str, files: &Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let vocabularies = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vocabularies");
    for file in vocabularies.join(vocabulary).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    for (name, text) in files.as_object().unwrap() {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.as_str().unwrap()).unwrap();
    }
    folder
}

/// What `tokenizer_settings.py` records of a tokenizer.
fn behaviour(source: &Source, reference: &Value) -> Value {
    let files = source.text_files().unwrap();
    let mut tokenizer: Tokenizer = files.tokenizer.parse().unwrap();
    tokenizer.set_encode_special_tokens(files.encoding.splits_special_tokens);
    let ids = |text: &Value| tokenizer.encode(text.as_str().unwrap(), true).unwrap().get_ids().to_vec();
    let [first, second] = [0, 1].map(|index| reference["pair"][index].as_str().unwrap());
    let pair = tokenizer.encode((first, second), true).unwrap();
    let added = BTreeMap::from_iter(tokenizer.get_added_tokens_decoder());
    json!({
        "ids": Vec::from_iter(reference["texts"].as_array().unwrap().iter().map(ids)),
        "pair_ids": pair.get_ids(),
        "pair_types": files.encoding.gives_token_types.then(|| pair.get_type_ids()),
        "special_ids": Vec::from_iter(added.iter().filter(|(_, token)| token.special).map(|(id, _)| id)),
        "special_tokens": files.special_tokens,
        "templates": [files.chat_template.as_ref(), files.tool_template.as_ref().or(files.chat_template.as_ref())],
    })
}

#[test]
fn every_setting_gives_the_ids_that_it_does_in_transformers_and_survives_compiling() {
    let reference: Value = serde_json::from_str(include_str!("tokenizer_settings.json")).unwrap();
    let mut differences = Vec::new();
    for case in reference["cases"].as_array().unwrap() {
        let folder = folder_with(case["vocabulary"].as_str().unwrap(), &case["files"]);
        let source = open(folder.path());
        let ours = behaviour(&source, &reference);
        for (key, value) in ours.as_object().unwrap().iter().filter(|(key, value)| case[key] != **value) {
            differences.push(format!("{} {}: {key} is {value}, not {}", case["vocabulary"], case["files"], case[key]));
        }

        let compiled = tempfile::tempdir().unwrap();
        for (name, text) in source.small_files().unwrap().into_iter().chain([("tailrace.json", String::new())]) {
            fs::write(compiled.path().join(name), text).unwrap();
        }
        assert_eq!(behaviour(&open(compiled.path()), &reference), ours, "{}", case["files"]);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// The first release wrote a layout for pairs that left out the second text.
#[test]
fn a_classifier_that_was_compiled_from_a_word_list_takes_pairs() {
    let folder = folder_with("words", &json!({"config.json": r#"{"model_type": "bert"}"#, "tailrace.json": ""}));
    let path = folder.path().join("tokenizer.json");
    let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let layout = json!([{"Sequence": {"id": "A", "type_id": 0}}]);
    file["post_processor"] =
        json!({"type": "TemplateProcessing", "single": layout, "pair": layout, "special_tokens": {}});
    fs::write(path, file.to_string()).unwrap();

    let tokenizer: Tokenizer = open(folder.path()).tokenizer().unwrap().parse().unwrap();
    let pair = tokenizer.encode(("a", "the"), true).unwrap();
    assert_eq!(pair.get_tokens(), ["[CLS]", "a", "[SEP]", "the", "[SEP]"]);
    assert_eq!(pair.get_type_ids(), [0, 0, 0, 1, 1]);
}

#[test]
fn a_processors_template_is_used_where_the_tokenizer_has_none() {
    let template = |settings: &str| {
        let files =
            json!({"chat_template.json": r#"{"chat_template": "processor's"}"#, "tokenizer_config.json": settings});
        open(folder_with("bytes", &files).path()).text_files().unwrap().chat_template.unwrap()
    };
    assert_eq!(template("{}"), "processor's");
    assert_eq!(template(r#"{"chat_template": "tokenizer's"}"#), "tokenizer's");
}

#[test]
fn a_word_list_of_another_class_is_refused() {
    let files = json!({"tokenizer_config.json": r#"{"tokenizer_class": "BertJapaneseTokenizer"}"#});
    let error = open(folder_with("words_parts", &files).path()).text_files().unwrap_err();
    assert!(error.to_string().contains("`tokenizer_class` is BertJapaneseTokenizer"), "{error}");
}
