//! Writes a compiled model tensor by tensor, so that memory holds only the last few.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::manifest::{Entry, FORMAT_VERSION, MANIFEST_FILE, Manifest, VECTOR_LAYOUT, checksum, layout, weights_file};
use super::staging::Staging;
use crate::Error;
use crate::load::find::Found;
use crate::load::matrix::FoundMatrix;
use crate::load::pack::Packer;
use crate::load::vector::FoundVector;
use crate::weights::Weight;

/// Tensors start on a cache line, so that no vector load straddles two.
const ALIGNMENT: usize = 64;

/// Returns the size of the weights. `progress` is told the bytes written so far.
pub(crate) fn write(
    staging: Staging,
    files: &[(&str, String)],
    found: &Found,
    packer: Packer<'_>,
    progress: &mut dyn FnMut(usize),
) -> Result<usize, Error> {
    let weights = packer.precision.to_string();
    let weights_file = weights_file(packer.precision);
    let path = staging.path(&weights_file);
    let file = File::create(&path).map_err(Error::io(&path))?;
    let mut writer = Writer { packer, path, file, len: 0, tensors: BTreeMap::new(), progress };
    for weight in &found.weights {
        match weight {
            Weight::Matrix(matrix) => writer.matrix(matrix)?,
            Weight::Vector(vector) => writer.vector(vector)?,
        }
    }
    writer.file.sync_all().map_err(Error::io(&writer.path))?;

    let mut manifest = Manifest {
        format_version: FORMAT_VERSION,
        weights,
        weights_file,
        files: BTreeMap::new(),
        tensors: writer.tensors,
    };
    for (name, text) in files {
        write_durably(&staging.path(name), text.as_bytes())?;
        manifest.files.insert((*name).to_owned(), checksum(&[text.as_bytes()]));
    }
    write_durably(&staging.path(MANIFEST_FILE), manifest.to_text().as_bytes())?;
    staging.commit(&manifest).map(|()| writer.len)
}

fn write_durably(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    File::create(path)
        .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
        .map_err(Error::io(path))
}

struct Writer<'a, 'b> {
    packer: Packer<'a>,
    path: PathBuf,
    file: File,
    len: usize,
    tensors: BTreeMap<String, Entry>,
    progress: &'b mut dyn FnMut(usize),
}

impl Writer<'_, '_> {
    fn add(&mut self, name: &str, layout: &str, shape: Vec<usize>, pieces: &[&[u8]]) -> Result<(), Error> {
        let offset = self.len.next_multiple_of(ALIGNMENT);
        self.len = offset;
        for piece in pieces {
            self.file.write_all_at(piece, self.len as u64).map_err(Error::io(&self.path))?;
            self.len += piece.len();
        }
        let entry =
            Entry { layout: layout.to_owned(), shape, offset, bytes: self.len - offset, checksum: checksum(pieces) };
        self.tensors.insert(name.to_owned(), entry);
        (self.progress)(self.len);
        Ok(())
    }

    fn matrix(&mut self, found: &FoundMatrix) -> Result<(), Error> {
        let matrix = self.packer.matrix(found)?;
        let shape = matrix.shape();
        let (slabs, rest) = matrix.to_bytes();
        self.add(
            &found.spec.name(),
            &layout(shape.format),
            vec![shape.out_features, shape.in_features],
            &[slabs, &rest],
        )
    }

    fn vector(&mut self, found: &FoundVector) -> Result<(), Error> {
        let values = found.to_vec()?;
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.add(&found.name, VECTOR_LAYOUT, vec![values.len()], &[&bytes])
    }
}
