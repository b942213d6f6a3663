//! A model repository on the Hugging Face hub, read through the standard cache.

mod cache;
mod download;
mod settings;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
pub use settings::HubSettings;

use self::cache::Cache;
use crate::Error;
use crate::source::stays_inside;

const MAX_REDIRECTS: usize = 10;
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// One commit of a repository. All files come from it, even if its branch moves meanwhile.
pub(crate) struct Repo {
    cache: Cache,
    commit: String,
    /// `None` when only the cache may be used.
    hub: Option<Hub>,
}

impl Repo {
    pub fn is_valid_id(id: &str) -> bool {
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split('/').count() <= 2 && id.split('/').all(is_name)
    }

    pub fn open(id: &str, revision: &str, settings: HubSettings) -> Result<Self, Error> {
        if !stays_inside(revision) {
            return Err(Error::Hub(format!("`{revision}` is not a branch, a tag or a commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let is_commit = revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        let known = if is_commit { Some(revision.to_owned()) } else { cache.commit_of(revision) };
        let cached = known.filter(|commit| cache.snapshot(commit, "config.json").exists());
        if settings.offline {
            let commit =
                cached.ok_or_else(|| Error::Hub(format!("{id} is not in the cache, and HF_HUB_OFFLINE is set")))?;
            return Ok(Self { cache, commit, hub: None });
        }
        let hub = Hub::new(id, settings)?;
        match (hub.look_up(revision, "config.json"), cached) {
            (Ok(Some(Remote { commit, .. })), cached) => {
                if !is_commit && cached.as_ref() != Some(&commit) {
                    cache.set_commit(revision, &commit)?;
                }
                Ok(Self { cache, commit, hub: Some(hub) })
            }
            // What was fetched once keeps working, whatever has become of the network or the token.
            (_, Some(commit)) => Ok(Self { cache, commit, hub: None }),
            (Ok(None), None) => Err(Error::Missing(format!(
                "`{id}` is not a folder, and the hub has no such model with a config.json at revision `{revision}`"
            ))),
            (Err(error), None) => Err(error),
        }
    }

    pub fn is_offline(&self) -> bool {
        self.hub.is_none()
    }

    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let path = self.cache.snapshot(&self.commit, name);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(hub) = self.hub.as_ref().filter(|_| !self.cache.is_known_absent(&self.commit, name)) else {
            return Ok(None);
        };
        let Some(remote) = hub.look_up(&self.commit, name)? else {
            // Only saves a request next time, so a read-only cache is no reason to fail.
            _ = self.cache.mark_absent(&self.commit, name);
            return Ok(None);
        };
        let (blob, _lock) = self.cache.lock_blob(&remote.etag)?;
        if !blob.exists() {
            let request = || hub.request(&hub.downloads, Method::GET, hub.url(&self.commit, name));
            download::download(request, name, &remote, &blob, hub.settings.show_progress)?;
        }
        self.cache.link(&self.commit, name, &remote.etag)?;
        Ok(Some(path))
    }
}

/// What the hub says of a file.
struct Remote {
    commit: String,
    etag: String,
    size: u64,
}

struct Hub {
    id: String,
    endpoint: Url,
    settings: HubSettings,
    /// Stops at the redirect to a storage host, because that reply is the one with the file's facts.
    lookups: Client,
    /// Follows redirects, and drops the token when they leave the hub.
    downloads: Client,
}

impl Hub {
    fn new(id: &str, settings: HubSettings) -> Result<Self, Error> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint =
            endpoint.ok_or_else(|| Error::Hub(format!("HF_ENDPOINT is not an HTTP URL: {}", settings.endpoint)))?;
        #[allow(deprecated, reason = "the other provider builds with CMake, and this one needs only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = |redirects, timeout| {
            let builder = Client::builder().user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")));
            let client = builder.redirect(redirects).connect_timeout(Duration::from_secs(10)).timeout(timeout).build();
            client.map_err(|error| Error::Hub(format!("cannot set up HTTPS: {}", describe(&error))))
        };
        let origin = endpoint.origin();
        let renames_only = Policy::custom(move |attempt| {
            let has_moved = attempt.url().origin() == origin && attempt.url().path().contains("/resolve");
            if has_moved && attempt.previous().len() < MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
        });
        Ok(Self {
            id: id.to_owned(),
            endpoint,
            lookups: client(renames_only, settings.metadata_timeout)?,
            downloads: client(Policy::limited(MAX_REDIRECTS), settings.download_timeout)?,
            settings,
        })
    }

    fn url(&self, revision: &str, name: &str) -> Url {
        let mut url = self.endpoint.clone();
        let segments = self.id.split('/').chain(["resolve", revision]).chain(name.split('/'));
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn request(&self, client: &Client, method: Method, url: Url) -> RequestBuilder {
        let request = client.request(method, url).header("Accept-Encoding", "identity");
        match &self.settings.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    fn head(&self, url: &Url) -> Result<Response, Error> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let cause = match self.request(&self.lookups, Method::HEAD, url.clone()).send() {
                Ok(response) if !is_transient(response.status()) => return Ok(response),
                Ok(response) => response.status().to_string(),
                Err(error) => describe(&error),
            };
            let unreachable = || Error::Hub(format!("cannot fetch {} from {}: {cause}", self.id, self.endpoint));
            thread::sleep(pauses.next().ok_or_else(unreachable)?);
        }
    }

    /// `None` if there is no such file.
    fn look_up(&self, revision: &str, name: &str) -> Result<Option<Remote>, Error> {
        let (id, response) = (&self.id, self.head(&self.url(revision, name))?);
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let problem = match (response.status().as_u16(), header("x-error-code")) {
            (_, Some("GatedRepo")) => {
                format!(
                    "{id} is gated: accept its terms at {}{id}, and set HF_TOKEN to a token of that account",
                    self.endpoint
                )
            }
            (_, Some("RevisionNotFound")) => format!("{id} has no revision `{revision}`"),
            (404, _) => return Ok(None),
            (401 | 403, _) => format!(
                "`{id}` is not a folder, and the hub has no such model, or it is private or gated; check the name and HF_TOKEN"
            ),
            (200..=399, _) => {
                let facts = || {
                    let etag = header("x-linked-etag").or(header("etag"))?.trim_start_matches("W/").trim_matches('"');
                    let size = header("x-linked-size").or(header("content-length"))?.parse().ok()?;
                    // Both become file names.
                    let commit = header("x-repo-commit").filter(|commit| is_hash(commit) && is_hash(etag))?;
                    Some(Remote { commit: commit.to_owned(), etag: etag.to_owned(), size })
                };
                match facts() {
                    Some(remote) => return Ok(Some(remote)),
                    None => format!(
                        "{} gave no commit, ETag or size for {name}; check HF_ENDPOINT and any proxy",
                        self.endpoint
                    ),
                }
            }
            _ => format!("the hub answered {} for {name} of {id}", response.status()),
        };
        Err(Error::Hub(problem))
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
}

/// The root cause, which is the useful one, and holds no signed URL.
fn describe(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
