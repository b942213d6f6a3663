//! A checkpoint's `quantization_config`.
//!
//! Settings for activations and the KV cache are passed over. Those are kept at a higher precision than they ask for.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tailrace_arch::{Config, Error};
use tailrace_backend::scheme::{Levels, ScaledBlock};

use crate::Files;

/// ModelOpt wrote its settings here before it wrote them into `config.json`.
const MODELOPT_FILE: &str = "hf_quant_config.json";
const ADVICE: &str = "use the model in bf16 with --weights int4 or int8, or in FP8, AWQ, GPTQ or GGUF";
const MAX_GROUP: u64 = 1 << 20;
/// FP8's blocks and the integer methods' groups have this size unless the config gives one.
const DEFAULT_GROUP: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// Codes lie along rows, under the weight's own name or as `weight_packed`.
    Rows,
    Awq,
    /// The first version stores each zero point less 1.
    Gptq {
        zero_addend: u8,
    },
}

pub(crate) struct Quantization {
    pub(super) method: Method,
    /// The widths that the config states for any layer's codes.
    pub(super) bits: BTreeSet<usize>,
    /// The numbers of output features, and of input features, that it states to share a scale in any layer.
    pub(super) tile_sides: [BTreeSet<usize>; 2],
    /// Every layer of integers must have zero points.
    pub(super) needs_zeros: bool,
    /// Every layer must say which group each input is in.
    pub(super) needs_group_indices: bool,
}

type Check = fn(&Config) -> Result<Method, Error>;

const METHODS: [(&str, Check); 8] = [
    ("fp8", fp8),
    ("fbgemm_fp8", fp8),
    ("mxfp8", fp8),
    ("mxfp4", |_| Ok(Method::Rows)),
    ("modelopt", modelopt),
    ("compressed-tensors", compressed_tensors),
    ("awq", awq),
    ("gptq", gptq),
];

impl Quantization {
    /// `None` if the checkpoint is not quantised.
    pub fn read(files: &Files) -> Result<Option<Self>, crate::Error> {
        let config = files.config_or_empty("config.json")?;
        let Some(settings) = find_settings(files, &config)? else { return Ok(None) };
        let quantization = Self::parse(&settings, &config.model_type());
        Ok(Some(quantization.map_err(|error| Error { problem: format!("{}; {ADVICE}", error.problem), ..error })?))
    }

    fn parse(settings: &Config, model_type: &str) -> Result<Self, Error> {
        let check = settings.choice("quant_method", &METHODS)?;
        let method = check.ok_or_else(|| settings.error("the `quantization_config` has no `quant_method`"))?(settings)?;
        if method == Method::Awq && ["gptj", "gpt_neox"].contains(&model_type) {
            return Err(
                settings.error(format!("AWQ rescales the activations of `{model_type}`, which is not supported"))
            );
        }
        let stated = |keys: &[&str], side: usize| {
            let mut found = BTreeSet::new();
            settings.fields().iter().for_each(|(key, value)| collect(key, value, keys, side, &mut found));
            found
        };
        let tile_sides =
            [0, 1].map(|side| match stated(&["group_size", "block_structure", "weight_block_size"], side) {
                sizes if sizes.is_empty() => [DEFAULT_GROUP].into(),
                sizes => sizes,
            });
        if let Some(size) = tile_sides[1].iter().find(|size| !size.is_multiple_of(ScaledBlock::LEN)) {
            return Err(settings.error(format!("groups of {size} weights are not supported, only multiples of 16")));
        }
        let schemes = sections(settings, "config_groups")?;
        let all_weights_have = |key: &str, value: Value| {
            let has_it = |scheme: &Config| scheme.value("weights").is_some_and(|weights| weights[key] == value);
            !schemes.is_empty() && schemes.iter().all(has_it)
        };
        Ok(Self {
            method,
            bits: stated(&["bits", "num_bits"], 0),
            tile_sides,
            needs_zeros: method != Method::Rows || all_weights_have("symmetric", false.into()),
            needs_group_indices: settings.flag("desc_act")? || all_weights_have("actorder", "group".into()),
        })
    }
}

fn find_settings(files: &Files, config: &Config) -> Result<Option<Config>, crate::Error> {
    let sections = [Some(config.clone()), config.section("text_config")?];
    for (config, key) in
        sections.iter().flatten().flat_map(|it| [(it, "quantization_config"), (it, "compression_config")])
    {
        if let Some(settings) = config.section(key)? {
            let is_modelopts = settings.value("quant_algo").is_some();
            return Ok(Some(if is_modelopts { as_modelopts(settings) } else { settings }));
        }
    }
    let Some(file) = files.optional_config(MODELOPT_FILE)? else { return Ok(None) };
    Ok(Some(as_modelopts(file.section("quantization")?.unwrap_or(file))))
}

/// ModelOpt's settings may name no method.
fn as_modelopts(settings: Config) -> Config {
    settings.with_defaults(json!({"quant_method": "modelopt"}))
}

