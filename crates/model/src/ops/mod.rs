//! The ops that a block's branches are made of, one in each file.
//!
//! An op runs on one shard. It reads the branch's input, and adds this shard's part of its result to a sum.

mod attention;
mod context;
mod mlp;
mod moe;
mod short_conv;

pub(crate) use context::{Buffer, Buffers, Cache, Context};
pub(crate) use moe::score_experts;
use tailrace_arch::{ModelSpec, Op};
use tailrace_backend::{Device, Error};

use crate::rank::Rank;

pub(crate) fn forward<D: Device>(op: &Op, context: Context<'_, D>) -> Result<(), Error> {
    match op {
        Op::Attention(op) => attention::forward(op, context),
        Op::Mlp(op) => mlp::forward(op, context),
        Op::Moe(op) => moe::forward(op, context),
        Op::ShortConv(op) => short_conv::forward(op, context),
    }
}

/// The activations that a shard's ops work in. Ops of the same sizes share theirs.
pub(crate) fn buffers(spec: &ModelSpec, rank: Rank) -> Vec<Buffer> {
    let mut all = Vec::new();
    for op in spec.ops() {
        let needed = match op {
            Op::Attention(op) => attention::buffers(op, spec, rank).to_vec(),
            Op::Mlp(op) => mlp::buffers(op, rank).to_vec(),
            Op::Moe(op) => moe::buffers(op, spec, rank).to_vec(),
            Op::ShortConv(_) => short_conv::buffers(spec).to_vec(),
        };
        for buffer in needed {
            if !all.contains(&buffer) {
                all.push(buffer);
            }
        }
    }
    all
}
