//! The real kernels and the real host code, on emulated GPUs, against the CPU and transformers.

#[path = "../../../model/tests/support/mod.rs"]
mod support;

mod families;
mod faults;
mod features;
mod formats;
mod machine;
mod placement;
mod sampling;
mod steps;
