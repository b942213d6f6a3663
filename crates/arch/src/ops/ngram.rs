//! The settings of Qwen4's n-gram embeddings.

use serde_json::json;

use super::conv::ConvConfig;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_SIZE};
use crate::op::{NgramEmbedding, NgramHash, Op};
use crate::weights::{MatrixSpec, Role, Sharding};

/// These limits keep the search for primes short. transformers' defaults are 8 heads of 20 million rows for each
/// n-gram.
const MAX_HEADS: usize = 32;
const MAX_LAYERS: usize = 16;
const MAX_HEAD_ROWS: usize = 1 << 28;

pub(crate) struct NgramConfig {
    /// The layers that have a table, counted from 1.
    layers: Vec<usize>,
    ngram: usize,
    /// The sizes of all tables' heads, one table after the other. They are successive primes.
    head_sizes: Vec<u64>,
    embed_dim: usize,
    rows_multiple: usize,
    pieces: usize,
    seed: u64,
    end_token: u32,
    conv: ConvConfig,
}

impl NgramConfig {
    /// `None` if no layer has a table.
    pub fn read(config: &Config, model: &Builder, streams: usize) -> Result<Option<Self>, Error> {
        let config = config.clone().with_defaults(json!({"ple_conv_kernel_size": 4}));
        let mut layers: Vec<usize> = config.optional("ple_layer_ids")?.unwrap_or_default();
        layers.sort_unstable();
        layers.dedup();
        if layers.is_empty() {
            return Ok(None);
        }
        if layers.len() > MAX_LAYERS || layers.iter().any(|id| !(1..=model.num_layers).contains(id)) {
            let num_layers = model.num_layers;
            return Err(
                config.error(format!("`ple_layer_ids` must be up to {MAX_LAYERS} numbers from 1 to {num_layers}"))
            );
        }
        let ngram = config.size("ngram_size", Some(3), NgramHash::MAX_NGRAM)?;
        let heads = (ngram - 1) * config.size("heads_per_ngram", Some(8), MAX_HEADS)?;
        let embed_dim = config.size("ple_embed_dim", Some(model.hidden_size), MAX_SIZE)?;
        if !embed_dim.is_multiple_of(heads) {
            return Err(config.error(format!("`ple_embed_dim` must be a multiple of the {heads} n-gram heads")));
        }
        let least_rows = config.size("ngram_vocab_size_base", Some(20_000_000), MAX_HEAD_ROWS)? as u64;
        let end_token = config.one_or_many::<u32>("eos_token_id")?.first().copied();
        // The hash's multipliers are only small enough for the tokens of the vocabulary.
        if let Some(token) = end_token.filter(|&token| token as usize >= model.vocab_size) {
            return Err(config.error(format!("`eos_token_id` must be below {}; got {token}", model.vocab_size)));
        }
        let mut conv = ConvConfig::read(&config, "ple_conv_kernel_size", streams * model.hidden_size, ngram, None)?;
        conv.cache.token_history = ngram - 1;
        conv.cache.is_replicated = true;
        Ok(Some(Self {
            head_sizes: (least_rows..).filter(|&size| is_prime(size)).take(layers.len() * heads).collect(),
            layers,
            ngram,
            embed_dim,
            rows_multiple: config.size("make_ngram_vocab_size_divisible_by", Some(128), MAX_SIZE)?,
            pieces: config.size("split_ngram_parts", Some(512), MAX_COUNT)?,
            seed: config.optional("seed")?.unwrap_or(1234),
            end_token: end_token.ok_or_else(|| config.error("n-gram embeddings need `eos_token_id`"))?,
            conv,
        }))
    }

    /// `None` if this layer has no table. Every shard has the residual streams, and so runs all of the op.
    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Option<Op> {
        let table_index = self.layers.iter().position(|&id| id == layer.index + 1)?;
        let heads = self.head_sizes.len() / self.layers.len();
        let head_sizes = self.head_sizes[table_index * heads..][..heads].to_vec();
        let rows = (head_sizes.iter().sum::<u64>() as usize).next_multiple_of(self.rows_multiple);
        let piece_rows = rows.div_ceil(self.pieces);

        let name = |name: &str| layer.name(&format!("ple.{name}"));
        let replicated =
            |name, from, to| MatrixSpec { sharding: Sharding::Replicated, ..MatrixSpec::linear(name, from, to) };
        let piece = |index: usize| {
            let name = name(&format!("ple_embedding.ngram_embedding.shard_{index}"));
            MatrixSpec {
                role: Role::Table,
                ..replicated(name, self.embed_dim / heads, piece_rows.min(rows - index * piece_rows))
            }
        };
        let all_streams = self.conv.cache.spec.conv.channels;
        let multipliers = self.multipliers(table_index, model.vocab_size);
        Some(Op::NgramEmbedding(NgramEmbedding {
            hash: NgramHash {
                multipliers,
                multipliers_name: name("ple_embedding.layer_multipliers"),
                head_sizes,
                end_token: self.end_token,
            },
            table: (0..rows.div_ceil(piece_rows)).map(|index| model.matrix(piece(index))).collect(),
            key_proj: model.matrix(replicated(name("key_proj"), self.embed_dim, all_streams)),
            value_proj: model.matrix(replicated(name("value_proj"), self.embed_dim, model.hidden_size)),
            key_norm: model.norm_of_len(name("norm_key"), all_streams),
            query_norm: model.norm_of_len(name("norm_query"), all_streams),
            conv_norm: model.norm_of_len(name("norm_conv"), all_streams),
            conv: self.conv.build(model, &name("conv1d")),
        }))
    }

    /// Odd numbers drawn by SplitMix64, small enough that a token's id times one fits in 63 bits.
    fn multipliers(&self, table_index: usize, vocab_size: usize) -> Vec<u64> {
        const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
        let half_bound = i64::MAX as u64 / vocab_size as u64 / 2;
        let seed = self.seed.wrapping_add(10_007 * table_index as u64);
        let draw = |index: u64| {
            let state = seed.wrapping_add(GAMMA.wrapping_mul(index + 2));
            let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            2 * ((state ^ state >> 31) % half_bound) + 1
        };
        (0..self.ngram as u64).map(draw).collect()
    }
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
