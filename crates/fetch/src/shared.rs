//! What all ways of fetching files share.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ring::digest::{Digest, SHA256, digest};

use tailrace_checkpoint::Error;

/// Less than this comes too quickly to be worth a progress bar.
const ANNOUNCED_BYTES: u64 = 8 << 20;

/// Without a terminal it is one line.
pub fn progress_bar(work: &str, size: u64, show: bool) -> ProgressBar {
    if !show || size < ANNOUNCED_BYTES {
        return ProgressBar::hidden();
    }
    if !io::stderr().is_terminal() {
        _ = writeln!(io::stderr(), "{work} ({})", HumanBytes(size));
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    ProgressBar::new(size).with_style(style.expect("the template is valid")).with_message(work.to_owned())
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file name that stands for any text.
pub(crate) fn name_for(text: &str) -> String {
    hex(digest(&SHA256, text.as_bytes()))[..32].to_owned()
}

/// Makes `folder`, and waits until no other process works in it.
pub(crate) fn lock(folder: &Path) -> Result<File, Error> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
    file.and_then(|file| file.lock().map(|()| file)).map_err(Error::io(folder))
}
