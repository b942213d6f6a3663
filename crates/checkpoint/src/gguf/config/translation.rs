//! Moves settings from GGUF's keys to a config's. Any that is left over is refused, since it may change the result.

use serde_json::{Map, Value, json};

use crate::gguf::tensors::StoredTensors;
use crate::{Config, Error};

const MAX_LAYERS: usize = 1 << 12;

/// The keys that mean the same in every architecture, and what the config calls them.
const KEYS: [(&str, &str); 15] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

const SCALING_KEYS: [(&str, &str); 9] = [
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.attn_factor", "attention_factor"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

/// The shapes of the tensors say the same, or they change nothing for text.
const IMPLIED_KEYS: [&str; 8] = [
    "block_count",
    "nextn_predict_layers",
    "vocab_size",
    "attention.value_length",
    "rope.dimension_count",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "n_deepstack_layers",
];

pub(super) struct Translation<'a> {
    metadata: &'a Config,
    tensors: &'a StoredTensors,
    prefix: String,
    /// The settings that are still to be moved, by their keys after the architecture's name. A zero counts as unset.
    left: Map<String, Value>,
    /// The layers of a multi-token prediction head do not count.
    pub num_layers: usize,
    pub config: Value,
    /// This becomes `rope_scaling`, if it has a type.
    pub scaling: Value,
}

impl<'a> Translation<'a> {
    /// Moves all that the architectures have in common.
    pub fn begin(metadata: &'a Config, tensors: &'a StoredTensors, model_type: &str) -> Result<Self, Error> {
        let prefix = metadata.required::<String>("general.architecture")? + ".";
        let own = metadata.fields().iter().filter(|(_, value)| **value != 0);
        let left =
            own.filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))).collect();
        let num_blocks = metadata.size(&format!("{prefix}block_count"), None, MAX_LAYERS)?;
        let mut this = Self { metadata, tensors, prefix, left, num_layers: 0, config: json!({}), scaling: json!({}) };
        this.num_layers = num_blocks.saturating_sub(this.count("nextn_predict_layers") as usize);
        this.config = json!({
            "_name_or_path": metadata.value("general.name"),
            "model_type": model_type,
            "num_hidden_layers": this.num_layers,
            "vocab_size": this.rows_of("token_embd.weight").ok_or_else(|| this.error("it has no tensor `token_embd.weight`"))?,
            "tie_word_embeddings": !tensors.contains_key("output.weight"),
            "attention_bias": this.any_layer_has("attn_q.bias") || this.any_layer_has("attn_qkv.bias"),
            "mlp_bias": this.any_layer_has("ffn_up.bias"),
            "norm_topk_prob": true,
            // These switch off the defaults that a family has for a checkpoint.
            "num_key_value_heads": null,
            "rope_parameters": null,
        });
        this.rename(&KEYS);
        if let (Some(rotated), Some(head_dim)) = (this.left.get("rope.dimension_count"), this.head_dim()) {
            this.config["partial_rotary_factor"] = json!(rotated.as_f64().map(|rotated| rotated / head_dim));
        }
        this.read_scaling()?;
        Ok(this)
    }

    fn read_scaling(&mut self) -> Result<(), Error> {
        for (key, name) in SCALING_KEYS {
            if let Some(value) = self.left.remove(key) {
                self.scaling[name] = value;
            }
        }
        if self.left.get("rope.scaling.yarn_ext_factor").is_some_and(|factor| *factor == 1.0) {
            self.ignore(&["rope.scaling.yarn_ext_factor"]);
        }
        if let Some(factors) = self.vector("rope_freqs.weight")? {
            self.scaling = json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1});
        } else if let Some(long) = self.vector("rope_factors_long.weight")? {
            (self.scaling["rope_type"], self.scaling["long_factor"]) = (json!("longrope"), json!(long));
            self.scaling["short_factor"] = json!(self.vector("rope_factors_short.weight")?);
            self.config["original_max_position_embeddings"] = self.scaling["original_max_position_embeddings"].clone();
        }
        if self.scaling["rope_type"].is_null() && !self.scaling["factor"].is_null() {
            self.scaling["rope_type"] = json!("linear");
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Value, Error> {
        self.ignore(&IMPLIED_KEYS);
        if let Some(key) = self.left.keys().min() {
            return Err(self.error(format!("the setting `{}{key}` is not supported", self.prefix)));
        }
        if self.scaling["rope_type"].as_str().is_some_and(|kind| kind != "none") {
            self.config["rope_scaling"] = self.scaling;
        }
        Ok(self.config)
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        self.metadata.error(problem).into()
    }

    /// Moves each of these keys that is set to its name in the config.
    pub fn rename(&mut self, keys: &[(&str, &str)]) {
        for (key, name) in keys {
            if let Some(value) = self.left.remove(*key) {
                self.config[name] = value;
            }
        }
    }

    pub fn ignore(&mut self, keys: &[&str]) {
        keys.iter().for_each(|key| _ = self.left.remove(*key));
    }

    /// Returns a setting, or null.
    pub fn take(&mut self, key: &str) -> Value {
        self.left.remove(key).unwrap_or_default()
    }

    /// Returns a setting that is a count, or zero.
    pub fn count(&mut self, key: &str) -> u64 {
        self.take(key).as_u64().unwrap_or(0)
    }

    /// Gives the config these keys.
    pub fn set(&mut self, keys: Value) {
        keys.as_object().into_iter().flatten().for_each(|(key, value)| self.config[key] = value.clone());
    }

    /// Returns each layer's value of a count that the config has for all layers, or as a list. It keeps the largest.
    pub fn counts_by_layer(&mut self, name: &str) -> Vec<u64> {
        let given = &self.config[name];
        let of_layer = |layer: usize| if given.is_array() { &given[layer] } else { given }.as_u64().unwrap_or(0);
        let counts = Vec::from_iter((0..self.num_layers).map(of_layer));
        self.config[name] = json!(counts.iter().max().filter(|&&largest| largest > 0));
        counts
    }

    /// Returns a setting that has a flag for each layer, if the file has that list.
    pub fn flags_by_layer(&mut self, key: &str) -> Option<Vec<bool>> {
        let listed = self.left.get(key)?.as_array()?;
        let flags = (0..self.num_layers).map(|layer| listed.get(layer)?.as_bool()).collect::<Option<_>>()?;
        self.ignore(&[key]);
        Some(flags)
    }

    /// The hidden size, shared out among the heads.
    pub fn even_head_dim(&self) -> Option<f64> {
        Some((self.config["hidden_size"].as_f64()? / self.config["num_attention_heads"].as_f64()?).floor())
    }

    pub fn head_dim(&self) -> Option<f64> {
        self.config["head_dim"].as_f64().or(self.even_head_dim())
    }

    pub fn layer_has(&self, layer: usize, tensor: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{layer}.{tensor}"))
    }

    pub fn any_layer_has(&self, tensor: &str) -> bool {
        (0..self.num_layers).any(|layer| self.layer_has(layer, tensor))
    }

    pub fn rows_of(&self, tensor: &str) -> Option<usize> {
        self.tensors.get(tensor).map(|tensor| tensor.shape()[0])
    }

    pub fn vector(&self, name: &str) -> Result<Option<Vec<f32>>, Error> {
        let tensor = self.tensors.get(name).filter(|tensor| tensor.shape().len() == 1);
        tensor.map(|tensor| tensor.to_vec().map_err(Error::io(tensor.path()))).transpose()
    }
}
