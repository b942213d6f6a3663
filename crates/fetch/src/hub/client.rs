//! The hub's HTTP interface.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;
use tailrace_aws::{install_tls, root_cause};

use super::HubSettings;
use super::rate_limit::RateLimit;
use crate::shared::{header, note};
use tailrace_checkpoint::Error;

const MAX_REDIRECTS: usize = 10;
/// A file takes about 100 bytes.
const MAX_LISTING_BYTES: u64 = 32 << 20;
/// The hub serves no larger file to a request for all of it.
pub(super) const MAX_PLAIN_BYTES: u64 = 50_000_000_000;
/// What one request asks for, of a file that is larger.
pub(super) const RANGE_BYTES: u64 = 4 << 30;
const QUOTED_CHARS: usize = 300;
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_factor(4.0).with_max_times(2);

pub(super) enum Lookup {
    Found(Remote),
    /// It is certain only if the hub says so itself: a proxy's 404 may be gone tomorrow.
    Absent {
        is_certain: bool,
    },
}

/// What the hub says of a file.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

pub(super) struct Hub {
    id: String,
    endpoint: Url,
    settings: HubSettings,
    /// The two differ in their time limits. Neither follows a redirect by itself: reqwest would drop the token on leaving
    /// the hub, but send it again with the next redirect.
    lookups: Client,
    downloads: Client,
    /// The hub's words, once it has refused the token. From then on none is sent, since public models need none.
    token_refusal: OnceLock<String>,
    /// Whether a rate limit is waited out. It is not worth minutes if the cache can answer.
    is_patient: bool,
}

