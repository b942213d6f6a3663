//! The files that users write.

mod yaml;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(crate) use yaml::{Document, Node};

use crate::Error;

/// The whole of ShareGPT is a third of this.
pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let name = path.to_string_lossy();
    let file = File::open(path).map_err(Error::io(path))?;
    let size = file.metadata().map_err(Error::io(path))?.len();
    check_size(&name, size)?;
    let mut bytes = Vec::with_capacity(size as usize);
    // A pipe states no size.
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(path))?;
    decode(&name, bytes)
}

fn check_size(file: &str, size: u64) -> Result<(), Error> {
    if size > MAX_FILE_BYTES {
        let [size, limit] = [size, MAX_FILE_BYTES].map(|bytes| bytes as f64 / f64::from(1 << 30));
        return Err(Error::Input(format!(
            "{file} has {size:.1} GiB, over the limit of {limit} GiB; give a part of it"
        )));
    }
    Ok(())
}

/// UTF-8, or what a byte-order mark says, with `\n` for every line end.
pub(crate) fn decode(file: &str, bytes: Vec<u8>) -> Result<String, Error> {
    check_size(file, bytes.len() as u64)?;
    let text = match encoding_rs::Encoding::for_bom(&bytes) {
        Some((encoding, _)) => encoding.decode_with_bom_removal(&bytes).0.into_owned(),
        None => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            Error::at(file, 1 + count_lines(before), "this is not UTF-8; save the file as UTF-8")
        })?,
    };
    if let Some(at) = text.find('\0') {
        return Err(Error::at(
            file,
            1 + count_lines(&text.as_bytes()[..at]),
            "this is not text; save the file as UTF-8",
        ));
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

pub(crate) fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

fn letters(key: &str) -> impl Iterator<Item = char> {
    key.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
}

/// A key, however it is capitalised and joined.
pub(crate) fn plain(key: &str) -> String {
    letters(key).collect()
}

pub(crate) fn is_alike(key: &str, other: &str) -> bool {
    letters(key).eq(letters(other))
}

/// Whether a number is like `2.000` or `2,000`, which is two in some countries and two thousand in others.
pub(crate) fn may_be_thousands(number: &str) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    number.len() <= "999.000".len()
        && number.split_once(['.', ',']).is_some_and(|(whole, rest)| {
            !whole.is_empty() && !whole.starts_with('0') && is_digits(whole) && rest.len() == 3 && is_digits(rest)
        })
}
