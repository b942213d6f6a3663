//! `config.json`, as people save it.

use std::fs;
use std::path::Path;

use tailrace_checkpoint::{HubSettings, ModelSpec, Source};

fn spec(text: &str) -> Result<ModelSpec, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), text).unwrap();
    let source = Source::open(folder.path().to_str().unwrap(), None, HubSettings::from_env()).unwrap();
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
        let shouted = text.split('"').enumerate().map(|(at, part)| match at % 2 {
            0 => part.replace('\n', " \r\n\r\n"),
            _ => part.to_uppercase(),
        });
        let saved = format!("\u{feff}{}", Vec::from_iter(shouted).join("\""));
        let mut expected = spec(&text).unwrap();
        // Labels are the user's own words.
        expected.classifier.iter_mut().flat_map(|head| &mut head.labels).for_each(|label| label.make_ascii_uppercase());
        assert_eq!(spec(&saved), Ok(expected), "{text}");
    }
}

#[test]
fn a_key_in_lower_case_wins_as_it_does_in_transformers() {
    let rest = r#""model_type": "llama", "vocab_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1"#;
    for keys in [r#""hidden_size": 8, "Hidden_Size": 4"#, r#""Hidden_Size": 4, "hidden_size": 8"#] {
        assert_eq!(spec(&format!("{{{keys}, {rest}}}")).unwrap().width, 8);
    }
}
