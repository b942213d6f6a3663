//! Qwen4's mixtures: Qwen3.5's layers, with several residual streams, sparse attention and n-gram embeddings.

use tailrace_backend::{BLOCK_TOKENS, GateFunction, IndexerSpec};

use super::llama::LM_NAMES;
use super::multimodal::text_model;
use super::qwen_hybrid::{read, read_experts, with_expert_defaults};
use crate::builder::{Builder, LmNames};
use crate::config::{Config, Error};
use crate::limits::{MAX_CONTEXT, MAX_COUNT, MAX_SIZE};
use crate::op::Op;
use crate::ops::NgramConfig;
use crate::spec::{Branch, ModelSpec, StreamMixer, Streams};
use crate::weights::{MatrixSpec, Role, Sharding};

const MAX_STREAMS: usize = 16;
const LAYER_TYPES: [(&str, bool); 4] = [
    ("indexed_attention", true),
    ("full_attention", true),
    ("qwen_sparse_attention", true),
    ("linear_attention", false),
];
const GATES: [(&str, GateFunction); 2] = [("silu", GateFunction::Silu), ("sigmoid", GateFunction::Sigmoid)];

struct MixerConfig {
    streams: usize,
    rank: usize,
}

impl MixerConfig {
    /// Every shard has the streams, and so the whole mixer.
    fn build(&self, model: &mut Builder, name: &str, injects: bool) -> StreamMixer {
        let all_streams = self.streams * model.hidden_size;
        let linear = |proj: &str, from, to| MatrixSpec {
            sharding: Sharding::Replicated,
            ..MatrixSpec::linear(format!("{name}.{proj}"), from, to)
        };
        let inject_proj = MatrixSpec { role: Role::Small, ..linear("block_inject_weight", all_streams, self.streams) };
        StreamMixer {
            norm: model.norm_of_len(format!("{name}.hc_norm"), all_streams),
            inject_proj: injects.then(|| model.matrix(inject_proj)),
            down_proj: model.matrix(linear("input_mix_weight_down", all_streams, self.rank)),
            up_proj: model.matrix(linear("input_mix_weight_up", self.rank, all_streams)),
        }
    }
}

fn read_indexer(config: &Config, rotated_dims: usize) -> Result<IndexerSpec, Error> {
    config.expect("indexer_kv_heads", 1.into())?;
    let dim = config.size("indexer_head_dim", Some(256), MAX_COUNT)?;
    if dim < rotated_dims {
        return Err(config.error(format!("`indexer_head_dim` must hold RoPE's {rotated_dims} dimensions; got {dim}")));
    }
    let group = config.size("indexer_compress_ratio", Some(4), BLOCK_TOKENS)?;
    let tokens = config.size("indexer_budget", Some(2048), MAX_CONTEXT)?;
    if !BLOCK_TOKENS.is_multiple_of(group) || !tokens.is_multiple_of(group) {
        return Err(config.error(format!("`indexer_compress_ratio` must divide {BLOCK_TOKENS} and `indexer_budget`")));
    }
    Ok(IndexerSpec { heads: config.size("indexer_n_heads", Some(4), MAX_COUNT)?, dim, group, budget: tokens / group })
}

pub(super) fn qwen4_moe_text(config: Config) -> Result<ModelSpec, Error> {
    let config = with_expert_defaults(config, 512, 10).with("model_type", "qwen4_moe_text");
    let (mut model, mut mixers, mlp) = read(&config, &LAYER_TYPES)?;
    mixers.attention.indexer = Some(read_indexer(&config, mixers.attention.rope.rotated_dims())?);
    mixers.delta_net.gate = config.choice("output_gate_type", &GATES)?.unwrap_or(GateFunction::Silu);
    let moe = read_experts(&config, &model, &mlp)?;
    let streams = config.size("hc_count", Some(4), MAX_STREAMS)?;
    let mixer = MixerConfig { streams, rank: config.size("hc_lowrank", Some(320), MAX_SIZE)? };
    let ngrams = NgramConfig::read(&config, &model, streams)?;

    let branches =
        |ops: Vec<Op>| Vec::from_iter(ops.into_iter().map(|op| Branch { pre_norm: None, op, post_norm: None }));
    for layer in model.layers("model.layers") {
        if let Some(op) = ngrams.as_ref().and_then(|ngrams| ngrams.build(&mut model, &layer)) {
            model.push(branches(vec![op]));
        }
        let connection = mixer.build(&mut model, &layer.name("attn_hyper_connection"), true);
        let op = mixers.build(&mut model, &layer);
        model.push(branches(vec![op])).mixer = Some(connection);
        let connection = mixer.build(&mut model, &layer.name("mlp_hyper_connection"), true);
        let ops = moe.build(&mut model, &layer);
        model.push(branches(ops)).mixer = Some(connection);
    }
    let output = mixer.build(&mut model, "model.hyper_connection_mixer", false);
    let spec = model.finish_lm(&LmNames { final_norm: None, ..LM_NAMES }, None);
    Ok(ModelSpec { streams: Some(Streams { count: streams, output }), ..spec })
}

pub(super) fn qwen4_moe(config: Config) -> Result<ModelSpec, Error> {
    text_model(&config, Some(false), qwen4_moe_text)
}
