//! Whose share of the queue and of the batch a request counts against.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use tailrace_core::Request;

/// Any live sequence comes before all background ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Class {
    #[default]
    Live,
    Background,
}

/// The default is the live requests that name no tenant. A tenant's background work has a share of its own, so that it costs the tenant's live requests no turn.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tenant {
    id: u64,
    pub class: Class,
}

impl Tenant {
    pub fn of(request: &Request) -> Self {
        Self {
            id: request.tenant.as_ref().map_or(0, |name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name)),
            class: if request.is_background { Class::Background } else { Class::Live },
        }
    }
}
