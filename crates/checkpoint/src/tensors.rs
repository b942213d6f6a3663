//! Tensors in safetensors files. They are read piece by piece, never whole, so loading holds no second copy.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::f16;
use safetensors::tensor::Metadata;

use crate::config::{LFS_ADVICE, LFS_POINTER};
use crate::{Error, Source};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
    header: Metadata,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let file = File::open(&path).map_err(Error::io(&path))?;
        let size = file.metadata().map_err(Error::io(&path))?.len();
        let cut_off = |needed: u64| {
            Error::bad_file(
                &path,
                format!("cut off: it has {size} bytes and needs {needed}; delete it and fetch it again"),
            )
        };
        let read = |at: u64, len: u64| {
            if at + len > size {
                return Err(cut_off(at + len));
            }
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, at).map_err(Error::io(&path))?;
            Ok(bytes)
        };
        let first = read(0, 8)?;
        if LFS_POINTER.starts_with(&first) {
            return Err(Error::bad_file(path, LFS_ADVICE));
        }
        let header_len = u64::from_le_bytes(std::array::from_fn(|i| first[i]));
        if header_len > MAX_HEADER_BYTES {
            return Err(Error::bad_file(path, "not a safetensors file"));
        }
        let header: Metadata = serde_json::from_slice(&read(8, header_len)?)
            .map_err(|error| Error::bad_file(&path, format!("damaged safetensors header: {error}")))?;
        let needed = (8 + header_len).saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(cut_off(needed));
        }
        Ok(Self { path, file, data_start: 8 + header_len, header })
    }
}

/// All tensors of a checkpoint, by name.
pub struct Tensors {
    model: String,
    shards: HashMap<String, Arc<Shard>>,
}

impl Tensors {
    pub(crate) fn open(source: &Source) -> Result<Self, Error> {
        let mut shards = HashMap::new();
        if let Some(index) = source.optional_config(INDEX_FILE)? {
            let mut names_by_file = BTreeMap::<_, Vec<_>>::new();
            for (name, file) in index.required::<HashMap<String, String>>("weight_map")? {
                names_by_file.entry(file).or_default().push(name);
            }
            for (file, names) in names_by_file {
                let shard = Arc::new(Shard::open(source.require(&file)?)?);
                shards.extend(names.into_iter().map(|name| (name, Arc::clone(&shard))));
            }
        } else {
            let shard = Arc::new(Shard::open(source.require(SINGLE_FILE)?)?);
            shards.extend(shard.header.offset_keys().into_iter().map(|name| (name, Arc::clone(&shard))));
        }
        Ok(Self { model: source.name().to_owned(), shards })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.shards.contains_key(name)
    }

    /// The tensor `name`, which must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let shard =
            self.shards.get(name).ok_or_else(|| Error::Missing(format!("{} has no tensor `{name}`", self.model)))?;
        let bad = |problem: String| Error::bad_file(&shard.path, format!("the tensor `{name}` {problem}"));
        let info = shard.header.info(name).ok_or_else(|| bad(format!("is not here, though {INDEX_FILE} says so")))?;
        if info.shape != shape {
            return Err(bad(format!("has the shape {:?}, and config.json implies {shape:?}", info.shape)));
        }
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => return Err(bad(format!("is {other:?}; supported: BF16, F16, F32"))),
        };
        let start = shard.data_start + info.data_offsets.0 as u64;
        Ok(Tensor { shard: Arc::clone(shard), start, dtype, len: shape.iter().product() })
    }
}

#[derive(Clone)]
pub struct Tensor {
    shard: Arc<Shard>,
    start: u64,
    dtype: Dtype,
    len: usize,
}

impl Tensor {
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Fills `out` with the values from index `first` on. f32 holds every supported type exactly.
    pub fn read(&self, first: usize, out: &mut [f32]) -> io::Result<()> {
        assert!(first + out.len() <= self.len);
        match self.dtype {
            Dtype::Bf16 => self.read_as(first, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Dtype::F16 => self.read_as(first, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::F32 => self.read_as(first, out, f32::from_le_bytes),
        }
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", self.shard.path.display())))
    }

    pub fn to_vec(&self) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.len];
        self.read(0, &mut values).map(|()| values)
    }

    fn read_as<const SIZE: usize>(
        &self,
        first: usize,
        out: &mut [f32],
        widen: impl Fn([u8; SIZE]) -> f32,
    ) -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES.min(out.len() * SIZE)];
        for (at, out) in
            (self.start + (first * SIZE) as u64..).step_by(READ_BYTES).zip(out.chunks_mut(READ_BYTES / SIZE))
        {
            let bytes = &mut buffer[..out.len() * SIZE];
            self.shard.file.read_exact_at(bytes, at)?;
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = widen(bytes));
        }
        Ok(())
    }
}
