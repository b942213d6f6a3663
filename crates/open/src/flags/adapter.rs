//! The values of `--adapter`.

use tailrace_client::Client;

use crate::Options;

/// Reads `NAME=PATH`. A PATH alone is its own name.
pub fn parse(text: &str) -> Result<(String, String), String> {
    let (name, place) = super::split_name(text.trim());
    if place.is_empty() || name.is_none() && place.starts_with('=') {
        return Err("expected NAME=PATH, with a folder, a hub id or s3://bucket/prefix".to_owned());
    }
    let name = name.unwrap_or(place);
    tailrace_wire::check_adapter_name(name).map_err(|error| error.to_string())?;
    Ok((name.to_owned(), place.to_owned()))
}

/// Parts `NAME@MODEL` into the adapter's name and its model's, if it has one.
pub fn split_model(name: &str) -> (&str, Option<&str>) {
    name.split_once('@').map_or((name, None), |(name, model)| (name, Some(model)))
}

/// The names by which requests ask `target` for its adapters. A remote endpoint has its own, so there the PATH is the
/// name, and nothing is left in `options` to load.
pub fn request_names(target: &str, options: &mut Options) -> Vec<String> {
    match Client::is_remote(target) {
        true => options.adapters.drain(..).map(|(_, remote)| remote).collect(),
        false => options.adapters.iter().map(|(name, _)| name.clone()).collect(),
    }
}
