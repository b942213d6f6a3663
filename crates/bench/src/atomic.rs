//! Writes a file whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Error;

/// The partial file always has the same name, so the next write takes away what a kill has left.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<(), Error>) -> Result<(), Error> {
    let folder = path.with_file_name(".");
    let name = format!(".{}.partial", path.file_name().unwrap_or_default().display());
    // A report may be made while its benchmark ends. Some network file systems cannot lock a folder.
    let _turn = File::open(&folder).and_then(|folder| folder.lock().map(|()| folder));
    _ = fs::remove_file(folder.join(&name));
    let partial = tempfile::Builder::new()
        .prefix(&name)
        .rand_bytes(0)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&folder)
        .map_err(Error::io(path))?;
    let mut out = BufWriter::new(partial.as_file());
    fill(&mut out)?;
    out.into_inner().map_err(Error::io(path))?.sync_all().map_err(Error::io(path))?;
    partial.persist(path).map(drop).map_err(Error::io(path))
}

pub(crate) fn write_text(path: &Path, text: &str) -> Result<(), Error> {
    write(path, |out| out.write_all(text.as_bytes()).map_err(Error::io(path)))
}
