//! A model as its files describe it: its spec, its tokenizer and its tensors.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tailrace_arch::{Config, ModelSpec, Vision};

use crate::Error;
use crate::adapter::Adapter;
use crate::files::Files;
use crate::generation::{GENERATION_FILE, GenerationConfig};
use crate::gguf::Gguf;
use crate::pipeline::{PIPELINE_FILE, Pipeline};
use crate::quantization::Quantization;
use crate::store::{ADAPTER_FILE, Folder, only_gguf};
use crate::tensors::{Dtype, Tensors};
use crate::text::{self, TextFiles};
use crate::tokenizer::{TOKENIZER_FILE, TokenizerSettings};

#[derive(Clone)]
pub struct Source {
    files: Files,
    /// It stands in for all other files.
    gguf: Option<Arc<Gguf>>,
    /// The model is this adapter, and `files` are those of its base.
    adapter: Option<Adapter>,
}

impl Source {
    /// `gguf` names the model's file among `files`. Without it, a local folder's lone GGUF file is taken.
    pub fn new(mut files: Files, gguf: Option<&str>) -> Result<Self, Error> {
        let name = gguf.map(str::to_owned).or_else(|| only_gguf(files.store().local_folder()?));
        let gguf = name.map(|name| Gguf::open(&name, |name| files.require(name))).transpose()?.map(Arc::new);
        if let Some(gguf) = &gguf {
            files.single_file = Some(gguf.clone());
        }
        // As in transformers, an adapter applies to the weights beside it.
        let adapter = files.file(ADAPTER_FILE)?.map(|_| Adapter::open(files.clone())).transpose()?;
        Ok(Self { files, gguf, adapter })
    }

    /// The model that this one is with an adapter.
    pub fn with_adapter(self, adapter: Adapter) -> Result<Self, Error> {
        if self.adapter.is_some() {
            let (own, base) = (adapter.name(), self.name());
            return Err(Error::Setting(format!(
                "the base of the adapter {own} is an adapter too; compile {base} first"
            )));
        }
        Ok(Self { adapter: Some(adapter), ..self })
    }

    /// Opens a folder or a GGUF file on this machine.
    pub fn local(path: &Path) -> Result<Self, Error> {
        let file = path.file_name().and_then(|name| name.to_str()).filter(|_| path.is_file());
        let folder = if file.is_some() { path.with_file_name("") } else { path.to_owned() };
        Self::new(Files::new(&path.to_string_lossy(), Box::new(Folder(folder))), file)
    }

    /// Reads only small files, so that an unsupported model is refused before its weights are fetched.
    pub fn spec(&self) -> Result<ModelSpec, Error> {
        let config = self.files.config()?;
        let spec = match Pipeline::read(&self.files)?.modules()? {
            Some(modules) => tailrace_arch::spec_with_modules(config.clone(), &modules)?,
            None => tailrace_arch::spec(config.clone())?,
        };
        // A compiled model cannot be edited, so what an earlier release let pass must still open.
        if !self.is_gguf() && !self.files.is_compiled()? {
            tailrace_arch::refuse_unsupported(&config)?;
            Quantization::read(&self.files)?;
            TokenizerSettings::read(&self.files)?.refuse_unsupported()?;
            if spec.pooler().is_none() {
                GenerationConfig::read(&self.files)?.refuse_unsupported()?;
            }
        }
        Ok(spec)
    }

    /// `None` if the model was not made to read images. An error says why it cannot here, and it can still read text.
    pub fn vision(&self, spec: &ModelSpec) -> Option<Result<Vision, Error>> {
        let config = self.files.config().ok().filter(|config| config.value("vision_config").is_some())?;
        let processor = Pipeline::read(&self.files).and_then(|pipeline| pipeline.image_processor());
        Some(processor.and_then(|processor| Ok(tailrace_arch::vision(&config, &processor, spec.hidden_size)?)))
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// The files of an adapter that was saved with its tokenizer, whose chat template may be its own.
    fn own_tokenizer(&self) -> Result<Option<&Files>, Error> {
        let Some(Adapter { files, .. }) = &self.adapter else { return Ok(None) };
        Ok(files.file(TOKENIZER_FILE)?.map(|_| files).filter(|files| files.name() != self.files.name()))
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        let base = TextFiles::read(&self.files)?;
        let Some(own) = self.own_tokenizer()? else { return Ok(base) };
        let TextFiles { end_ids, generation, prompts, .. } = base;
        Ok(TextFiles { end_ids, generation, prompts, ..TextFiles::read(own)? })
    }

    /// The `tokenizer.json` of [`TextFiles`]. A file of that name needs no other beside it.
    pub fn tokenizer(&self) -> Result<String, Error> {
        text::required_tokenizer(&self.files, &TokenizerSettings::read(&self.files)?)
    }

    /// Call this last: it marks the download as whole.
    pub fn tensors(&self) -> Result<Tensors, Error> {
        let tensors = match &self.gguf {
            Some(gguf) => Tensors::new(self.name(), gguf.tensors(&self.spec()?)?),
            None => {
                let mut tensors = Tensors::open(&self.files)?.quantized_by(Quantization::read(&self.files)?);
                for folder in Pipeline::read(&self.files)?.weight_folders()? {
                    tensors.add_folder(&self.files, &folder)?;
                }
                tensors
            }
        };
        self.files.store().mark_whole();
        Ok(tensors)
    }

    /// The names and contents of files that give the same `spec` and `text_files`.
    pub fn small_files(&self) -> Result<Vec<(&'static str, String)>, Error> {
        let own_tokenizer = self.own_tokenizer()?;
        let file = |name| {
            let is_of_base = ["config.json", GENERATION_FILE, PIPELINE_FILE].contains(&name);
            let files = own_tokenizer.filter(|_| !is_of_base).unwrap_or(&self.files);
            text::file(files, name).map(|text| Some((name, text?))).transpose()
        };
        TextFiles::NAMES.into_iter().filter_map(file).collect()
    }

    /// See [`Files::folder_with`].
    pub fn folder_with(&self, names: &[&str]) -> Result<Option<&Path>, Error> {
        self.files.folder_with(names)
    }

    /// The folder that has the model's files, once all are there: of a hub model, those that Tailrace reads.
    pub fn whole_folder(&self) -> Result<PathBuf, Error> {
        if let Some(adapter) = &self.adapter {
            let name = adapter.name();
            return Err(Error::Setting(format!(
                "{name} has an {ADAPTER_FILE}; merge it with `tailrace compile` first"
            )));
        }
        self.small_files().and_then(|_| self.tensors())?;
        Ok(self.files.require("config.json")?.with_file_name(""))
    }

    fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// The type that the config gives its weights. Checkpoints that give none are old, and in f32.
    pub fn stated_dtype(&self) -> Result<Dtype, Error> {
        let config = self.files.config()?;
        let sections = [Some(config.clone()), config.section("text_config")?];
        let stated =
            |config: &Config| config.value("dtype").or(config.value("torch_dtype"))?.as_str().map(str::to_owned);
        Ok(match sections.iter().flatten().find_map(stated).as_deref() {
            None | Some("float32") => Dtype::F32,
            Some("float16") => Dtype::F16,
            Some(_) => Dtype::Bf16,
        })
    }

    /// Whether the config alone cannot tell the size of the weights, since any of them may be quantised.
    pub fn may_be_quantized(&self) -> Result<bool, Error> {
        Ok(self.is_gguf() || Quantization::read(&self.files)?.is_some())
    }

    pub fn name(&self) -> &str {
        self.files.name()
    }
}
