//! Downloads one file: resumed after a break, checked, and only then given its name.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::path::Path;
use std::thread;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use indicatif::ProgressBar;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use ring::digest::{Context, SHA256};
use tailrace_aws::root_cause;

use super::client::{MAX_PLAIN_BYTES, RANGE_BYTES, Remote, is_transient};
use super::rate_limit::RateLimit;
use crate::shared::{hex, progress_bar};
use tailrace_checkpoint::Error;

/// The pauses between attempts. They start again after any attempt that brings a new byte.
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(5);
const BUFFER_BYTES: usize = 256 << 10;

enum Failure {
    Network(String),
    Refused(StatusCode),
    Disk(io::Error),
}

pub(super) fn download(
    get: impl Fn(Option<Range<u64>>) -> reqwest::Result<Response>,
    name: &str,
    remote: &Remote,
    target: &Path,
    show_progress: bool,
) -> Result<(), Error> {
    let partial = target.with_added_extension("incomplete");
    let mut file = File::options().create(true).read(true).append(true).open(&partial).map_err(Error::io(&partial))?;
    let length = |file: &File| file.metadata().map(|metadata| metadata.len()).map_err(Error::io(&partial));
    let bar = progress_bar(&format!("Downloading {name}"), remote.size, show_progress);
    let mut furthest = length(&file)?;
    let (mut pauses, mut rate_limit) = (BACKOFF.build(), RateLimit::default());
    while length(&file)? < remote.size {
        let failure = fetch_more(&get, &mut file, remote.size, &bar, &mut rate_limit).err();
        if length(&file)? > furthest {
            (furthest, pauses) = (length(&file)?, BACKOFF.build());
        }
        match failure {
            None => {}
            Some(Failure::Disk(cause)) => return Err(Error::Io { path: partial, cause }),
            Some(Failure::Refused(status)) => return Err(Error::Fetch(format!("the hub refused {name}: {status}"))),
            Some(Failure::Network(cause)) => {
                let broke_off = format!("the download of {name} broke off ({cause}); run again to resume it");
                thread::sleep(pauses.next().ok_or(Error::Fetch(broke_off))?);
            }
        }
    }
    bar.finish_and_clear();

    // A large file's ETag is its SHA-256.
    let has_checksum = remote.etag.len() == 64;
    if length(&file)? != remote.size || has_checksum && sha256(&mut file).map_err(Error::io(&partial))? != remote.etag {
        fs::remove_file(&partial).map_err(Error::io(&partial))?;
        return Err(Error::Fetch(format!("{name} arrived damaged and was discarded; run again")));
    }
    file.sync_all().and_then(|()| fs::rename(&partial, target)).map_err(Error::io(target))
}

/// Fetches the rest of the file, or the next range of one that is too large for that.
fn fetch_more(
    get: impl Fn(Option<Range<u64>>) -> reqwest::Result<Response>,
    file: &mut File,
    size: u64,
    bar: &ProgressBar,
    rate_limit: &mut RateLimit,
) -> Result<(), Failure> {
    let mut have = file.metadata().map_err(Failure::Disk)?.len();
    let mut end = if size > MAX_PLAIN_BYTES { size.min(have + RANGE_BYTES) } else { size };
    let is_partial = have > 0 || end < size;
    let response = get(is_partial.then_some(have..end)).map_err(|error| Failure::Network(root_cause(&error)))?;
    match response.status() {
        StatusCode::PARTIAL_CONTENT => {}
        StatusCode::OK => {
            file.set_len(0).map_err(Failure::Disk)?;
            (have, end) = (0, size);
        }
        _ if rate_limit.wait_out(&response) => return Ok(()),
        status if is_transient(status) => return Err(Failure::Network(status.to_string())),
        status => return Err(Failure::Refused(status)),
    }
    bar.set_position(have);
    bar.reset_eta();
    let mut body = response.take(end - have);
    let mut buffer = vec![0; BUFFER_BYTES];
    while body.limit() > 0 {
        let len = body.read(&mut buffer).map_err(|error| Failure::Network(root_cause(&error)))?;
        if len == 0 {
            return Err(Failure::Network("the connection closed early".to_owned()));
        }
        file.write_all(&buffer[..len]).map_err(Failure::Disk)?;
        bar.inc(len as u64);
    }
    Ok(())
}

fn sha256(file: &mut File) -> io::Result<String> {
    let mut hash = Context::new(&SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    file.rewind()?;
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    Ok(hex(hash.finish()))
}
