//! `tailrace token`.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::json;
use tailrace_open::flags::aws_args::AwsArgs;
use tailrace_open::flags::span;
use tailrace_wire::sagemaker::BearerToken;

use super::json_flag::JsonFlag;

#[derive(clap::Args)]
pub struct Args {
    /// Such as 30m, and at most 12h. The token also ends with the credentials that it was made from
    #[arg(long, env = "TAILRACE_LIFETIME", value_name = "TIME", default_value = "12h", value_parser = span)]
    lifetime: Duration,

    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

pub async fn main(Args { lifetime, aws_args, json }: Args) -> Result<()> {
    if lifetime > BearerToken::MAX_LIFETIME {
        bail!("SageMaker takes a token for at most 12 hours; give a shorter --lifetime");
    }
    let token = aws_args.connect().await?.bearer_token(lifetime).await?;
    json.print(json!({"token": token}), &token)
}
