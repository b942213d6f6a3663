//! A GGUF file's metadata and its table of tensors. Every count is bounded by the bytes that it takes.

use std::io::{BufReader, Read, Take};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::tensors::WeightFile;
use crate::{Config, Error};

/// That of a model with 260,000 tokens is about 15 MB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 22;
const MAX_AXES: u64 = 4;

pub(super) struct Header {
    pub file: Arc<WeightFile>,
    pub metadata: Config,
    pub tensors: Vec<Entry>,
}

pub(super) struct Entry {
    pub name: String,
    /// Slowest axis first, as PyTorch has them.
    pub shape: Vec<usize>,
    pub type_id: u64,
    pub start: u64,
}

struct Reader<'a> {
    input: Take<BufReader<&'a mut dyn Read>>,
    items_left: u64,
}

impl Reader<'_> {
    fn number(&mut self, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..size]).ok().map(|()| u64::from_le_bytes(bytes))
    }

    fn count(&mut self) -> Option<u64> {
        let count = self.number(8)?;
        self.items_left = self.items_left.checked_sub(count)?;
        Some(count)
    }

    fn text(&mut self) -> Option<String> {
        let (len, mut bytes) = (self.number(8)?, Vec::new());
        let read = self.input.by_ref().take(len).read_to_end(&mut bytes).ok()?;
        (read as u64 == len).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn scalar(&mut self, kind: u64) -> Option<Value> {
        Some(match kind {
            0 => self.number(1)?.into(),
            1 => (self.number(1)? as i8).into(),
            2 => self.number(2)?.into(),
            3 => (self.number(2)? as i16).into(),
            4 => self.number(4)?.into(),
            5 => (self.number(4)? as i32).into(),
            6 => f64::from(f32::from_bits(self.number(4)? as u32)).into(),
            7 => (self.number(1)? != 0).into(),
            8 => self.text()?.into(),
            10 => self.number(8)?.into(),
            11 => (self.number(8)? as i64).into(),
            12 => f64::from_bits(self.number(8)?).into(),
            _ => return None,
        })
    }

    fn field(&mut self) -> Option<(String, Value)> {
        const LIST: u64 = 9;
        let (key, kind) = (self.text()?, self.number(4)?);
        if kind != LIST {
            return Some((key, self.scalar(kind)?));
        }
        let kind = self.number(4)?;
        Some((key, (0..self.count()?).map(|_| self.scalar(kind)).collect::<Option<_>>()?))
    }

    fn entry(&mut self) -> Option<Entry> {
        let (name, axes) = (self.text()?, self.number(4).filter(|axes| (1..=MAX_AXES).contains(axes))?);
        let mut shape: Vec<_> = (0..axes).map(|_| self.number(8)?.try_into().ok()).collect::<Option<_>>()?;
        shape.reverse();
        Some(Entry { name, shape, type_id: self.number(4)?, start: self.number(8)? })
    }

    fn tables(&mut self) -> Option<(Map<String, Value>, Vec<Entry>)> {
        let (tensors, fields) = (self.count()?, self.count()?);
        let fields = (0..fields).map(|_| self.field()).collect::<Option<_>>()?;
        Some((fields, (0..tensors).map(|_| self.entry()).collect::<Option<_>>()?))
    }
}

impl Header {
    pub fn read(file: Arc<WeightFile>) -> Result<Self, Error> {
        let (metadata, tensors) = parse(&file.path, &mut &file.file)?;
        Ok(Self { file, metadata, tensors })
    }
}

/// Reads the metadata and the table of tensors from the start of the file at `path`.
pub(super) fn parse(path: &Path, input: &mut dyn Read) -> Result<(Config, Vec<Entry>), Error> {
    let mut reader = Reader { input: BufReader::new(input).take(MAX_HEADER_BYTES), items_left: MAX_ITEMS };
    if reader.number(4) != Some(u32::from_le_bytes(*b"GGUF").into()) {
        return Err(Error::bad_file(path, "not a GGUF file"));
    }
    if let Some(version) = reader.number(4).filter(|version| !(2..=3).contains(version)) {
        let problem = format!("GGUF version {version} is not supported; supported: 2 and 3, little-endian");
        return Err(Error::bad_file(path, problem));
    }
    let damaged = || Error::bad_file(path, "its GGUF header is damaged or cut off; delete it and fetch it again");
    let (fields, mut tensors) = reader.tables().ok_or_else(damaged)?;
    let metadata = Config::new(path.to_owned(), fields);
    let alignment = metadata.size("general.alignment", Some(32), 1 << 30)? as u64;
    let data_start = (MAX_HEADER_BYTES - reader.input.limit()).next_multiple_of(alignment);
    tensors.iter_mut().for_each(|entry| entry.start = entry.start.saturating_add(data_start));
    Ok((metadata, tensors))
}
