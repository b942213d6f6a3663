//! The media types of the two image formats, OCI's and Docker's.

use oci_client::manifest::{IMAGE_MANIFEST_LIST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE};

/// The media types of a manifest, a config and a compressed layer.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Format(pub [&'static str; 3]);

pub(super) const OCI: Format = Format([
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
]);
/// SageMaker refuses the other.
pub(super) const DOCKER: Format = Format([
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
]);

/// The kinds of manifest that a registry may answer with.
pub(super) const MANIFEST_TYPES: [&str; 4] =
    [OCI.0[0], DOCKER.0[0], OCI_IMAGE_INDEX_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE];
