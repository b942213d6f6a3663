//! A file of results that only grows, one record on each line. A record counts once its line end is written.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tailrace_core::{Error, ErrorKind};
use tempfile::NamedTempFile;

use crate::disk_error;
use crate::input::LineId;
use crate::record::{self, OPENING, Tally};

/// A killed process loses nothing that it has written. A power cut loses at most this much work, which is done again.
const SYNC_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Journal {
    file: File,
    path: PathBuf,
    len: u64,
    synced: Instant,
}

/// One record of a journal.
pub(crate) struct Entry {
    pub id: LineId,
    pub tally: Tally,
    pub bytes: Range<u64>,
}

impl Journal {
    /// Shows `visit` each record that is there, and cuts off the half of one that a kill has left.
    pub fn open(path: &Path, mut visit: impl FnMut(Entry)) -> Result<Self, Error> {
        let file = File::options().create(true).read(true).append(true).open(path).map_err(disk_error)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::new(ErrorKind::Unavailable, "another process is writing it"),
            TryLockError::Error(error) => disk_error(error),
        })?;
        let (mut reader, mut line, mut len) = (BufReader::new(&file), Vec::new(), 0);
        for number in 1.. {
            line.clear();
            let end = len + reader.read_until(b'\n', &mut line).map_err(disk_error)? as u64;
            match record::read(&line).filter(|_| line.ends_with(b"\n")) {
                Some((id, tally)) => visit(Entry { id, tally, bytes: len..end }),
                None if is_torn(&line) => break,
                None if line.trim_ascii().is_empty() => {}
                None => return Err(Error::invalid(format!("its line {number} is no result of a batch"))),
            }
            len = end;
        }
        file.set_len(len).map_err(disk_error)?;
        Ok(Self { file, path: path.to_owned(), len, synced: Instant::now() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// `line` is a record with its line end. After an error, the journal must be opened again.
    pub fn append(&mut self, line: &[u8]) -> Result<Entry, Error> {
        let (id, tally) = record::read(line).ok_or_else(Error::bug)?;
        self.file.write_all(line).map_err(disk_error)?;
        let start = self.len;
        self.len += line.len() as u64;
        if self.synced.elapsed() > SYNC_INTERVAL {
            self.sync()?;
        }
        Ok(Entry { id, tally, bytes: start..self.len })
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.synced = Instant::now();
        self.file.sync_data().map_err(disk_error)
    }

    /// Replaces the file, all at once, by one that has only these `entries` in their order, and tells them their new places.
    pub fn rewrite(&mut self, entries: &mut [Entry]) -> Result<(), Error> {
        let mut rewrite = || {
            // A link is to go on pointing at the results.
            let path = self.path.canonicalize()?;
            let copy = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            copy.as_file().set_permissions(self.file.metadata()?.permissions())?;
            copy.as_file().lock()?;
            let (mut writer, mut len) = (BufWriter::new(copy), 0);
            for entry in entries.iter_mut() {
                self.file.seek(SeekFrom::Start(entry.bytes.start))?;
                let start = len;
                len += io::copy(&mut (&self.file).take(entry.bytes.end - entry.bytes.start), &mut writer)?;
                entry.bytes = start..len;
            }
            let copy = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
            copy.as_file().sync_data()?;
            (self.file, self.len) = (copy.persist(&path)?, len);
            Ok(())
        };
        rewrite().map_err(disk_error)
    }
}

/// Whether the file ends here, with nothing or with the start of a record. After a power cut, the blocks that were
/// never written read as zeros, and nothing after them can be trusted.
fn is_torn(line: &[u8]) -> bool {
    let written = line.split(|&byte| byte == 0).next().unwrap_or_default();
    let begins_a_record = written.starts_with(OPENING.as_bytes()) || OPENING.as_bytes().starts_with(written);
    let is_zeroed = line[written.len()..].starts_with(&[0; 16]) || line[written.len()..].iter().all(|&byte| byte == 0);
    begins_a_record && is_zeroed && !written.ends_with(b"\n")
}
