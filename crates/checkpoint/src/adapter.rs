//! A LoRA adapter, as PEFT saves one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::RegexBuilder;
use serde_json::{Map, Value, json};
use tailrace_arch::Config;

use crate::store::ADAPTER_FILE;
use crate::tensors::{Tensors, spellings};
use crate::{Error, Files, Folder, Tensor};

const MAX_RANK: usize = 1024;
/// The most bytes of a compiled key of `rank_pattern` or `alpha_pattern`.
const MAX_PATTERN_BYTES: usize = 1 << 20;

/// Settings that make an adapter something other than `W + scale * B A`, and what each one is called.
const OTHER_KINDS: [(&str, &str); 12] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("arrow_config", "Arrow"),
    ("kasa_config", "KaSA"),
    ("monteclora_config", "MonteCLoRA"),
    ("lora_bias", "a trained bias"),
    ("layer_replication", "replicated layers"),
    ("modules_to_save", "whole trained modules"),
    ("trainable_token_indices", "trained tokens"),
    ("target_parameters", "updates of bare parameters, such as fused experts"),
];
/// Every other initialisation, such as PiSSA, changes the base model's weights.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MERGE_ADVICE: &str = "merge it into its base model with PEFT's `merge_and_unload`";

#[derive(Clone)]
pub struct Adapter {
    pub(crate) files: Files,
    config: Config,
}

/// One linear layer gains `scale * up down`.
#[derive(Clone)]
pub struct LoraLayer {
    /// The layer's name in the adapter.
    pub name: String,
    pub rank: usize,
    pub scale: f32,
    /// `[rank, in_features]`.
    pub down: Tensor,
    /// `[out_features, rank]`.
    pub up: Tensor,
}

impl Adapter {
    /// Reads only the settings, so that an adapter of another kind is refused before its weights are fetched.
    pub fn open(files: Files) -> Result<Self, Error> {
        let config = files.optional_config(ADAPTER_FILE)?.ok_or_else(|| files.lacks(ADAPTER_FILE))?;
        refuse_other_kinds(&config)?;
        Ok(Self { files, config })
    }

    pub fn local(folder: &Path) -> Result<Self, Error> {
        Self::open(Files::new(&folder.to_string_lossy(), Box::new(Folder(folder.to_owned()))))
    }

    pub fn name(&self) -> &str {
        self.files.name()
    }

    /// The model that it was trained on, and the revision of that.
    pub fn base(&self) -> Result<(String, Option<String>), Error> {
        Ok((self.config.required("base_model_name_or_path")?, self.config.optional("revision")?))
    }

    /// The folder that has its settings and its weights, once both are on this machine.
    pub fn folder(&self) -> Result<PathBuf, Error> {
        self.tensors()?;
        Ok(self.files.require(ADAPTER_FILE)?.with_file_name(""))
    }

    fn tensors(&self) -> Result<Tensors, Error> {
        let tensors = Tensors::open_one(&self.files, "adapter_model.safetensors", "adapter_model.bin")?;
        self.files.store().mark_whole();
        Ok(tensors)
    }

