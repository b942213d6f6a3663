//! What each architecture has beyond the common settings. Where a file does not say, the choice is llama.cpp's.

use serde_json::{Map, json};

use super::translation::Translation;
use crate::Error;

type Family = fn(&mut Translation<'_>) -> Result<(), Error>;

/// Each architecture, its `model_type`, and what else it needs.
pub(super) const ARCHITECTURES: [(&str, (&str, Family)); 26] = [
    ("llama", ("llama", llama)),
    ("smollm3", ("smollm3", smollm3)),
    ("mistral3", ("mistral", mistral3)),
    ("phi3", ("phi3", plain)),
    ("qwen2", ("qwen2", plain)),
    ("qwen3", ("qwen3", plain)),
    ("qwen3vl", ("qwen3", plain)),
    ("qwen3moe", ("qwen3_moe", qwen_mixture)),
    ("qwen3vlmoe", ("qwen3_moe", qwen_mixture)),
    ("qwen3next", ("qwen3_next", qwen_hybrid)),
    ("qwen35", ("qwen3_5_text", qwen_hybrid)),
    ("qwen35moe", ("qwen3_5_moe_text", qwen_hybrid)),
    ("gemma2", ("gemma2", |file| gemma(file, 46))),
    ("gemma3", ("gemma3_text", |file| gemma(file, 62))),
    ("gemma4", ("gemma4_text", gemma4)),
    ("gpt-oss", ("gpt_oss", gpt_oss)),
    ("granite", ("granite", granite)),
    ("granitehybrid", ("granitemoehybrid", granite)),
    ("nemotron_h", ("nemotron_h", nemotron)),
    ("nemotron_h_moe", ("nemotron_h", nemotron)),
    ("olmo2", ("olmo2", olmo)),
    ("lfm2", ("lfm2", lfm2)),
    ("lfm2moe", ("lfm2_moe", lfm2_moe)),
    ("lfm3", ("lfm3", lfm3)),
    ("glm4moe", ("glm4_moe", glm4_moe)),
    ("deepseek2", ("deepseek_v3", deepseek)),
];

const SLIDING_LAYERS: &str = "attention.sliding_window_pattern";
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

fn plain(_: &mut Translation<'_>) -> Result<(), Error> {
    Ok(())
}

fn llama(file: &mut Translation<'_>) -> Result<(), Error> {
    if file.any_layer_has("ffn_gate_inp.weight") {
        file.set(json!({"model_type": "mixtral"}));
    }
    Ok(())
}

fn smollm3(file: &mut Translation<'_>) -> Result<(), Error> {
    if let Some(has_rope) = file.flags_by_layer("attention.rope_pattern") {
        file.set(json!({"no_rope_layers": Vec::from_iter(has_rope.into_iter().map(u8::from))}));
    }
    Ok(())
}

fn mistral3(file: &mut Translation<'_>) -> Result<(), Error> {
    file.set(json!({"sliding_window": file.config["sliding_window"]}));
    (file.scaling["mscale"], file.scaling["mscale_all_dim"]) = (json!(1), file.take(LOG_MULTIPLIER));
    let beta = file.take("attention.temperature_scale");
    if beta.as_f64().is_some_and(|beta| beta != 0.0) {
        file.set(json!({"model_type": "ministral3"}));
        file.scaling["llama_4_scaling_beta"] = beta;
    }
    Ok(())
}

fn qwen_mixture(file: &mut Translation<'_>) -> Result<(), Error> {
    let dense_layers = (0..file.num_layers).filter(|&layer| !file.layer_has(layer, "ffn_gate_inp.weight"));
    file.set(json!({"mlp_only_layers": Vec::from_iter(dense_layers)}));
    Ok(())
}

fn qwen_hybrid(file: &mut Translation<'_>) -> Result<(), Error> {
    let value_heads = file.count("ssm.time_step_rank");
    let value_dim = file.count("ssm.inner_size").checked_div(value_heads);
    file.set(json!({"linear_num_value_heads": value_heads, "linear_value_head_dim": value_dim}));
    file.rename(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("full_attention_interval", "full_attention_interval"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ]);
    if let Some(is_recurrent) = file.flags_by_layer("attention.recurrent_layers") {
        set_layer_types(file, |layer| if is_recurrent[layer] { "linear_attention" } else { "full_attention" });
    }
    qwen_mixture(file)
}

/// The file does not say how scores are scaled. Only the 27B model, which has `layers_of_27b`, differs.
fn gemma(file: &mut Translation<'_>, layers_of_27b: usize) -> Result<(), Error> {
    let scalar = if file.num_layers == layers_of_27b { file.even_head_dim() } else { file.head_dim() };
    file.set(json!({"query_pre_attn_scalar": scalar}));
    Ok(())
}

fn gemma4(file: &mut Translation<'_>) -> Result<(), Error> {
    let slides =
        read_sliding_layers(file).ok_or_else(|| file.error(format!("`{SLIDING_LAYERS}` must list every layer")))?;
    let full_dim = file.config["head_dim"].take();
    let sliding_dim = file.take("attention.key_length_swa");
    if file.take("rope.dimension_count_swa") != sliding_dim {
        return Err(file.error("`rope.dimension_count_swa` must equal `attention.key_length_swa`"));
    }
    let kv_heads = file.counts_by_layer("num_key_value_heads");
    let heads_of = |layer: usize| {
        let head_dim = if slides[layer] { &sliding_dim } else { &full_dim };
        (layer.to_string(), json!({"head_dim": head_dim, "num_key_value_heads": kv_heads[layer]}))
    };
    let mlp_sizes = file.counts_by_layer("intermediate_size");
    let first_full = slides.iter().position(|slides| !slides).unwrap_or(0);
    let has_values = ["attn_v.weight", "attn_qkv.weight"].iter().any(|name| file.layer_has(first_full, name));
    let per_layer_size = file.count("embedding_length_per_layer_input");
    file.set(json!({
        "head_dim": sliding_dim,
        "per_layer_config": Map::from_iter((0..file.num_layers).map(heads_of)),
        "attention_k_eq_v": !has_values,
        "intermediate_size": mlp_sizes.first(),
        "use_double_wide_mlp": mlp_sizes.first() != mlp_sizes.last(),
        "hidden_size_per_layer_input": per_layer_size,
        "vocab_size_per_layer_input": file.rows_of("per_layer_token_embd.weight"),
        "enable_moe_block": file.any_layer_has("ffn_gate_inp.weight"),
    }));
    file.rename(&[("attention.shared_kv_layers", "num_kv_shared_layers")]);
    file.ignore(&["attention.value_length_swa"]);
    read_proportional_rope(file)
}

fn gpt_oss(file: &mut Translation<'_>) -> Result<(), Error> {
    // The first files did not say so.
    if file.scaling["truncate"].is_null() {
        file.scaling["truncate"] = json!(false);
    }
    read_sliding_layers(file);
    Ok(())
}

/// A Granite 4 without Mamba layers has the architecture of Granite 3, and the settings of a hybrid.
fn granite(file: &mut Translation<'_>) -> Result<(), Error> {
    file.rename(&[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ]);
    let Some(inner_size) = read_mamba(file) else { return Ok(()) };
    let kv_heads = file.counts_by_layer("num_key_value_heads");
    set_layer_types(file, |layer| if kv_heads[layer] > 0 { "attention" } else { "mamba" });
    let has_rope = file.take("rope.scaling.finetuned") != false;
    file.set(json!({
        "model_type": "granitemoehybrid",
        "mamba_expand": file.config["hidden_size"].as_u64().and_then(|size| inner_size.checked_div(size)),
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
        "num_local_experts": file.config["num_local_experts"].as_u64().unwrap_or(0),
    }));
    file.rename(&[("expert_shared_feed_forward_length", "shared_intermediate_size")]);
    Ok(())
}

fn nemotron(file: &mut Translation<'_>) -> Result<(), Error> {
    read_mamba(file);
    let kv_heads = file.counts_by_layer("num_key_value_heads");
    let mlp_sizes = file.counts_by_layer("intermediate_size");
    let letter = |layer: usize| match (kv_heads[layer], mlp_sizes[layer]) {
        (0, 0) => 'M',
        (0, _) if file.layer_has(layer, "ffn_gate_inp.weight") => 'E',
        (0, _) => '-',
        _ => '*',
    };
    file.set(json!({
        "hybrid_override_pattern": String::from_iter((0..file.num_layers).map(letter)),
        "use_bias": file.config["mamba_proj_bias"],
    }));
    file.rename(&[
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
        ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        ("moe_latent_size", "moe_latent_size"),
    ]);
    read_sigmoid_routing(file)
}

/// OLMo 3 is OLMo 2 with a window.
fn olmo(file: &mut Translation<'_>) -> Result<(), Error> {
    if read_sliding_layers(file).is_some() || !file.config["sliding_window"].is_null() {
        let sliding = json!({"rope_type": "default", "rope_theta": file.config["rope_local_base_freq"]});
        file.set(json!({"model_type": "olmo3", "rope_parameters": {"sliding_attention": sliding}}));
    }
    Ok(())
}

fn lfm2(file: &mut Translation<'_>) -> Result<(), Error> {
    let kv_heads = file.counts_by_layer("num_key_value_heads");
    let slides = file.flags_by_layer(SLIDING_LAYERS).unwrap_or_else(|| vec![false; file.num_layers]);
    set_layer_types(file, |layer| if kv_heads[layer] == 0 { "conv" } else { attention_type(slides[layer]) });
    file.set(json!({"block_auto_adjust_ff_dim": false, "conv_bias": file.any_layer_has("shortconv.conv.bias")}));
    file.rename(&[("shortconv.l_cache", "conv_L_cache")]);
    Ok(())
}

fn lfm2_moe(file: &mut Translation<'_>) -> Result<(), Error> {
    read_sigmoid_routing(file)?;
    file.set(json!({
        "num_dense_layers": file.config["first_k_dense_replace"],
        "norm_topk_prob": true,
        "use_expert_bias": file.any_layer_has("exp_probs_b.bias"),
    }));
    lfm2(file)
}

fn lfm3(file: &mut Translation<'_>) -> Result<(), Error> {
    file.set(json!({
        "use_sandwich_norm": file.any_layer_has("post_ffw_norm.weight"),
        "use_attention_gate": file.any_layer_has("attn_gate.weight"),
    }));
    read_proportional_rope(file)?;
    lfm2(file)
}

fn glm4_moe(file: &mut Translation<'_>) -> Result<(), Error> {
    file.set(json!({"use_qk_norm": file.any_layer_has("attn_q_norm.weight")}));
    read_sigmoid_routing(file)
}

/// Files with the expansion of keys and values in two tensors give a head's own sizes under keys that end in `_mla`.
fn deepseek(file: &mut Translation<'_>) -> Result<(), Error> {
    if !file.any_layer_has("exp_probs_b.bias") {
        return Err(file.error("DeepSeek-V2's routing is not supported; supported: that of DeepSeek-V3 and GLM"));
    }
    let key_dim = file.take("attention.key_length_mla").as_u64().or(file.config["head_dim"].as_u64());
    let rope_dim = file.count("rope.dimension_count");
    file.set(json!({
        "qk_nope_head_dim": key_dim.and_then(|dim| dim.checked_sub(rope_dim)),
        "qk_rope_head_dim": rope_dim,
        "q_lora_rank": null,
        "partial_rotary_factor": null,
    }));
    file.rename(&[
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.value_length", "v_head_dim"),
        ("attention.value_length_mla", "v_head_dim"),
    ]);
    // The converter has multiplied it by 0.1.
    let strength = json!(file.take(LOG_MULTIPLIER).as_f64().map(|multiplier| multiplier as f32 / 0.1));
    (file.scaling["mscale"], file.scaling["mscale_all_dim"]) = (strength.clone(), strength);
    read_sigmoid_routing(file)
}

fn set_layer_types(file: &mut Translation<'_>, type_of: impl Fn(usize) -> &'static str) {
    file.set(json!({"layer_types": Vec::from_iter((0..file.num_layers).map(type_of))}));
}

fn attention_type(slides: bool) -> &'static str {
    if slides { "sliding_attention" } else { "full_attention" }
}

