//! Commands that are printed for the user to run next.

use tailrace_aws::Aws;

/// `tailrace ARGUMENTS`, with all that leads it to the same account and region. In any other, `delete` would find
/// nothing, and the endpoint would go on billing.
pub fn command_line(aws: &Aws, arguments: &str) -> String {
    let mut line = format!("tailrace {arguments} --region {}", aws.region());
    if let Some(arn) = aws.role_arn() {
        line = format!("{line} --role-arn {}", quoted(arn));
    }
    if let Some(profile) = std::env::var("AWS_PROFILE").ok().filter(|profile| !profile.is_empty()) {
        line = format!("AWS_PROFILE={} {line}", quoted(&profile));
    }
    line
}

/// Only a NUL cannot be quoted, and no argument or variable has one.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
