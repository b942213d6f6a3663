//! Where `tailrace serve` keeps files and batches, and how many.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::value_parser;
use tailrace::ErrorKind;
use tailrace_batch::{LineLimits, StoreLimits};
use tailrace_fetch::name_for;
use tailrace_open::flags::size;
use tailrace_server::{Batches, Served};

use crate::cli::batch::MAX_LINE_BYTES;

/// A running batch takes about 100 bytes of memory for each. OpenAI allows 50,000.
const MAX_LINES: usize = 1_000_000;
const SECONDS_IN_A_DAY: u64 = 86_400;

#[derive(clap::Args)]
#[command(next_help_heading = "Files and batches")]
pub struct BatchArgs {
    /// The folder for /v1/files and /v1/batches, or off [default: one for these models in ~/.local/state/tailrace/batches,
    /// and off where anybody on the network may call]
    #[arg(long, env = "TAILRACE_BATCH_DIR", value_name = "DIR")]
    batch_dir: Option<PathBuf>,

    /// The most that it may hold
    #[arg(long, env = "TAILRACE_BATCH_DIR_SIZE", value_name = "SIZE", default_value = "10GiB", value_parser = size::parse)]
    batch_dir_size: usize,

    /// For how long files and finished batches are kept
    #[arg(long, env = "TAILRACE_BATCH_EXPIRY", value_name = "DAYS", default_value = "30", value_parser = value_parser!(u64).range(1..=36_500))]
    batch_expiry: u64,
}

impl BatchArgs {
    fn in_folder(&self, folder: PathBuf) -> Batches {
        let limits = StoreLimits {
            max_bytes: self.batch_dir_size as u64,
            expiry_seconds: self.batch_expiry * SECONDS_IN_A_DAY,
            lines: LineLimits { max_lines: MAX_LINES, max_line_bytes: MAX_LINE_BYTES },
        };
        Batches::new(folder, limits)
    }

    /// The folder that was named. It is opened at once, so that a wrong one is known before the model loads.
    pub fn open_named(&self) -> Result<Option<Batches>> {
        let Some(folder) = self.batch_dir.as_ref().filter(|folder| *folder != Path::new("off")) else {
            return Ok(None);
        };
        let batches = self.in_folder(folder.clone());
        match batches.store() {
            // The server that this one replaces may still be stopping.
            Err(error) if error.kind() != ErrorKind::Unavailable => bail!("--batch-dir {}: {error}", folder.display()),
            _ => Ok(Some(batches)),
        }
    }

    /// The folder of these models, unless one was named. So the same command finds its batches again, on any port.
    pub fn of_models(&self, models: &[Served]) -> Option<Batches> {
        let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let state =
            state.or_else(|| Some(env::home_dir()?.join(".local/state"))).filter(|_| self.batch_dir.is_none())?;
        let name = name_for(&Vec::from_iter(models.iter().map(Served::identity)).join("\n"));
        Some(self.in_folder(state.join("tailrace/batches").join(name)))
    }
}
