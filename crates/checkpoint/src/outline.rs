//! Which bytes of a file of weights describe the model, so that it can be sized before it is fetched.

use std::ops::Range;

use crate::gguf;
use crate::store::has_ending;

/// Whether [`describing_ranges`] knows the format of this file.
pub fn has_header(name: &str) -> bool {
    has_ending(name, ".gguf") || has_ending(name, ".safetensors")
}

/// The ranges beyond its header that are needed too. It is `None` until `start` holds the whole header.
pub fn describing_ranges(name: &str, start: &[u8]) -> Option<Vec<Range<u64>>> {
    if has_ending(name, ".gguf") {
        return gguf::rope_ranges(name, start);
    }
    let (len, header) = start.split_first_chunk()?;
    (u64::from_le_bytes(*len) <= header.len() as u64).then(Vec::new)
}
