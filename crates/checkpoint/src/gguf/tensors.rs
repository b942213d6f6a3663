//! The tensors of a GGUF file, as they are stored.

use std::path::Path;

use super::header::{Entry, Header};
use crate::tensors::Named;
use crate::tensors::stored::{Element, Stored};
use crate::tensors::tables::TableQuant;
use crate::{Error, Quant};

const TYPES: [(u64, &str, Element); 16] = [
    (0, "F32", Element::F32),
    (1, "F16", Element::F16),
    (30, "BF16", Element::Bf16),
    (2, "Q4_0", Element::Blocks(Quant::Q4_0)),
    (3, "Q4_1", Element::Blocks(Quant::Q4_1)),
    (6, "Q5_0", Element::Blocks(Quant::Q5_0)),
    (7, "Q5_1", Element::Blocks(Quant::Q5_1)),
    (8, "Q8_0", Element::Blocks(Quant::Q8_0)),
    (10, "Q2_K", Element::Blocks(Quant::Q2K)),
    (11, "Q3_K", Element::Blocks(Quant::Q3K)),
    (12, "Q4_K", Element::Blocks(Quant::Q4K)),
    (13, "Q5_K", Element::Blocks(Quant::Q5K)),
    (14, "Q6_K", Element::Blocks(Quant::Q6K)),
    (20, "IQ4_NL", Element::TableBlocks(TableQuant::Iq4Nl)),
    (23, "IQ4_XS", Element::TableBlocks(TableQuant::Iq4Xs)),
    (39, "MXFP4", Element::TableBlocks(TableQuant::Mxfp4)),
];
const MAX_TENSORS: usize = 1 << 20;
const MAX_EXPERTS: usize = 1 << 12;

fn unsupported_type(id: u64) -> String {
    let name = match id {
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        40 => "NVFP4",
        43 => "F8_E4M3",
        _ => &format!("of type {id}"),
    };
    format!(
        "is {name}; supported: {}; Q4_K_M and IQ4_XS files use only those",
        TYPES.map(|(_, name, _)| name).join(", ")
    )
}

pub(super) fn element(Entry { name, type_id, .. }: &Entry, file: &Path) -> Result<Element, Error> {
    let known = TYPES.iter().find(|(id, ..)| id == type_id).map(|&(.., element)| element);
    known.ok_or_else(|| Error::bad_file(file, format!("the tensor `{name}` {}", unsupported_type(*type_id))))
}

/// By the file's own names. A stack of experts becomes a tensor for each, named as older files name them.
pub(super) fn stored(parts: &[Header]) -> Result<Named, Error> {
    let mut named = Named::new();
    for (file, entry @ Entry { name, shape, start, .. }) in
        parts.iter().flat_map(|part| part.tensors.iter().map(|entry| (&part.file, entry)))
    {
        let bad = |problem: String| file.error(format!("the tensor `{name}` {problem}"));
        let element = element(entry, &file.path)?;
        let (values, size) = element.unit();
        let row_len = if shape.len() > 1 { shape[shape.len() - 1] } else { 1 };
        if !row_len.is_multiple_of(values) || shape.contains(&0) {
            return Err(bad(format!("has the shape {shape:?}, which its type cannot hold")));
        }
        let bytes = (shape.iter().fold(1u64, |len, &axis| len.saturating_mul(axis as u64)) / values as u64)
            .saturating_mul(size as u64);
        if start.saturating_add(bytes) > file.size {
            return Err(file.cut_off(&format!(" in the tensor `{name}`"), start.saturating_add(bytes)));
        }
        if named.len() > MAX_TENSORS {
            return Err(file.error(format!("it has over {MAX_TENSORS} tensors, with each expert counted")));
        }
        match (name.split_once("_exps."), &shape[..]) {
            (Some((stem, end)), &[experts @ ..=MAX_EXPERTS, rows, len]) => {
                named.extend((0..experts as u64).map(|expert| {
                    let start = start + bytes / experts as u64 * expert;
                    (format!("{stem}.{expert}.{end}"), Ok(Stored::new(file, start, element, &[rows, len]).into()))
                }))
            }
            _ => _ = named.insert(name.clone(), Ok(Stored::new(file, *start, element, shape).into())),
        }
    }
    Ok(named)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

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
