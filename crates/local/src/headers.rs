//! Reads a request's headers as text.

use axum::http::HeaderMap;
use axum::http::header::HOST;

pub(crate) fn header(headers: &HeaderMap, name: impl AsRef<str>) -> Option<&str> {
    headers.get(name.as_ref())?.to_str().ok()
}

/// Without its port.
pub(crate) fn host(headers: &HeaderMap) -> &str {
    let host = header(headers, HOST).unwrap_or("localhost");
    host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(host, _)| host).trim_matches(['[', ']'])
}
