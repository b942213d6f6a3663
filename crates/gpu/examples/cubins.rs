//! Compiles the kernels with a real NVRTC, which needs no GPU, and fails if any spills registers.
//!
//! usage: TAILRACE_CUDA_LIBRARIES=FOLDER cubins libnvrtc.so.13

use std::error::Error;

use tailrace_gpu::{Compiler, Search};

/// T4, A100, A10G, L4 and L40S, and H100 and H200.
const CAPABILITIES: [u32; 5] = [75, 80, 86, 89, 90];

fn main() -> Result<(), Box<dyn Error>> {
    let compiler = Compiler::open(&Search::from_env(), &std::env::args().nth(1).ok_or("name the library")?)?;
    for capability in CAPABILITIES {
        let compiled = compiler.compile(capability)?;
        let count = |text: &str| compiled.log.matches(text).count();
        let kernels = count("Compiling entry function");
        let unspilled = count(" 0 bytes spill stores, 0 bytes spill loads");
        if !compiled.cubin.starts_with(b"\x7fELF")
            || kernels == 0
            || unspilled != count("spill stores")
            || unspilled < kernels
            || count("warning") > 0
        {
            eprintln!("{}", compiled.log);
            return Err(format!("the kernels for sm_{capability} spill registers, or draw warnings").into());
        }
        println!("sm_{capability}: {kernels} kernels in {} bytes, with no spills", compiled.cubin.len());
    }
    Ok(())
}
