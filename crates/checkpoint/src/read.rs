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
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(rest.as_chunks().0.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.ok_or_else(|| Error::bad_file(path, "not text; save it as UTF-8"))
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
