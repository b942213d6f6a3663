//! The tensors of a GGUF file, as they are stored.

use super::header::{Entry, Header};
use crate::tensors::Named;
use crate::{Dtype, Error, Quant, Tensor};

const TYPES: [(u64, &str, Dtype); 13] = [
    (0, "F32", Dtype::F32),
    (1, "F16", Dtype::F16),
    (30, "BF16", Dtype::Bf16),
    (2, "Q4_0", Dtype::Quantized(Quant::Q4_0)),
    (3, "Q4_1", Dtype::Quantized(Quant::Q4_1)),
    (6, "Q5_0", Dtype::Quantized(Quant::Q5_0)),
    (7, "Q5_1", Dtype::Quantized(Quant::Q5_1)),
    (8, "Q8_0", Dtype::Quantized(Quant::Q8_0)),
    (10, "Q2_K", Dtype::Quantized(Quant::Q2K)),
    (11, "Q3_K", Dtype::Quantized(Quant::Q3K)),
    (12, "Q4_K", Dtype::Quantized(Quant::Q4K)),
    (13, "Q5_K", Dtype::Quantized(Quant::Q5K)),
    (14, "Q6_K", Dtype::Quantized(Quant::Q6K)),
];
const MAX_TENSORS: usize = 1 << 20;
const MAX_EXPERTS: usize = 1 << 12;

fn unsupported_type(id: u64) -> String {
    let name = match id {
        16..=23 => ["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"][id as usize - 16],
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        _ => &format!("of type {id}"),
    };
    format!("is {name}; supported: {}", TYPES.map(|(_, name, _)| name).join(", "))
}

/// By the file's own names. A stack of experts becomes a tensor for each, named as older files name them.
pub(super) fn stored(parts: &[Header]) -> Result<Named, Error> {
    let mut named = Named::new();
    for (file, Entry { name, shape, type_id, start }) in
        parts.iter().flat_map(|part| part.tensors.iter().map(|entry| (&part.file, entry)))
    {
        let bad = |problem: String| file.error(format!("the tensor `{name}` {problem}"));
        let &(.., dtype) =
            TYPES.iter().find(|(id, ..)| id == type_id).ok_or_else(|| bad(unsupported_type(*type_id)))?;
        let (values, size) = dtype.unit();
        let row_len = if shape.len() > 1 { shape[shape.len() - 1] } else { 1 };
        if !row_len.is_multiple_of(values) || shape.contains(&0) {
            return Err(bad(format!("has the shape {shape:?}, which its type cannot hold")));
        }
        let bytes = (shape.iter().fold(1u64, |len, &axis| len.saturating_mul(axis as u64)) / values as u64)
            .saturating_mul(size as u64);
        file.check_holds(*start, bytes)?;
        if named.len() > MAX_TENSORS {
            return Err(file.error(format!("it has over {MAX_TENSORS} tensors, with each expert counted")));
        }
        match (name.split_once("_exps."), &shape[..]) {
            (Some((stem, end)), &[experts @ ..=MAX_EXPERTS, rows, len]) => {
                named.extend((0..experts as u64).map(|expert| {
                    let start = start + bytes / experts as u64 * expert;
                    (format!("{stem}.{expert}.{end}"), Ok(Tensor::new(file, start, dtype, &[rows, len])))
                }))
            }
            _ => _ = named.insert(name.clone(), Ok(Tensor::new(file, *start, dtype, shape))),
        }
    }
    Ok(named)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::path::Path;

    use ring::digest::{SHA256, digest};

    use super::*;
    use crate::tensors::WeightFile;

    #[test]
    fn what_llama_cpp_quantised_decodes_as_the_gguf_package_has_it() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../model/tests/formats/gguf");
        let files: BTreeMap<String, BTreeMap<String, String>> =
            serde_json::from_str(&crate::read_text(&folder.join("decoded.json")).unwrap()).unwrap();
        let mut seen = BTreeSet::new();
        for (file, digests) in &files {
            let header = Header::read(WeightFile::open(folder.join(format!("{file}.gguf"))).unwrap()).unwrap();
            for (name, tensor) in stored(&[header]).unwrap() {
                let bytes = Vec::from_iter(
                    tensor.unwrap().to_vec().unwrap().into_iter().flat_map(|value| (value + 0.0).to_le_bytes()),
                );
                let (kind, expected) = digests[&name].split_once(' ').unwrap();
                let first_bytes = *digest(&SHA256, &bytes).as_ref().first_chunk().unwrap();
                let actual = format!("{:016x}", u64::from_be_bytes(first_bytes));
                assert_eq!(actual, expected, "{name} of {file} is {kind}");
                seen.insert(kind);
            }
        }
        assert!(TYPES[3..].iter().all(|(_, name, _)| seen.contains(name)), "{seen:?}");
    }
}
