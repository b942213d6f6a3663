use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Error;
use crate::read::{LFS_ADVICE, LFS_POINTER};

/// An open file of weights, in any format.
pub(crate) struct WeightFile {
    pub path: PathBuf,
    pub file: File,
    pub size: u64,
}

impl WeightFile {
    pub fn open(path: PathBuf) -> Result<Arc<Self>, Error> {
        let file = File::open(&path).map_err(Error::io(&path))?;
        let opened = Self { size: file.metadata().map_err(Error::io(&path))?.len(), path, file };
        match LFS_POINTER.starts_with(&opened.bytes(0, 8)?) {
            true => Err(opened.error(LFS_ADVICE)),
            false => Ok(Arc::new(opened)),
        }
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::bad_file(&self.path, problem)
    }

    pub fn check_holds(&self, start: u64, len: u64) -> Result<(), Error> {
        let needed = start.saturating_add(len);
        if needed > self.size { Err(self.cut_off("", needed)) } else { Ok(()) }
    }

    /// `place` follows the words "cut off".
    pub fn cut_off(&self, place: &str, needed: u64) -> Error {
        let size = self.size;
        self.error(format!("cut off{place}: it has {size} bytes and needs {needed}; delete it and fetch it again"))
    }

    pub fn bytes(&self, start: u64, len: u64) -> Result<Vec<u8>, Error> {
        self.check_holds(start, len)?;
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, start).map_err(Error::io(&self.path))?;
        Ok(bytes)
    }

    pub fn number(&self, start: u64) -> Result<u64, Error> {
        self.bytes(start, 8).map(|bytes| u64::from_le_bytes(std::array::from_fn(|i| bytes[i])))
    }
}
