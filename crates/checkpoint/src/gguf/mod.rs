//! A GGUF file, presented as the checkpoint that it was made from: a config, a tokenizer, and tensors under their first names.

mod config;
mod header;
mod names;
mod restore;
mod tensors;
mod tokenizer;

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tailrace_arch::ModelSpec;

use self::header::Header;
use crate::files::SingleFile;
use crate::tensors::{Named, WeightFile};
use crate::{Config, Error};

const FIRST_PART: &str = "-00001-of-";

pub(crate) struct Gguf {
    /// The first has the metadata.
    parts: Vec<Header>,
}

/// Refuses the file `name` if its header, which `start` begins with, shows that it cannot be used. A header that cannot
/// be read passes, since a broken download may be why.
pub fn refuse_unsupported_gguf(name: &str, mut start: impl Read) -> Result<(), Error> {
    let Ok((metadata, entries)) = header::parse(Path::new(name), &mut start) else { return Ok(()) };
    // Only the first of several parts has the model's settings.
    if metadata.value("general.architecture").is_some() {
        config::refuse_unsupported(&metadata)?;
        tokenizer::refuse_unsupported(&metadata)?;
    }
    entries.iter().try_for_each(|entry| tensors::element(entry, Path::new(name)).map(drop))
}

/// Where the tensors lie that hold RoPE's settings. It is `None` unless `start` has the whole header.
pub(crate) fn rope_ranges(name: &str, mut start: &[u8]) -> Option<Vec<Range<u64>>> {
    /// There are three such tensors, with an f32 for each pair of a head's dimensions.
    const MAX_TENSORS: usize = 3;
    const MAX_VALUES: usize = 1 << 16;
    let (_, entries) = header::parse(Path::new(name), &mut start).ok()?;
    let of_rope = entries.iter().filter(|entry| entry.name.starts_with("rope_")).take(MAX_TENSORS);
    let bytes = |entry: &header::Entry| (entry.shape[0].min(MAX_VALUES) * size_of::<f32>()) as u64;
    Some(of_rope.map(|entry| entry.start..entry.start.saturating_add(bytes(entry))).collect())
}

impl Gguf {
    /// `fetch` gives the path of a file by its name.
    pub fn open(name: &str, fetch: impl Fn(&str) -> Result<PathBuf, Error>) -> Result<Self, Error> {
        let open = |name: &str| Header::read(WeightFile::open(fetch(name)?)?);
        let mut parts = vec![open(name)?];
        for number in 2..=parts[0].metadata.optional::<u16>("split.count")?.unwrap_or(1) {
            let Some((stem, rest)) = name.rsplit_once(FIRST_PART) else {
                return Err(parts[0]
                    .file
                    .error(format!("this is one of several parts; name the one with `{FIRST_PART}`")));
            };
            parts.push(open(&format!("{stem}-{number:05}-of-{rest}"))?);
        }
        Ok(Self { parts })
    }

    fn metadata(&self) -> &Config {
        &self.parts[0].metadata
    }

    /// What the checkpoint's file of this name would hold.
    fn file(&self, name: &str) -> Result<Option<Value>, Error> {
        match name {
            "config.json" => config::config(self.metadata(), &tensors::stored(&self.parts)?).map(Some),
            "generation_config.json" => tokenizer::generation_config(self.metadata()).map(Some),
            "tokenizer.json" => tokenizer::tokenizer(self.metadata()).map(Some),
            "tokenizer_config.json" => Ok(Some(tokenizer::tokenizer_config(self.metadata()))),
            _ => Ok(None),
        }
    }

    pub fn tensors(&self, spec: &ModelSpec) -> Result<Named, Error> {
        names::renamed(self.metadata(), &tensors::stored(&self.parts)?, spec)
    }
}

impl SingleFile for Gguf {
    fn read(&self, name: &str) -> Result<Option<(PathBuf, String)>, Error> {
        Ok(self.file(name)?.map(|value| (self.parts[0].file.path.clone(), value.to_string())))
    }
}