impl Hub {
    pub fn new(id: &str, settings: HubSettings) -> Result<Self, Error> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint =
            endpoint.ok_or_else(|| Error::Fetch(format!("HF_ENDPOINT is not an HTTP URL: {}", settings.endpoint)))?;
        install_tls();
        let client = |timeout| {
            let builder = Client::builder().user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")));
            let client =
                builder.redirect(Policy::none()).connect_timeout(Duration::from_secs(10)).timeout(timeout).build();
            client.map_err(|error| Error::Fetch(format!("cannot set up HTTPS: {}", root_cause(&error))))
        };
        Ok(Self {
            id: id.to_owned(),
            endpoint,
            lookups: client(settings.metadata_timeout)?,
            downloads: client(settings.download_timeout)?,
            settings,
            token_refusal: OnceLock::new(),
            is_patient: true,
        })
    }

    pub fn with_patience(self, is_patient: bool) -> Self {
        Self { is_patient, ..self }
    }

    pub fn shows_progress(&self) -> bool {
        self.settings.show_progress
    }

    /// One attempt at a file, or at a range of it that is not empty.
    pub fn get(&self, revision: &str, name: &str, range: Option<Range<u64>>) -> reqwest::Result<Response> {
        let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        let send = |url: &Url| {
            let request = self.request(&self.downloads, Method::GET, url.clone());
            range.iter().fold(request, |request, range| request.header(RANGE, range)).send()
        };
        follow(&self.url(revision, name), send, |_, _| true)
    }

    /// For a reader that stops early, in a file of `size` bytes.
    pub fn get_start(&self, revision: &str, name: &str, size: u64) -> reqwest::Result<Response> {
        self.get(revision, name, (size > MAX_PLAIN_BYTES).then_some(0..RANGE_BYTES))
    }

    fn url(&self, revision: &str, name: &str) -> Url {
        self.url_of(self.id.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url_of<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn token_for(&self, url: &Url) -> Option<&str> {
        let is_welcome = url.origin() == self.endpoint.origin() && self.token_refusal.get().is_none();
        self.settings.token.as_deref().filter(|_| is_welcome)
    }

    fn request(&self, client: &Client, method: Method, url: Url) -> RequestBuilder {
        let token = self.token_for(&url);
        let request = client.request(method, url).header("Accept-Encoding", "identity");
        token.into_iter().fold(request, RequestBuilder::bearer_auth)
    }

    fn send(&self, client: &Client, method: Method, url: &Url) -> Result<Response, Error> {
        let response = self.send_with_retries(client, &method, url)?;
        let Some(token) = self.token_for(url).filter(|_| response.status() == StatusCode::UNAUTHORIZED) else {
            return Ok(response);
        };
        let said = header(&response, "x-error-message").unwrap_or("401 Unauthorized").replace(token, "(hidden)");
        let said = self.token_refusal.get_or_init(|| said.chars().take(QUOTED_CHARS).collect());
        let response = self.send_with_retries(client, &method, url)?;
        if response.status() != StatusCode::UNAUTHORIZED {
            note(format_args!("warning: the hub refused your token ({said}), so {} is fetched without it", self.id));
        }
        Ok(response)
    }

    fn send_with_retries(&self, client: &Client, method: &Method, url: &Url) -> Result<Response, Error> {
        let (mut pauses, mut rate_limit) = (BACKOFF.build(), RateLimit::default());
        loop {
            let cause = match self.request(client, method.clone(), url.clone()).send() {
                Ok(response) if !is_transient(response.status()) => return Ok(response),
                Ok(response) if self.is_patient && rate_limit.wait_out(&response) => continue,
                Ok(response) => response.status().to_string(),
                Err(error) => root_cause(&error),
            };
            let unreachable = || Error::Fetch(format!("cannot fetch {} from {}: {cause}", self.id, self.endpoint));
            thread::sleep(pauses.next().ok_or_else(unreachable)?);
        }
    }

    /// Follows the hub's redirects for a renamed repository and to its cache of small files, and a mirror's to the hub.
    /// The one to a storage host is not followed, since it has the file's facts.
    fn head_following(&self, url: &Url) -> Result<Response, Error> {
        let is_onward = |response: &Response, next: &Url| {
            let has = |name| response.headers().contains_key(name);
            let is_storage = has("x-linked-size") || next.origin() != response.url().origin() && has("x-repo-commit");
            !is_storage
        };
        follow(url, |url| self.send(&self.lookups, Method::HEAD, url), is_onward)
    }

    /// For a file whose size the lookup left out. Only a server that has neither ranges nor lengths sends all of it.
    fn measure(&self, commit: &str, name: &str) -> Option<u64> {
        let mut response = self.get(commit, name, Some(0..1)).ok()?;
        match header(&response, "content-range") {
            Some(range) => range.rsplit_once('/')?.1.parse().ok(),
            None if response.status() != StatusCode::OK => None,
            None => response.content_length().or_else(|| io::copy(&mut response, &mut io::sink()).ok()),
        }
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Lookup, Error> {
        let response = self.head_following(&self.url(revision, name))?;
        self.check_access(&response, revision)?;
        let header = |name: &str| header(&response, name);
        let problem = match response.status().as_u16() {
            404 => return Ok(Lookup::Absent { is_certain: header("x-error-code") == Some("EntryNotFound") }),
            200..=399 => {
                let facts = || {
                    let etag = header("x-linked-etag").or(header("etag"))?.trim_start_matches("W/").trim_matches('"');
                    // Both become file names.
                    let commit = header("x-repo-commit").filter(|commit| is_hash(commit) && is_hash(etag))?;
                    let own_length = header("content-length").filter(|_| response.status().is_success());
                    let stated = header("x-linked-size").or(own_length).and_then(|size| size.parse().ok());
                    let size = stated.or_else(|| self.measure(commit, name))?;
                    Some(Remote { commit: commit.to_owned(), etag: etag.to_owned(), size })
                };
                match facts() {
                    Some(remote) => return Ok(Lookup::Found(remote)),
                    None => format!(
                        "{} gave no commit, ETag or size for {name}; check HF_ENDPOINT and any proxy",
                        self.endpoint
                    ),
                }
            }
            _ => format!("the hub answered {} for {name} of {}", response.status(), self.id),
        };
        Err(Error::Fetch(problem))
    }

    /// The paths of the repository's files.
    pub fn list(&self, revision: &str) -> Result<Vec<String>, Error> {
        let url = self.url_of(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let response = follow(&url, |url| self.send(&self.downloads, Method::GET, url), |_, _| true)?;
        self.check_access(&response, revision)?;
        let status = response.status();
        let listing = serde_json::from_reader::<_, Value>(BufReader::new(response.take(MAX_LISTING_BYTES))).ok();
        let files = listing.as_ref().and_then(|listing| listing["siblings"].as_array()).ok_or_else(|| {
            let (id, endpoint) = (&self.id, &self.endpoint);
            Error::Fetch(format!("{endpoint} did not list the files of {id} ({status}); name one, as {id}/FILE.gguf"))
        })?;
        Ok(files.iter().filter_map(|file| Some(file["rfilename"].as_str()?.to_owned())).collect())
    }

    fn check_access(&self, response: &Response, revision: &str) -> Result<(), Error> {
        let id = &self.id;
        let problem = match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => {
                format!(
                    "{id} is gated: accept its terms at {}{id}, and set HF_TOKEN to a token of that account",
                    self.endpoint
                )
            }
            (_, Some("RevisionNotFound")) => format!("{id} has no revision `{revision}`"),
            (401 | 403, _) => format!(
                "`{id}` is not a folder, and the hub has no such model, or it is private or gated; check the name and HF_TOKEN"
            ),
            _ => return Ok(()),
        };
        Err(Error::Fetch(match self.token_refusal.get() {
            Some(said) => {
                format!("the hub refused your token ({said}); renew it with `hf auth login`. Without it, {problem}")
            }
            None => problem,
        }))
    }
}

/// Follows the redirects that `is_onward` accepts.
fn follow<E>(
    url: &Url,
    send: impl Fn(&Url) -> Result<Response, E>,
    is_onward: impl Fn(&Response, &Url) -> bool,
) -> Result<Response, E> {
    let mut response = send(url)?;
    for _ in 0..MAX_REDIRECTS {
        let location = header(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection());
        match location.and_then(|next| response.url().join(next).ok()).filter(|next| is_onward(&response, next)) {
            Some(next) => response = send(&next)?,
            None => break,
        }
    }
    Ok(response)
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

pub(super) fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
}
