//! Every function of NVIDIA's that is called, as its header declares it. All are the same in CUDA 12 and 13.

#![allow(non_snake_case, reason = "they are NVIDIA's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;
use tailrace_model::Error;

/// Any opaque pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: it is never followed here, and the libraries take their handles from any thread.
unsafe impl Send for Handle {}
// SAFETY: likewise.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub(super) fn if_made(self, work: impl FnOnce(Self) -> Result<(), Error>) -> Result<(), Error> {
        if self.0.is_null() { Ok(()) } else { work(self) }
    }
}

/// Zero is success, in all four libraries.
type Status = c_int;
/// An address in a GPU's memory.
type Pointer = u64;

pub(super) const CUDA_ERROR_STUB_LIBRARY: Status = 34;
pub(super) const CUDA_ERROR_NO_DEVICE: Status = 100;
pub(super) const CUDA_ERROR_NOT_READY: Status = 600;
pub(super) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];
pub(super) const CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED: c_int = 3;
pub(super) const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub(super) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
pub(super) const CUBLAS_OP_N: c_int = 0;
pub(super) const CUBLAS_OP_T: c_int = 1;
pub(super) const CUDA_R_32F: c_int = 0;
pub(super) const CUDA_R_16F: c_int = 2;
pub(super) const CUBLAS_COMPUTE_32F: c_int = 68;
pub(super) const CUBLAS_GEMM_DEFAULT: c_int = -1;
pub(super) const CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
pub(super) const NCCL_FLOAT32: c_int = 7;
pub(super) const NCCL_SUM: c_int = 0;

macro_rules! library {
    ($name:ident { $($function:ident($($parameter:ty),* $(,)?) -> $result:ty;)+ }) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name {
            $(pub(super) $function: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        impl $name {
            /// The library stays loaded for good: its threads and exit handlers would outlive it.
            pub(super) fn of(library: Library) -> Result<Self, Error> {
                let library = Box::leak(Box::new(library));
                Ok(Self {
                    // SAFETY: the type is that of the declaration.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(|_| {
                        Error::UnfitDevice(format!("the CUDA libraries lack {}; install newer ones", stringify!($function)))
                    })?,)+
                })
            }
        }
    };
}

library!(Cuda {
    cuInit(c_uint) -> Status;
    cuDriverGetVersion(*mut c_int) -> Status;
    cuGetErrorString(Status, *mut *const c_char) -> Status;
    cuDeviceGetCount(*mut c_int) -> Status;
    cuDeviceGet(*mut c_int, c_int) -> Status;
    cuDeviceGetName(*mut c_char, c_int, c_int) -> Status;
    cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> Status;
    cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int) -> Status;
    cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> Status;
    cuDevicePrimaryCtxRelease_v2(c_int) -> Status;
    cuCtxPushCurrent_v2(Handle) -> Status;
    cuCtxPopCurrent_v2(*mut Handle) -> Status;
    cuMemGetInfo_v2(*mut usize, *mut usize) -> Status;
    cuMemAlloc_v2(*mut Pointer, usize) -> Status;
    cuMemFree_v2(Pointer) -> Status;
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> Status;
    cuMemHostGetDevicePointer_v2(*mut Pointer, *mut c_void, c_uint) -> Status;
    cuMemFreeHost(*mut c_void) -> Status;
    cuMemsetD32Async(Pointer, c_uint, usize, Handle) -> Status;
    cuMemcpyHtoDAsync_v2(Pointer, *const c_void, usize, Handle) -> Status;
    cuMemcpyDtoHAsync_v2(*mut c_void, Pointer, usize, Handle) -> Status;
    cuStreamCreate(*mut Handle, c_uint) -> Status;
    cuStreamDestroy_v2(Handle) -> Status;
    cuStreamQuery(Handle) -> Status;
    cuStreamSynchronize(Handle) -> Status;
    cuModuleLoadData(*mut Handle, *const c_void) -> Status;
    cuModuleUnload(Handle) -> Status;
    cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> Status;
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void,
    ) -> Status;
    cuStreamBeginCapture_v2(Handle, c_int) -> Status;
    cuStreamEndCapture(Handle, *mut Handle) -> Status;
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> Status;
    cuGraphDestroy(Handle) -> Status;
    cuGraphLaunch(Handle, Handle) -> Status;
    cuGraphExecDestroy(Handle) -> Status;
});

library!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int) -> Status;
    nvrtcGetErrorString(Status) -> *const c_char;
    nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
    ) -> Status;
    nvrtcCompileProgram(Handle, c_int, *const *const c_char) -> Status;
    nvrtcGetProgramLogSize(Handle, *mut usize) -> Status;
    nvrtcGetProgramLog(Handle, *mut c_char) -> Status;
    nvrtcGetCUBINSize(Handle, *mut usize) -> Status;
    nvrtcGetCUBIN(Handle, *mut c_char) -> Status;
    nvrtcDestroyProgram(*mut Handle) -> Status;
});

library!(Cublas {
    cublasGetStatusString(Status) -> *const c_char;
    cublasCreate_v2(*mut Handle) -> Status;
    cublasDestroy_v2(Handle) -> Status;
    cublasSetStream_v2(Handle, Handle) -> Status;
    cublasSetMathMode(Handle, c_int) -> Status;
    cublasSetWorkspace_v2(Handle, Pointer, usize) -> Status;
    cublasGemmEx(
        Handle, c_int, c_int, c_int, c_int, c_int, *const f32, Pointer, c_int, c_int, Pointer, c_int, c_int,
        *const f32, Pointer, c_int, c_int, c_int, c_int,
    ) -> Status;
});

library!(Nccl {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetVersion(*mut c_int) -> Status;
    ncclCommInitAll(*mut Handle, c_int, *const c_int) -> Status;
    ncclCommDestroy(Handle) -> Status;
    ncclAllReduce(Pointer, Pointer, usize, c_int, c_int, Handle, Handle) -> Status;
});

pub(super) trait Explain {
    /// Returns a static string that describes the status, or null.
    fn explain(&self, status: Status) -> *const c_char;

    fn check(&self, function: &str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let text = self.explain(status);
        // SAFETY: it is a static string.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        Err(Error::Device(format!("{function} failed: {} ({status})", text.unwrap_or("unknown error".into()))))
    }
}

impl Explain for Cuda {
    fn explain(&self, status: Status) -> *const c_char {
        let mut text = std::ptr::null();
        // SAFETY: it writes one pointer.
        unsafe { (self.cuGetErrorString)(status, &mut text) };
        text
    }
}

macro_rules! explain_with {
    ($($library:ident: $function:ident),+) => {$(
        impl Explain for $library {
            fn explain(&self, status: Status) -> *const c_char {
                // SAFETY: it takes any number.
                unsafe { (self.$function)(status) }
            }
        }
    )+};
}

explain_with!(Nvrtc: nvrtcGetErrorString, Cublas: cublasGetStatusString);

impl Explain for Nccl {
    /// The status gives only a kind of error, and the last message its cause.
    fn explain(&self, status: Status) -> *const c_char {
        // SAFETY: the first takes no notice of its handle, and gives null or a string in a static buffer.
        unsafe {
            let last = (self.ncclGetLastError)(Handle::NULL);
            if last.is_null() || *last == 0 { (self.ncclGetErrorString)(status) } else { last }
        }
    }
}

/// Calls a function, and converts its status to a result. It is as unsafe as the function.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::api::Explain::check(&$library, stringify!($function), ($library.$function)($($argument),*))
    };
}
pub(super) use call;
