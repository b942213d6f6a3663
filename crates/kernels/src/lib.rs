//! CPU kernels and the thread pool that runs them. This crate knows no model.
//!
//! Every sum has one order, whatever the number of rows or threads and the width of a vector. So a row's result depends
//! neither on its neighbours nor on the instruction set, unless that is one which rounds to bf16. No kernel allocates.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod ahead;
mod attention;
mod columns;
mod cpu;
mod elementwise;
mod embed;
mod epilogue;
mod experts;
mod heap;
mod line;
mod logits;
mod low_rank;
mod matmul;
mod matrix;
mod memory;
mod mma;
mod pool;
mod pooling;
mod quantized;
mod recurrent;
mod rows;
mod rowwise;
mod scaled;
mod self_check;
mod simd;
mod tile;

pub use attention::{KvCache, indexer_block_bytes, kv_block_bytes};
pub use cpu::Cpu;
pub use experts::{Pick, Routing};
pub use heap::keep_heap_lean;
pub use logits::{Peak, StripPeaks};
pub use low_rank::{LowRank, LowRankPacker, LowRankParts, LowRankTerm};
pub use matrix::{Format, Fusion, Matrix, MatrixPiece, Part, Shape};
pub use memory::Mapped;
pub use pool::trace::{Trace, TracedJob, TracedTask};
pub use pool::{Awake, Pinned, Pinning, Topology};
pub use quantized::INT4_LEVELS;
pub use recurrent::{RecurrentStates, state_bytes};
pub use rows::Rows;
pub use rowwise::Norm;
pub use simd::Isa;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("unknown instruction set `{0}`; this processor has: {available}", available = Isa::available_names())]
    UnknownIsa(String),
    #[error("the instruction set `{0}` cannot run here; this processor has: {all}", all = Isa::available_names())]
    MissingIsa(&'static str),
    #[error("the {isa} {kernel} kernel gives wrong results on this processor; set TAILRACE_ISA=portable")]
    SelfCheck { isa: Isa, kernel: &'static str },
    #[error("cannot reserve {bytes} bytes of memory: {cause}")]
    Memory { bytes: usize, cause: std::io::Error },
    #[error("cannot start a compute thread: {0}; lower --threads")]
    Thread(std::io::Error),
    #[error("{0}")]
    Read(std::io::Error),
}
