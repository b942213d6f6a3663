//! A `model.tar.gz`, or the ZIP file that TorchServe calls `.mar`, unpacked into the cache once.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, EntryType};
use zip::ZipArchive;

use crate::HubSettings;
use crate::shared::{lock, name_for, note_source, progress_bar};
use tailrace_checkpoint::Error;
use tailrace_checkpoint::{holds_model, stays_inside};

/// The files in which other servers keep their settings. A folder with any of them is the top of a package.
pub const SETTINGS_FILES: [&str; 6] = [
    "MAR-INF/MANIFEST.json",
    "serving.properties",
    "model-config.yaml",
    "model-config.yml",
    "model_config.yaml",
    "model_config.yml",
];
const MAX_ENTRIES: usize = 100_000;
/// Weights hardly compress, so an archive may unpack to this many times its size, and a GiB more.
const MAX_GROWTH: u64 = 20;

pub(crate) const FOLDER: &str = "archives";

/// Where the archive with this canonical path is unpacked.
pub(crate) fn home_of(archive: &Path, settings: &HubSettings) -> PathBuf {
    settings.own_cache.join(FOLDER).join(name_for(&archive.to_string_lossy()))
}

/// Returns the folder that has the model.
pub(crate) fn unpack(path: &Path, settings: &HubSettings) -> Result<PathBuf, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    let about = file.metadata().map_err(Error::io(path))?;
    let whole_path = path.canonicalize().map_err(Error::io(path))?;
    let home = home_of(&whole_path, settings);
    let versions = home.join("unpacked");
    let partial = home.join("partial");
    let folder = versions.join(name_for(&format!("{} {:?}", about.len(), about.modified().ok())));
    let _lock = lock(&home)?;
    note_source(&home, &whole_path.to_string_lossy());
    if !folder.exists() {
        let bar = progress_bar("Unpacking", about.len(), settings.show_progress);
        let input = BufReader::with_capacity(1 << 20, bar.wrap_read(file));
        _ = fs::remove_dir_all(&partial);
        let extracted = fs::create_dir(&partial).and_then(|()| match path.extension() {
            Some(ending) if ending.eq_ignore_ascii_case("mar") => extract_zip(input, about.len(), &partial),
            _ => extract_tar_gz(input, about.len(), &partial),
        });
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

enum Kind {
    File,
    Folder,
    Special,
}

fn write_entry(folder: &Path, index: usize, name: &str, kind: Kind, content: impl Read) -> io::Result<()> {
    let refusal = |problem: &str| Err(io::Error::other(format!("`{}` {problem}", name.escape_debug())));
    match kind {
        _ if index == MAX_ENTRIES => refusal(&format!("is past the limit of {MAX_ENTRIES} entries")),
        // Nothing is made for it, and the SageMaker SDK calls its first `/`.
        Kind::Folder => Ok(()),
        _ if !stays_inside(name) => refusal("would leave the model's folder"),
        Kind::Special => refusal("is a link or another special file; pack the files themselves, as `tar -czhf` does"),
        Kind::File => {
            let path = folder.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::create(path)?;
            io::copy(&mut BufReader::with_capacity(1 << 20, content), &mut file)?;
            file.sync_all()
        }
    }
}

fn too_large(max_bytes: u64) -> io::Error {
    io::Error::other(format!("it grows past the limit of {max_bytes} bytes"))
}

fn max_bytes(packed_bytes: u64) -> u64 {
    packed_bytes.saturating_mul(MAX_GROWTH).saturating_add(1 << 30)
}

fn extract_zip(input: impl Read + Seek, packed_bytes: u64, folder: &Path) -> io::Result<()> {
    let max_bytes = max_bytes(packed_bytes);
    let mut archive = ZipArchive::new(input)?;
    let mut room = max_bytes;
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let kind = if entry.is_symlink() {
            Kind::Special
        } else if entry.is_dir() {
            Kind::Folder
        } else {
            Kind::File
        };
        let mut content = entry.take(room);
        write_entry(folder, index, &name, kind, &mut content)?;
        room = Some(content.limit()).filter(|&left| left > 0).ok_or_else(|| too_large(max_bytes))?;
    }
    Ok(())
}

/// Writes plain files, and nothing outside `folder`.
pub fn extract_tar_gz(input: impl BufRead, packed_bytes: u64, folder: &Path) -> io::Result<()> {
    let max_bytes = max_bytes(packed_bytes);
    let mut archive = Archive::new(MultiGzDecoder::new(input).take(max_bytes));
    let mut write_entries = || {
        for (index, entry) in archive.entries()?.enumerate() {
            let entry = entry?;
            let name = entry.path()?.to_string_lossy().into_owned();
            let kind = match entry.header().entry_type() {
                EntryType::Regular => Kind::File,
                EntryType::Directory | EntryType::XGlobalHeader => Kind::Folder,
                _ => Kind::Special,
            };
            write_entry(folder, index, &name, kind, entry)?;
        }
        Ok(())
    };
    let written = write_entries();
    // The checksum is at the very end.
    let mut rest = archive.into_inner();
    let checked = written.and_then(|()| io::copy(&mut rest, &mut io::sink()).map(drop));
    if rest.limit() == 0 { Err(too_large(max_bytes)) } else { checked }
}

/// People pack a model's files, or their folder.
pub(crate) fn model_folder(folder: PathBuf) -> PathBuf {
    let has_model = |folder: &Path| holds_model(folder) || SETTINGS_FILES.iter().any(|name| folder.join(name).exists());
    let inner =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| has_model(path));
    match <[_; 1]>::try_from(Vec::from_iter(inner)) {
        Ok([only]) if !has_model(&folder) => only,
        _ => folder,
    }
}
