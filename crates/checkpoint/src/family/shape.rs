//! The keys that all families read alike.

use serde_json::json;

use super::{MAX_CONTEXT, MAX_COUNT, MAX_VOCABULARY, MAX_WIDTH};
use crate::{
    Activation, Biases, Config, Error, LayerSpec, Mixture, ModelSpec, NormKind, Residual, Rope, TensorNames, Window,
};

const ACTIVATIONS: [(&str, Activation); 8] = [
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
];

/// A plain stack of layers, with no rotary positions yet.
pub(super) fn read(config: &Config, norm: NormKind, names: &'static TensorNames) -> Result<ModelSpec, Error> {
    for key in ["add_cross_attention", "use_bidirectional_attention"] {
        config.expect(key, json!(false))?;
    }
    for key in ["per_layer_config", "pruned_heads"] {
        config.expect(key, json!({}))?;
    }
    let width = config.size("hidden_size", None, MAX_WIDTH)?;
    let num_heads = config.size("num_attention_heads", None, MAX_COUNT)?;
    let num_kv_heads = config.size("num_key_value_heads", Some(num_heads), MAX_COUNT)?;
    if !num_heads.is_multiple_of(num_kv_heads) {
        return Err(config.error(format!("{num_heads} heads cannot share {num_kv_heads} KV heads evenly")));
    }
    let head_dim = config.size("head_dim", Some(width / num_heads), MAX_COUNT)?;
    let layer = LayerSpec { is_windowed: false, has_experts: false, score_scale: 1.0 / (head_dim as f32).sqrt() };
    let has_biases = norm == NormKind::Layer;
    let epsilon_key = if has_biases { "layer_norm_eps" } else { "rms_norm_eps" };
    Ok(ModelSpec {
        vocab_size: config.size("vocab_size", None, MAX_VOCABULARY)?,
        width,
        mlp_width: config.size("intermediate_size", has_biases.then_some(4 * width), MAX_WIDTH)?,
        num_heads,
        num_kv_heads,
        head_dim,
        context: config.size("max_position_embeddings", None, MAX_CONTEXT)?,
        layers: vec![layer; config.size("num_hidden_layers", None, MAX_COUNT)?],
        norm,
        norm_epsilon: config.positive(epsilon_key)?.unwrap_or(if has_biases { 1e-5 } else { 1e-6 }),
        residual: Residual::Sequential,
        activation: config.choice("hidden_act", &ACTIVATIONS)?.unwrap_or(Activation::Silu),
        rope: Rope::default(),
        window: None,
        first_position: 0,
        token_types: 0,
        embedding_scale: 1.0,
        score_cap: None,
        logit_cap: None,
        biases: Biases { qkv: has_biases, attention_out: has_biases, mlp: has_biases, output: false },
        tied_embeddings: config.flag("tie_word_embeddings")?,
        mixture: None,
        classifier: None,
        names,
    })
}

impl ModelSpec {
    pub(super) fn read_attention_bias(&mut self, config: &Config) -> Result<(), Error> {
        self.biases.qkv = config.flag("attention_bias")?;
        self.biases.attention_out = self.biases.qkv;
        Ok(())
    }

    /// Gives `sliding_window` to the layers that `layer_types` names, or else to those that `slides` does.
    pub(super) fn read_window(&mut self, config: &Config, slides: impl Fn(usize) -> bool) -> Result<(), Error> {
        if config.value("sliding_window").is_none() {
            return Ok(());
        }
        let types: Option<Vec<String>> = config.optional("layer_types")?;
        let types = types.map(|types| Vec::from_iter(types.iter().map(|name| name.to_lowercase())));
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.is_windowed = match types.as_ref().map(|types| types.get(index).map(String::as_str)) {
                None => slides(index),
                Some(Some("sliding_attention")) => true,
                Some(Some("full_attention")) => false,
                Some(_) => {
                    let problem = format!("`layer_types` must give layer {index} sliding_attention or full_attention");
                    return Err(config.error(problem));
                }
            };
        }
        let window = Window { tokens: config.size("sliding_window", None, MAX_CONTEXT)?, rope: self.rope.clone() };
        self.window = self.layers.iter().any(|layer| layer.is_windowed).then_some(window);
        Ok(())
    }

    pub(super) fn read_experts(
        &mut self,
        config: &Config,
        mlp_width: usize,
        renormalises: bool,
        is_sparse: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let experts = config.size("num_local_experts", None, MAX_COUNT)?;
        let active = config.size("num_experts_per_tok", None, experts)?;
        self.mixture = Some(Mixture { experts, active, mlp_width, renormalises });
        self.layers.iter_mut().enumerate().for_each(|(index, layer)| layer.has_experts = is_sparse(index));
        Ok(())
    }
}
