//! Keeps web pages from driving the server, apart from its own and those whose origin was allowed.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, HOST, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tailrace_core::{Error, ErrorKind};

use super::TurnedAway;
use crate::{Options, Server};

/// An extension of each request that came to a loopback address.
#[derive(Clone, Copy)]
pub struct OnLoopback;

pub(crate) async fn guard(State(server): State<Server>, mut request: Request, next: Next) -> Response {
    let is_on_loopback = request.extensions().get::<OnLoopback>().is_some();
    let granted = check(request.headers(), &server.options, is_on_loopback).unwrap_or_else(|error| {
        request.extensions_mut().insert(TurnedAway(Some(403), error));
        HeaderMap::new()
    });
    let mut response = match request.method() == Method::OPTIONS && !granted.is_empty() {
        true => StatusCode::NO_CONTENT.into_response(),
        false => next.run(request).await,
    };
    response.headers_mut().extend(granted);
    response
}

fn without_port(host: &[u8]) -> String {
    Authority::try_from(host)
        .map_or_else(|_| String::from_utf8_lossy(host).into_owned(), |host| host.host().to_lowercase())
}

/// Any other name may be that of a page, which its owner has made to resolve to this server.
fn is_trusted_host(host: &[u8], options: &Options) -> bool {
    let name = without_port(host);
    let is_listed = options.allowed_hosts.iter().any(|it| without_port(it.as_bytes()) == name);
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    is_listed || is_address || name == "localhost" || name.ends_with(".localhost")
}

/// Returns the headers that let an allowed page read the reply, or none if no page is asking.
fn check(headers: &HeaderMap, options: &Options, is_on_loopback: bool) -> Result<HeaderMap, Error> {
    let refuse = |message| Err(Error::new(ErrorKind::Denied, message));
    let host = headers.get(HOST).map(HeaderValue::as_bytes);
    let is_trusted = host.is_some_and(|host| is_trusted_host(host, options));
    if is_on_loopback && host.is_some() && !is_trusted && !options.allowed_hosts.iter().any(|it| it == "*") {
        return refuse(
            "a server on loopback answers only to localhost and to addresses; add this name with --allow-host",
        );
    }
    let Some(origin) = headers.get(ORIGIN) else { return Ok(HeaderMap::new()) };
    let origin_host = [&b"http://"[..], b"https://"].into_iter().find_map(|it| origin.as_bytes().strip_prefix(it));
    // This is the server's own chat page, unless another has borrowed its address. Such a page would lack the key.
    let is_own = origin_host.zip(host).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host));
    if is_own && (is_trusted || options.api_keys.is_some()) {
        return Ok(HeaderMap::new());
    }
    let is_this =
        |it: &String| it == "*" || it.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    if !options.allowed_origins.iter().any(is_this) {
        return refuse("web pages may not call this server; add this page's origin with --allow-origin");
    }
    let fixed = [
        (VARY, "origin"),
        (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, DELETE"),
        (ACCESS_CONTROL_EXPOSE_HEADERS, "*"),
        (ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let mut granted = HeaderMap::from_iter(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    granted.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
    granted
        .extend(headers.get(ACCESS_CONTROL_REQUEST_HEADERS).map(|asked| (ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())));
    Ok(granted)
}
