//! The hub's HTTP interface.

use std::io::{BufReader, Read};
use std::thread;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;
use tailrace_aws::{install_tls, root_cause};

use super::HubSettings;
use tailrace_checkpoint::Error;

const MAX_REDIRECTS: usize = 10;
/// A file takes about 100 bytes.
const MAX_LISTING_BYTES: u64 = 32 << 20;
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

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
    /// Follows no redirect, because the one to a storage host is the reply with the file's facts.
    lookups: Client,
    /// Follows redirects, and drops the token when they leave the hub.
    downloads: Client,
}

impl Hub {
    pub fn new(id: &str, settings: HubSettings) -> Result<Self, Error> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint =
            endpoint.ok_or_else(|| Error::Fetch(format!("HF_ENDPOINT is not an HTTP URL: {}", settings.endpoint)))?;
        install_tls();
        let client = |redirects, timeout| {
            let builder = Client::builder().user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")));
            let client = builder.redirect(redirects).connect_timeout(Duration::from_secs(10)).timeout(timeout).build();
            client.map_err(|error| Error::Fetch(format!("cannot set up HTTPS: {}", root_cause(&error))))
        };
        Ok(Self {
            id: id.to_owned(),
            endpoint,
            lookups: client(Policy::none(), settings.metadata_timeout)?,
            downloads: client(Policy::limited(MAX_REDIRECTS), settings.download_timeout)?,
            settings,
        })
    }

    pub fn shows_progress(&self) -> bool {
        self.settings.show_progress
    }

    pub fn get(&self, revision: &str, name: &str) -> RequestBuilder {
        self.request(&self.downloads, Method::GET, self.url(revision, name))
    }

    fn url(&self, revision: &str, name: &str) -> Url {
        self.url_of(self.id.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url_of<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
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
        self.send(&self.lookups, Method::HEAD, url)
    }

    fn send(&self, client: &Client, method: Method, url: &Url) -> Result<Response, Error> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let cause = match self.request(client, method.clone(), url.clone()).send() {
                Ok(response) if !is_transient(response.status()) => return Ok(response),
                Ok(response) => response.status().to_string(),
                Err(error) => root_cause(&error),
            };
            let unreachable = || Error::Fetch(format!("cannot fetch {} from {}: {cause}", self.id, self.endpoint));
            thread::sleep(pauses.next().ok_or_else(unreachable)?);
        }
    }

    /// Follows the hub's redirects to itself: for a renamed repository, and to its cache of small files.
    fn head_following(&self, url: &Url) -> Result<Response, Error> {
        let mut response = self.head(url)?;
        for _ in 0..MAX_REDIRECTS {
            let is_onward = response.status().is_redirection() && !response.headers().contains_key("x-linked-size");
            let next = || response.url().join(response.headers().get(LOCATION)?.to_str().ok()?).ok();
            match next().filter(|next| is_onward && next.origin() == url.origin()) {
                Some(next) => response = self.head(&next)?,
                None => break,
            }
        }
        Ok(response)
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
                    let own_length = header("content-length").filter(|_| response.status().is_success());
                    let size = header("x-linked-size").or(own_length)?.parse().ok()?;
                    // Both become file names.
                    let commit = header("x-repo-commit").filter(|commit| is_hash(commit) && is_hash(etag))?;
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
        let response = self.send(&self.downloads, Method::GET, &url)?;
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
        Err(Error::Fetch(problem))
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

pub(super) fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
}
