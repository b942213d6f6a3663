//! The `signature` of a thinking block. It proves nothing, but clients send a block back only if it has one.
//!
//! Where the thinking is not displayed, the signature carries it. The next prompt is then the same as with it, and
//! finds its prefix in the cache.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const MARK: &str = "tailrace:";

pub(super) fn carrying(hidden: &str) -> String {
    STANDARD.encode([MARK, hidden].concat())
}

/// `None` for another provider's signature.
pub(super) fn carried_by(signature: &str) -> Option<String> {
    let text = String::from_utf8(STANDARD.decode(signature).ok()?).ok()?;
    text.strip_prefix(MARK).map(str::to_owned)
}
