//! The one thin layer over the driver, NVRTC, cuBLAS and NCCL, and the only unsafe code of this crate.
//!
//! The libraries are loaded at run time. The emulator stands in for them, so tests run all of this too.

mod api;
mod communicator;
mod compiler;
mod context;
mod search;
mod shared_memory;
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
pub(crate) use self::context::{Address, CudaContext, Failure, GpuBuffer, PinnedBuffer};
pub use self::search::{Search, companions};
pub(crate) use self::shared_memory::with_advice;
pub(crate) use self::stream::{Arguments, Gemm, GpuOp, Graph, Stream};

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
    /// Opens the driver, which has at least one GPU.
    pub fn open(search: Search) -> Result<Self, Error> {
        // Images and toolkits put a `libcuda` on machines that have no GPU, where it need not work.
        let unless_absent = |error: fn(String) -> Error, cause: &str| match search.has_device_file {
            true => error(cause.to_owned()),
            false => Error::NoDevice(cause.to_owned()),
        };
        let library = search.open("libcuda.so.1").map_err(|cause| unless_absent(Error::Device, &cause))?;
        let missing = "found no NVIDIA driver (libcuda.so.1); name its folder in TAILRACE_CUDA_LIBRARIES";
        let cuda = Cuda::of(library.ok_or_else(|| unless_absent(Error::UnfitDevice, missing))?)?;
        let no_gpu = || Error::NoDevice("the NVIDIA driver has no GPU".to_owned());
        let mut version = 0;
        let mut count = 0;
        // SAFETY: each call writes one integer at most.
        unsafe {
            match (cuda.cuInit)(0) {
                CUDA_ERROR_NO_DEVICE => return Err(no_gpu()),
                CUDA_ERROR_STUB_LIBRARY => {
                    let cause =
                        "libcuda.so.1 is the CUDA toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH";
                    return Err(unless_absent(Error::Device, cause));
                }
                status => cuda.check("cuInit", status)?,
            }
            call!(cuda, cuDriverGetVersion(&mut version))?;
            call!(cuda, cuDeviceGetCount(&mut count))?;
        }
        let majors: &[u32] = match version / 1000 {
            13.. => &[13, 12],
            12 => &[12],
            old => {
                return Err(Error::UnfitDevice(format!("the NVIDIA driver is for CUDA {old}; install 525 or later")));
            }
        };
        let cards = (0..count).map(|ordinal| Card::new(cuda, ordinal)).collect::<Result<Vec<_>, _>>()?;
        (count > 0).then_some(Self { cuda, search, majors, cards }).ok_or_else(no_gpu)
    }

    /// Opens the first library of `names` that is installed. `wheel` is its package.
    fn library(&self, names: impl Iterator<Item = String> + Clone, wheel: &str) -> Result<Library, Error> {
        let found = names.clone().find_map(|name| self.search.open(&name).transpose());
        found.map(|library| library.map_err(Error::UnfitDevice)).unwrap_or_else(|| {
            let names = Vec::from_iter(names).join(" or ");
            Err(Error::UnfitDevice(format!(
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

    pub fn cublas(&self) -> Result<Cublas, Error> {
        Cublas::of(self.versioned("libcublas", "nvidia-cublas-cu12")?)
    }

    pub fn nccl(&self) -> Result<Nccl, Error> {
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
            false => Err(Error::UnfitDevice(format!("the {} is too old; a T4 or any later GPU will do", self.name))),
        }
    }
}
