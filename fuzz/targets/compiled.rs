//! A compiled model, with changes to its manifest and its weights. Its checksums are put right, as a forger's would be.

#![no_main]

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use libfuzzer_sys::Corpus;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_checkpoint::{Source, stays_inside};
use tailrace_fuzz::{allow_refusal, fixture, folder_with, load_and_run, mutate_json, options};
use tailrace_model::{Error, MANIFEST_FILE, Model};
use twox_hash::XxHash3_64;

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Deserialize)]
struct Input {
    /// One of the tests' models. A checkpoint is compiled first, so that the newest layouts are there too.
    model: String,
    variant: u8,
    /// These replace fields of the manifest.
    fields: Map<String, Value>,
    changes: Vec<Change>,
}

#[derive(Deserialize)]
struct Change {
    /// An index among the manifest's tensors, as is `place_of`.
    tensor: usize,
    /// The tensor whose layout and bytes this one is given.
    place_of: Option<usize>,
    /// These replace fields of the tensor's entry.
    fields: Map<String, Value>,
    /// Bytes to overwrite, each with its offset in the tensor. A negative offset counts from the end.
    bytes: Vec<(i64, u8)>,
}

thread_local! {
    static MODELS: RefCell<HashMap<(String, u8), Option<Files>>> = RefCell::default();
}

fn files_in(folder: &Path) -> Files {
    let read = |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, fs::read(entry.path()).ok()?));
    fs::read_dir(folder).unwrap().flatten().filter_map(read).collect()
}

fn compiled(name: &str, variant: u8) -> Result<Files, Error> {
    let model = Model::open(Source::local(&fixture(name))?)?;
    if let Some(folder) = model.compiled_folder() {
        return Ok(files_in(folder));
    }
    let folder = folder_with(&[]).join("compiled");
    model.compile(&folder, &options(variant), &mut |_, _| ())?;
    Ok(files_in(&folder))
}

fn checksum(bytes: &[u8]) -> Value {
    format!("xxh3:{:016x}", XxHash3_64::oneshot(bytes)).into()
}

fn bytes_of<'a>(entry: &Value, weights: &'a mut [u8]) -> &'a mut [u8] {
    let [offset, len] = ["offset", "bytes"].map(|key| entry[key].as_u64().unwrap_or(0) as usize);
    weights.get_mut(offset..offset.saturating_add(len)).unwrap_or_default()
}

fn apply(change: Change, entries: &mut [&mut Value], weights: &mut [u8]) {
    let index = change.tensor % entries.len();
    if let Some(other) = change.place_of.map(|other| other % entries.len()) {
        for key in ["layout", "offset", "bytes"] {
            entries[index][key] = entries[other][key].clone();
        }
    }
    entries[index].as_object_mut().unwrap().extend(change.fields);
    let bytes = bytes_of(entries[index], weights);
    for (offset, byte) in change.bytes {
        if let Some(offset) = offset.checked_rem_euclid(bytes.len() as i64) {
            bytes[offset as usize] = byte;
        }
    }
}

fn forge(files: &mut Files, input: Input) {
    let mut manifest: Map<String, Value> = serde_json::from_slice(&files[MANIFEST_FILE]).unwrap();
    let weights = files.get_mut(manifest["weights_file"].as_str().unwrap()).unwrap();
    let mut entries = Vec::from_iter(manifest["tensors"].as_object_mut().unwrap().values_mut());
    for change in input.changes {
        apply(change, &mut entries, weights);
    }
    for entry in entries {
        entry["checksum"] = checksum(bytes_of(entry, weights));
    }
    manifest.extend(input.fields);
    manifest.shift_remove("checksum");
    let own_checksum = checksum(&serde_json::to_vec(&manifest).unwrap());
    manifest.insert("checksum".to_owned(), own_checksum);
    files.insert(MANIFEST_FILE.to_owned(), serde_json::to_vec(&manifest).unwrap());
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| -> Corpus {
    let Some(input) = allow_refusal(serde_json::from_slice::<Input>(bytes)) else { return Corpus::Reject };
    if !stays_inside(&input.model) || !fixture(&input.model).exists() {
        return Corpus::Reject;
    }
    let variant = input.variant;
    let compile = || allow_refusal(compiled(&input.model, variant));
    let key = (input.model.clone(), variant % 4);
    let Some(mut files) = MODELS.with_borrow_mut(|all| all.entry(key).or_insert_with(compile).clone()) else {
        return Corpus::Reject;
    };
    forge(&mut files, input);
    let files = Vec::from_iter(files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())));
    load_and_run(&folder_with(&files), variant);
    Corpus::Keep
});