/// Gathers the counts under any of `keys`, however deep they lie, since a setting for some layers may override the
/// general one. Of a pair of counts it takes one `side`.
fn collect(key: &str, value: &Value, keys: &[&str], side: usize, found: &mut BTreeSet<usize>) {
    match value {
        Value::Object(_) if key.ends_with("_activations") || key == "kv_cache_scheme" => {}
        Value::Object(fields) => fields.iter().for_each(|(key, value)| collect(key, value, keys, side, found)),
        _ if keys.contains(&key) => {
            let count = value.get(side).unwrap_or(value).as_u64().filter(|count| (1..=MAX_GROUP).contains(count));
            found.extend(count.map(|count| count as usize));
        }
        _ => {}
    }
}

/// Refuses a name that is not one of `known`.
fn one_of(settings: &Config, key: &str, known: &[&str]) -> Result<(), Error> {
    settings.choice(key, &Vec::from_iter(known.iter().map(|&name| (name, ())))).map(drop)
}

fn bits_among(settings: &Config, key: &str, known: &[u8]) -> Result<(), Error> {
    let bits: u64 = settings.required(key)?;
    match known.iter().any(|&known| u64::from(known) == bits) {
        true => Ok(()),
        false => Err(settings.error(format!("`{key}` is {bits}, which is not supported; supported: {known:?}"))),
    }
}

fn refuse_set(settings: &Config, key: &str) -> Result<(), Error> {
    match settings.value(key).filter(|value| ![json!({}), json!([]), json!(false)].contains(value)) {
        Some(_) => Err(settings.error(format!("quantisation with `{key}` is not supported"))),
        None => Ok(()),
    }
}

fn fp8(settings: &Config) -> Result<Method, Error> {
    one_of(settings, "fmt", &["e4m3"])?;
    one_of(settings, "expert_dtype", &["fp8", "fp4"])?;
    Ok(Method::Rows)
}

fn modelopt(settings: &Config) -> Result<Method, Error> {
    const ALGORITHMS: [&str; 11] = [
        "FP8",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_PB_WO",
        "MXFP8",
        "NVFP4",
        "W4A16_NVFP4",
        "W4A8_NVFP4_FP8",
        "MXFP4",
        "W4A16_MXFP4",
        "W4A8_MXFP4_FP8",
        "MIXED_PRECISION",
    ];
    one_of(settings, "quant_algo", &ALGORITHMS)?;
    for layer in sections(settings, "quantized_layers")? {
        one_of(&layer, "quant_algo", &ALGORITHMS)?;
    }
    Ok(Method::Rows)
}

fn compressed_tensors(settings: &Config) -> Result<Method, Error> {
    const FORMATS: [&str; 8] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
        "mixed-precision",
    ];
    // It rotates activations as the model runs.
    refuse_set(settings, "transform_config")?;
    refuse_set(settings, "moe_sparsity_config")?;
    if let Some(sparsity) = settings.section("sparsity_config")? {
        one_of(&sparsity, "format", &["dense"])?;
    }
    for group in sections(settings, "config_groups")? {
        let Some(weights) = group.section("weights")? else { continue };
        one_of(settings, "format", &FORMATS)?;
        one_of(&group, "format", &FORMATS)?;
        one_of(&weights, "strategy", &["tensor", "channel", "group", "block", "tensor_group"])?;
        let is_float = weights.choice("type", &[("int", false), ("float", true)])? == Some(true);
        bits_among(&weights, "num_bits", if is_float { &[4, 8] } else { &Levels::INTEGER_BITS })?;
        if is_float {
            weights.expect("symmetric", true.into())?;
        }
    }
    Ok(Method::Rows)
}

/// The objects that are the values of the object `key`.
fn sections(settings: &Config, key: &str) -> Result<Vec<Config>, Error> {
    let section = |value: &Value| Some(Config::new(settings.error("").path, value.as_object()?.clone()));
    Ok(settings.section(key)?.iter().flat_map(|all| all.fields().values()).filter_map(section).collect())
}

fn awq(settings: &Config) -> Result<Method, Error> {
    settings.expect("bits", 4.into())?;
    settings.expect("zero_point", true.into())?;
    one_of(settings, "version", &["gemm"])?;
    one_of(settings, "format", &["gemm"])?;
    Ok(Method::Awq)
}

fn gptq(settings: &Config) -> Result<Method, Error> {
    const FORMATS: [(&str, u8); 2] = [("gptq", 1), ("gptq_v2", 0)];
    bits_among(settings, "bits", &Levels::INTEGER_BITS)?;
    one_of(settings, "pack_dtype", &["int32"])?;
    ["is_marlin_format", "adapter", "rotation"].into_iter().try_for_each(|key| refuse_set(settings, key))?;
    let zero_addend = settings.choice("checkpoint_format", &FORMATS)?.or(settings.choice("format", &FORMATS)?);
    Ok(Method::Gptq { zero_addend: zero_addend.unwrap_or(1) })
}
