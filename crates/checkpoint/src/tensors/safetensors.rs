use std::path::PathBuf;

use safetensors::tensor::Metadata;

use super::{Dtype, Named, Tensor, WeightFile};
use crate::Error;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn read(path: PathBuf) -> Result<Named, Error> {
    let file = WeightFile::open(path)?;
    let header_len = file.number(0)?;
    if header_len > MAX_HEADER_BYTES {
        return Err(file.error("not a safetensors file"));
    }
    let header: Metadata = serde_json::from_slice(&file.bytes(8, header_len)?)
        .map_err(|error| file.error(format!("damaged safetensors header: {error}")))?;
    file.check_holds(8 + header_len, header.data_len() as u64)?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            other => Err(format!("is {other:?}; supported: BF16, F16, F32")),
        };
        (name, dtype.map(|dtype| Tensor::new(&file, 8 + header_len + info.data_offsets.0 as u64, dtype, &info.shape)))
    });
    Ok(tensors.collect())
}
