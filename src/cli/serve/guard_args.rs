//! The flags of `tailrace serve` that say what its callers may reach, and within what limits.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::value_parser;
use tailrace_open::flags::{seconds, size};
use tailrace_server::{ImageHost, Options};

#[derive(clap::Args)]
#[command(next_help_heading = "Guards")]
pub struct GuardArgs {
    /// Web pages that may call, such as https://app.example.com, or *; may be repeated [default: none]
    #[arg(long, env = "TAILRACE_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,

    /// Names for a server on loopback beside localhost, such as a proxy's, or *; may be repeated
    #[arg(long, env = "TAILRACE_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,

    /// Callers may load adapters from under this folder, and unload any; may be repeated [default: none, and /opt/ml in
    /// a SageMaker container]
    #[arg(long, env = "TAILRACE_ADAPTER_DIR", value_name = "DIR", value_delimiter = ',')]
    adapter_dir: Vec<PathBuf>,

    /// A host that images may be fetched from, such as example.com, *.example.com or example.com:8443; may be repeated
    /// [default: none, so only data: URLs work]
    #[arg(long, env = "TAILRACE_IMAGE_HOST", value_name = "HOST", value_delimiter = ',')]
    image_host: Vec<ImageHost>,

    /// Largest request body [default: 6MiB, and 48MiB if a model may read images]
    #[arg(long, env = "TAILRACE_MAX_BODY", value_name = "SIZE", value_parser = size::parse)]
    max_body: Option<usize>,

    /// [default: 4096]
    #[arg(long, env = "TAILRACE_MAX_CONNECTIONS", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_connections: Option<u32>,

    /// For a client to send its headers, and then its body [default: 30]
    #[arg(long, env = "TAILRACE_READ_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    read_timeout: Option<Duration>,

    /// For open requests to finish after SIGTERM [default: 25]
    #[arg(long, env = "TAILRACE_GRACE", value_name = "SECONDS", value_parser = seconds)]
    grace: Option<Duration>,
}

impl GuardArgs {
    pub fn resolve(self) -> Result<Options> {
        let trimmed = |list: Vec<String>| list.iter().map(|item| item.trim().to_owned()).collect();
        if let Some(folder) = self.adapter_dir.iter().find(|folder| !folder.is_dir()) {
            bail!("--adapter-dir {} is no folder; make it, or name another", folder.display());
        }
        let default = Options::default();
        Ok(Options {
            max_body_bytes: self.max_body,
            read_timeout: self.read_timeout.unwrap_or(default.read_timeout),
            max_connections: self.max_connections.map_or(default.max_connections, |count| count as usize),
            allowed_hosts: trimmed(self.allow_host),
            allowed_origins: trimmed(self.allow_origin),
            adapter_folders: self.adapter_dir,
            image_hosts: self.image_host,
            grace: self.grace.unwrap_or(default.grace),
            ..default
        })
    }
}
