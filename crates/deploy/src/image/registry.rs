//! One repository of a registry, and a tag or a digest in it.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use docker_credential::{DockerCredential, get_credential, get_podman_credential};
use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tailrace_aws::{Aws, install_tls, root_cause};
use tokio_util::io::ReaderStream;

use super::blob::{Blob, Hashing};
use super::ecr::Ecr;
use super::format::{Format, MANIFEST_TYPES};
use crate::Error;

const CHUNK_BYTES: usize = 1 << 20;

pub(super) enum Repository {
    Ecr(Ecr),
    Other(Box<Registry>),
}

pub(super) struct Registry {
    client: Client,
    reference: Reference,
    login: RegistryAuth,
}

impl Registry {
    fn new(reference: Reference) -> Result<Self, Error> {
        let server = reference.registry();
        let host = server.rsplit_once(':').map_or(server, |(host, _)| host);
        // As Docker has it.
        let is_plain = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let login = match get_credential(reference.resolve_registry()).or_else(|_| get_podman_credential(server)) {
            Ok(DockerCredential::UsernamePassword(user, password)) => RegistryAuth::Basic(user, password),
            _ => RegistryAuth::Anonymous,
        };
        install_tls();
        let config = ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(10)),
            read_timeout: Some(Duration::from_secs(1800)),
            ..ClientConfig::default()
        };
        let client =
            Client::try_from(config).map_err(|error| Error::Failed(format!("cannot set up HTTPS: {error}")))?;
        Ok(Self { client, reference, login })
    }

    fn failure(&self) -> impl Fn(OciDistributionError) -> Error {
        let server = self.reference.registry();
        move |error| {
            Error::Failed(match error {
                OciDistributionError::UnauthorizedError { .. }
                | OciDistributionError::AuthenticationFailure(_)
                | OciDistributionError::ServerError { code: 401 | 403, .. } => {
                    format!("{server} denies access to {}; run `docker login {server}`", self.reference.repository())
                }
                OciDistributionError::RequestError(error) => format!("cannot reach {server}: {}", root_cause(&error)),
                other => format!("{server}: {}", Vec::from_iter(other.to_string().split_whitespace()).join(" ")),
            })
        }
    }

    async fn manifest(&self, digest: Option<&str>) -> Result<Option<String>, Error> {
        let reference = digest.map_or(self.reference.clone(), |digest| self.reference.clone_with_digest(digest.into()));
        let is_absent = |code| [OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown].iter().any(|it| it == code);
        match self.client.pull_manifest_raw(&reference, &self.login, &MANIFEST_TYPES).await {
            Ok((bytes, _)) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            Err(OciDistributionError::RegistryError { ref envelope, .. })
                if envelope.errors.iter().any(|error| is_absent(&error.code)) =>
            {
                Ok(None)
            }
            Err(error) => Err(self.failure()(error)),
        }
    }
}

impl Repository {
    /// `aws` is used for ECR, if it is given.
    pub async fn open(reference: &str, aws: Option<&Arc<Aws>>) -> Result<Self, Error> {
        let parsed: Reference = reference
            .parse()
            .map_err(|error| Error::Refused(format!("`{reference}` is not like REGISTRY/REPOSITORY:TAG: {error}")))?;
        match Ecr::open(&parsed, aws).await? {
            Some(ecr) => Ok(Self::Ecr(ecr)),
            None => Ok(Self::Other(Registry::new(parsed)?.into())),
        }
    }

    /// `digest` takes the place of the tag.
    pub async fn manifest(&self, digest: Option<&str>) -> Result<Option<String>, Error> {
        match self {
            Self::Ecr(ecr) => ecr.manifest(digest).await,
            Self::Other(registry) => registry.manifest(digest).await,
        }
    }

    /// For a push. Returns the manifest that the tag is known to have.
    pub async fn prepare(&self) -> Result<Option<String>, Error> {
        match self {
            Self::Ecr(ecr) => ecr.create_if_absent().await,
            Self::Other(it) => it
                .client
                .auth(&it.reference, &it.login, RegistryOperation::Push)
                .await
                .map(|_| None)
                .map_err(it.failure()),
        }
    }

    pub async fn has(&self, blob: &Blob) -> Result<bool, Error> {
        match self {
            Self::Ecr(ecr) => ecr.has(blob).await,
            // Some refuse the question for a repository that is new. If it is more than that, the push says so.
            Self::Other(it) => Ok(it.client.blob_exists(&it.reference, &blob.digest).await.unwrap_or(false)),
        }
    }

    pub async fn get(&self, blob: &Blob, out: &mut impl Write) -> Result<(), Error> {
        let mut chunks = match self {
            Self::Ecr(ecr) => ecr.get(blob).await?,
            Self::Other(it) => {
                it.client.pull_blob_stream(&it.reference, &*blob.digest).await.map_err(it.failure())?.stream
            }
        };
        let broke_off = |error| Error::Failed(format!("a download from {self} broke off: {}", root_cause(&error)));
        let mut size = 0;
        while size <= blob.size
            && let Some(chunk) = chunks.try_next().await.map_err(broke_off)?
        {
            size += chunk.len() as u64;
            out.write_all(&chunk).map_err(Error::io(std::env::temp_dir()))?;
        }
        Ok(())
    }

    pub async fn put(&self, blob: &Blob, content: File) -> Result<(), Error> {
        match self {
            Self::Ecr(ecr) => ecr.put(blob, content).await,
            Self::Other(it) => {
                let chunks = ReaderStream::with_capacity(tokio::fs::File::from(content), CHUNK_BYTES).err_into();
                let pushed = it.client.push_blob_stream(&it.reference, chunks, &blob.digest, Some(blob.size)).await;
                pushed.map(drop).map_err(it.failure())
            }
        }
    }

    pub async fn put_manifest(&self, manifest: &str, Format([media_type, ..]): Format) -> Result<(), Error> {
        match self {
            Self::Ecr(ecr) => ecr.put_manifest(manifest, media_type).await,
            Self::Other(it) => {
                let media_type = media_type.try_into().expect("a media type is valid in a header");
                let pushed = it.client.push_manifest_raw(&it.reference, manifest.to_owned(), media_type).await;
                pushed.map(drop).map_err(it.failure())
            }
        }
    }
}

/// Opens a blob's bytes. A blob of the base image is first downloaded from `base`.
pub(super) async fn open_or_fetch(blob: &Blob, base: Option<&Repository>) -> Result<File, Error> {
    let Some(repository) = base.filter(|_| blob.is_remote()) else { return blob.open() };
    let mut download = Hashing::temporary()?;
    repository.get(blob, &mut download).await?;
    blob.check(download)?.open()
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ecr(ecr) => ecr.reference.fmt(f),
            Self::Other(registry) => registry.reference.fmt(f),
        }
    }
}
