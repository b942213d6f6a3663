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
