//! A prefix in S3, copied into the cache as its files are asked for.
//!
//! Files come in parts, several at once. A journal for each has the version that is being fetched, a byte for
//! each part that is on disk, and a last one for the file having its name.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use futures_util::{StreamExt, TryStreamExt, stream};
use tailrace_aws::{Aws, Bucket, Head, Object};
use tokio::runtime::Runtime;

use crate::HubSettings;
use crate::shared::{lock, name_for, note_source, progress_bar, refuse_weights};
use tailrace_checkpoint::{Error, Store};

const PART_BYTES: u64 = 8 << 20;
const PARALLEL_REQUESTS: usize = 12;
const MAX_OBJECT_BYTES: u64 = 5 << 40;

pub(crate) struct Mirror {
    runtime: Runtime,
    bucket: Bucket,
    /// Empty, or ending in a slash.
    prefix: String,
    /// Has the journals, and `files`.
    home: PathBuf,
    files: PathBuf,
    shows_progress: bool,
    skips_weights: bool,
    /// Whether S3 has each file that was asked for. `None` if it would not say.
    known: Mutex<HashMap<String, Option<bool>>>,
}

struct Download {
    object: Object,
    journal: PathBuf,
    /// Where the journal's bytes for the parts start.
    first_flag: u64,
    partial: PathBuf,
    target: PathBuf,
    missing: Vec<u64>,
}

fn from_aws(error: tailrace_aws::Error) -> Error {
    Error::Fetch(format!("{error}{}", if error.is_transient { "; run again to resume" } else { "" }))
}

impl Store for Mirror {
    fn folder_with(&self, names: &[&str]) -> Result<Option<&Path>, Error> {
        self.fetch(names).map(|()| Some(&*self.files))
    }

    fn why_lacking(&self, what: &str) -> Option<String> {
        if self.is_denied() {
            Some(", or may not be read; check the AWS credentials and their s3:GetObject".to_owned())
        } else {
            (what == "config.json").then(|| "; for a GGUF file or an archive, name the file".to_owned())
        }
    }
}

pub(crate) const FOLDER: &str = "s3";

fn location(bucket: &str, prefix: &str) -> String {
    format!("{}/", format!("{bucket}/{prefix}").trim_end_matches('/'))
}

/// Where a prefix is copied to.
pub(crate) fn home_of(bucket: &str, prefix: &str, settings: &HubSettings) -> PathBuf {
    settings.own_cache.join(FOLDER).join(name_for(&location(bucket, prefix)))
}

