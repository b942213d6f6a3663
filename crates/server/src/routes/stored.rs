//! OpenAI's Files and Batch APIs, but for the upload.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::Uri;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};
use tailrace_batch::{NewBatch, Store};
use tailrace_core::Error;
use tailrace_wire::Dialect;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use super::{describe, refuse};
use crate::caller::Caller;
use crate::lines::route_of;
use crate::{Server, unix_time};

/// These three are OpenAI's.
const FILES_IN_A_PAGE: usize = 10_000;
const BATCHES_IN_A_PAGE: usize = 20;
const MAX_IN_A_PAGE: usize = 10_000;
const READ_BYTES: usize = 256 << 10;

type Owner = Extension<Caller>;

/// Work on the disk must not hold up other requests.
pub(super) async fn apart<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    spawn_blocking(work).await.map_err(|_| Error::bug())?
}

pub(super) async fn with_store<T: Send + 'static>(
    server: &Server,
    work: impl FnOnce(Arc<Store>) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let batches = Arc::clone(server.batches()?);
    apart(move || work(batches.store()?)).await
}

async fn reply<T: Serialize>(
    server: &Server,
    work: impl FnOnce(Arc<Store>) -> Result<T, Error> + Send + 'static,
) -> Response {
    describe(Dialect::OpenAi, with_store(server, |store| work(store).map(|object| json!(object))).await)
}

pub(super) async fn files(State(server): State<Server>, Extension(caller): Owner, uri: Uri) -> Response {
    reply(&server, move |store| {
        let (query, mut files) = (query_of(&uri), store.files(&caller.owner));
        files.retain(|file| query.get("purpose").is_none_or(|purpose| *purpose == file.purpose));
        page(files, |file| &file.id, &query, FILES_IN_A_PAGE)
    })
    .await
}

pub(super) async fn file(State(server): State<Server>, Extension(caller): Owner, Path(id): Path<String>) -> Response {
    reply(&server, move |store| store.file(&caller.owner, &id)).await
}

pub(super) async fn delete_file(
    State(server): State<Server>,
    Extension(caller): Owner,
    Path(id): Path<String>,
) -> Response {
    reply(&server, move |store| {
        store.delete_file(&caller.owner, &id).map(|()| json!({"id": id, "object": "file", "deleted": true}))
    })
    .await
}

pub(super) async fn content(
    State(server): State<Server>,
    Extension(caller): Owner,
    Path(id): Path<String>,
) -> Response {
    let (about, file) = match with_store(&server, move |store| store.content(&caller.owner, &id)).await {
        Ok(found) => found,
        Err(error) => return refuse((Dialect::OpenAi, error)),
    };
    // A caller's file must not become a page or a script of this origin.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_DISPOSITION, "attachment"),
    ];
    let body = Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file), READ_BYTES));
    (headers, [(CONTENT_LENGTH, about.bytes)], body).into_response()
}

pub(super) async fn create_batch(State(server): State<Server>, Extension(caller): Owner, bytes: Bytes) -> Response {
    let lineup = server.lineup();
    let response = reply(&server, move |store| {
        let new: NewBatch = tailrace_wire::parse_json(&bytes)?;
        route_of(&new.endpoint)?;
        store.create_batch(&caller.owner, lineup?, new, unix_time())
    });
    and_notify(&server, response.await)
}

pub(super) async fn batches(State(server): State<Server>, Extension(caller): Owner, uri: Uri) -> Response {
    reply(&server, move |store| page(store.batches(&caller.owner), |it| &it.id, &query_of(&uri), BATCHES_IN_A_PAGE))
        .await
}

pub(super) async fn batch(State(server): State<Server>, Extension(caller): Owner, Path(id): Path<String>) -> Response {
    reply(&server, move |store| store.batch(&caller.owner, &id)).await
}

pub(super) async fn cancel_batch(
    State(server): State<Server>,
    Extension(caller): Owner,
    Path(id): Path<String>,
) -> Response {
    and_notify(&server, reply(&server, move |store| store.cancel(&caller.owner, &id, unix_time())).await)
}

fn and_notify(server: &Server, response: Response) -> Response {
    server.batches().into_iter().for_each(|batches| batches.notify());
    response
}

fn query_of(uri: &Uri) -> HashMap<String, String> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect()
}

/// The part of a list, newest first, that the query's `order`, `after` and `limit` ask for.
fn page<T: Serialize>(
    mut all: Vec<T>,
    id: fn(&T) -> &String,
    query: &HashMap<String, String>,
    usual_limit: usize,
) -> Result<Value, Error> {
    if query.get("order").is_some_and(|order| order == "asc") {
        all.reverse();
    }
    let limit = query.get("limit").map_or(Some(usual_limit), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_IN_A_PAGE).contains(limit));
    let limit = limit.ok_or_else(|| Error::invalid(format!("`limit` must be from 1 to {MAX_IN_A_PAGE}")))?;
    let start = query.get("after").map_or(Some(0), |after| Some(all.iter().position(|it| id(it) == after)? + 1));
    let rest = &all[start.ok_or_else(|| Error::invalid("`after` must be the id of an item of this list"))?..];
    let data = &rest[..rest.len().min(limit)];
    let (first, last) = (data.first().map(id), data.last().map(id));
    Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": rest.len() > limit}))
}
