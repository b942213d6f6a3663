//! Finds the arrays that make up one quantised layer, and checks that they agree with each other and with the config.

use std::sync::Arc;

use tailrace_backend::scheme::Levels;

use super::config::{Method, Quantization};
use crate::tensors::fields::{Fields, Packing};
use crate::tensors::scaled::Scaled;
use crate::tensors::stored::{Element, Stored};

/// An array's name is that of the weights with one of these after it. One that starts with a dot replaces `.weight`.
const CODES: [&str; 4] = ["", "_packed", "_blocks", ".qweight"];
const SCALES: [&str; 7] = ["_scale_inv", "_scale", "_scales", "_weight_scale", ".scales", ".qscale_weight", ".scale"];
/// NVFP4's scale for the whole tensor: ModelOpt's multiplies, and compressed-tensors' divides.
const MULTIPLIERS: [&str; 2] = ["_scale_2", "_weight_scale_2"];
const DIVISORS: [&str; 1] = ["_global_scale"];
const ZEROS: [&str; 2] = ["_zero_point", ".qzeros"];
const GROUP_INDICES: [&str; 2] = ["_g_idx", ".g_idx"];
const MX_GROUP: usize = 32;
const NVFP4_GROUP: usize = 16;

/// What is wrong with a layer, as the rest of a sentence that begins with its name.
type Problem = String;

/// The names that the codes of the weights `name` may have.
pub(crate) fn names_of_codes(name: &str) -> impl Iterator<Item = String> {
    CODES.into_iter().map(move |suffix| with_suffix(name, suffix))
}

fn with_suffix(name: &str, suffix: &str) -> String {
    let stem = name.strip_suffix(".weight").filter(|_| suffix.starts_with('.'));
    format!("{}{suffix}", stem.unwrap_or(name))
}

pub(crate) struct Layer<'a> {
    pub quantization: &'a Quantization,
    /// The name that the weights would have if they were not quantised.
    pub name: &'a str,
    /// `[out_features, in_features]`.
    pub shape: [usize; 2],
    /// Unless the method has its own order, the arrays are stored with the input features first.
    pub is_transposed: bool,
    /// Which expert this is and of how many, if each array holds all of a layer's experts.
    pub expert: Option<(usize, usize)>,
    pub find: &'a dyn Fn(&str) -> Option<Result<Stored, Problem>>,
}

