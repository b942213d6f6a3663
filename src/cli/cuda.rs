//! The CUDA libraries for an image.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tailrace_aws::Architecture;
use tailrace_deploy::Error;
use tailrace_fetch::HubSettings;
use tailrace_gpu::{Search, companions};

use super::note;

/// CUDA 12, which runs on the drivers that SageMaker has by default. They are pinned, so that an image's digest is.
const WHEELS: [&str; 3] =
    ["nvidia-cuda-nvrtc-cu12==12.9.86", "nvidia-cublas-cu12==12.9.1.4", "nvidia-nccl-cu12==2.27.5"];
const LIBRARIES: [&str; 3] = ["libnvrtc.so.12", "libcublas.so.12", "libnccl.so.2"];

/// Those in `TAILRACE_CUDA_LIBRARIES`, or else those of NVIDIA's wheels.
pub fn libraries(architecture: Architecture) -> Result<Vec<PathBuf>, Error> {
    let mut search = Search { usual: Vec::new(), ..Search::from_env() };
    if search.named.is_empty() {
        let folder = HubSettings::from_env().own_cache.join(format!("cuda-{architecture}")).join(WHEELS.join(","));
        install(architecture, &folder).map_err(|cause| {
            Error::Failed(format!(
                "cannot fetch the CUDA libraries: {cause}; name a folder that has them in TAILRACE_CUDA_LIBRARIES"
            ))
        })?;
        search.named.push(folder);
    }
    let mut files = Vec::new();
    for name in LIBRARIES {
        let library = search.file(name).ok_or_else(|| {
            Error::Refused(format!("TAILRACE_CUDA_LIBRARIES has no {name}; an image needs those of CUDA 12"))
        })?;
        // The system's have other names too, which are links.
        files.extend(companions(&library).into_iter().next().into_iter().chain([library]));
    }
    Ok(files)
}

/// With pip, which knows the user's index and proxy. The folder appears whole or not at all.
fn install(architecture: Architecture, folder: &Path) -> io::Result<()> {
    let (parent, partial) = (folder.with_file_name(""), folder.with_file_name("partial"));
    let lock = fs::create_dir_all(&parent).and_then(|()| File::open(&parent))?;
    lock.lock()?;
    if folder.exists() {
        return Ok(());
    }
    note("Fetching NVIDIA's CUDA libraries with pip: 1 GB, under NVIDIA's licence");
    _ = fs::remove_dir_all(&partial);
    let machine = if architecture == Architecture::Amd64 { "x86_64" } else { "aarch64" };
    let platforms = ["2010", "2014", "_2_27", "_2_28"].map(|glibc| format!("--platform=manylinux{glibc}_{machine}"));
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--target"]);
    let result = pip.arg(&partial).args(platforms).args(WHEELS).stdin(Stdio::null()).output();
    let output = result.map_err(|cause| io::Error::other(format!("python3 does not start ({cause})")))?;
    match String::from_utf8_lossy(&output.stderr).lines().rfind(|line| !line.trim().is_empty()) {
        _ if output.status.success() => fs::rename(partial, folder),
        last => Err(io::Error::other(last.unwrap_or("pip failed").to_owned())),
    }
}
