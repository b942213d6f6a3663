//! One model of a server, with its names and its adapters.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tailrace_core::Generate;
use tailrace_wire::{Dialect, Need, Profile};

use crate::metrics::{Metrics, Reading};
use crate::unknown_fields::UnknownFields;

pub struct Served {
    pub model: Arc<dyn Generate>,
    /// Replies give the first.
    pub names: Vec<String>,
    /// Even as the only model, it answers to no other name.
    pub is_named: bool,
    pub profile: Profile,
    /// For a whole reply, or for the next record of a stream.
    pub response_timeout: Option<Duration>,
    /// If it came from TorchServe.
    pub archive: Option<Archive>,
    /// A remote endpoint's adapters: each one's name here, and its name there.
    pub remote_adapters: Vec<(String, String)>,
    /// Any settings beside its place that decide its answers, such as its revision.
    pub settings: Vec<String>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) unknown_fields: UnknownFields,
    has_registered_an_adapter: AtomicBool,
}

pub struct Archive {
    pub url: String,
    pub version: String,
}

impl Served {
    pub fn new(model: Arc<dyn Generate>) -> Self {
        Self {
            names: vec![model.model().id.clone()],
            has_registered_an_adapter: model.adapters().is_some_and(|adapters| !adapters.list().is_empty()).into(),
            model,
            is_named: false,
            profile: Profile::default(),
            response_timeout: None,
            archive: None,
            remote_adapters: Vec::new(),
            settings: Vec::new(),
            metrics: Arc::default(),
            unknown_fields: UnknownFields::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    /// What tells it from another model, even one of the same name.
    pub fn identity(&self) -> String {
        let id = &self.model.model().id;
        Path::new(id).canonicalize().map_or_else(|_| id.clone(), |path| path.display().to_string())
    }

    pub(crate) fn reading(&self) -> Reading {
        let stats = self.model.health().unwrap_or_default();
        let info = self.model.model();
        let device = info.device_type().map(|kind| (kind, info.device.clone()));
        Reading { model: self.name().to_owned(), device, stats, metrics: Arc::clone(&self.metrics) }
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.model.adapters().is_none()
    }

    /// A remote endpoint is known to embed only by its dialect.
    pub fn embeds(&self) -> bool {
        self.model.model().embedding_size.is_some() || self.is_remote() && self.profile.dialect == Dialect::Tei
    }

    pub fn can_chat(&self) -> bool {
        self.can(Need::Generate) && self.model.model().has_chat_template
    }

    /// Whether it is known to be able to.
    pub(crate) fn can(&self, need: Need) -> bool {
        let model = self.model.model();
        match need {
            Need::Anything => true,
            Need::Generate => !model.is_classifier && !self.embeds(),
            Need::ReadImages => model.reads_images && self.can(Need::Generate),
            Need::Classify => model.is_classifier,
            Need::Embed => self.embeds(),
            Need::Rerank => model.is_reranker,
            Need::Score => model.is_reranker || self.embeds(),
        }
    }

    /// Each adapter's name, and where it comes from.
    pub(crate) fn adapters(&self) -> Vec<(String, String)> {
        let Some(adapters) = self.model.adapters() else { return self.remote_adapters.clone() };
        // Its components have no slash at their end, which a folder may have.
        let root = |folder: &Path| folder.components().as_path().display().to_string();
        adapters.list().into_iter().map(|adapter| (adapter.name, root(&adapter.folder))).collect()
    }

    pub(crate) fn has_adapter(&self, name: &str) -> bool {
        self.model.adapters().is_some_and(|adapters| adapters.contains(name)) || self.remote_name(name).is_some()
    }

    pub(crate) fn remote_name(&self, adapter: &str) -> Option<&str> {
        self.remote_adapters.iter().find(|(name, _)| name == adapter).map(|(_, remote)| remote.as_str())
    }

    /// From its first adapter on, an unknown name may be an adapter's that is mistyped or was unloaded.
    pub(crate) fn has_had_adapters(&self) -> bool {
        self.has_registered_an_adapter.load(Ordering::Relaxed) || !self.remote_adapters.is_empty()
    }

    pub(crate) fn note_adapter(&self) {
        self.has_registered_an_adapter.store(true, Ordering::Relaxed);
    }
}
