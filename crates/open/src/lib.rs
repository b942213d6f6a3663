//! Turns a target and its options into a running model, for the library, the command line and the Python package.

mod calibration;
pub mod flags;
pub mod inspect;
mod load;
pub mod log;
mod options;
mod placement;
mod speculate;

use std::path::Path;
use std::sync::Arc;

use tailrace_client::Client;
use tailrace_core::Generate;
use tailrace_engine::{Templated, Text};
use tailrace_fetch::HubSettings;
use tailrace_model::Precision;
use tailrace_package::Package;

use crate::calibration::calibration;
use crate::load::{load, locate, read_text_files};
pub use crate::options::Options;

/// Why a model could not be opened, in one line that names the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(AnyError);

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// Loads a hub id, a folder, a `.gguf`, `.tar.gz` or `.mar` file or `s3://bucket/prefix`, downloading what the cache
/// lacks. For `http(s)://...`, `sagemaker://name` and `bedrock://model` it makes a client.
///
/// This blocks, so call it outside async code. Requests to the model need a Tokio runtime.
pub fn open(target: &str, options: &Options) -> Result<Arc<dyn Generate>, OpenError> {
    open_package(
        &Package::open(Some(target), &[], &HubSettings::from_env()).map_err(|error| OpenError(error.into()))?,
        options,
    )
}

/// `tailrace serve` reads more of a package than the model needs.
fn open_package(package: &Package, options: &Options) -> Result<Arc<dyn Generate>, OpenError> {
    let options = &options.clone().or_from(package);
    if Client::is_remote(&package.model) { connect(&package.model, options) } else { load(&package.model, options) }
        .map_err(OpenError)
}

fn connect(target: &str, options: &Options) -> Result<Arc<dyn Generate>, AnyError> {
    if !options.adapters.is_empty() {
        return Err(
            "--adapter is for a model in this process; a remote endpoint's adapters are named in requests".into()
        );
    }
    let client = Client::new(target, options.remote.clone())?;
    let Some(tokenizer) = &options.tokenizer else {
        return if options.chat_template.is_some() {
            Err("for a remote endpoint, --chat-template needs --tokenizer".into())
        } else {
            Ok(Arc::new(client))
        };
    };
    let tokenizer = tokenizer.strip_suffix("tokenizer.json").map_or(tokenizer.clone(), |folder| format!("{folder}."));
    let files =
        tailrace_fetch::open(&tokenizer, options.revision.as_deref(), &HubSettings::from_env())?.text_files()?;
    let lays_out_chats = !client.takes_messages() || options.chat_template.is_some();
    Ok(Arc::new(Templated::new(read_text_files(files, options)?, Box::new(client), lays_out_chats)))
}

/// Packs a model's weights into `folder`, which [`open`] then maps as it is. Returns their size in bytes.
///
/// `progress` is told the work done and expected. That is the bytes written, unless it calibrates `int4`.
pub fn compile(
    model: &str,
    folder: &Path,
    options: &Options,
    mut progress: impl FnMut(usize, usize),
) -> Result<usize, OpenError> {
    let mut compile = || {
        let package = Package::open(Some(model), &[], &HubSettings::from_env())?;
        let options = options.clone().or_from(&package);
        let (mut for_model, _) = options.resolve()?;
        let (stored, files) = locate(&package.model, options.revision.as_deref())?;
        let text = stored.pooler().is_none().then(|| Text::new(files)).transpose()?;
        let is_calibrated = for_model.precision == Some(Precision::Int4) && options.calibrate.unwrap_or(true);
        for_model.calibration = text.as_ref().filter(|_| is_calibrated).map(calibration).transpose()?;
        Ok(stored.compile(folder, &for_model, &mut progress)?)
    };
    compile().map_err(OpenError)
}
