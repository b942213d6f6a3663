//! BERT, RoBERTa and DistilBERT, with the head that classifies a text.

use std::collections::BTreeMap;

use serde_json::json;
use tailrace_backend::{Activation, AttentionMask};

use crate::builder::{Builder, NormKind};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_SIZE};
use crate::ops::{AttentionConfig, MlpConfig, MlpNames, QkvNames};
use crate::spec::{Branch, Classifier, Head, Input, ModelSpec, Scoring, Task};
use crate::weights::MatrixSpec;

/// A whole text must fit into one step.
const MAX_TOKENS: usize = 8192;

/// What sets the three families apart.
struct Variant {
    /// The prefix of the embeddings' tensors.
    embeddings: &'static str,
    has_token_types: bool,
    first_position: usize,
    layers: &'static str,
    qkv_proj: [&'static str; 3],
    o_proj: &'static str,
    attention_norm: &'static str,
    mlp: MlpNames,
    mlp_norm: &'static str,
    pooler: &'static str,
    pooler_activation: Activation,
    output: &'static str,
}

const BERT: Variant = Variant {
    embeddings: "bert.embeddings",
    has_token_types: true,
    first_position: 0,
    layers: "bert.encoder.layer",
    qkv_proj: ["attention.self.query", "attention.self.key", "attention.self.value"],
    o_proj: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp: MlpNames::Plain { up: "intermediate.dense", down: "output.dense" },
    mlp_norm: "output.LayerNorm",
    pooler: "bert.pooler.dense",
    pooler_activation: Activation::Tanh { cap: 1.0 },
    output: "classifier",
};

const ROBERTA: Variant = Variant {
    embeddings: "roberta.embeddings",
    layers: "roberta.encoder.layer",
    pooler: "classifier.dense",
    output: "classifier.out_proj",
    ..BERT
};

const DISTILBERT: Variant = Variant {
    embeddings: "distilbert.embeddings",
    has_token_types: false,
    layers: "distilbert.transformer.layer",
    qkv_proj: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    o_proj: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    mlp: MlpNames::Plain { up: "ffn.lin1", down: "ffn.lin2" },
    mlp_norm: "output_layer_norm",
    pooler: "pre_classifier",
    pooler_activation: Activation::Relu,
    ..BERT
};

pub(super) fn bert(config: Config) -> Result<ModelSpec, Error> {
    encoder(config, BERT)
}

pub(super) fn roberta(config: Config) -> Result<ModelSpec, Error> {
    // Its positions count on from the padding token's id.
    let first_position = config.optional::<usize>("pad_token_id")?.unwrap_or(1).saturating_add(1);
    encoder(config, Variant { first_position, ..ROBERTA })
}

pub(super) fn distilbert(config: Config) -> Result<ModelSpec, Error> {
    let aliases = &[
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("hidden_act", "activation"),
    ];
    encoder(config.with_aliases(aliases), DISTILBERT)
}

fn encoder(config: Config, variant: Variant) -> Result<ModelSpec, Error> {
    let config =
        config.with_defaults(json!({"max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12}));
    config.expect("is_decoder", json!(false))?;
    config.expect("position_embedding_type", json!("absolute"))?;
    let num_positions = config.size("max_position_embeddings", None, MAX_TOKENS)?;
    if variant.first_position >= num_positions {
        return Err(config.error("`pad_token_id` leaves none of `max_position_embeddings` for a text"));
    }
    let mut model = Builder::new(&config, NormKind::Layer)?;
    model.context = num_positions - variant.first_position;

    let mut attention = AttentionConfig::read(&config, &model)?;
    attention.qkv_proj = QkvNames::Apart(variant.qkv_proj);
    attention.o_proj = variant.o_proj;
    attention.mask = AttentionMask::Bidirectional;
    let mlp = MlpConfig { prefix: String::new(), names: variant.mlp, ..MlpConfig::read(&config, &model)? };
    for layer in model.layers(variant.layers) {
        for (op, norm) in [
            (attention.build(&mut model, &layer), variant.attention_norm),
            (mlp.build(&mut model, &layer), variant.mlp_norm),
        ] {
            let norm_after_add = Some(model.norm(layer.name(norm)));
            model.push(vec![Branch { pre_norm: None, op, post_norm: None }]).norm_after_add = norm_after_add;
        }
    }

    let classifier = read_classifier(&config)?;
    let with_bias = |matrix| MatrixSpec { has_bias: true, ..matrix };
    let pooler = model.matrix(with_bias(model.small_matrix(variant.pooler.to_owned(), model.hidden_size)));
    let output = model.matrix(with_bias(model.small_matrix(variant.output.to_owned(), classifier.labels.len())));

    let name = |name: &str| format!("{}.{name}", variant.embeddings);
    let token_types = model.small_matrix(name("token_type_embeddings"), classifier.token_types);
    let input = Input {
        embedding: model.matrix(model.vocabulary(&name("word_embeddings"))),
        scale: 1.0,
        positions: Some(model.matrix(model.small_matrix(name("position_embeddings"), num_positions))),
        first_position: variant.first_position,
        token_types: variant.has_token_types.then(|| model.matrix(token_types)),
        norm: Some(model.norm(name("LayerNorm"))),
        per_layer: None,
    };
    // A head begins with a norm, so it takes over that of the last block.
    let norm = model.blocks.last_mut().and_then(|block| block.norm_after_add.take());
    let task = Task::Classify { pooler, activation: variant.pooler_activation, classifier };
    Ok(model.finish(input, Head { norm, output, task }))
}

fn read_classifier(config: &Config) -> Result<Classifier, Error> {
    let mut named: BTreeMap<String, String> = config.optional("id2label")?.unwrap_or_default();
    let count = if named.is_empty() { config.size("num_labels", Some(2), MAX_SIZE)? } else { named.len() };
    let label = |index: usize| named.remove(&index.to_string()).unwrap_or_else(|| format!("LABEL_{index}"));
    let one_of_several = if count == 1 { Scoring::Sigmoid } else { Scoring::Softmax };
    let problems = [
        ("single_label_classification", one_of_several),
        ("multi_label_classification", Scoring::Sigmoid),
        ("regression", Scoring::Logits),
    ];
    Ok(Classifier {
        labels: (0..count).map(label).collect(),
        scoring: config.choice("problem_type", &problems)?.unwrap_or(one_of_several),
        token_types: config.size("type_vocab_size", Some(2), MAX_COUNT)?,
    })
}
