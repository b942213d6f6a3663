//! Reads a checkpoint's small files, within a limit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;

/// The largest tokenizers are about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;
pub(crate) const LFS_POINTER: &[u8] = b"version https://git-lfs";
pub(crate) const LFS_ADVICE: &str = "this is a Git LFS pointer, not the file; run `git lfs pull`";

/// Reads UTF-8, or the UTF-16 that Windows tools write, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = read_bytes(path)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (.., true) => Err(Error::bad_file(path, "not text; save it as UTF-8")),
    }
}

/// YAML forbids the tabs that editors indent with. A tab inside a value is left as it is.
pub fn indented_with_spaces(yaml: &str) -> String {
    let respaced = |line: &str| {
        let rest = line.trim_start_matches([' ', '\t']);
        line[..line.len() - rest.len()].replace('\t', "    ") + rest
    };
    yaml.split_inclusive('\n').map(respaced).collect()
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)).map_err(Error::io(path))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::bad_file(path, format!("larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    if bytes.starts_with(LFS_POINTER) {
        return Err(Error::bad_file(path, LFS_ADVICE));
    }
    Ok(bytes)
}
