use std::path::PathBuf;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::stored::{Element, Stored};
use super::{Named, WeightFile};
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
    let data_start = 8 + header_len;
    let end = |offset: usize| data_start.saturating_add(offset as u64);
    let cut_off = header.tensors().into_iter().filter(|(_, info)| end(info.data_offsets.1) > file.size);
    if let Some((name, _)) = cut_off.min_by_key(|(_, info)| info.data_offsets) {
        return Err(file.cut_off(&format!(" in the tensor `{name}`"), end(header.data_len())));
    }
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Dtype::BF16 => Ok(Element::Bf16),
            Dtype::F16 => Ok(Element::F16),
            Dtype::F32 => Ok(Element::F32),
            Dtype::F8_E4M3 => Ok(Element::E4m3),
            Dtype::F8_E8M0 => Ok(Element::E8m0),
            Dtype::U8 => Ok(Element::U8),
            Dtype::I8 => Ok(Element::I8),
            Dtype::I32 => Ok(Element::I32),
            Dtype::I64 => Ok(Element::I64),
            other => Err(format!("is {other:?}; supported: BF16, F16, F32, and quantised in F8_E4M3, U8, I8 or I32")),
        };
        let start = data_start + info.data_offsets.0 as u64;
        (name, element.map(|element| Stored::new(&file, start, element, &info.shape).into()))
    });
    Ok(tensors.collect())
}
