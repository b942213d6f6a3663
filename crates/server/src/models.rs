//! The models of one server, and which of them, with which adapter, a request means.

use std::collections::HashSet;

use axum::http::HeaderMap;
use tailrace_core::{Error, ErrorKind, Request, Stats};
use tailrace_wire::{Body, Context, Need, check_adapter_name};

use crate::{Served, unix_time};

const ADAPTER_HEADER: &str = "x-amzn-sagemaker-adapter-identifier";
const ROUTING_HEADERS: [&str; 2] = ["x-amzn-sagemaker-inference-component", "x-amzn-sagemaker-target-model"];

/// Who answers a call.
pub(crate) struct Choice<'a> {
    pub served: &'a Served,
    /// For all of the call's requests. Without one, each keeps any that the body gave it.
    pub adapter: Option<String>,
}

impl<'a> Choice<'a> {
    fn base(served: &'a Served) -> Self {
        Self { served, adapter: None }
    }

    pub fn context(&self, always_stream: bool) -> Context<'_> {
        Context {
            model: self.adapter.as_deref().unwrap_or(self.served.name()),
            now: unix_time(),
            always_stream,
            classifies: self.served.model.model().is_classifier,
            embeds: self.served.embeds(),
            profile: self.served.profile,
        }
    }

    /// Gives a request its adapter, by the name that the model knows it by.
    pub fn apply_to(&self, request: &mut Request) {
        let adapter = self.adapter.as_deref().or(request.adapter.as_deref());
        request.adapter = adapter.map(|name| self.served.remote_name(name).unwrap_or(name).to_owned());
    }
}

/// At least one.
pub(crate) struct Models(Vec<Served>);

impl Models {
    pub fn new(models: Vec<Served>) -> Result<Self, Error> {
        if models.is_empty() {
            return Err(Error::invalid("there is no model to serve"));
        }
        let mut names = HashSet::new();
        if let Some(twin) = models.iter().map(Served::name).find(|&name| !names.insert(name.to_owned())) {
            return Err(Error::invalid(format!("two models are called `{twin}`; name each, as NAME=TARGET")));
        }
        names.extend(models.iter().flat_map(|served| served.names.clone()));
        let mut adapters = models.iter().flat_map(Served::adapters);
        match adapters.find(|(name, _)| !names.insert(name.clone())) {
            Some((name, _)) => Err(name_is_taken(&name)),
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

    pub fn holder_of(&self, adapter: &str) -> Option<&Served> {
        self.0.iter().find(|served| served.has_adapter(adapter))
    }

    /// The first that can do it, or else one that may. If none can, the one that is returned says why.
    pub fn able_to(&self, need: Need) -> &Served {
        let able = |need| self.0.iter().find(|served| served.can(need));
        let preferred = match need {
            Need::Score => able(Need::Rerank).or_else(|| able(need)),
            Need::ReadImages => able(need).or_else(|| able(Need::Generate)),
            _ => able(need),
        };
        preferred.or_else(|| self.0.iter().find(|served| served.is_remote())).unwrap_or(self.first())
    }

    /// The model or the adapter of this name. No name is the first model.
    pub fn choose(&self, name: Option<&str>) -> Result<Choice<'_>, Error> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(Choice::base(self.first())) };
        match (self.find(name), self.holder_of(name), self.all()) {
            (Some(served), ..) => Ok(Choice::base(served)),
            (_, Some(served), _) => Ok(Choice { served, adapter: Some(name.to_owned()) }),
            (_, _, [only]) if !only.is_named && !only.has_had_adapters() => Ok(Choice::base(only)),
            _ => Err(self.unknown(name)),
        }
    }

    /// `name` is the one that counts on the call's route: that of its path, its query, a header or its body.
    pub fn for_call(&self, name: Option<&str>, headers: &HeaderMap, body: &Body) -> Result<Choice<'_>, Error> {
        let by_name = || name.map_or(Ok(Choice::base(self.able_to(body.need()))), |name| self.choose(Some(name)));
        if let Some(adapter) = headers.get(ADAPTER_HEADER).filter(|value| !value.is_empty()) {
            let adapter = String::from_utf8_lossy(adapter.as_bytes()).into_owned();
            check_adapter_name(&adapter)?;
            let served = self.holder_of(&adapter).map_or_else(|| by_name().map(|choice| choice.served), Ok)?;
            return Ok(Choice { served, adapter: Some(adapter) });
        }
        if let Some(adapter) = body.adapter() {
            let served = name.and_then(|name| self.find(name)).or_else(|| self.holder_of(adapter));
            return served.map_or_else(|| by_name().map(|choice| choice.served), Ok).map(Choice::base);
        }
        // Where a path or a header has named the model, the body may still name one of its adapters.
        match (by_name()?, body.model()) {
            (Choice { served, adapter: None }, Some(name)) if served.has_had_adapters() && !served.has_name(name) => {
                let adapter = served.has_adapter(name).then(|| name.to_owned()).ok_or_else(|| self.unknown(name))?;
                Ok(Choice { served, adapter: Some(adapter) })
            }
            (choice, _) => Ok(choice),
        }
    }

    /// Whether names count on the SageMaker routes, where a lone model without adapters may be called anything.
    pub fn has_several(&self) -> bool {
        self.0.len() > 1 || self.first().has_had_adapters()
    }

    pub fn unknown(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.0.iter().map(Served::name)).join("`, `");
        let name = String::from_iter(name.chars().take(200));
        let has_adapters = self.0.iter().any(Served::has_had_adapters);
        let adapters = if has_adapters { ", and the adapters that /v1/models lists" } else { "" };
        let message = format!("the model `{name}` does not exist; this server has `{names}`{adapters}");
        Error::new(ErrorKind::NotFound, message)
    }

    /// Of all together. One that is unhealthy makes the server so.
    pub fn health(&self) -> Result<Stats, Error> {
        self.0.iter().try_fold(Stats::default(), |sum, served| {
            let stats = served.model.health()?;
            Ok(Stats {
                running: sum.running + stats.running,
                waiting: sum.waiting + stats.waiting,
                kv_blocks_used: sum.kv_blocks_used + stats.kv_blocks_used,
                kv_blocks_total: sum.kv_blocks_total + stats.kv_blocks_total,
                ..Stats::default()
            })
        })
    }
}

/// The model or the adapter that SageMaker's routing headers name.
pub(crate) fn routed_to(headers: &HeaderMap) -> Option<&str> {
    ROUTING_HEADERS.into_iter().find_map(|header| headers.get(header)?.to_str().ok().filter(|name| !name.is_empty()))
}

pub(crate) fn name_is_taken(adapter: &str) -> Error {
    Error::invalid(format!("`{adapter}` is the name of a model or of another adapter; give the adapter another"))
}

pub(crate) fn no_such_adapter(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no adapter `{name}`; /v1/models lists them"))
}
