//! The models of one server, and which of them a request means.

use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use tailrace_core::{Error, ErrorKind, Generate, Stats, filled};
use tailrace_wire::{Context, Profile};

use crate::metrics::Metrics;
use crate::unix_time;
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
    /// Takes a line for the log. It must not block.
    pub note: fn(String),
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) unknown_fields: UnknownFields,
}

pub struct Archive {
    pub url: String,
    pub version: String,
}

impl Served {
    pub fn new(model: Arc<dyn Generate>) -> Self {
        let names = vec![model.model().id.clone()];
        Self {
            model,
            names,
            is_named: false,
            profile: Profile::default(),
            response_timeout: None,
            archive: None,
            note: drop,
            metrics: Arc::default(),
            unknown_fields: UnknownFields::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub(crate) fn context(&self, always_stream: bool) -> Context<'_> {
        let mut context = Context::default();
        (context.model, context.now, context.profile) = (self.name(), unix_time(), self.profile);
        (context.always_stream, context.classifies) = (always_stream, self.model.model().is_classifier);
        context
    }
}

/// At least one.
pub(crate) struct Models(Vec<Served>);

impl Models {
    pub fn new(models: Vec<Served>) -> Result<Self, Error> {
        let is_taken =
            |&(index, served): &(usize, &Served)| models[..index].iter().any(|other| other.name() == served.name());
        match models.iter().enumerate().find(is_taken) {
            Some((_, served)) => {
                Err(Error::invalid(format!("two models are called `{}`; name each, as NAME=TARGET", served.name())))
            }
            None if models.is_empty() => Err(Error::invalid("there is no model to serve")),
            None => Ok(Self(models)),
        }
    }

    pub fn all(&self) -> &[Served] {
        &self.0
    }

    pub fn first(&self) -> &Served {
        &self.0[0]
    }

    fn find(&self, name: &str) -> Option<&Served> {
        let mut called = self.0.iter().filter(|served| served.has_name(name));
        // A second name that two models share means neither.
        self.0.iter().find(|served| served.name() == name).or_else(|| called.next().filter(|_| called.next().is_none()))
    }

    pub fn choose(&self, name: Option<&str>) -> Result<&Served, Error> {
        match (name.filter(|name| !name.is_empty()), self.all()) {
            (None, _) => Ok(self.first()),
            (_, [only]) if !only.is_named => Ok(only),
            (Some(name), _) => self.find(name).ok_or_else(|| self.unknown(name)),
        }
    }

    /// Among several, what SageMaker's routing headers name, or else the body. A lone model may be called anything there.
    pub fn routed(&self, headers: &HeaderMap, in_body: Option<&str>) -> Result<Option<&Served>, Error> {
        let routing = ["x-amzn-sagemaker-inference-component", "x-amzn-sagemaker-target-model"];
        match routing
            .into_iter()
            .find_map(|header| headers.get(header)?.to_str().ok().filter(|name| !name.is_empty()))
            .or(in_body)
        {
            Some(name) if self.0.len() > 1 => self.choose(Some(name)).map(Some),
            _ => Ok(None),
        }
    }

    pub fn unknown(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.0.iter().map(Served::name)).join("`, `");
        let name = String::from_iter(name.chars().take(200));
        Error::new(ErrorKind::NotFound, format!("the model `{name}` does not exist; this server has `{names}`"))
    }

    /// Of all together. One that is unhealthy makes the server so.
    pub fn health(&self) -> Result<Stats, Error> {
        self.0.iter().try_fold(Stats::default(), |sum, served| {
            let stats = served.model.health()?;
            Ok(filled!(Stats {
                running: sum.running + stats.running,
                waiting: sum.waiting + stats.waiting,
                kv_blocks_used: sum.kv_blocks_used + stats.kv_blocks_used,
                kv_blocks_total: sum.kv_blocks_total + stats.kv_blocks_total,
            }))
        })
    }
}
