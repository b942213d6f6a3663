//! Fits NCCL's buffers into `/dev/shm`, which in a container has 64 MiB.
//!
//! GPUs that cannot reach each other directly are connected through the host. Between ranks of one process NCCL always
//! takes that memory from `/dev/shm`: by default 4 MiB for its simple protocol, 4.7 for LL128 and 0.5 for LL.

use tailrace_model::Error;

const DEFAULT_CONNECTION_BYTES: u64 = 10 << 20;
/// In each channel a rank has one connection in the ring, and on average two in the tree.
const CONNECTIONS_PER_CHANNEL: u64 = 3;
/// Over PCIe NCCL takes up to four channels, and two fill the bus.
const DEFAULT_CHANNELS: u64 = 4;
const FEW_CHANNELS: u64 = 2;
/// LL128 is only for NVLink, but its buffer is always allocated.
const LL128_BYTES: u64 = 32 << 10;
const LEAST_SIMPLE_BYTES: u64 = 128 << 10;
const DEFAULT_SIMPLE_BYTES: u64 = 4 << 20;

/// Before release 2.22, NCCL also takes this much for each rank, whatever its connections.
const PROXY_BYTES: u64 = 7 << 20;
const FIRST_VERSION_WITHOUT_PROXY: i32 = 22200;

/// Returns the variables that let so many ranks connect within `free_bytes`. There are none if the defaults do.
pub(super) fn nccl_settings(ranks: usize, free_bytes: u64, version: i32) -> Vec<(&'static str, String)> {
    let free_bytes =
        free_bytes.saturating_sub(if version < FIRST_VERSION_WITHOUT_PROXY { ranks as u64 * PROXY_BYTES } else { 0 });
    let per_channel = ranks as u64 * CONNECTIONS_PER_CHANNEL;
    if per_channel * DEFAULT_CHANNELS * DEFAULT_CONNECTION_BYTES <= free_bytes {
        return Vec::new();
    }
    // Half of a connection's share leaves room for its other buffers, and for NCCL's own files.
    let half_share = free_bytes / (per_channel * FEW_CHANNELS) / 2;
    let simple: u64 = 1 << half_share.clamp(LEAST_SIMPLE_BYTES, DEFAULT_SIMPLE_BYTES).ilog2();
    vec![
        ("NCCL_MAX_NCHANNELS", FEW_CHANNELS.to_string()),
        ("NCCL_PROTO", "^LL128".to_owned()),
        ("NCCL_BUFFSIZE", simple.to_string()),
        ("NCCL_LL_BUFFSIZE", (simple / 4).min(512 << 10).to_string()),
        ("NCCL_LL128_BUFFSIZE", LL128_BYTES.to_string()),
    ]
}

/// Adds the likeliest cause to a failure to connect, if `/dev/shm` is too small for NCCL's defaults.
pub(crate) fn with_advice(error: Error, ranks: usize) -> Error {
    match free_bytes().filter(|&free| !nccl_settings(ranks, free, 0).is_empty()) {
        Some(free) => Error::Device(format!(
            "{error}; /dev/shm has {} MiB free, and `docker run --shm-size 2g` gives more",
            free >> 20
        )),
        None => error,
    }
}

pub(super) fn free_bytes() -> Option<u64> {
    rustix::fs::statvfs("/dev/shm").ok().map(|it| it.f_bavail * it.f_frsize)
}
