//! The flags that open a TARGET, which the command line and the Python package share.

pub mod adapter;
pub mod aws_args;
pub mod model_args;
pub mod remote_args;
pub mod size;
pub mod targets;

use std::path::Path;
use std::time::Duration;

use clap::Parser;

use self::model_args::ModelArgs;
use self::remote_args::RemoteArgs;
use crate::Options;

/// The error is one line.
pub fn parse(flags: &[String]) -> Result<Options, String> {
    #[derive(Parser)]
    #[command(no_binary_name = true, disable_help_flag = true)]
    struct All {
        #[command(flatten)]
        model_args: ModelArgs,
        #[command(flatten)]
        remote_args: RemoteArgs,
    }
    let first_line = |error: clap::Error| error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
    All::try_parse_from(flags).map(|all| all.remote_args.add_to(all.model_args.into())).map_err(first_line)
}

/// Of `[NAME=]TARGET`.
pub fn split_name(text: &str) -> (Option<&str>, &str) {
    let named =
        text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains("://") && !Path::new(text).exists());
    named.map_or((None, text), |(name, place)| (Some(name), place))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to a million")
}

/// A number and its unit, such as `10m`. A number alone is seconds.
pub fn span(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
    let with_unit = units.into_iter().find_map(|(letter, seconds)| Some((text.strip_suffix(letter)?, seconds)));
    let (count, unit) = with_unit.unwrap_or((text, 1));
    let count = count.parse::<u32>().ok().filter(|&count| count > 0);
    count.map(|count| Duration::from_secs(u64::from(count) * unit)).ok_or("expected a time such as 30s, 10m, 2h or 7d")
}
