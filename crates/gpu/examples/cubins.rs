//! Compiles the kernels with a real NVRTC, which needs no GPU, and fails if any spills registers.
//!
//! usage: TAILRACE_CUDA_LIBRARIES=FOLDER cubins libnvrtc.so.13 [FOLDER_FOR_CUBINS_AND_LOGS]

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use tailrace_gpu::{CompiledKernels, Compiler, Search};

/// T4, A100, A10G, L4 and L40S, H100 and H200, B200, and RTX PRO 6000.
const CAPABILITIES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];

fn main() -> Result<(), Box<dyn Error>> {
    let compiler = Compiler::open(&Search::from_env(), &env::args().nth(1).ok_or("name the library")?)?;
    let mut spilling = Vec::new();
    for capability in CAPABILITIES {
        let CompiledKernels { cubin, log } = compiler.compile(capability)?;
        if let Some(folder) = env::args().nth(2) {
            let path = Path::new(&folder).join(format!("sm_{capability}"));
            fs::write(path.with_extension("cubin"), &cubin)?;
            fs::write(path.with_extension("log"), &log)?;
        }
        // The log has a part for each kernel, which begins with its name.
        let kernels = Vec::from_iter(log.split("Compiling entry function '").skip(1));
        if !cubin.starts_with(b"\x7fELF") || kernels.is_empty() || log.contains("warning") {
            return Err(format!("the kernels for sm_{capability} draw warnings, or are missing:\n{log}").into());
        }
        let spills = kernels.iter().filter(|part| !part.contains(" 0 bytes spill stores, 0 bytes spill loads"));
        spilling.extend(spills.filter_map(|part| Some(format!("{} for sm_{capability}", part.split_once('\'')?.0))));
        println!("sm_{capability}: {} kernels in {} bytes", kernels.len(), cubin.len());
    }
    if spilling.is_empty() { Ok(()) } else { Err(format!("these spill registers: {}", spilling.join(", ")).into()) }
}
