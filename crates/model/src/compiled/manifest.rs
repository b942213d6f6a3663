//! `tailrace.json`. Every later release must go on reading every version that was released.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_kernels::Format;
use twox_hash::XxHash3_64;

use crate::{Error, Precision};

/// A folder that has this file is a compiled model.
pub const MANIFEST_FILE: &str = "tailrace.json";
pub(super) const FORMAT_VERSION: u64 = 1;
/// A vector is stored little-endian, one value after the other.
pub(super) const VECTOR_LAYOUT: &str = "f32";
const MATRIX_LAYOUT_PREFIX: &str = "panel64-";
/// A tensor takes about 200 bytes.
const MAX_MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u64,
    /// The `--weights` that the model was compiled with.
    pub weights: String,
    pub weights_file: String,
    /// The checksum of each other file, by name.
    pub files: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub layout: String,
    /// A matrix's shape is `[out_features, in_features]`, and a vector's is `[len]`.
    pub shape: Vec<usize>,
    pub offset: usize,
    pub bytes: usize,
    pub checksum: String,
}

pub(super) fn layout(format: Format) -> String {
    format!("{MATRIX_LAYOUT_PREFIX}{format}")
}

pub(super) fn format_named(name: &str) -> Option<Format> {
    Format::named(name.strip_prefix(MATRIX_LAYOUT_PREFIX)?)
}

pub(super) fn is_compiled(folder: &Path) -> bool {
    folder.join(MANIFEST_FILE).exists()
}

pub(super) fn weights_file(precision: Precision) -> String {
    format!("weights-{precision}.bin")
}

pub(super) fn checksum(pieces: &[&[u8]]) -> String {
    let mut hasher = XxHash3_64::new();
    pieces.iter().for_each(|piece| hasher.write(piece));
    format!("xxh3:{:016x}", hasher.finish())
}

pub(super) fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Compiled(format!(
        "{} is damaged: {problem}; copy the model again, or compile it into a new folder",
        path.display()
    ))
}

fn too_new(path: &Path, what: String) -> Error {
    Error::Compiled(format!("{} has {what}; upgrade, or compile the model again", path.display()))
}

/// The manifest's checksum covers all its other fields, in their order and without white space.
fn own_checksum(manifest: &Value) -> Value {
    checksum(&[manifest.to_string().as_bytes()]).into()
}

impl Manifest {
    pub fn to_text(&self) -> String {
        let mut value = serde_json::json!(self);
        value["checksum"] = own_checksum(&value);
        format!("{value:#}\n")
    }

    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(MANIFEST_FILE);
        let mut text = String::new();
        let read = File::open(&path).and_then(|file| file.take(MAX_MANIFEST_BYTES).read_to_string(&mut text));
        read.map_err(Error::io(&path))?;
        let mut value: Value = serde_json::from_str(&text).map_err(|error| damaged(&path, error))?;
        // The version comes first, since a newer manifest may have any other shape.
        match value["format_version"].as_u64() {
            Some(1..=FORMAT_VERSION) => {
                let claimed = value.as_object_mut().and_then(|fields| fields.shift_remove("checksum"));
                if claimed != Some(own_checksum(&value)) {
                    return Err(damaged(&path, "it does not match its checksum"));
                }
                serde_json::from_value(value).map_err(|error| damaged(&path, error))
            }
            Some(newer @ 1..) => {
                Err(too_new(&path, format!("format version {newer}, and this Tailrace reads up to {FORMAT_VERSION}")))
            }
            _ => Err(damaged(&path, "it has no `format_version`")),
        }
    }

    /// A later release may add a `--weights` or a layout within a version, which is no damage.
    pub fn check_known(&self, folder: &Path) -> Result<Precision, Error> {
        let unknown = |field: &str, name: &str| {
            too_new(&folder.join(MANIFEST_FILE), format!("the {field} {name:?}, which this Tailrace does not know"))
        };
        let mut layouts = self.tensors.values().map(|entry| entry.layout.as_str());
        match layouts.find(|&name| name != VECTOR_LAYOUT && format_named(name).is_none()) {
            Some(name) => Err(unknown("layout", name)),
            None => self.weights.parse().map_err(|_| unknown("weights", &self.weights)),
        }
    }

    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().chain([&self.weights_file]).map(String::as_str).chain([MANIFEST_FILE])
    }
}
