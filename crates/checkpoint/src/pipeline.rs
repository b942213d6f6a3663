//! The settings of what runs before and after a model: an image processor, and sentence-transformers' modules.
//!
//! They lie in several files and folders. A compiled model has them all in one, under their paths.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailrace_arch::{Config, Modules};

use crate::tokenizer::TOKENIZER_FILE;
use crate::{Error, Files};

pub(crate) const PIPELINE_FILE: &str = "pipeline.json";
const MODULES_FILE: &str = "modules.json";
const TRANSFORMER_FILE: &str = "sentence_bert_config.json";
const PROMPTS_FILE: &str = "config_sentence_transformers.json";
const IMAGE_PROCESSOR_FILE: &str = "preprocessor_config.json";
const PROCESSOR_FILE: &str = "processor_config.json";
const MAX_MODULES: usize = 32;

pub(crate) struct Pipeline {
    model: String,
    /// Each file's contents, by its path in the model's folder.
    files: Map<String, Value>,
}

/// What a sentence-transformers model does to a text before it is tokenised.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompts {
    /// Texts to put before it, by name.
    pub named: BTreeMap<String, String>,
    pub default_name: Option<String>,
    pub lower_cases: bool,
    /// A reranker's chat template is asked to open the answer.
    pub opens_answer: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn class(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    fn config_file(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

impl Pipeline {
    pub fn read(source: &Files) -> Result<Self, Error> {
        let mut pipeline = Self { model: source.name().to_owned(), files: Map::new() };
        if source.is_compiled()? {
            pipeline.files = source.optional_config(PIPELINE_FILE)?.map(|all| all.fields().clone()).unwrap_or_default();
            return Ok(pipeline);
        }
        // A GGUF file has none of this.
        if source.single_file.is_some() {
            return Ok(pipeline);
        }
        let config = source.config_or_empty("config.json")?;
        if config.value("vision_config").is_some() {
            pipeline.take(source, IMAGE_PROCESSOR_FILE)?;
            pipeline.take(source, PROCESSOR_FILE)?;
        }
        if pipeline.take(source, MODULES_FILE)? {
            let later = pipeline.listed_modules()?.into_iter().filter(|module| !module.path.is_empty());
            for name in
                later.map(|module| module.config_file()).chain([TRANSFORMER_FILE, PROMPTS_FILE].map(String::from))
            {
                pipeline.take(source, &name)?;
            }
        } else if is_qwen3_reranker(source, &config) {
            pipeline.add_yes_or_no(source)?;
        }
        Ok(pipeline)
    }

    /// Says whether there is such a file.
    fn take(&mut self, source: &Files, name: &str) -> Result<bool, Error> {
        let Some((path, text)) = source.read(name)? else { return Ok(false) };
        let contents =
            serde_json::from_str(&text).map_err(|error| Error::bad_file(path, format!("not valid JSON: {error}")))?;
        self.files.insert(name.to_owned(), contents);
        Ok(true)
    }

    /// Gives Qwen3-Reranker, as it was first published, the module that later copies have.
    fn add_yes_or_no(&mut self, source: &Files) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Tokenizer {
            model: Model,
        }
        #[derive(Deserialize)]
        struct Model {
            vocab: Answers,
        }
        #[derive(Deserialize)]
        struct Answers {
            yes: u32,
            no: u32,
        }
        let (path, text) = source.read(TOKENIZER_FILE)?.ok_or_else(|| source.lacks(TOKENIZER_FILE))?;
        let Tokenizer { model: Model { vocab } } = serde_json::from_str(&text)
            .map_err(|error| Error::bad_file(path, format!("a reranker needs the tokens `yes` and `no`: {error}")))?;
        let modules = json!([{"path": "", "type": "Transformer"}, {"path": "1_LogitScore", "type": "LogitScore"}]);
        self.files.insert(MODULES_FILE.to_owned(), modules);
        let answers = json!({"true_token_id": vocab.yes, "false_token_id": vocab.no});
        self.files.insert("1_LogitScore/config.json".to_owned(), answers);
        Ok(())
    }

    /// The contents of [`PIPELINE_FILE`], if the model has any of these settings.
    pub fn to_text(&self) -> Option<String> {
        (!self.files.is_empty()).then(|| format!("{:#}", json!(self.files)))
    }

    /// A file's settings. One that is missing has none.
    fn config(&self, name: &str) -> Config {
        let fields = self.files.get(name).and_then(Value::as_object).cloned().unwrap_or_default();
        Config::new(format!("{}/{name}", self.model).into(), fields)
    }

    fn listed_modules(&self) -> Result<Vec<Module>, Error> {
        let unusable = |problem: String| Error::from(self.config(MODULES_FILE).error(problem));
        let Some(listed) = self.files.get(MODULES_FILE) else { return Ok(Vec::new()) };
        let modules =
            Vec::<Module>::deserialize(listed).map_err(|error| unusable(format!("not a list of modules: {error}")))?;
        match &modules[..] {
            _ if modules.len() > MAX_MODULES => Err(unusable(format!("there may be at most {MAX_MODULES} modules"))),
            [first, ..] if first.class() == "Transformer" && first.path.is_empty() => Ok(modules),
            _ => Err(unusable("the first module must be a Transformer, with its files beside this one".to_owned())),
        }
    }

    pub fn modules(&self) -> Result<Option<Modules>, Error> {
        let listed = self.listed_modules()?;
        let Some((_, later)) = listed.split_first() else { return Ok(None) };
        let describe =
            |module: &Module| (module.class().to_owned(), module.path.clone(), self.config(&module.config_file()));
        let lacks_settings =
            |module: &&Module| module.class() == "Pooling" && !self.files.contains_key(&module.config_file());
        if let Some(module) = later.iter().find(lacks_settings) {
            return Err(Error::Missing(format!("{} has no {}", self.model, module.config_file())));
        }
        Ok(Some(Modules { transformer: self.config(TRANSFORMER_FILE), later: later.iter().map(describe).collect() }))
    }

    pub fn has_module(&self, class: &str) -> Result<bool, Error> {
        Ok(self.listed_modules()?.iter().any(|module| module.class() == class))
    }

    /// The folders of the modules that have weights.
    pub fn weight_folders(&self) -> Result<Vec<String>, Error> {
        Ok(self
            .listed_modules()?
            .into_iter()
            .filter(|module| module.class() == "Dense")
            .map(|module| module.path)
            .collect())
    }

    pub fn prompts(&self) -> Result<Prompts, Error> {
        let config = self.config(PROMPTS_FILE);
        let named: BTreeMap<String, Option<String>> = config.optional("prompts")?.unwrap_or_default();
        let named = BTreeMap::from_iter(named.into_iter().map(|(name, text)| (name, text.unwrap_or_default())));
        let default_name = config.optional::<String>("default_prompt_name")?;
        if let Some(name) = default_name.as_ref().filter(|&name| !named.contains_key(name)) {
            return Err(config.error(format!("`default_prompt_name` is `{name}`, which `prompts` lacks")).into());
        }
        let transformer = self.config(TRANSFORMER_FILE);
        let processing = transformer.value("processing_kwargs");
        let opens_answer = processing.is_some_and(|it| it["chat_template"]["add_generation_prompt"] == true);
        Ok(Prompts { named, default_name, lower_cases: transformer.flag("do_lower_case")?, opens_answer })
    }

    /// Newer checkpoints have these settings inside those of the whole processor.
    pub fn image_processor(&self) -> Result<Config, Error> {
        let own = self.files.contains_key(IMAGE_PROCESSOR_FILE).then(|| self.config(IMAGE_PROCESSOR_FILE));
        let found = self.config(PROCESSOR_FILE).section("image_processor")?.or(own);
        found.ok_or_else(|| Error::Missing(format!("{} has no {IMAGE_PROCESSOR_FILE}", self.model)))
    }
}

/// Nothing but its name tells it from a language model.
fn is_qwen3_reranker(source: &Files, config: &Config) -> bool {
    let says_so = |name: &str| name.to_lowercase().contains("qwen3-reranker");
    let first_name = config.value("_name_or_path").and_then(Value::as_str);
    config.model_type() == "qwen3" && (says_so(source.name()) || first_name.is_some_and(says_so))
}