    /// Gives each of a model's linear layers its update, if the adapter has one. `wanted` has each layer's name, and its
    /// outputs and inputs. An update that fits none of them is an error.
    pub fn layers<'a>(
        &self,
        wanted: impl Iterator<Item = (&'a str, [usize; 2])>,
    ) -> Result<BTreeMap<&'a str, LoraLayer>, Error> {
        let all = self.read_layers()?;
        let mut found = BTreeMap::new();
        let mut unused = BTreeSet::from_iter(all.keys());
        for (name, [outputs, inputs]) in wanted {
            let Some(layer) = spellings(name).iter().find_map(|name| all.get(name)) else { continue };
            let given = [layer.up.shape()[0], layer.down.shape()[1]];
            if given != [outputs, inputs] {
                let problem = format!("its `{}` is {given:?}, and the model's is {:?}", layer.name, [outputs, inputs]);
                return Err(self.for_another_base(&problem));
            }
            unused.remove(&layer.name);
            found.insert(name, layer.clone());
        }
        match unused.first() {
            Some(name) => Err(self.for_another_base(&format!("the model has no linear layer `{name}`"))),
            None => Ok(found),
        }
    }

    fn for_another_base(&self, problem: &str) -> Error {
        let base = self.base().map_or("its own base".to_owned(), |(base, _)| base);
        Error::Setting(format!("the adapter {} is for another model: {problem}; use it with {base}", self.name()))
    }

    fn read_layers(&self) -> Result<BTreeMap<String, LoraLayer>, Error> {
        let tensors = self.tensors()?;
        let ranks = Pattern::read(&self.config, "r", "rank_pattern")?;
        let alphas = Pattern::read(&self.config, "lora_alpha", "alpha_pattern")?;
        let is_rank_stabilised = self.config.flag("use_rslora")?;
        let mut layers = BTreeMap::new();
        for full_name in tensors.names() {
            let unusable = |problem: &str| Error::bad_file(self.name(), format!("the tensor `{full_name}` {problem}"));
            let Some(module) = full_name.strip_suffix(".lora_A.weight") else {
                let has_partner = |module| tensors.contains(&format!("{module}.lora_A.weight"));
                // PEFT saves a copy of a frozen output layer beside its update.
                if full_name.strip_suffix(".lora_B.weight").is_some_and(has_partner)
                    || full_name.contains(".base_layer.")
                {
                    continue;
                }
                return Err(unusable(&format!("is no LoRA factor of a linear layer; {MERGE_ADVICE}")));
            };
            let name = module.strip_prefix("base_model.model.").unwrap_or(module).to_owned();
            let [down, up] = [full_name, &format!("{module}.lora_B.weight")].map(|name| tensors.any_matrix(name));
            let (down, up, rank) = (down?, up?, ranks.of(&name));
            if [down.shape()[0], up.shape()[1]] != [rank as usize; 2] || !(1..=MAX_RANK).contains(&(rank as usize)) {
                return Err(unusable(&format!(
                    "must have the rank {rank} of {ADAPTER_FILE}, which is at most {MAX_RANK}"
                )));
            }
            let scale = alphas.of(&name) / if is_rank_stabilised { rank.sqrt() } else { rank };
            layers.insert(name.clone(), LoraLayer { name, rank: rank as usize, scale, down, up });
        }
        match layers.is_empty() {
            true => Err(Error::bad_file(self.name(), "the adapter has no weights; save it again with PEFT")),
            false => Ok(layers),
        }
    }
}

impl LoraLayer {
    /// The values of `down` and `up`.
    pub fn read(&self) -> Result<[Vec<f32>; 2], Error> {
        let read = |tensor: &Tensor| match tensor.to_vec().map_err(Error::io(tensor.path()))? {
            values if values.iter().chain([&self.scale]).all(|value| value.is_finite()) => Ok(values),
            _ => Err(Error::bad_file(tensor.path(), format!("the update of `{}` is not finite", self.name))),
        };
        Ok([read(&self.down)?, read(&self.up)?])
    }
}

fn refuse_other_kinds(config: &Config) -> Result<(), Error> {
    let refusal = |key: &str, kind: &str| {
        Err(config.error(format!("`{key}` asks for {kind}, and only plain LoRA is supported; {MERGE_ADVICE}")).into())
    };
    let kind: String = config.required("peft_type")?;
    if kind != "LORA" {
        let cause = format!("`peft_type` is {kind:?}, and only \"LORA\" is supported; {MERGE_ADVICE}");
        return Err(config.error(cause).into());
    }
    let is_set = |key| config.value(key).is_some_and(|value| ![json!(false), json!([]), json!({})].contains(value));
    if let Some((key, kind)) = OTHER_KINDS.iter().find(|(key, _)| is_set(key)) {
        return refusal(key, kind);
    }
    if config.value("bias").is_some_and(|bias| bias != "none") {
        return refusal("bias", "trained biases");
    }
    match config.value("init_lora_weights").and_then(Value::as_str) {
        Some(name) if !PLAIN_INITIALISATIONS.contains(&name.to_lowercase().as_str()) => {
            refusal("init_lora_weights", &format!("{name}, which changes the base model's weights"))
        }
        _ => Ok(()),
    }
}

/// A number that may differ by layer.
struct Pattern {
    default: f32,
    /// The first that matches the end of a layer's name counts.
    exceptions: Vec<(regex::Regex, f32)>,
}

impl Pattern {
    fn read(config: &Config, key: &str, pattern_key: &str) -> Result<Self, Error> {
        let exception = |(pattern, value): (String, Value)| {
            let regex = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$")).size_limit(MAX_PATTERN_BYTES).build().ok();
            let problem =
                || config.error(format!("`{pattern_key}` must give numbers for regular expressions; got `{pattern}`"));
            regex.zip(value.as_f64().map(|value| value as f32)).ok_or_else(problem)
        };
        let exceptions = config.optional::<Map<String, Value>>(pattern_key)?.unwrap_or_default();
        Ok(Self {
            default: config.optional(key)?.unwrap_or(8.0),
            exceptions: exceptions.into_iter().map(exception).collect::<Result<_, _>>()?,
        })
    }

    fn of(&self, layer: &str) -> f32 {
        self.exceptions.iter().find(|(regex, _)| regex.is_match(layer)).map_or(self.default, |&(_, value)| value)
    }
}
