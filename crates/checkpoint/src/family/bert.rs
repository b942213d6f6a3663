//! BERT, RoBERTa and DistilBERT, with the head that classifies a text.

use std::collections::BTreeMap;

use serde_json::json;

use super::llama::LLAMA;
use super::{MAX_COUNT, MAX_WIDTH, shape};
use crate::{
    Activation, Classifier, Config, Error, MlpNames, ModelSpec, NormKind, Qkv, Residual, Scoring, TensorNames,
};

const BERT: TensorNames = TensorNames {
    embedding: "bert.embeddings.word_embeddings",
    positions: Some("bert.embeddings.position_embeddings"),
    token_types: Some("bert.embeddings.token_type_embeddings"),
    outer_norm: "bert.embeddings.LayerNorm",
    pooler: Some("bert.pooler.dense"),
    output: "classifier",
    layers: "bert.encoder.layer",
    attention_norm: "output.LayerNorm",
    qkv: Qkv::Apart(["attention.self.query", "attention.self.key", "attention.self.value"]),
    attention_out: "attention.output.dense",
    mlp_norm: "attention.output.LayerNorm",
    mlp: MlpNames::Plain { up: "intermediate.dense", down: "output.dense" },
    ..LLAMA
};

const ROBERTA: TensorNames = TensorNames {
    embedding: "roberta.embeddings.word_embeddings",
    positions: Some("roberta.embeddings.position_embeddings"),
    token_types: Some("roberta.embeddings.token_type_embeddings"),
    outer_norm: "roberta.embeddings.LayerNorm",
    pooler: Some("classifier.dense"),
    output: "classifier.out_proj",
    layers: "roberta.encoder.layer",
    ..BERT
};

const DISTILBERT: TensorNames = TensorNames {
    embedding: "distilbert.embeddings.word_embeddings",
    positions: Some("distilbert.embeddings.position_embeddings"),
    token_types: None,
    outer_norm: "distilbert.embeddings.LayerNorm",
    pooler: Some("pre_classifier"),
    layers: "distilbert.transformer.layer",
    attention_norm: "output_layer_norm",
    qkv: Qkv::Apart(["attention.q_lin", "attention.k_lin", "attention.v_lin"]),
    attention_out: "attention.out_lin",
    mlp_norm: "sa_layer_norm",
    mlp: MlpNames::Plain { up: "ffn.lin1", down: "ffn.lin2" },
    ..BERT
};

/// A whole text must fit into one step.
const MAX_TOKENS: usize = 8192;

fn base(config: Config, names: &'static TensorNames, activation: Activation) -> Result<ModelSpec, Error> {
    let config =
        config.with_defaults(json!({"max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12}));
    config.expect("is_decoder", json!(false))?;
    config.expect("position_embedding_type", json!("absolute"))?;
    config.size("max_position_embeddings", None, MAX_TOKENS)?;
    let mut spec = shape::read(&config, NormKind::Layer, names)?;
    (spec.residual, spec.biases.output, spec.tied_embeddings) = (Residual::Normed, true, false);
    spec.token_types = config.size("type_vocab_size", Some(2), MAX_COUNT)?;

    let mut named: BTreeMap<String, String> = config.optional("id2label")?.unwrap_or_default();
    let count = if named.is_empty() { config.size("num_labels", Some(2), MAX_WIDTH)? } else { named.len() };
    let label = |index: usize| named.remove(&index.to_string()).unwrap_or_else(|| format!("LABEL_{index}"));
    let one_of_several = if count == 1 { Scoring::Sigmoid } else { Scoring::Softmax };
    let problems = [
        ("single_label_classification", one_of_several),
        ("multi_label_classification", Scoring::Sigmoid),
        ("regression", Scoring::Logits),
    ];
    spec.classifier = Some(Classifier {
        labels: (0..count).map(label).collect(),
        activation,
        scoring: config.choice("problem_type", &problems)?.unwrap_or(one_of_several),
        token_types: spec.token_types,
    });
    Ok(spec)
}

pub(super) fn bert(config: Config) -> Result<ModelSpec, Error> {
    base(config, &BERT, Activation::Tanh)
}

pub(super) fn roberta(config: Config) -> Result<ModelSpec, Error> {
    let mut spec = base(config.clone(), &ROBERTA, Activation::Tanh)?;
    // Its positions count on from the padding token's id.
    spec.first_position = config.optional::<usize>("pad_token_id")?.unwrap_or(1).saturating_add(1);
    if spec.first_position >= spec.context {
        return Err(config.error("`pad_token_id` leaves none of `max_position_embeddings` for a text"));
    }
    spec.context -= spec.first_position;
    Ok(spec)
}

pub(super) fn distilbert(config: Config) -> Result<ModelSpec, Error> {
    let aliases = &[
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("hidden_act", "activation"),
    ];
    base(config.with_aliases(aliases), &DISTILBERT, Activation::Relu)
}
