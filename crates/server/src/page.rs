//! The chat page, whose files are built into the binary.

use axum::http::HeaderMap;
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};

/// The page runs its own scripts alone, talks to this server alone, and cannot turn a string into markup. So whatever
/// a model writes, it stays text, and no picture's URL can carry the chat away.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each one's path, type and text.
pub(crate) const ASSETS: [(&str, &str, &str); 8] = [
    ("/ui/chat.css", "text/css; charset=utf-8", include_str!("../page/chat.css")),
    ("/ui/chat.js", SCRIPT, include_str!("../page/chat.js")),
    ("/ui/api.js", SCRIPT, include_str!("../page/api.js")),
    ("/ui/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/ui/markdown.js", SCRIPT, include_str!("../page/markdown.js")),
    ("/ui/snippets.js", SCRIPT, include_str!("../page/snippets.js")),
    ("/ui/storage.js", SCRIPT, include_str!("../page/storage.js")),
    ("/ui/turns.js", SCRIPT, include_str!("../page/turns.js")),
];

/// Some HTTP libraries, such as Java's, ask for `text/html` by default. Only a browser that opens a page adds XHTML.
pub(crate) fn is_wanted(headers: &HeaderMap) -> bool {
    let accepted = headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    accepted.starts_with("text/html") && accepted.contains("application/xhtml+xml")
}

pub(crate) fn has_asset(path: &str) -> bool {
    ASSETS.iter().any(|(own, ..)| *own == path)
}

pub(crate) fn index() -> Response {
    file("text/html; charset=utf-8", include_str!("../page/index.html"))
}

pub(crate) fn file(content_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
