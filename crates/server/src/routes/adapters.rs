//! Loading and unloading adapters, by vLLM's routes and by SageMaker's contract.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use axum::extract::{Path as Segment, State};
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tailrace_core::{Error, ErrorKind, NewAdapter};
use tailrace_wire::{Dialect, Need, Reply, check_adapter_name};

use super::named_in;
use crate::models::{name_is_taken, no_such_adapter};
use crate::{Server, body};

/// How much of a parser's complaint, which may quote the body, an error repeats.
const PROBLEM_CHARS: usize = 200;
/// Linux's own limit. Each of a path's ancestors may be looked up.
const MAX_PATH_BYTES: usize = 4096;

#[derive(Deserialize)]
struct Load {
    lora_name: String,
    lora_path: String,
    load_inplace: Option<bool>,
    model: Option<String>,
}

#[derive(Deserialize)]
struct Unload {
    lora_name: String,
}

#[derive(Deserialize)]
struct Register {
    name: String,
    src: String,
    preload: Option<bool>,
    pin: Option<bool>,
}

impl Register {
    fn from_query(uri: &Uri) -> Result<Self, Error> {
        let query: HashMap<_, _> = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
        let text = |key: &str| {
            let missing = || Error::invalid(format!("`{key}` is missing; give it in a JSON body or in the query"));
            query.get(key).map(ToString::to_string).ok_or_else(missing)
        };
        let flag = |key: &str| {
            let parsed = query.get(key).map(|word| word.to_lowercase().parse()).transpose();
            parsed.map_err(|_| Error::invalid(format!("`{key}` must be true or false")))
        };
        Ok(Self { name: text("name")?, src: text("src")?, preload: flag("preload")?, pin: flag("pin")? })
    }
}

pub(super) async fn load(State(server): State<Server>, uri: Uri, bytes: Bytes) -> Response {
    reply(&server, async {
        let Load { lora_name, lora_path, load_inplace, model } = parse(&bytes)?;
        let adapter = NewAdapter {
            name: lora_name.clone(),
            folder: lora_path.into(),
            preload: true,
            replace: load_inplace.unwrap_or(false),
            ..NewAdapter::default()
        };
        add(&server, named_in(&uri).or(model), adapter).await.map(|()| format!("The adapter `{lora_name}` is loaded."))
    })
    .await
}

pub(super) async fn unload(State(server): State<Server>, bytes: Bytes) -> Response {
    reply(&server, async {
        let Unload { lora_name } = parse(&bytes)?;
        remove(&server, &lora_name).await.map(|()| format!("The adapter `{lora_name}` is unloaded."))
    })
    .await
}

pub(super) async fn register(State(server): State<Server>, uri: Uri, headers: HeaderMap, bytes: Bytes) -> Response {
    reply(&server, async {
        let Register { name, src, preload, pin } =
            if bytes.trim_ascii().is_empty() { Register::from_query(&uri) } else { parse(&bytes) }?;
        let done = format!("Adapter {} registered", alias(&headers).unwrap_or(&name));
        let (preload, pin) = (preload.unwrap_or(true), pin.unwrap_or(false));
        add(&server, named_in(&uri), NewAdapter { name, folder: src.into(), preload, pin, ..NewAdapter::default() })
            .await
            .map(|()| done)
    })
    .await
}

pub(super) async fn unregister(
    State(server): State<Server>,
    Segment(name): Segment<String>,
    headers: HeaderMap,
) -> Response {
    let done = format!("Adapter {} unregistered", alias(&headers).unwrap_or(&name));
    reply(&server, async { remove(&server, &name).await.map(|()| done) }).await
}

fn alias(headers: &HeaderMap) -> Option<&str> {
    headers.get("x-amzn-sagemaker-adapter-alias")?.to_str().ok().filter(|alias| !alias.is_empty())
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| {
        let problem = String::from_iter(error.to_string().chars().take(PROBLEM_CHARS));
        Error::invalid(format!("the body is not valid: {problem}"))
    })
}

/// Makes the `change` only if the operator has turned these routes on.
async fn reply(server: &Server, change: impl Future<Output = Result<String, Error>>) -> Response {
    let outcome = match server.options.adapter_folders.is_empty() {
        true => Err(denied("callers may not load or unload adapters; start the server with --adapter-dir")),
        false => change.await,
    };
    body::whole(match outcome {
        Ok(line) => Reply::new(200, "text/plain; charset=utf-8", line),
        Err(error) if error.kind() == ErrorKind::Denied => Dialect::OpenAi.error_with_status(&error, 403),
        Err(error) => Dialect::OpenAi.error(&error),
    })
}

fn denied(message: &str) -> Error {
    Error::new(ErrorKind::Denied, message)
}

/// Without a `model`, the adapter goes to the one that has its name already, or else to the first that generates.
async fn add(server: &Server, model: Option<String>, mut adapter: NewAdapter) -> Result<(), Error> {
    let models = server.models()?;
    check_adapter_name(&adapter.name)?;
    let holder = models.holder_of(&adapter.name);
    let served = match model.filter(|name| !name.is_empty()) {
        Some(name) => models.choose(Some(&name))?.served,
        None => holder.unwrap_or(models.able_to(Need::Generate)),
    };
    let is_of_another = holder.is_some_and(|holder| !std::ptr::eq(holder, served));
    if is_of_another || models.all().iter().any(|model| model.has_name(&adapter.name)) {
        return Err(name_is_taken(&adapter.name));
    }
    let adapters = served.model.adapters().ok_or_else(|| on_the_far_side(served.name()))?;
    adapter.folder = allowed_folder(&adapter.folder, &server.options.adapter_folders)?;
    adapters.register(adapter).await.map(|()| served.note_adapter())
}

async fn remove(server: &Server, name: &str) -> Result<(), Error> {
    check_adapter_name(name)?;
    let served = server.models()?.holder_of(name).ok_or_else(|| no_such_adapter(name))?;
    served.model.adapters().ok_or_else(|| on_the_far_side(served.name()))?.unregister(name).await
}

fn on_the_far_side(model: &str) -> Error {
    Error::invalid(format!("`{model}` is a remote endpoint; load and unload its adapters there"))
}

/// The real place of a caller's path, if that is under one of `allowed`. Outside them, a path that exists gets the
/// same error as one that does not.
fn allowed_folder(given: &Path, allowed: &[PathBuf]) -> Result<PathBuf, Error> {
    let given = std::path::absolute(given).ok().filter(|path| path.as_os_str().len() <= MAX_PATH_BYTES);
    let given =
        given.ok_or_else(|| Error::invalid(format!("an adapter's path must have 1 to {MAX_PATH_BYTES} bytes")))?;
    let is_allowed = |real: &Path| allowed.iter().flat_map(fs::canonicalize).any(|folder| real.starts_with(folder));
    let nearest = given.ancestors().find_map(|path| Some((path, fs::canonicalize(path).ok()?)));
    match nearest.filter(|(_, real)| is_allowed(real)) {
        Some((path, real)) if path == given && real.is_dir() => Ok(real),
        Some(_) => Err(Error::new(ErrorKind::NotFound, "the adapter's path is no folder on the server; check it")),
        None => Err(denied("the adapter's path is outside the folders that --adapter-dir allows; put it under one")),
    }
}