impl Mirror {
    pub fn open(bucket: &str, prefix: &str, settings: &HubSettings) -> Result<Self, Error> {
        let location = location(bucket, prefix);
        let home = home_of(bucket, prefix, settings);
        let (_, prefix) = location.split_once('/').unwrap_or_default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::io(&home))?;
        let aws = runtime.block_on(Aws::from_env()).map_err(from_aws)?;
        let bucket = Bucket::new(aws.into(), bucket).map_err(from_aws)?;
        let files = home.join("files");
        let (shows_progress, skips_weights) = (settings.show_progress, settings.skips_weights);
        Ok(Self {
            runtime,
            bucket,
            prefix: prefix.to_owned(),
            home,
            files,
            shows_progress,
            skips_weights,
            known: Mutex::default(),
        })
    }

    /// Whether S3 has refused to say anything of any file.
    fn is_denied(&self) -> bool {
        self.known.lock().unwrap_or_else(PoisonError::into_inner).values().all(Option::is_none)
    }

    /// Brings these of `files` up to date. One that S3 does not have is removed.
    fn fetch(&self, names: &[&str]) -> Result<(), Error> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let names = Vec::from_iter(names.iter().copied().filter(|name| !known.contains_key(*name)));
        let _lock = lock(&self.home)?;
        note_source(&self.home, &format!("s3://{}/{}", self.bucket.name(), self.prefix));
        let head = async |name: &&str| self.bucket.head(&format!("{}{name}", self.prefix)).await.map_err(from_aws);
        let heads: Vec<_> =
            self.runtime.block_on(stream::iter(&names).map(head).buffered(PARALLEL_REQUESTS).try_collect())?;
        let mut downloads = Vec::new();
        for (name, head) in names.iter().zip(&heads) {
            match head {
                Head::Found(object) => {
                    if self.skips_weights && !self.files.join(name).exists() {
                        refuse_weights(name, object.size)?;
                    }
                    downloads.extend(self.plan(name, object.clone()).map_err(Error::io(&self.home))?)
                }
                Head::Absent | Head::Denied => _ = fs::remove_file(self.files.join(name)),
            }
        }
        self.runtime.block_on(self.download(&downloads))?;
        downloads.iter().try_for_each(|download| download.finish().map_err(Error::io(&download.target)))?;
        let is_there = |head: &Head| (!matches!(head, Head::Denied)).then_some(matches!(head, Head::Found(_)));
        known.extend(names.iter().map(|&name| name.to_owned()).zip(heads.iter().map(is_there)));
        Ok(())
    }

    /// `None` if the cache has this version.
    fn plan(&self, name: &str, object: Object) -> io::Result<Option<Download>> {
        if object.size > MAX_OBJECT_BYTES {
            return Err(io::Error::other(format!("{name} is said to be larger than S3 allows")));
        }
        let journal = self.home.join(name_for(name));
        let target = self.files.join(name);
        let partial = journal.with_extension("partial");
        let version = format!("{} {}\n", object.etag, object.size);
        let parts = object.size.div_ceil(PART_BYTES) as usize;
        let recorded = fs::read(&journal).unwrap_or_default();
        let flags = match recorded.strip_prefix(version.as_bytes()).filter(|flags| flags.len() == parts + 1) {
            Some([.., 1]) if target.metadata().is_ok_and(|file| file.len() == object.size) => return Ok(None),
            Some([flags @ .., 0]) if partial.exists() => flags,
            _ => {
                fs::write(&journal, [version.as_bytes(), &vec![0; parts + 1]].concat())?;
                File::create(&partial)?;
                &[]
            }
        };
        let missing = (0..parts).filter(|&part| flags.get(part) != Some(&1)).map(|part| part as u64).collect();
        Ok(Some(Download { object, journal, first_flag: version.len() as u64, partial, target, missing }))
    }

    async fn download(&self, downloads: &[Download]) -> Result<(), Error> {
        let parts = || downloads.iter().flat_map(|download| download.missing.iter().map(move |&part| (download, part)));
        let range =
            |download: &Download, part: u64| part * PART_BYTES..download.object.size.min((part + 1) * PART_BYTES);
        let total = parts().map(|(download, part)| range(download, part)).map(|range| range.end - range.start).sum();
        let bar = progress_bar("Downloading from S3", total, self.shows_progress);
        let fetch = async |(download, part): (&Download, u64)| {
            let bytes = self.bucket.read(&download.object, range(download, part)).await.map_err(from_aws)?;
            bar.inc(bytes.len() as u64);
            let partial = download.partial.clone();
            let journal = download.journal.clone();
            let flag = download.first_flag + part;
            let store = move || {
                write_at(&partial, part * PART_BYTES, &bytes)?.sync_data().and_then(|()| write_at(&journal, flag, &[1]))
            };
            let stored = tokio::task::spawn_blocking(store).await.unwrap_or_else(|error| Err(error.into()));
            stored.map(drop).map_err(Error::io(&download.partial))
        };
        let result = stream::iter(parts()).map(fetch).buffer_unordered(PARALLEL_REQUESTS).try_collect().await;
        bar.finish_and_clear();
        result
    }
}

impl Download {
    fn finish(&self) -> io::Result<()> {
        self.target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::rename(&self.partial, &self.target)?;
        write_at(&self.journal, self.first_flag + self.object.size.div_ceil(PART_BYTES), &[1]).map(drop)
    }
}

fn write_at(path: &Path, at: u64, bytes: &[u8]) -> io::Result<File> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(bytes, at).map(|()| file)
}
