/// The length of `bytes` without a last character that more bytes could finish.
pub fn settled_len(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if may_continue { tail.len() } else { 0 }
}
