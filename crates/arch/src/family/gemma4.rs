//! Gemma 4: the edge models with an input for each layer and shared KV, the mixture, and the plain `unified` one.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::gemma::with_gemma_defaults;
use super::llama::{EXPERTS_ALIAS, LM_NAMES, QK_NORM_NAMES};
use super::multimodal::{text_config, text_model};
use crate::builder::{Builder, Layer, NormKind};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_VOCABULARY};
use crate::op::{CacheLayer, Moe, Norm, Op, PerLayerInput};
use crate::ops::{AttentionConfig, MlpConfig, MoeConfig, QkNormNames, QkvNames};
use crate::spec::{Branch, ModelSpec, PerLayerEmbedding};
use crate::weights::{MatrixSpec, Role, VectorSpec};

pub(super) fn gemma4(config: Config) -> Result<ModelSpec, Error> {
    let mut spec = text_model(&config, Some(true), gemma4_text)?;
    let sees_ahead = text_config(&config)?.value("use_bidirectional_attention").is_some();
    spec.paged_caches_mut().for_each(|cache| cache.images_see_ahead = sees_ahead && cache.mask.window().is_some());
    Ok(spec)
}

pub(super) fn gemma4_unified(config: Config) -> Result<ModelSpec, Error> {
    text_model(&config, Some(true), gemma4_unified_text)
}

pub(super) fn gemma4_unified_text(config: Config) -> Result<ModelSpec, Error> {
    let config = config.with("hidden_size_per_layer_input", 0).without("enable_moe_block");
    gemma4_text(config.with_defaults(json!({"max_position_embeddings": 262144, "sliding_window": 1024})))
}

