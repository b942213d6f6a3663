//! The one thin layer over the driver, NVRTC, cuBLAS and NCCL, and the only unsafe code of this crate.
//!
//! The libraries are loaded at run time. The emulator stands in for them, so tests run all of this too.

mod api;
mod communicator;
mod compiler;
mod context;
mod search;
mod stream;

use std::ffi::{CStr, c_int};

use libloading::Library;
use tailrace_model::Error;

use self::api::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY, Cublas, Cuda, Explain, Nccl,
    call,
};
pub(crate) use self::communicator::Communicator;
pub use self::compiler::{CompiledKernels, Compiler};
pub(crate) use self::context::{Address, CudaContext, Failure, GpuBuffer};
pub use self::search::{Search, companions};
pub(crate) use self::stream::{Gemm, GpuOp, Graph, Stream};

/// This is the T4's compute capability. Older GPUs lack the tensor-core instructions.
const LEAST_CAPABILITY: u32 = 75;

/// A GPU, before it is used.
pub(crate) struct Card {
    device: c_int,
    pub name: String,
    /// The compute capability, such as 90 for `sm_90`.
    pub capability: u32,
}

pub(crate) struct Driver {
    cuda: Cuda,
    search: Search,
    /// The major versions of the libraries that the driver can run, newest first.
    majors: &'static [u32],
    pub cards: Vec<Card>,
}

impl Driver {
    /// Opens the driver. Returns `None` on a machine with no driver or no GPU.
    pub fn open(search: Search) -> Result<Option<Self>, Error> {
        let Some(library) = search.open("libcuda.so.1").map_err(Error::Device)? else { return Ok(None) };
        let cuda = Cuda::of(library)?;
        let mut version = 0;
        let mut count = 0;
        // SAFETY: each call writes one integer at most.
        unsafe {
            match (cuda.cuInit)(0) {
                CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => return Ok(None),
                status => cuda.check("cuInit", status)?,
            }
            call!(cuda, cuDriverGetVersion(&mut version))?;
            call!(cuda, cuDeviceGetCount(&mut count))?;
        }
        let majors: &[u32] = match version / 1000 {
            13.. => &[13, 12],
            12 => &[12],
            old => return Err(Error::Device(format!("the NVIDIA driver is for CUDA {old}; install 525 or later"))),
        };
        let cards = (0..count).map(|ordinal| Card::new(cuda, ordinal)).collect::<Result<Vec<_>, _>>()?;
        Ok((count > 0).then_some(Self { cuda, search, majors, cards }))
    }

    /// Opens the first library of `names` that is installed. `wheel` is its package.
    fn library(&self, names: impl Iterator<Item = String> + Clone, wheel: &str) -> Result<Library, Error> {
        let found = names.clone().find_map(|name| self.search.open(&name).transpose());
        found.map(|library| library.map_err(Error::Device)).unwrap_or_else(|| {
            let names = Vec::from_iter(names).join(" or ");
            Err(Error::Device(format!(
                "found no {names}; `pip install {wheel}`, or name its folder in TAILRACE_CUDA_LIBRARIES"
            )))
        })
    }

    fn versioned(&self, stem: &str, wheel: &str) -> Result<Library, Error> {
        self.library(self.majors.iter().map(|major| format!("{stem}.so.{major}")), wheel)
    }

    pub fn compiler(&self) -> Result<Compiler, Error> {
        Compiler::of(self.versioned("libnvrtc", "nvidia-cuda-nvrtc-cu12")?)
    }

    fn cublas(&self) -> Result<Cublas, Error> {
        Cublas::of(self.versioned("libcublas", "nvidia-cublas-cu12")?)
    }

    fn nccl(&self) -> Result<Nccl, Error> {
        Nccl::of(self.library(["libnccl.so.2".to_owned()].into_iter(), "nvidia-nccl-cu12")?)
    }
}

impl Card {
    fn new(cuda: Cuda, ordinal: c_int) -> Result<Self, Error> {
        let mut device = 0;
        let mut name = [0u8; 256];
        let mut capability = [0; 2];
        // SAFETY: each call writes one integer, or a name no longer than it is told.
        unsafe {
            call!(cuda, cuDeviceGet(&mut device, ordinal))?;
            call!(cuda, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            for (value, attribute) in capability.iter_mut().zip(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY) {
                call!(cuda, cuDeviceGetAttribute(value, attribute, device))?;
            }
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { device, name, capability: (10 * capability[0] + capability[1]) as u32 })
    }

    pub fn check_capability(&self) -> Result<(), Error> {
        match self.capability >= LEAST_CAPABILITY {
            true => Ok(()),
            false => Err(Error::Device(format!("the {} is too old; a T4 or any later GPU will do", self.name))),
        }
    }
}
