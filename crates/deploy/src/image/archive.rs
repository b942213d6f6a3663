//! An image as one tar file, in the OCI layout. It also has the list that older releases of `docker load` read.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;
use tar::EntryType;
use tempfile::NamedTempFile;

use super::Image;
use super::blob::{digest_of, header};
use super::format::OCI;
use super::registry::open_or_fetch;
use crate::Error;

const PARTIAL_PREFIX: &str = ".tailrace-partial-image-";
const FIRST_ENTRY: &str = "oci-layout";

fn path_of(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

/// Whether a file is empty, or begins as the archives that are written here do.
fn may_be_replaced(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    if file.metadata().is_ok_and(|about| about.len() == 0) {
        return true;
    }
    let mut archive = tar::Archive::new(file);
    let first = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
    first.is_some_and(|entry| entry.path_bytes() == FIRST_ENTRY.as_bytes())
}

/// A file beside `target`, to take its place. It is locked, so one that is not was left by a kill, and is deleted.
fn partial_for(target: &Path) -> Result<NamedTempFile, Error> {
    let refusal = |problem| Err(Error::Refused(format!("cannot write {}: {problem}", target.display())));
    let folder = target.with_file_name(".");
    if !folder.is_dir() {
        return refusal("its folder does not exist");
    } else if target.exists() && !target.is_file() {
        return refusal("it is a folder, a pipe or a device; name a file");
    } else if target.exists() && !may_be_replaced(target) {
        return refusal("it exists, and is no archive of `tailrace image`; delete it, or name another file");
    }
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            _ = fs::remove_file(entry.path());
        }
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(PARTIAL_PREFIX).permissions(Permissions::from_mode(0o666));
    let partial = builder.tempfile_in(folder).map_err(Error::io(target))?;
    // Where there are no locks, nothing is deleted either.
    _ = partial.as_file().try_lock();
    Ok(partial)
}

impl Image {
    /// Returns the manifest's digest.
    pub async fn write_archive(&self, path: &Path) -> Result<String, Error> {
        let manifest = self.manifest(OCI);
        let digest = digest_of(manifest.as_bytes());
        let names = json!({"org.opencontainers.image.ref.name": "latest", "io.containerd.image.name": "docker.io/library/tailrace:latest"});
        let listed = json!({"mediaType": OCI.0[0], "size": manifest.len(), "digest": digest, "annotations": names});
        let layers = Vec::from_iter(self.layers.iter().map(|layer| path_of(&layer.digest)));
        let for_docker =
            json!([{"Config": path_of(&self.config.digest), "RepoTags": ["tailrace:latest"], "Layers": layers}]);
        let texts = [
            (FIRST_ENTRY.to_owned(), json!({"imageLayoutVersion": "1.0.0"}).to_string()),
            ("index.json".to_owned(), json!({"schemaVersion": 2, "manifests": [listed]}).to_string()),
            ("manifest.json".to_owned(), for_docker.to_string()),
            (path_of(&digest), manifest),
        ];

        // A link stays a link.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let partial = partial_for(&target)?;
        let mut tar = tar::Builder::new(BufWriter::new(partial.as_file()));
        let mut add = |name: &str, size, content: &mut dyn Read| {
            tar.append_data(&mut header(EntryType::Regular, 0o644, size), name, content).map_err(Error::io(path))
        };
        texts.iter().try_for_each(|(name, text)| add(name, text.len() as u64, &mut text.as_bytes()))?;
        let mut written = BTreeSet::new();
        for blob in self.blobs().filter(|blob| written.insert(&blob.digest)) {
            add(&path_of(&blob.digest), blob.size, &mut open_or_fetch(blob, self.base.as_ref()).await?)?;
        }
        tar.into_inner().and_then(|out| out.into_inner()?.sync_all()).map_err(Error::io(path))?;
        partial.persist(target).map(|_| digest).map_err(|error| Error::io(path)(error.error))
    }
}
