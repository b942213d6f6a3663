//! Settings from YAML, Java properties and the environment, all in one form.

use std::path::Path;

use java_properties::PropertiesIter;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use tailrace_checkpoint::Error;
use tailrace_checkpoint::indented_with_spaces;

const MAX_FILE_BYTES: usize = 1 << 20;
/// TGI's launcher and its SageMaker image read these.
#[rustfmt::skip]
const TGI_VARIABLES: [&str; 18] = [
    "MODEL_ID", "HF_MODEL_ID", "REVISION", "HF_MODEL_REVISION", "SM_NUM_GPUS", "NUM_SHARD", "QUANTIZE", "HF_MODEL_QUANTIZE",
    "DTYPE", "MAX_TOTAL_TOKENS", "MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH", "MAX_BATCH_SIZE", "MAX_CONCURRENT_REQUESTS",
    "MAX_BATCH_PREFILL_TOKENS", "MAX_BATCH_TOTAL_TOKENS", "HF_MODEL_TRUST_REMOTE_CODE", "LORA_ADAPTERS",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    TorchServe,
    Lmi,
    Tgi,
}

pub(super) struct Entry {
    pub server: Server,
    /// A file's name, or the environment.
    pub origin: String,
    /// As it was written.
    pub label: String,
    /// Its last part, in lower case and without separators: `batchSize` and `handler.batch_size` are both `batchsize`.
    pub key: String,
    pub value: Value,
}

impl Entry {
    fn new(server: Server, origin: &str, label: String, key: &str, value: Value) -> Self {
        Self { server, origin: origin.to_owned(), label, key: plain(key), value }
    }

    pub fn word(&self) -> String {
        plain(&text(&self.value))
    }

    pub fn is_off(&self) -> bool {
        ["", "false", "none", "null", "disable", "no", "off"].contains(&self.word().as_str())
    }

    pub fn describe(&self, what: impl std::fmt::Display) -> String {
        format!("{}: `{}` {what}", self.origin, self.label.escape_debug())
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::Setting(self.describe(problem))
    }
}

pub(super) fn plain(word: &str) -> String {
    word.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

fn file_name(path: &Path, text: &str) -> Result<String, Error> {
    match text.len() {
        ..=MAX_FILE_BYTES => Ok(path.file_name().unwrap_or_default().to_string_lossy().into_owned()),
        _ => Err(Error::bad_file(path, format!("larger than the limit of {} MiB", MAX_FILE_BYTES >> 20))),
    }
}

pub(super) fn of_yaml(path: &Path, text: &str) -> Result<Vec<Entry>, Error> {
    let origin = file_name(path, text)?;
    // TorchServe takes the last of a key that is repeated.
    let mut options = serde_saphyr::Options::default();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    let first_line = |error: serde_saphyr::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
    let value: Value = serde_saphyr::from_str_with_options(&indented_with_spaces(text), options)
        .map_err(|error| Error::bad_file(path, format!("not valid YAML: {}", first_line(error))))?;
    let mut entries = Vec::new();
    let mut groups = vec![(String::new(), value)];
    while let Some((prefix, group)) = groups.pop() {
        let fields = match group {
            Value::Object(fields) => fields,
            Value::Null => continue,
            _ => return Err(Error::bad_file(path, "expected lines such as `batchSize: 16`")),
        };
        for (key, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            match value.is_object() && ["handler", "vllmengineconfig"].contains(&plain(&key).as_str()) {
                true => groups.push((format!("{prefix}{key}."), value)),
                false => entries.push(Entry::new(Server::TorchServe, &origin, format!("{prefix}{key}"), &key, value)),
            }
        }
    }
    Ok(entries)
}

pub(super) fn of_properties(path: &Path, text: &str) -> Result<Vec<Entry>, Error> {
    let origin = file_name(path, text)?;
    let mut entries = Vec::new();
    PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
        .read_into(|label, value| {
            let key = label.rsplit('.').next().unwrap_or_default();
            if !value.trim().is_empty() {
                entries.push(Entry::new(Server::Lmi, &origin, label.clone(), key, value.trim().into()));
            }
        })
        .map_err(|error| Error::bad_file(path, format!("not valid properties: {error}; write a backslash as \\\\")))?;
    Ok(entries)
}

pub(super) fn of_environment(variables: &[(String, String)]) -> Vec<Entry> {
    let entry = |(name, value): &(String, String)| {
        let (server, key) = match name.strip_prefix("OPTION_").or(name.strip_prefix("SERVING_")) {
            Some(key) => (Server::Lmi, key),
            None if name == "TENSOR_PARALLEL_DEGREE" => (Server::Lmi, name.as_str()),
            None => (Server::Tgi, *TGI_VARIABLES.iter().find(|known| *known == name)?),
        };
        (!value.trim().is_empty()).then(|| Entry::new(server, "environment", name.clone(), key, value.as_str().into()))
    };
    let mut entries = Vec::from_iter(variables.iter().filter_map(entry));
    // SageMaker's own names override the launcher's.
    entries.sort_by_key(|entry| (entry.label.starts_with("HF_"), entry.label.clone()));
    entries
}
