//! Finds NVIDIA's libraries: in the folders that were named, where the system looks, and where installers put them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::Library;

/// Each library's companion is loaded first, since the library would look for it by name alone.
const COMPANIONS: [(&str, &str); 2] = [("libnvrtc.", "libnvrtc-builtins.so."), ("libcublas.", "libcublasLt.so.")];

#[derive(Clone, Debug, Default)]
pub struct Search {
    /// These folders are searched before the system's.
    pub named: Vec<PathBuf>,
    /// These folders are searched after the system's.
    pub usual: Vec<PathBuf>,
    /// The kernel's driver has given this process a GPU, so a library that cannot use it is broken.
    pub has_device_file: bool,
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths
}

/// Returns a folder, and the library folders of any NVIDIA wheels that pip has put into it.
fn with_wheels(folder: PathBuf) -> Vec<PathBuf> {
    let wheels = children(&folder.join("nvidia")).into_iter().map(|wheel| wheel.join("lib"));
    [folder].into_iter().chain(wheels).collect()
}

impl Search {
    pub fn from_env() -> Self {
        let named = env::var_os("TAILRACE_CUDA_LIBRARIES").unwrap_or_default();
        // A wheel's command lies in `bin`, beside `lib`. A virtual environment's Python is a link to elsewhere.
        let programs = [env::current_exe().ok(), env::args_os().next().map(PathBuf::from)];
        let own = programs.map(|path| Some(path?.parent()?.parent()?.to_owned()));
        let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME"].map(|name| env::var_os(name).map(PathBuf::from));
        // Kubernetes on Google Cloud mounts the driver in the last.
        let usual = ["/usr/local", "/usr/local/cuda", "/usr/local/nvidia"].map(PathBuf::from);
        let prefixes = own.into_iter().chain(prefixes).flatten().chain(usual);
        let within = |prefix: PathBuf| {
            let pythons = children(&prefix.join("lib")).into_iter();
            let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
            [prefix.join("lib64"), prefix.join("lib")].into_iter().chain(packages.filter(|folder| folder.is_dir()))
        };
        // A relative folder would let the working directory choose code.
        let usual = prefixes.filter(|prefix| prefix.is_absolute()).flat_map(within).collect();
        let named = env::split_paths(&named).filter(|path| path != Path::new("")).collect();
        let is_hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
        Self { named, usual, has_device_file: !is_hidden && Path::new("/dev/nvidiactl").exists() }
    }

    /// Returns the first file of this name.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        find(&self.named, name).or_else(|| find(&self.usual, name))
    }

    /// Loads the library of this name. Returns `Ok(None)` if there is none.
    pub(super) fn open(&self, name: &str) -> Result<Option<Library>, String> {
        if let Some(path) = find(&self.named, name) {
            return open_with_companions(&path, name).map(Some);
        }
        match open(Path::new(name)) {
            Ok(library) => Ok(Some(library)),
            Err(cause) => match find(&self.usual, name) {
                Some(path) => open_with_companions(&path, name).map(Some),
                // The loader names a library that it has found by its path, and one that is missing by its name.
                None if cause.starts_with(&format!("{name}:")) => Ok(None),
                None => Err(format!("cannot load {name}: {cause}")),
            },
        }
    }
}

fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders.iter().cloned().flat_map(with_wheels).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// The files beside a library that it needs.
pub fn companions(library: &Path) -> Vec<PathBuf> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let name = name_of(library);
    let version = name.rsplit('.').next().unwrap_or_default();
    let wanted =
        COMPANIONS.iter().find(|(start, _)| name.starts_with(start)).map(|(_, start)| format!("{start}{version}"));
    let is_wanted = |path: &PathBuf| wanted.as_ref().is_some_and(|start| name_of(path).starts_with(start));
    children(&library.with_file_name("")).into_iter().filter(is_wanted).collect()
}

fn open_with_companions(path: &Path, name: &str) -> Result<Library, String> {
    companions(path).iter().for_each(|companion| std::mem::forget(open(companion)));
    open(path).map_err(|cause| format!("cannot load {name}: {cause}"))
}

fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: this runs the library's initialisers, as linking to it would.
    unsafe { Library::new(path) }
        .map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
}
