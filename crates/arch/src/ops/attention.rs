//! The settings of grouped-query attention.

use tailrace_backend::{AttentionMask, Heads};

use crate::builder::{Builder, Layer, NormKind};
use crate::config::{Config, Error};
use crate::limits::{MAX_CONTEXT, MAX_COUNT};
use crate::rope::{self, Rope};
use crate::spec::{Attention, CacheSpec, Op, PagedCache, QkNorm};
use crate::weights::{IdleKeyBias, MatrixSpec, Part, RowOrder, Sharding};

pub(crate) enum QkvNames {
    Apart([&'static str; 3]),
    /// One matrix has all queries, then all keys, then all values.
    Stacked(&'static str),
    /// One matrix has each head's query, key and value together.
    ByHead(&'static str),
}

/// The names of the queries' norm and of the keys'.
#[derive(Clone, Copy)]
pub(crate) enum QkNormNames {
    PerHead([&'static str; 2]),
    AcrossHeads([&'static str; 2]),
}

pub(crate) struct SlidingWindow {
    pub tokens: usize,
    pub rope: Rope,
    /// Whether each layer has the window.
    layers: Vec<bool>,
}

pub(crate) struct AttentionConfig {
    pub qkv_proj: QkvNames,
    pub o_proj: &'static str,
    pub qk_norm: Option<QkNormNames>,
    pub heads: Heads,
    pub has_qkv_bias: bool,
    pub has_o_bias: bool,
    /// The checkpoint's matrices are `[in_features, out_features]`.
    pub is_transposed: bool,
    pub score_scale: f32,
    pub score_cap: Option<f32>,
    /// The RoPE and the mask of the layers that have no sliding window.
    pub rope: Rope,
    pub mask: AttentionMask,
    /// The checkpoint's RoPE pairs are neighbours, as in GPT-J.
    pub has_interleaved_rope: bool,
    pub window: Option<SlidingWindow>,
}

impl AttentionConfig {
    /// Causal attention under Llama's names, without RoPE. It has biases if the model has LayerNorms.
    pub fn read(config: &Config, model: &Builder) -> Result<Self, Error> {
        let query = config.size("num_attention_heads", None, MAX_COUNT)?;
        let kv = config.size("num_key_value_heads", Some(query), MAX_COUNT)?;
        if !query.is_multiple_of(kv) {
            return Err(config.error(format!("{query} heads cannot share {kv} KV heads evenly")));
        }
        let dim = config.size("head_dim", Some(model.hidden_size / query), MAX_COUNT)?;
        let has_bias = model.norm_kind == NormKind::Layer;
        Ok(Self {
            qkv_proj: QkvNames::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            o_proj: "self_attn.o_proj",
            qk_norm: None,
            heads: Heads { query, kv, dim },
            has_qkv_bias: has_bias,
            has_o_bias: has_bias,
            is_transposed: false,
            score_scale: 1.0 / (dim as f32).sqrt(),
            score_cap: None,
            rope: Rope::default(),
            mask: AttentionMask::Causal,
            has_interleaved_rope: false,
            window: None,
        })
    }

    /// Reads RoPE, and lets its scaling stretch the model's context.
    pub fn read_rope(&mut self, config: &Config, model: &mut Builder) -> Result<(), Error> {
        (self.rope, model.context) = rope::read(config, rope::section(config)?, self.heads.dim, model.context)?;
        Ok(())
    }

    /// Reads `attention_bias`, which is for all four projections.
    pub fn read_bias(&mut self, config: &Config) -> Result<(), Error> {
        self.has_qkv_bias = config.flag("attention_bias")?;
        self.has_o_bias = self.has_qkv_bias;
        Ok(())
    }

    /// Gives `sliding_window` to the layers that `layer_types` names, or else to those for which `slides` is true.
    /// Call it after `read_rope`, since the window gets the same RoPE.
    pub fn read_window(
        &mut self,
        config: &Config,
        model: &Builder,
        slides: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        if config.value("sliding_window").is_some() {
            let types = [("sliding_attention", true), ("full_attention", false)];
            let listed = config.layer_types(model.num_layers, &types)?;
            self.window = Some(SlidingWindow {
                tokens: config.size("sliding_window", None, MAX_CONTEXT)?,
                rope: self.rope.clone(),
                layers: listed.unwrap_or_else(|| (0..model.num_layers).map(slides).collect()),
            });
        }
        Ok(())
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let Self { heads, is_transposed, score_cap, .. } = *self;
        let (rope, mask) = match self.window.as_ref().filter(|window| window.layers[layer.index]) {
            Some(window) => (&window.rope, AttentionMask::SlidingWindow(window.tokens)),
            None => (&self.rope, self.mask),
        };
        // A norm across heads needs them all on one device.
        let is_sharded = !matches!(self.qk_norm, Some(QkNormNames::AcrossHeads(_)));
        let sharding = |by_heads| if is_sharded { by_heads } else { Sharding::FirstShard };
        let is_key_bias_idle = self.qk_norm.is_none() && score_cap.is_none();

        let qkv_proj = model.matrix(MatrixSpec {
            has_bias: self.has_qkv_bias,
            is_transposed,
            sharding: sharding(Sharding::QkvByHeads(heads)),
            idle_key_bias: is_key_bias_idle.then_some(IdleKeyBias { heads, rotated: rope.rotated_dims() }),
            ..MatrixSpec::new(self.qkv_parts(layer, rope), model.hidden_size)
        });
        let qk_norm = self.qk_norm.map(|names| match names {
            QkNormNames::PerHead(names) => {
                QkNorm::PerHead(names.map(|name| model.norm_of_len(layer.name(name), heads.dim)))
            }
            QkNormNames::AcrossHeads([query, key]) => QkNorm::AcrossHeads([
                model.norm_of_len(layer.name(query), heads.query * heads.dim),
                model.norm_of_len(layer.name(key), heads.kv * heads.dim),
            ]),
        });
        let o_proj = model.matrix(MatrixSpec {
            has_bias: self.has_o_bias,
            is_transposed,
            sharding: sharding(Sharding::InputsByHeads(heads)),
            ..MatrixSpec::new(vec![Part::whole(layer.name(self.o_proj), model.hidden_size)], heads.query * heads.dim)
        });
        let cache = PagedCache { heads, layers: 0, rope: rope.clone(), mask, score_cap, is_sharded };
        let cache = model.cache_layer(CacheSpec::Paged(cache));
        Op::Attention(Attention { qkv_proj, qk_norm, cache, score_scale: self.score_scale, o_proj })
    }

    /// The tensors that give all queries, then all keys, then all values.
    fn qkv_parts(&self, layer: &Layer, rope: &Rope) -> Vec<Part> {
        let Heads { query, kv, dim: head_dim } = self.heads;
        let part = |name, heads| Part::whole(layer.name(name), heads * head_dim);
        match self.qkv_proj {
            QkvNames::Apart([q_proj, k_proj, v_proj]) => {
                let order = match self.has_interleaved_rope {
                    true => RowOrder::SplitPairs { head_dim, rotated: rope.rotated_dims() },
                    false => RowOrder::AsStored,
                };
                vec![part(q_proj, query).ordered(order.clone()), part(k_proj, kv).ordered(order), part(v_proj, kv)]
            }
            QkvNames::Stacked(name) => vec![part(name, query + 2 * kv)],
            QkvNames::ByHead(name) => vec![part(name, 3 * query).ordered(RowOrder::GroupQkv { head_dim })],
        }
    }
}
