//! The ops that a block's branches are made of, one in each file.
//!
//! An op runs on one shard. It reads the branch's input, and adds this shard's part of its result to a sum.

mod attention;
mod clipped;
mod context;
mod delta_net;
mod latent_attention;
mod mamba;
mod mlp;
mod moe;
mod ngram;
pub(crate) mod per_layer;
mod short_conv;
pub(crate) mod streams;

pub(crate) use context::{Buffer, Buffers, Cache, Carried, Context};
use tailrace_arch::{ModelSpec, Op};
use tailrace_backend::{Device, Error};

use crate::rank::Rank;

/// Only an op that reads a table from its file can fail.
pub(crate) fn forward<D: Device>(op: &Op, context: Context<'_, D>) -> Result<(), Error> {
    match op {
        Op::Attention(op) => attention::forward(op, context),
        Op::LatentAttention(op) => latent_attention::forward(op, context),
        Op::Mlp(op) => mlp::forward(op, context),
        Op::Moe(op) => moe::forward(op, context),
        Op::ShortConv(op) => short_conv::forward(op, context),
        Op::GatedDeltaNet(op) => delta_net::forward(op, context),
        Op::Mamba2(op) => mamba::forward(op, context),
        Op::PerLayerInput(op) => per_layer::forward(op, context),
        Op::NgramEmbedding(op) => ngram::forward(op, context)?,
        Op::ClippedAttention(op) => clipped::attention(op, context),
        Op::ClippedMlp(op) => clipped::mlp(op, context),
    }
    Ok(())
}

/// The activations that a shard's ops work in. Ops of the same sizes share theirs.
pub(crate) fn buffers(spec: &ModelSpec, rank: Rank) -> Vec<Buffer> {
    let of_op = |op: &Op| match op {
        Op::Attention(op) => attention::buffers(op, spec, rank).to_vec(),
        Op::LatentAttention(op) => latent_attention::buffers(op, spec).to_vec(),
        Op::Mlp(op) => mlp::buffers(op, rank).to_vec(),
        Op::Moe(op) => moe::buffers(op, spec, rank).to_vec(),
        Op::ShortConv(_) => short_conv::buffers(spec).to_vec(),
        Op::GatedDeltaNet(op) => delta_net::buffers(op).to_vec(),
        Op::Mamba2(op) => mamba::buffers(op).to_vec(),
        Op::PerLayerInput(op) => per_layer::buffers(op, spec).to_vec(),
        Op::NgramEmbedding(op) => ngram::buffers(op, spec).to_vec(),
        Op::ClippedAttention(op) => clipped::attention_buffers(op, spec).to_vec(),
        Op::ClippedMlp(op) => clipped::mlp_buffers(op, spec).to_vec(),
    };
    let mut all = Vec::from_iter(spec.streams.into_iter().flat_map(|sizes| streams::buffers(sizes, spec)));
    all.extend(spec.input.per_layer.into_iter().flat_map(|embedding| per_layer::embedding_buffers(embedding, spec)));
    for buffer in spec.ops().flat_map(of_op) {
        if !all.contains(&buffer) {
            all.push(buffer);
        }
    }
    all
}