impl Layer<'_> {
    /// `None` if the layer is missing, or was left in floats.
    pub fn assemble(&self) -> Result<Option<Scaled>, Problem> {
        let is_float = |array: Stored| matches!(array.element, Element::Bf16 | Element::F16 | Element::F32);
        if (self.find)(self.name).is_some_and(|weights| weights.is_ok_and(is_float)) {
            return Ok(None);
        }
        let Some(codes) = self.array(&CODES)? else { return Ok(None) };
        if self.array(&[".pre_quant_scale"])?.is_some() {
            return Err("has a `pre_quant_scale`, which is not supported".to_owned());
        }
        let scales = self.scales()?;
        let (levels, codes) = self.codes(codes, scales.element)?;
        let tile = self.tile(&scales, levels)?;
        Ok(Some(Scaled {
            name: self.name.to_owned(),
            in_features: self.shape[1],
            levels,
            zeros: self.zeros(levels, [scales.shape[0], scales.shape[1]])?,
            factors: self.factors(scales.element)?,
            input_order: self.input_order(tile[1])?,
            codes,
            scales,
            tile,
        }))
    }

    /// The first array that exists under one of these suffixes, or this expert's part of it.
    fn array(&self, suffixes: &[&str]) -> Result<Option<Stored>, Problem> {
        let mut names = suffixes.iter().map(|suffix| with_suffix(self.name, suffix));
        let Some((array, name)) = names.find_map(|name| Some(((self.find)(&name)?, name))) else { return Ok(None) };
        let array = array.map_err(|problem| format!("is in `{name}`, which {problem}"))?;
        match (self.expert, &array.shape[..]) {
            (None, _) | (_, [] | [1]) => Ok(Some(array)),
            (Some((expert, experts)), &[found, ..]) if found == experts => Ok(Some(array.slice(expert))),
            (Some((_, experts)), shape) => Err(format!("has {experts} experts, and `{name}` has the shape {shape:?}")),
        }
    }

    /// Views an array with the output features first.
    fn by_outputs(&self, array: Stored) -> Stored {
        let has_inputs_first = self.is_transposed || self.quantization.method != Method::Rows;
        if has_inputs_first && array.shape.len() == 2 { array.transposed() } else { array }
    }

    /// The scales, as `[tiles along the outputs, tiles along the inputs]`.
    fn scales(&self) -> Result<Stored, Problem> {
        let scales = self.array(&SCALES)?.ok_or("is quantised, and has no scales")?;
        if matches!(scales.element, Element::I8 | Element::I32 | Element::I64) {
            return Err(format!("has scales of the type {:?}", scales.element));
        }
        let unusable = format!("has scales of the shape {:?}", scales.shape);
        match scales.shape[..] {
            [] => scales.reshaped(&[1, 1]),
            [rows] => scales.reshaped(&[rows, 1]),
            [rows, 1, columns, 1] => scales.reshaped(&[rows, columns]),
            [_, _] if self.is_in_mx_blocks() => Some(scales),
            [_, _] => Some(self.by_outputs(scales)),
            _ => None,
        }
        .ok_or(unusable)
    }

    /// gpt-oss has its MXFP4 experts with the output features first, though its floats have them last.
    fn is_in_mx_blocks(&self) -> bool {
        (self.find)(&with_suffix(self.name, "_blocks")).is_some()
    }

    fn codes(&self, array: Stored, scales: Element) -> Result<(Levels, Fields), Problem> {
        let stored_shape = array.shape.clone();
        let array = match array.shape[..] {
            [rows, blocks, bytes] if self.is_in_mx_blocks() => {
                array.clone().reshaped(&[rows, blocks * bytes]).unwrap_or(array)
            }
            _ => self.by_outputs(array),
        };
        let is_awq = self.quantization.method == Method::Awq;
        let is_packed = |bits: &u8| self.quantization.bits.contains(&usize::from(*bits));
        let candidates = match (array.element, scales) {
            (Element::E4m3, _) => vec![Levels::E4m3],
            (Element::U8, _) | (Element::I8, Element::E8m0 | Element::U8) => vec![Levels::E2m1],
            (Element::I8, _) => vec![Levels::Integer(8)],
            (Element::I32, _) if is_awq => vec![Levels::Integer(4)],
            (Element::I32, _) => Levels::INTEGER_BITS.into_iter().filter(is_packed).map(Levels::Integer).collect(),
            (other, _) => return Err(format!("has codes of the type {other:?}")),
        };
        let packing = if is_awq && array.element == Element::I32 { Packing::Awq } else { Packing::AlongRows };
        let as_fields = |levels: Levels| Fields {
            addend: if array.element == Element::I8 { levels.zero() } else { 0 },
            ..Fields::new(array.clone(), levels.bits(), packing)
        };
        let mut readings = candidates.into_iter().map(|levels| (levels, as_fields(levels)));
        readings.find(|(_, fields)| self.holds(fields, self.shape)).ok_or_else(|| {
            format!("has codes of the shape {stored_shape:?}, and the config implies {:?} weights", self.shape)
        })
    }

    fn holds(&self, fields: &Fields, shape: [usize; 2]) -> bool {
        let fills_words = fields.packing != Packing::Awq || shape[0].is_multiple_of(8);
        fills_words && fields.array.shape == fields.array_shape(shape)
    }

    /// How many output and input features share a scale.
    fn tile(&self, scales: &Stored, levels: Levels) -> Result<[usize; 2], Problem> {
        let [rows, len] = self.shape;
        let [stated_heights, stated_widths] = &self.quantization.tile_sides;
        let fixed = match (levels, scales.element) {
            (Levels::E2m1, Element::E4m3) => Some(NVFP4_GROUP),
            (_, Element::E8m0 | Element::U8) => Some(MX_GROUP),
            _ => None,
        };
        // Fused experts may have one scale for the gate, and one for what it gates.
        let half = self.expert.map(|_| rows.div_ceil(2));
        let mut heights = [rows, 1].into_iter().chain(stated_heights.iter().copied()).chain(half);
        let mut widths = [len].into_iter().chain(fixed).chain(stated_widths.iter().copied());
        let height = heights.find(|&height| rows.div_ceil(height) == scales.shape[0]);
        let width = widths.find(|&width| len.div_ceil(width) == scales.shape[1]);
        height.zip(width).map(Into::into).ok_or_else(|| {
            let (tiles, groups) = (&scales.shape, Vec::from_iter(stated_widths));
            format!("has {tiles:?} scales for {:?} weights, and the config has groups of {groups:?}", self.shape)
        })
    }

    fn zeros(&self, levels: Levels, tiles: [usize; 2]) -> Result<Option<Fields>, Problem> {
        let Levels::Integer(bits) = levels else { return Ok(None) };
        let method = self.quantization.method;
        let Some(array) = self.array(&ZEROS)? else {
            return if self.quantization.needs_zeros { Err("has no zero points".to_owned()) } else { Ok(None) };
        };
        let unusable =
            format!("has {:?} zero points of the shape {:?}, for {tiles:?} scales", array.element, array.shape);
        let fields = match (array.element, method) {
            // A signed zero point is shifted as the codes are.
            (Element::I8, _) => {
                let array = array.reshaped(&tiles).ok_or_else(|| unusable.clone())?;
                Fields { addend: levels.zero(), ..Fields::new(array, 8, Packing::AlongRows) }
            }
            (Element::I32, Method::Awq) => Fields::new(self.by_outputs(array), bits, Packing::Awq),
            (Element::I32, Method::Gptq { zero_addend }) => {
                Fields { addend: zero_addend, ..Fields::new(self.by_outputs(array), bits, Packing::AcrossRows) }
            }
            (Element::I32, Method::Rows) => Fields::new(array, bits, Packing::AcrossRows),
            _ => return Err(unusable),
        };
        if self.holds(&fields, tiles) { Ok(Some(fields)) } else { Err(unusable) }
    }

    /// NVFP4's scales for the tensor, and how many rows each is for.
    fn factors(&self, scales: Element) -> Result<(Vec<f32>, usize), Problem> {
        let rows = self.shape[0];
        let (array, divides) = match (self.array(&MULTIPLIERS)?, self.array(&DIVISORS)?, scales) {
            (Some(array), None, Element::E4m3) => (array, false),
            (None, Some(array), Element::E4m3) => (array, true),
            (_, _, Element::E4m3) => return Err("has E4M3 scales, and not one scale for the whole tensor".to_owned()),
            (None, None, _) => return Ok((vec![1.0], rows)),
            _ => return Err(format!("has a scale for the whole tensor, beside scales of the type {scales:?}")),
        };
        let count = array.shape.iter().product::<usize>().clamp(1, 2);
        let factors = values(array, count, "scales for the whole tensor")?;
        let factors = Vec::from_iter(factors.into_iter().map(|factor| if divides { 1.0 / factor } else { factor }));
        match factors.iter().all(|factor| factor.is_finite()) {
            true => Ok((factors, rows.div_ceil(count))),
            false => Err("has a scale for the whole tensor that is no number".to_owned()),
        }
    }

    /// GPTQ's act-order quantises the inputs in order of importance, and notes which group each fell into.
    fn input_order(&self, group: usize) -> Result<Option<Arc<[u32]>>, Problem> {
        let Some(array) = self.array(&GROUP_INDICES)? else {
            return if self.quantization.needs_group_indices { Err("has no `g_idx`".to_owned()) } else { Ok(None) };
        };
        let groups = values(array, self.shape[1], "group indices")?;
        // compressed-tensors leaves them so when it has not reordered.
        if groups.iter().all(|&group| group == -1.0) {
            return Ok(None);
        }
        let mut order = Vec::from_iter(0..groups.len() as u32);
        order.sort_by(|&a, &b| groups[a as usize].total_cmp(&groups[b as usize]));
        if order.iter().enumerate().any(|(place, &input)| groups[input as usize] != (place / group) as f32) {
            return Err(format!("has a `g_idx` that does not put {group} inputs into each group"));
        }
        Ok((!order.is_sorted()).then(|| order.into()))
    }
}

/// Reads a small array, which must have `count` values.
fn values(array: Stored, count: usize, what: &str) -> Result<Vec<f32>, Problem> {
    let unusable = format!("has {what} of the shape {:?}, where {count} are needed", array.shape);
    let mut values = vec![0.0; count];
    let row = array.reshaped(&[1, count]).ok_or(unusable)?;
    row.read_part(0, 0, &mut values).map_err(|error| format!("has {what} that cannot be read: {error}"))?;
    Ok(values)
}
