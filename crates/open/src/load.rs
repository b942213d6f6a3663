//! Loads a model in this process, with its adapters and draft model, and starts its engine.

use std::sync::Arc;

use tailrace_checkpoint::{TextFiles, read_text};
use tailrace_core::{Generate, MemoryUse};
use tailrace_engine::{Engine, Parts, Speculation, Text};
use tailrace_fetch::HubSettings;
use tailrace_model::{Loaded, Model};

use crate::placement::Device;
use crate::speculate::Speculate;
use crate::{AnyError, Options};

pub(crate) fn load(model: &str, options: &Options) -> Result<Arc<dyn Generate>, AnyError> {
    // Mistyped settings are refused before anything is fetched.
    options.resolve()?;
    Device::parse(options.device.as_deref())?;
    let (stored, files) = locate(model, options.revision.as_deref())?;
    // Adapters are fetched first, so that a mistyped one is found before the model is loaded.
    let in_adapter = |name: &str, error: &dyn std::fmt::Display| format!("the adapter `{name}`: {error}");
    let mut adapters = Vec::new();
    for (name, place) in &options.adapters {
        let folder = tailrace_fetch::adapter_folder(place, &HubSettings::from_env());
        adapters.push((name, folder.map_err(|error| in_adapter(name, &error))?));
    }
    let engine = start(model, &stored, files, options)?;
    for (name, folder) in adapters {
        engine.add_adapter(name, &folder).map_err(|error| in_adapter(name, &error))?;
    }
    Ok(Arc::new(engine))
}

fn start(id: &str, stored: &Model, files: TextFiles, options: &Options) -> Result<Engine, AnyError> {
    let (for_model, for_engine) = options.resolve()?;
    let device = Device::parse(options.device.as_deref())?;
    let own_adapter = stored.adapter_folder()?;
    let parts = |Loaded { model, vision, adapter_loader, memory, .. }| Parts {
        backend: model,
        vision: vision.map(|it| (it.vision, it.encoder)),
        adapter_loader: Some(adapter_loader),
        own_adapter,
        memory: Some(MemoryUse { model_bytes: memory.model_bytes, cache_bytes: memory.cache_bytes }),
    };
    if let Some(pooler) = stored.pooler() {
        let loaded = device.load(stored, None, &for_model)?;
        return Engine::start_pooler(id, &files, pooler.clone(), parts(loaded), &for_engine);
    }
    let text = read_text_files(files, options)?;
    let speculate = Speculate::parse(options.speculate.as_deref());
    let draft = if let Speculate::Model(draft) = speculate { Some(locate_draft(draft, &text)?) } else { None };
    let mut loaded = device.load(stored, draft.as_ref(), &for_model)?;
    let speculation = match (loaded.draft.take(), speculate) {
        (Some(draft), _) => Speculation::Draft(draft),
        (None, Speculate::Off) => Speculation::Off,
        (None, _) => Speculation::Builtin,
    };
    Engine::start(id, text, parts(loaded), speculation, &for_engine)
}

pub(crate) fn read_text_files(mut files: TextFiles, options: &Options) -> Result<Text, AnyError> {
    if let Some(path) = &options.chat_template {
        (files.chat_template, files.tool_template) = (Some(read_text(path)?), None);
    }
    let text = Text::new(files)?;
    match options.chat_template.as_ref().zip(text.template_error()) {
        Some((path, error)) => Err(format!("{}: {error}", path.display()).into()),
        None => Ok(text),
    }
}

/// Reads all but the weights, so that an unusable model is refused before those are fetched.
pub(crate) fn locate(model: &str, revision: Option<&str>) -> Result<(Model, TextFiles), AnyError> {
    let model = Model::open(tailrace_fetch::open(model, revision, &HubSettings::from_env())?)?;
    let files = model.text_files()?;
    Ok((model, files))
}

fn locate_draft(draft: &str, text: &Text) -> Result<Model, AnyError> {
    let (model, files) = locate(draft, None)
        .map_err(|error| format!("--speculate takes auto, lookup, mtp, self, off or a draft model: {error}"))?;
    match model.pooler().is_none() && Text::new(files)?.shares_tokens_with(text) {
        true => Ok(model),
        false => {
            Err(format!("the draft {draft} has another tokenizer; choose a smaller model of the same family").into())
        }
    }
}
