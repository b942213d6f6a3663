//! The API keys of `tailrace serve`, and reading them again at SIGHUP.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use tailrace_checkpoint::read_text;
use tailrace_server::ApiKeys;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(next_help_heading = "Guards")]
#[group(multiple = false)]
pub struct KeyArgs {
    /// Needed by every route but health: as a bearer token, in x-api-key, or as the secret key of an AWS signature
    #[arg(long, env = "TAILRACE_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// A file that holds it, which other users of the machine cannot see in the list of processes
    #[arg(long, env = "TAILRACE_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,

    /// A file with NAME=KEY on each line. Each name has its own prefix cache, turn in the queue and batches. SIGHUP reads
    /// it again
    #[arg(long, env = "TAILRACE_API_KEYS", value_name = "FILE")]
    api_keys: Option<PathBuf>,
}

fn read_file(path: &Path, parse: fn(&str) -> Result<ApiKeys, String>) -> Result<ApiKeys> {
    parse(&read_text(path)?).map_err(|problem| anyhow!("{}: {problem}", path.display()))
}

impl KeyArgs {
    fn read(&self) -> Result<Option<ApiKeys>> {
        match (&self.api_key, &self.api_key_file, &self.api_keys) {
            (Some(key), ..) => ApiKeys::one(key).map(Some).map_err(|problem| anyhow!(problem)),
            (_, Some(path), _) => read_file(path, ApiKeys::one).map(Some),
            (.., Some(path)) => read_file(path, ApiKeys::named).map(Some),
            _ => Ok(None),
        }
    }

    /// A file may be emptied later, to shut everybody out. At the start that is a mistake.
    pub fn read_first(&self) -> Result<Option<ApiKeys>> {
        let keys = self.read()?;
        if keys.as_ref().is_some_and(|keys| keys.count() == 0) {
            bail!("the file of --api-keys has no key; write NAME=KEY on each line");
        }
        Ok(keys)
    }

    /// Without a file, SIGHUP goes on ending the process, as when its terminal is closed.
    pub fn reload_at_hangup(self, keys: ApiKeys) -> Result<()> {
        if self.api_key.is_some() {
            return Ok(());
        }
        let mut hangups = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                match tokio::task::block_in_place(|| self.read()) {
                    Ok(new) => {
                        new.inspect(|new| keys.replace_with(new));
                        tracing::info!("Read the API keys again: {} in all", keys.count());
                    }
                    Err(error) => tracing::error!("the API keys stay as they were: {error}"),
                }
            }
        });
        Ok(())
    }
}
