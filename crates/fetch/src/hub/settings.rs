//! The standard Hugging Face environment variables, and the one of our own.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    /// For what comes from S3 or out of an archive.
    pub own_cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// A file of weights that is not in the cache yet is stood in for by its header, and cannot be loaded.
    pub skips_weights: bool,
    pub show_progress: bool,
    /// For an answer about a file.
    pub metadata_timeout: Duration,
    /// For the next bytes of a download.
    pub download_timeout: Duration,
}

impl HubSettings {
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let user_home = variable("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        let path = |name| {
            variable(name).map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| user_home.join(rest)))
        };
        let flag =
            |name| variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let seconds = |name| {
            let seconds = variable(name).and_then(|value| value.parse::<u64>().ok()).unwrap_or(10);
            Duration::from_secs(seconds.clamp(1, 86_400))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            own_cache: path("TAILRACE_CACHE").unwrap_or_else(|| caches.join("tailrace")),
            token: token
                .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty()),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            skips_weights: false,
            show_progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables = [("HOME", "/u"), ("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "/c")];
        for (count, expected) in (1..).zip(["/u/.cache/huggingface/hub", "/x/huggingface/hub", "/u/hf/hub", "/c"]) {
            let lookup = |name: &str| {
                variables[..count].iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
            };
            assert_eq!(HubSettings::from_variables(lookup).cache, PathBuf::from(expected));
        }
    }
}