/// Returns whether each layer has the window, if the file says.
fn read_sliding_layers(file: &mut Translation<'_>) -> Option<Vec<bool>> {
    let slides = file.flags_by_layer(SLIDING_LAYERS)?;
    set_layer_types(file, |layer| attention_type(slides[layer]));
    Some(slides)
}

/// The converter stops the full layers' last pairs from turning, by dividing their frequencies by 1e30.
fn read_proportional_rope(file: &mut Translation<'_>) -> Result<(), Error> {
    let divisors = file.vector("rope_freqs.weight")?.unwrap_or_default();
    let turning = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if turning == 0 || divisors[turning..].iter().any(|&divisor| divisor < 1e20) {
        return Err(file.error("`rope_freqs.weight` must have ones, and then values that stop a pair from turning"));
    }
    // A quarter of a pair more keeps the count from being rounded down.
    let share = (turning as f64 + 0.25) / divisors.len() as f64;
    file.scaling = json!({});
    file.set(json!({
        "partial_rotary_factor": null,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": share},
            "sliding_attention": {"rope_type": "default", "rope_theta": file.config["rope_local_base_freq"].as_f64().unwrap_or(1e4)},
        },
    }));
    Ok(())
}

/// Returns the size of all of a layer's heads together, if the file has the settings of Mamba.
fn read_mamba(file: &mut Translation<'_>) -> Option<u64> {
    let (inner_size, heads) = (file.take("ssm.inner_size").as_u64()?, file.count("ssm.time_step_rank"));
    file.set(json!({
        "mamba_n_heads": heads,
        "mamba_d_head": inner_size.checked_div(heads),
        "mamba_conv_bias": file.any_layer_has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.any_layer_has("ssm_in.bias"),
    }));
    file.rename(&[
        ("ssm.conv_kernel", "mamba_d_conv"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.group_count", "mamba_n_groups"),
    ]);
    Some(inner_size)
}

fn read_sigmoid_routing(file: &mut Translation<'_>) -> Result<(), Error> {
    const SIGMOID: u64 = 2;
    if ![0, SIGMOID].contains(&file.count("expert_gating_func")) {
        return Err(
            file.error("`expert_gating_func` is not sigmoid, the only one that is supported in this architecture")
        );
    }
    file.set(json!({
        "first_k_dense_replace": 0, "n_shared_experts": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1,
        "norm_topk_prob": false,
    }));
    file.rename(&[
        ("leading_dense_block_count", "first_k_dense_replace"),
        ("expert_shared_count", "n_shared_experts"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("expert_weights_norm", "norm_topk_prob"),
    ]);
    Ok(())
}
