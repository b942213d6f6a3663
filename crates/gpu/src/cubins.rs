//! Compiled kernels are kept by source, GPU and compiler version, since compiling takes seconds.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tailrace_model::Error;
use twox_hash::XxHash3_128;

use crate::driver::Compiler;
use crate::kernels;

pub(crate) struct Cubins {
    cache: Option<PathBuf>,
    /// Cubins are held by compute capability, so that like GPUs share one even where there is no cache.
    held: RefCell<HashMap<u32, Vec<u8>>>,
}

impl Cubins {
    pub fn new(cache: Option<PathBuf>) -> Self {
        Self { cache, held: RefCell::default() }
    }

    pub fn get(&self, compiler: &Compiler, capability: u32) -> Result<Vec<u8>, Error> {
        let mut held = self.held.borrow_mut();
        let cubin = match held.entry(capability) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(read_or_compile(compiler, capability, self.cache.as_deref())?),
        };
        Ok(cubin.clone())
    }
}

/// A cache that is damaged or cannot be written costs only time.
fn read_or_compile(compiler: &Compiler, capability: u32, cache: Option<&Path>) -> Result<Vec<u8>, Error> {
    let [major, minor] = compiler.version;
    let source = XxHash3_128::oneshot(kernels::source().as_bytes());
    let path = cache.map(|folder| folder.join(format!("{source:032x}-sm_{capability}-nvrtc{major}.{minor}")));
    if let Some(cubin) = path.as_deref().and_then(read) {
        return Ok(cubin);
    }
    let cubin = compiler.compile(capability)?.cubin;
    if let Some((folder, path)) = cache.zip(path) {
        _ = write(folder, &path, &cubin);
    }
    Ok(cubin)
}

/// The driver is told no length and trusts what it reads, so a checksum follows the cubin.
fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (cubin, &checksum) = bytes.split_last_chunk()?;
    (XxHash3_128::oneshot(cubin) == u128::from_le_bytes(checksum)).then(|| cubin.to_vec())
}

fn write(folder: &Path, path: &Path, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &XxHash3_128::oneshot(cubin).to_le_bytes()].concat())?;
    Ok(file.persist(path).map(drop)?)
}
