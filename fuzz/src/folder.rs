//! Turns an input into files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailrace_checkpoint::stays_inside;
use tempfile::TempDir;

/// The largest of the tests' models has a quarter of this.
const MAX_WEIGHT_BYTES: usize = 1 << 20;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// A path among the model crate's test files.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/model/tests").join(name)
}

/// A folder that has these files and no others. The next call replaces it.
pub fn folder_with(files: &[(&str, &[u8])]) -> PathBuf {
    fs::remove_dir_all(FOLDER.path()).unwrap();
    fs::create_dir(FOLDER.path()).unwrap();
    for (name, bytes) in files.iter().filter(|(name, _)| stays_inside(name)) {
        let path = FOLDER.path().join(name);
        // A mutated name may be one that no file can have. The folder then lacks that file.
        _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes));
    }
    FOLDER.path().to_owned()
}

/// A model's folder as one JSON document. A safetensors file is described by its header, so that a mutated shape or
/// type still makes a well-formed file, and reaches our code behind the library's checks.
#[derive(Deserialize)]
pub struct Described {
    /// Chooses the [`options`](crate::options).
    pub variant: u8,
    settings: BTreeMap<String, Value>,
    weights: BTreeMap<String, BTreeMap<String, Tensor>>,
}

/// A type, a shape, and the bits of some elements, which repeat to fill the shape.
#[derive(Deserialize)]
struct Tensor(String, Vec<usize>, Vec<u64>);

impl Described {
    /// Returns the folder, or `None` if the weights would be too large.
    pub fn write(&self) -> Option<PathBuf> {
        let mut files = Vec::from_iter(self.settings.iter().map(|(name, it)| (name, it.to_string().into_bytes())));
        for (name, tensors) in &self.weights {
            files.push((name, safetensors(tensors)?));
        }
        Some(folder_with(&Vec::from_iter(files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())))))
    }
}

fn safetensors(tensors: &BTreeMap<String, Tensor>) -> Option<Vec<u8>> {
    let mut header = Map::new();
    let mut data = Vec::new();
    for (name, Tensor(dtype, shape, elements)) in tensors {
        let width = match dtype.as_str() {
            "F64" | "I64" | "U64" => 8,
            "F32" | "I32" | "U32" => 4,
            "BF16" | "F16" | "I16" | "U16" => 2,
            _ => 1,
        };
        let len = shape.iter().try_fold(width, |len: usize, &side| len.checked_mul(side))?;
        let start = data.len();
        let end = start.checked_add(len).filter(|&end| end <= MAX_WEIGHT_BYTES)?;
        let pattern = Vec::from_iter(elements.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(width)));
        data.extend(pattern.repeat(len.div_ceil(pattern.len().max(1))));
        data.resize(end, 0);
        header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    }
    let header = Value::Object(header).to_string();
    Some([&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
}
