//! A `model.tar.gz`, unpacked into the cache once.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, EntryType};

use crate::fetching::{lock, name_for, progress_bar};
use crate::source::{only_gguf, stays_inside};
use crate::{Error, HubSettings};

const MAX_ENTRIES: usize = 100_000;
/// Weights hardly compress, so an archive may unpack to this many times its size, and a GiB more.
const MAX_GROWTH: u64 = 20;

/// Returns the folder that has the model.
pub(crate) fn unpack(path: &Path, settings: &HubSettings) -> Result<PathBuf, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    let (about, whole_path) =
        (file.metadata().map_err(Error::io(path))?, path.canonicalize().map_err(Error::io(path))?);
    let home = settings.own_cache.join("archives").join(name_for(&whole_path.to_string_lossy()));
    let (versions, partial) = (home.join("unpacked"), home.join("partial"));
    let folder = versions.join(name_for(&format!("{} {:?}", about.len(), about.modified().ok())));
    let _lock = lock(&home)?;
    if !folder.exists() {
        let bar = progress_bar("Unpacking", about.len(), settings.show_progress);
        let input = MultiGzDecoder::new(BufReader::with_capacity(1 << 20, bar.wrap_read(file)));
        _ = fs::remove_dir_all(&partial);
        let extracted = extract(input, about.len().saturating_mul(MAX_GROWTH).saturating_add(1 << 30), &partial);
        bar.finish_and_clear();
        if let Err(error) = extracted {
            _ = fs::remove_dir_all(&partial);
            return Err(Error::bad_file(path, format!("cannot unpack it into {}: {error}", home.display())));
        }
        _ = fs::remove_dir_all(&versions);
        fs::create_dir(&versions).and_then(|()| fs::rename(&partial, &folder)).map_err(Error::io(&folder))?;
    }
    Ok(model_folder(folder))
}

fn extract(input: impl Read, max_bytes: u64, folder: &Path) -> io::Result<()> {
    let mut archive = Archive::new(input.take(max_bytes));
    fs::create_dir(folder)?;
    let mut write_entries = || {
        for (index, entry) in archive.entries()?.enumerate() {
            let mut entry = entry?;
            let name = entry.path()?.to_string_lossy().into_owned();
            let refusal = |problem: &str| Err(io::Error::other(format!("`{}` {problem}", name.escape_debug())));
            match entry.header().entry_type() {
                _ if index == MAX_ENTRIES => return refusal(&format!("is past the limit of {MAX_ENTRIES} entries")),
                _ if !stays_inside(&name) => return refusal("would leave the model's folder"),
                EntryType::Regular => {
                    let path = folder.join(&name);
                    path.parent().map_or(Ok(()), fs::create_dir_all)?;
                    let mut file = File::create(path)?;
                    io::copy(&mut BufReader::with_capacity(1 << 20, &mut entry), &mut file)?;
                    file.sync_all()?;
                }
                EntryType::Directory | EntryType::XGlobalHeader => {}
                _ => return refusal("is a link or another special file; pack the files themselves, with `tar -czhf`"),
            }
        }
        Ok(())
    };
    let written = write_entries();
    // The checksum is at the very end.
    let mut rest = archive.into_inner();
    let checked = written.and_then(|()| io::copy(&mut rest, &mut io::sink()).map(drop));
    if rest.limit() == 0 {
        Err(io::Error::other(format!("it grows past the limit of {max_bytes} bytes")))
    } else {
        checked
    }
}

/// People pack a model's files, or their folder.
fn model_folder(folder: PathBuf) -> PathBuf {
    let has_model = |folder: &Path| folder.join("config.json").exists() || only_gguf(folder).is_some();
    let inner =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| has_model(path));
    match <[_; 1]>::try_from(Vec::from_iter(inner)) {
        Ok([only]) if !has_model(&folder) => only,
        _ => folder,
    }
}