pub(super) fn gemma4_text(config: Config) -> Result<ModelSpec, Error> {
    let config = with_gemma_defaults(config.with_defaults(json!({
        "vocab_size": 262144, "max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    })));
    // Only an image's tokens then see ahead.
    config.expect("use_bidirectional_attention", json!("vision"))?;
    let plain = config.clone().without("use_bidirectional_attention").without("per_layer_config");
    let mut model = Builder::new(&plain, NormKind::Rms)?;
    model.embedding_scale = (model.hidden_size as f32).sqrt();
    model.logit_cap = config.positive("final_logit_softcapping")?;

    let slides = read_sliding_layers(&config, model.num_layers)?;
    let attentions =
        [read_attention(&config, &model, &slides, false)?, read_attention(&config, &model, &slides, true)?];
    let first_reusing = model.num_layers.saturating_sub(config.optional("num_kv_shared_layers")?.unwrap_or(0));
    let mlp = MlpConfig::read(&config, &model)?;
    let widening = if config.flag("use_double_wide_mlp")? { 2 } else { 1 };
    let wide_mlp = mlp.resized("mlp.", widening * mlp.intermediate_size);
    let moe = config.flag("enable_moe_block")?.then(|| read_experts(&config, &model, &mlp)).transpose()?;
    let per_layer_size = config.optional_size("hidden_size_per_layer_input", MAX_COUNT)?;
    let per_layer = per_layer_size.map(|size| per_layer_embedding(&config, &mut model, size)).transpose()?;

    // The last full layer and the last sliding one that have keys and values of their own.
    let mut latest_caches: [Option<CacheLayer>; 2] = [None; 2];
    for layer in model.layers("model.layers") {
        let kind = usize::from(slides[layer.index]);
        let reuses_kv = layer.index >= first_reusing;
        if reuses_kv && latest_caches[kind].is_none() {
            return Err(config.error("`num_kv_shared_layers` leaves a layer with no earlier one of its type"));
        }
        let op = attentions[kind].build_reusing(&mut model, &layer, latest_caches[kind].filter(|_| reuses_kv));
        latest_caches[kind] = op.cache().or(latest_caches[kind]);
        let branch = model.sandwich(&layer, "input_layernorm", op, "post_attention_layernorm");
        model.push(vec![branch]);

        push_feed_forward(&mut model, &layer, if reuses_kv { &wide_mlp } else { &mlp }, moe.as_ref());
        if let Some(size) = per_layer_size {
            push_per_layer_input(&mut model, &layer, size, &mlp);
        }
        let layer_scalar = model.plain_vector(layer.name("layer_scalar"), 1);
        model.blocks.last_mut().expect("the layer has blocks").output_scale = Some(layer_scalar);
    }
    let mut spec = model.finish_lm(&LM_NAMES, None);
    spec.input.per_layer = per_layer;
    Ok(spec)
}

/// Whether each layer has the window. As in transformers, the last never has.
fn read_sliding_layers(config: &Config, num_layers: usize) -> Result<Vec<bool>, Error> {
    let listed = config.layer_types(num_layers, &[("sliding_attention", true), ("full_attention", false)])?;
    let mut slides = listed.unwrap_or_else(|| (1..=num_layers).map(|count| !count.is_multiple_of(6)).collect());
    slides[num_layers - 1] = false;
    Ok(slides)
}

/// The attention of the full layers, or of the `sliding` ones.
fn read_attention(config: &Config, model: &Builder, slides: &[bool], sliding: bool) -> Result<AttentionConfig, Error> {
    let config = with_own_heads(config, slides, sliding)?;
    let mut attention = AttentionConfig::read(&config, model)?.of_layer_type(&config, model, sliding)?;
    attention.read_bias(&config)?;
    attention.qk_norm = Some(QkNormNames::PerHead(QK_NORM_NAMES));
    attention.has_value_norm = true;
    attention.score_scale = 1.0;
    if config.flag("attention_k_eq_v")? && !sliding {
        attention.qkv_proj = QkvNames::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"]);
    }
    Ok(attention)
}

/// One type of layer has heads of its own. Published configs give them as `global_*`, and transformers saves them by
/// layer.
fn with_own_heads(config: &Config, slides: &[bool], sliding: bool) -> Result<Config, Error> {
    let mut own = config.clone();
    let Some(by_layer) = config.optional::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? else {
        if !sliding {
            own = own.with("head_dim", config.size("global_head_dim", Some(512), MAX_COUNT)?);
        }
        if !sliding && config.flag("attention_k_eq_v")? {
            own = own.with_key_from("num_key_value_heads", "num_global_key_value_heads");
        }
        return Ok(own);
    };
    let by_index = BTreeMap::from_iter(by_layer.iter().map(|(index, keys)| (index.parse::<usize>().ok(), keys)));
    let mut of_type =
        (0..slides.len()).filter(|&index| slides[index] == sliding).map(|index| by_index.get(&Some(index)));
    let first = of_type.next().flatten();
    if of_type.any(|other| other != first) {
        return Err(config.error("`per_layer_config` must be the same for all layers of a type"));
    }
    for (key, value) in first.into_iter().flat_map(|keys| keys.iter()) {
        if !["head_dim", "num_key_value_heads"].contains(&key.as_str()) {
            return Err(
                config.error(format!("`per_layer_config` sets `{key}`; supported: head_dim, num_key_value_heads"))
            );
        }
        own = own.with(key, value.clone());
    }
    Ok(own)
}

fn read_experts(config: &Config, model: &Builder, mlp: &MlpConfig) -> Result<MoeConfig, Error> {
    let config = config.clone().with_aliases(&EXPERTS_ALIAS).with_key_from("num_experts_per_tok", "top_k_experts");
    Ok(MoeConfig { prefix: "", router: "router.proj", ..MoeConfig::read(&config, model, mlp)? })
}

/// The experts run beside the MLP. Each has norms of its own, and their sum has one more.
fn push_feed_forward(model: &mut Builder, layer: &Layer, mlp: &MlpConfig, moe: Option<&MoeConfig>) {
    let op = mlp.build(model, layer);
    let Some(moe) = moe else {
        let branch = model.sandwich(layer, "pre_feedforward_layernorm", op, "post_feedforward_layernorm");
        model.push(vec![branch]);
        return;
    };
    let dense = model.sandwich(layer, "pre_feedforward_layernorm", op, "post_feedforward_layernorm_1");
    let router_scale = VectorSpec::new(layer.name("router.scale"), model.hidden_size);
    let router_norm = model.rms_norm(VectorSpec { factor: (model.hidden_size as f32).sqrt().recip(), ..router_scale });
    let op = Op::Moe(Moe {
        norms: Some([router_norm, model.norm(layer.name("pre_feedforward_layernorm_2"))]),
        expert_scales: Some(model.plain_vector(layer.name("router.per_expert_scale"), moe.mixture.experts)),
        ..moe.build_routed(model, layer)
    });
    let sparse = Branch { pre_norm: None, op, post_norm: Some(model.norm(layer.name("post_feedforward_layernorm_2"))) };
    let post_norm = model.norm(layer.name("post_feedforward_layernorm"));
    model.push(vec![dense, sparse]).post_norm = Some(post_norm);
}

/// `(√size * table[token] + norm(projection(x) / √hidden_size)) / √2`, with each factor folded into a weight or an
/// epsilon.
fn per_layer_embedding(config: &Config, model: &mut Builder, size: usize) -> Result<PerLayerEmbedding, Error> {
    let rows = config.size("vocab_size_per_layer_input", Some(262_144), MAX_VOCABULARY)?;
    if rows < model.vocab_size {
        return Err(config.error("`vocab_size_per_layer_input` must be at least `vocab_size`"));
    }
    let all_layers = model.num_layers * size;
    let table = MatrixSpec::linear("model.embed_tokens_per_layer".to_owned(), all_layers, rows);
    let weight = VectorSpec::new("model.per_layer_projection_norm.weight".to_owned(), size);
    let norm = model.rms_norm(VectorSpec { factor: std::f32::consts::FRAC_1_SQRT_2, ..weight });
    Ok(PerLayerEmbedding {
        table: model.matrix(MatrixSpec { role: Role::Table, ..table }),
        table_scale: (size as f32 / 2.0).sqrt(),
        image_token: config.optional("pad_token_id")?.unwrap_or(0).min(rows - 1),
        projection: model.linear("model.per_layer_model_projection".to_owned(), model.hidden_size, all_layers),
        norm: Norm { epsilon: norm.epsilon * model.hidden_size as f32, ..norm },
    })
}

fn push_per_layer_input(model: &mut Builder, layer: &Layer, size: usize, mlp: &MlpConfig) {
    let op = Op::PerLayerInput(PerLayerInput {
        gate_proj: model.linear(layer.name("per_layer_input_gate"), model.hidden_size, size),
        activation: mlp.activation,
        first: layer.index * size,
        out_proj: model.linear(layer.name("per_layer_projection"), size, model.hidden_size),
    });
    let post_norm = Some(model.norm(layer.name("post_per_layer_input_norm")));
    model.push(vec![Branch { pre_norm: None, op, post_norm }]);
}
