//! `tailrace logs`.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, SecondsFormat};
use clap::builder::BoolishValueParser;
use serde_json::json;
use tailrace_deploy::{LogEvent, LogReader};
use tailrace_open::flags::aws_args::AwsArgs;
use tailrace_open::flags::span;

use super::json_flag::JsonFlag;
use super::{endpoint_and_component, note, printable};

const FOLLOWING_PERIOD: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The endpoint, or ENDPOINT/COMPONENT
    name: String,

    /// Go on printing lines as they come
    #[arg(short, long, env = "TAILRACE_FOLLOW", value_parser = BoolishValueParser::new())]
    follow: bool,

    /// How far back to begin, such as 10m or 2d
    #[arg(long, env = "TAILRACE_SINCE", value_name = "TIME", default_value = "1h", value_parser = span)]
    since: Duration,

    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

pub async fn main(Args { name, follow, since, aws_args, json }: Args) -> Result<()> {
    let (aws, (endpoint, component)) = (aws_args.connect().await?, endpoint_and_component(&name));
    let (mut reader, mut is_empty) = (LogReader::open(&aws, endpoint, component, since).await?, true);
    let mut print = |LogEvent { time, component, stream, message }: LogEvent<'_>| {
        is_empty = false;
        let time = DateTime::from_timestamp_millis(time as i64).unwrap_or_default();
        let time = time.to_rfc3339_opts(SecondsFormat::Millis, true);
        let source = component.map_or(stream.to_owned(), |component| format!("{component}/{stream}"));
        let record = json!({"time": time, "component": component, "stream": stream, "message": message});
        json.print(record, printable(&format!("{time} {source} {}", message.trim_end())))
    };
    reader.read(&mut print).await?;
    if follow {
        loop {
            tokio::time::sleep(FOLLOWING_PERIOD).await;
            reader.read(&mut print).await?;
        }
    }
    if is_empty {
        note(format_args!(
            "`{name}` has written nothing in that time; a longer --since, such as 7d, goes further back"
        ));
    }
    Ok(())
}
