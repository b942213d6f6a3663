//! A model as its files describe it: its spec, its tokenizer and its tensors.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tailrace_arch::ModelSpec;

use crate::Error;
use crate::files::Files;
use crate::generation::GenerationConfig;
use crate::gguf::Gguf;
use crate::quantization::Quantization;
use crate::store::{Folder, only_gguf};
use crate::tensors::Tensors;
use crate::text::{self, TextFiles};
use crate::tokenizer::TokenizerSettings;

/// transformers applies the PEFT adapter that this file describes to the weights beside it.
pub const ADAPTER_FILE: &str = "adapter_config.json";

pub struct Source {
    files: Files,
    /// It stands in for all other files.
    gguf: Option<Arc<Gguf>>,
}

impl Source {
    /// `gguf` names the model's file among `files`. Without it, a local folder's lone GGUF file is taken.
    pub fn new(mut files: Files, gguf: Option<&str>) -> Result<Self, Error> {
        let name = gguf.map(str::to_owned).or_else(|| only_gguf(files.store().local_folder()?));
        let gguf = name.map(|name| Gguf::open(&name, |name| files.require(name))).transpose()?.map(Arc::new);
        if let Some(gguf) = &gguf {
            files.single_file = Some(gguf.clone());
        }
        Ok(Self { files, gguf })
    }

    /// Opens a folder or a GGUF file on this machine.
    pub fn local(path: &Path) -> Result<Self, Error> {
        let file = path.file_name().and_then(|name| name.to_str()).filter(|_| path.is_file());
        let folder = if file.is_some() { path.with_file_name("") } else { path.to_owned() };
        Self::new(Files::new(&path.to_string_lossy(), Box::new(Folder(folder))), file)
    }

    /// Reads only small files, so that an unsupported model is refused before its weights are fetched.
    pub fn spec(&self) -> Result<ModelSpec, Error> {
        self.refuse_adapter()?;
        let config = self.files.config()?;
        let spec = tailrace_arch::spec(config.clone())?;
        // A compiled model cannot be edited, so what an earlier release let pass must still open.
        if !self.is_gguf() && !self.files.is_compiled()? {
            tailrace_arch::refuse_unsupported(&config)?;
            Quantization::read(&self.files)?;
            TokenizerSettings::read(&self.files)?.refuse_unsupported()?;
            if spec.classifier().is_none() {
                GenerationConfig::read(&self.files)?.refuse_unsupported()?;
            }
        }
        Ok(spec)
    }

    /// A GGUF file is a whole model, whatever lies beside it.
    fn refuse_adapter(&self) -> Result<(), Error> {
        self.files.file(ADAPTER_FILE)?.map_or(Ok(()), |_| Err(adapter_refusal(self.name())))
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        TextFiles::read(&self.files)
    }

    /// The `tokenizer.json` of [`TextFiles`]. A file of that name needs no other beside it.
    pub fn tokenizer(&self) -> Result<String, Error> {
        text::required_tokenizer(&self.files, &TokenizerSettings::read(&self.files)?)
    }

    /// Call this last: it marks the download as whole.
    pub fn tensors(&self) -> Result<Tensors, Error> {
        let tensors = match &self.gguf {
            Some(gguf) => Tensors::new(self.name(), gguf.tensors(&self.spec()?)?),
            None => Tensors::open(&self.files)?.quantized_by(Quantization::read(&self.files)?),
        };
        self.files.store().mark_whole();
        Ok(tensors)
    }

    /// The names and contents of files that give the same `spec` and `text_files`.
    pub fn small_files(&self) -> Result<Vec<(&'static str, String)>, Error> {
        let file = |name| text::file(&self.files, name).map(|text| Some((name, text?))).transpose();
        TextFiles::NAMES.into_iter().filter_map(file).collect()
    }

    /// See [`Files::folder_with`].
    pub fn folder_with(&self, names: &[&str]) -> Result<Option<&Path>, Error> {
        self.files.folder_with(names)
    }

    /// The folder that has the model's files, once all are there: of a hub model, those that Tailrace reads.
    pub fn whole_folder(&self) -> Result<PathBuf, Error> {
        self.refuse_adapter()?;
        self.small_files().and_then(|_| self.tensors())?;
        Ok(self.files.require("config.json")?.with_file_name(""))
    }

    fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Whether the config alone cannot tell the size of the weights, since any of them may be quantised.
    pub fn may_be_quantized(&self) -> Result<bool, Error> {
        Ok(self.is_gguf() || Quantization::read(&self.files)?.is_some())
    }

    pub fn name(&self) -> &str {
        self.files.name()
    }
}

pub fn adapter_refusal(model: &str) -> Error {
    Error::Setting(format!(
        "{model} has an {ADAPTER_FILE}, and adapters are not supported; merge it into its base model with PEFT's \
        `merge_and_unload`, or name a folder that has the base model alone"
    ))
}
