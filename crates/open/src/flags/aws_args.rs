use anyhow::Result;
use tailrace_aws::Aws;

/// The flags of every command that calls AWS.
#[derive(Clone, clap::Args)]
pub struct AwsArgs {
    /// AWS region [default: as for the AWS CLI, or us-east-1]
    #[arg(long, env = "TAILRACE_REGION")]
    pub region: Option<String>,

    /// An IAM role to assume for the calls
    #[arg(long, env = "TAILRACE_ROLE_ARN", value_name = "ARN")]
    pub role_arn: Option<String>,
}

impl AwsArgs {
    pub async fn connect(&self) -> Result<Aws> {
        Ok(Aws::new(self.region.as_deref(), self.role_arn.as_deref()).await?)
    }
}
