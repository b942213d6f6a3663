//! Downloads one file: resumed after a break, checked, and only then given its name.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;
use reqwest::StatusCode;
use reqwest::blocking::RequestBuilder;
use reqwest::header::RANGE;
use ring::digest::{Context, SHA256};
use tailrace_aws::root_cause;

use super::client::{Remote, is_transient};
use crate::shared::{hex, progress_bar};
use tailrace_checkpoint::Error;

/// Attempts in a row that may bring no new byte.
const MAX_FRUITLESS_ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const BUFFER_BYTES: usize = 256 << 10;

enum Failure {
    Network(String),
    Refused(StatusCode),
    Disk(io::Error),
}

pub(super) fn download(
    request: impl Fn() -> RequestBuilder,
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
    let mut fruitless = 0;
    while length(&file)? < remote.size {
        let failure = fetch_rest(request(), &mut file, remote.size, &bar).err();
        fruitless = if length(&file)? > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(length(&file)?);
        match failure {
            None => break,
            Some(Failure::Disk(cause)) => return Err(Error::Io { path: partial, cause }),
            Some(Failure::Refused(status)) => return Err(Error::Fetch(format!("the hub refused {name}: {status}"))),
            Some(Failure::Network(cause)) if fruitless >= MAX_FRUITLESS_ATTEMPTS => {
                return Err(Error::Fetch(format!(
                    "the download of {name} broke off ({cause}); run again to resume it"
                )));
            }
            Some(Failure::Network(_)) => thread::sleep(FIRST_PAUSE * (1 << fruitless)),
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

fn fetch_rest(request: RequestBuilder, file: &mut File, size: u64, bar: &ProgressBar) -> Result<(), Failure> {
    let mut have = file.metadata().map_err(Failure::Disk)?.len();
    let request = if have > 0 { request.header(RANGE, format!("bytes={have}-")) } else { request };
    let response = request.send().map_err(|error| Failure::Network(root_cause(&error)))?;
    match response.status() {
        StatusCode::PARTIAL_CONTENT => {}
        StatusCode::OK => {
            file.set_len(0).map_err(Failure::Disk)?;
            have = 0;
        }
        status if is_transient(status) => return Err(Failure::Network(status.to_string())),
        status => return Err(Failure::Refused(status)),
    }
    bar.set_position(have);
    bar.reset_eta();
    let mut body = response.take(size - have);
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
