use super::{MAX_CONTEXT, MAX_COUNT, MAX_VOCABULARY, MAX_WIDTH, rope};
use crate::{Config, Error, ModelSpec, TensorNames};

const NAMES: TensorNames = TensorNames {
    embedding: "model.embed_tokens",
    final_norm: "model.norm",
    output: "lm_head",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    attention_out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
};

/// The defaults are those of transformers' `LlamaConfig`.
pub(super) fn spec(config: &Config) -> Result<ModelSpec, Error> {
    if let Some(other) = config.optional::<String>("hidden_act")?.filter(|name| !["silu", "swish"].contains(&&**name)) {
        return Err(config.error(format!("the activation `{other}` is not supported; supported: silu")));
    }
    let width = config.size("hidden_size", None, MAX_WIDTH)?;
    let num_heads = config.size("num_attention_heads", None, MAX_COUNT)?;
    let head_dim = config.size("head_dim", Some(width / num_heads), MAX_COUNT)?;
    let rope = rope::read(config, head_dim, config.size("max_position_embeddings", Some(2048), MAX_CONTEXT)?)?;
    Ok(ModelSpec {
        vocab_size: config.size("vocab_size", None, MAX_VOCABULARY)?,
        width,
        mlp_width: config.size("intermediate_size", None, MAX_WIDTH)?,
        num_layers: config.size("num_hidden_layers", None, MAX_COUNT)?,
        num_heads,
        num_kv_heads: config.size("num_key_value_heads", Some(num_heads), MAX_COUNT)?,
        head_dim,
        context: rope.context,
        norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rope_frequencies: rope.frequencies,
        attention_bias: config.optional("attention_bias")?.unwrap_or(false),
        mlp_bias: config.optional("mlp_bias")?.unwrap_or(false),
        tied_embeddings: config.optional("tie_word_embeddings")?.unwrap_or(false),
        names: &NAMES,
    })
}
