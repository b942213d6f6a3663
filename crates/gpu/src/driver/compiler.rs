//! NVRTC, which needs no GPU.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;

use libloading::Library;
use tailrace_model::Error;

use super::Search;
use super::api::{Handle, Nvrtc, call};
use crate::kernels;

pub struct Compiler {
    nvrtc: Nvrtc,
    /// NVRTC's major and minor version.
    pub(crate) version: [c_int; 2],
}

pub struct CompiledKernels {
    /// The kernels as machine code. A driver would refuse PTX from a compiler newer than itself.
    pub cubin: Vec<u8>,
    /// The compiler's log, which has each kernel's registers and spills.
    pub log: String,
}

impl Compiler {
    /// Opens the NVRTC library of this name, whatever the driver's version.
    pub fn open(search: &Search, name: &str) -> Result<Self, Error> {
        Self::of(
            search.open(name).and_then(|found| found.ok_or(format!("found no {name}"))).map_err(Error::UnfitDevice)?,
        )
    }

    pub(super) fn of(library: Library) -> Result<Self, Error> {
        let nvrtc = Nvrtc::of(library)?;
        let [mut major, mut minor] = [0; 2];
        // SAFETY: it writes two integers.
        unsafe { call!(nvrtc, nvrtcVersion(&mut major, &mut minor)) }?;
        Ok(Self { nvrtc, version: [major, minor] })
    }

    /// Compiles all kernels, for `sm_90` if `capability` is 90.
    pub fn compile(&self, capability: u32) -> Result<CompiledKernels, Error> {
        let text = |text: String| CString::new(text).expect("our source and options have no NUL");
        let source = text(kernels::source());
        let architecture = text(format!("--gpu-architecture=sm_{capability}"));
        let options = [&architecture, c"--std=c++17", c"--device-as-default-execution-space", c"--ptxas-options=-v"]
            .map(|option| option.as_ptr());
        let nvrtc = self.nvrtc;
        let mut program = Handle::NULL;
        let [mut log, mut cubin] = [Vec::<u8>::new(), Vec::new()];
        // SAFETY: the strings outlive the calls, each buffer has the size that was asked for, and the program is
        // destroyed last.
        let compiled = unsafe {
            call!(
                nvrtc,
                nvrtcCreateProgram(&mut program, source.as_ptr(), c"tailrace.cu".as_ptr(), 0, null(), null())
            )?;
            let mut compile = || {
                let compiled = call!(nvrtc, nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()));
                let mut len = 0;
                call!(nvrtc, nvrtcGetProgramLogSize(program, &mut len))?;
                log.resize(len + 1, 0);
                call!(nvrtc, nvrtcGetProgramLog(program, log.as_mut_ptr().cast::<c_char>()))?;
                compiled?;
                call!(nvrtc, nvrtcGetCUBINSize(program, &mut len))?;
                cubin.resize(len, 0);
                call!(nvrtc, nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast::<c_char>()))
            };
            compile().and(call!(nvrtc, nvrtcDestroyProgram(&mut program)))
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        match compiled {
            Ok(()) => Ok(CompiledKernels { cubin, log }),
            Err(error) => {
                let [major, minor] = self.version;
                let cause = log.lines().find(|line| line.contains("error"));
                Err(Error::UnfitDevice(format!(
                    "NVRTC {major}.{minor} cannot compile for sm_{capability}: {}; name the folder of a newer one in TAILRACE_CUDA_LIBRARIES",
                    cause.map_or(error.to_string(), str::to_owned)
                )))
            }
        }
    }
}
