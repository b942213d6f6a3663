//! The command that runs for a container, and the variables that it gets.

use std::path::Path;

use tokio::process::Command;

use super::variables::{admitted, is_inherited};
use crate::records::Container;
use crate::{MODEL_FOLDER_VARIABLE, Options, S3};

/// `IMAGE` may leave out the registry, the tag or both.
fn is_called(image: &str, given: &str) -> bool {
    let repository = image.split('@').next().unwrap_or(image);
    let repository =
        repository.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(repository, |(name, _)| name);
    [image, repository].iter().any(|name| *name == given || name.ends_with(&format!("/{given}")))
}

pub(super) fn own_command<'a>(options: &'a Options, container: &Container) -> Option<&'a str> {
    options.containers.iter().find(|(image, _)| is_called(&container.image, image)).map(|(_, command)| command.as_str())
}

/// Also returns the names of the model's variables that it does not get.
pub(super) fn command<'a>(
    options: &Options,
    container: &'a Container,
    folder: &Path,
    port: u16,
) -> (Command, Vec<&'a str>) {
    let (model, own) = (folder.join("model"), own_command(options, container));
    let mut command = Command::new(if own.is_some() { Path::new("/bin/sh") } else { &options.tailrace });
    match own {
        // It stays in this process's folder, as whoever typed it expects.
        Some(own) => command.args(["-c", own]),
        None => command.arg("serve").current_dir(folder),
    };
    let uses_another_s3 = options.s3 != S3::Own;
    let inherited =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(|name| is_inherited(name, uses_another_s3)));
    command.env_clear().envs(inherited);
    match &options.s3 {
        S3::Own => {
            let aws = [
                ("AWS_ENDPOINT_URL", &*options.url),
                ("AWS_EC2_METADATA_DISABLED", "true"),
                ("AWS_DEFAULT_REGION", "us-east-1"),
            ];
            command.envs(aws).envs(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "local")))
        }
        S3::At(url) => command.env("AWS_ENDPOINT_URL_S3", url),
        S3::Aws => command.env_remove("AWS_ENDPOINT_URL").env_remove("AWS_ENDPOINT_URL_S3"),
    };
    // A pipe would hold back a Python server's log.
    command.env("PYTHONUNBUFFERED", "1");
    // Its log is echoed to the terminal.
    command.env("TAILRACE_LOG_REQUESTS", "off");
    let mut ignored = Vec::new();
    for (name, value) in &container.environment {
        match admitted(name, value, &model) {
            Some(value) => _ = command.env(name, value),
            None => ignored.push(name.as_str()),
        }
    }
    command
        .env("SAGEMAKER_BIND_TO_PORT", port.to_string())
        .env("TAILRACE_HOST", "127.0.0.1")
        .env("TAILRACE_PORT", port.to_string());
    command.env("SAGEMAKER_BASE_DIR", folder).env("SM_MODEL_DIR", &model).env(MODEL_FOLDER_VARIABLE, &model);
    (command, ignored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_known_without_its_registry_or_tag() {
        let image = "host:5000/team/server:1.2";
        assert!(
            [image, "host:5000/team/server", "team/server:1.2", "server"].iter().all(|given| is_called(image, given))
        );
        assert!(!["erver", "server:1", "team", "host"].iter().any(|given| is_called(image, given)));
    }
}
