//! A checkpoint's tensors, by name. They are read piece by piece, never whole, so loading holds no second copy.

pub(crate) mod blocks;
pub(crate) mod fields;
mod file;
mod pickle;
mod safetensors;
pub(crate) mod scaled;
pub(crate) mod stored;
mod tensor;
mod torch;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

pub(crate) use file::WeightFile;
use tailrace_arch::MatrixSpec;
pub use tensor::{Dtype, Tensor};

use self::stored::Element;
use crate::quantization::{Layer, Quantization, names_of_codes};
use crate::{Error, Files};

/// A tensor of a type that cannot be read is an error only if the model needs it.
pub(crate) type Named = HashMap<String, Result<Tensor, String>>;
type Reader = fn(PathBuf) -> Result<Named, Error>;

const FORMATS: [(&str, Reader); 2] = [("model.safetensors", safetensors::read), ("pytorch_model.bin", torch::read)];
/// transformers-neuronx saves a folder of this name, with a file for each tensor.
const SPLIT_FOLDER: &str = "pytorch_model.bin";

pub struct Tensors {
    model: String,
    named: Named,
    quantization: Option<Quantization>,
}

impl Tensors {
    pub(crate) fn new(model: &str, named: Named) -> Self {
        Self { model: model.to_owned(), named, quantization: None }
    }

    pub(crate) fn quantized_by(self, quantization: Option<Quantization>) -> Self {
        Self { quantization, ..self }
    }

    pub(crate) fn open(source: &Files) -> Result<Self, Error> {
        let found = |named| Ok(Self::new(source.name(), named));
        // A config may name its safetensors file, or their index.
        let named: Option<String> = source.config_or_empty("config.json")?.optional("transformers_weights")?;
        let formats = match &named {
            Some(name) => &[(name.trim_end_matches(".index.json"), safetensors::read as Reader)][..],
            None => &FORMATS,
        };
        for &(name, read) in formats {
            if let Some(index) = source.optional_config(&format!("{name}.index.json"))? {
                let files: HashMap<String, String> = index.required("weight_map")?;
                // Saving a sharded model again as one file leaves its index behind.
                let first = files.values().min().map(|first| source.file(first)).transpose()?;
                if first.flatten().is_some() || source.file(name)?.is_none() {
                    return found(read_listed(source, "", files, read)?);
                }
            }
            if name == SPLIT_FOLDER
                && let Some(index) = source.optional_config(&format!("{name}/key_to_filename.json"))?
            {
                let files = index.fields().keys().map(|key| Ok((key.clone(), index.required(key)?)));
                return found(read_listed(source, &format!("{name}/"), files.collect::<Result<_, Error>>()?, read)?);
            }
            if let Some(path) = source.file(name)? {
                return found(read(path)?);
            }
        }
        Err(source.lacks(named.as_deref().unwrap_or("model.safetensors or pytorch_model.bin, whole or in shards")))
    }

    /// Opens one file of either format.
    pub(crate) fn open_one(source: &Files, safetensors: &str, pickle: &str) -> Result<Self, Error> {
        for (name, read) in [(safetensors, safetensors::read as Reader), (pickle, torch::read)] {
            if let Some(path) = source.file(name)? {
                return Ok(Self::new(source.name(), read(path)?));
            }
        }
        Err(source.lacks(&format!("{safetensors} or {pickle}")))
    }

    /// Adds the tensors in a folder of the model, with the folder's name before their own.
    pub(crate) fn add_folder(&mut self, source: &Files, folder: &str) -> Result<(), Error> {
        let [safetensors, pickle] = FORMATS.map(|(name, _)| format!("{folder}/{name}"));
        let named = Self::open_one(source, &safetensors, &pickle)?.named;
        self.named.extend(named.into_iter().map(|(name, tensor)| (format!("{folder}.{name}"), tensor)));
        Ok(())
    }

    /// The names of all tensors, in order.
    pub(crate) fn names(&self) -> BTreeSet<&str> {
        self.named.keys().map(String::as_str).collect()
    }

    fn find(&self, name: &str) -> Option<&Result<Tensor, String>> {
        spellings(name).iter().find_map(|name| self.named.get(name))
    }

    /// Whether the checkpoint has the tensor `name`, or its codes.
    pub fn contains(&self, name: &str) -> bool {
        names_of_codes(name).any(|name| self.find(&name).is_some())
    }

    /// The tensor `name`, which must have this shape. A matrix may be quantised.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        match *shape {
            [rows, len] => self.matrix(name, [rows, len], false),
            _ => self.plain(name, shape),
        }
    }

    /// The tensor `name`, which must have the shape `stored`, as a matrix of the same values.
    pub fn reshaped(
        &self,
        name: &str,
        stored: &[usize],
        shape: [usize; 2],
        is_transposed: bool,
    ) -> Result<Tensor, Error> {
        let shape = if is_transposed { [shape[1], shape[0]] } else { shape };
        let array = self.plain(name, stored)?.as_stored().and_then(|array| array.clone().reshaped(&shape));
        let matrix = Tensor::from(array.ok_or_else(|| self.unusable(name, "is not stored in order; save it again"))?);
        Ok(if is_transposed { matrix.transposed() } else { matrix })
    }

    /// The matrix `name`, whatever its size.
    pub(crate) fn any_matrix(&self, name: &str) -> Result<Tensor, Error> {
        match self.find(name).and_then(|tensor| tensor.as_ref().ok()).map(Tensor::shape) {
            Some(shape) if shape.len() != 2 || shape.contains(&0) => Err(self.unusable(name, "is not a matrix")),
            shape => self.plain(name, shape.unwrap_or_default()),
        }
    }

    /// Fails if the checkpoint has the integers `name`, and they are not `expected`, as far as an f32 can tell.
    pub fn check_integers(&self, name: &str, expected: &[u64]) -> Result<(), Error> {
        let Some(Ok(tensor)) = self.find(name) else { return Ok(()) };
        let stored = (tensor.shape() == [expected.len()]).then(|| tensor.to_vec()).transpose();
        match stored.map_err(Error::io(tensor.path()))? {
            Some(stored) if stored.iter().copied().eq(expected.iter().map(|&value| value as f32)) => Ok(()),
            _ => Err(self.unusable(name, "is not what config.json implies; use the config that it was saved with")),
        }
    }

    /// The matrix `name` as `[out_features, in_features]`, though it may be stored transposed.
    pub fn matrix(&self, name: &str, shape: [usize; 2], is_transposed: bool) -> Result<Tensor, Error> {
        self.layer(name, shape, is_transposed, None)
    }

    /// One of a matrix's parts, if the file has it cut out, in order and transposed just as the matrix takes it.
    pub fn ready_part(&self, matrix: &MatrixSpec, index: usize) -> Result<Option<Tensor>, Error> {
        let name = part_name(matrix, index);
        let shape = [matrix.adjoint_len.unwrap_or(matrix.parts[index].out_features()), matrix.in_features];
        self.named.contains_key(&name).then(|| self.plain(&name, &shape)).transpose()
    }

    /// One expert's `[out_features, in_features]` of the tensor `name`, which holds all of a layer's experts.
    pub fn expert(&self, name: &str, expert: usize, shape: [usize; 3], is_transposed: bool) -> Result<Tensor, Error> {
        let [experts, out_features, in_features] = shape;
        self.layer(name, [out_features, in_features], is_transposed, Some((expert, experts)))
    }

    fn layer(
        &self,
        name: &str,
        shape: [usize; 2],
        is_transposed: bool,
        expert: Option<(usize, usize)>,
    ) -> Result<Tensor, Error> {
        if let Some(quantization) = &self.quantization {
            let find = &|name: &str| match self.find(name)? {
                Ok(tensor) => tensor.as_stored().cloned().map(Ok),
                Err(problem) => Some(Err(problem.clone())),
            };
            let layer = Layer { quantization, name, shape, is_transposed, expert, find };
            if let Some(scaled) = layer.assemble().map_err(|problem| self.unusable(name, &problem))? {
                return Ok(Tensor::scaled(scaled, shape[0]));
            }
        }
        let [rows, len] = if is_transposed { [shape[1], shape[0]] } else { shape };
        let stored = match expert {
            Some((expert, experts)) => self.plain(name, &[experts, rows, len])?.slice(expert),
            None => self.plain(name, &[rows, len])?,
        };
        Ok(if is_transposed { stored.transposed() } else { stored })
    }

    /// A tensor that needs no other to be read.
    fn plain(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let tensor = self.find(name).ok_or_else(|| Error::Missing(format!("{} has no tensor `{name}`", self.model)))?;
        let tensor = tensor.as_ref().map_err(|problem| self.unusable(name, problem))?;
        if let Some(
            element @ (Element::E4m3 | Element::E8m0 | Element::U8 | Element::I8 | Element::I32 | Element::I64),
        ) = tensor.as_stored().map(|stored| stored.element)
        {
            let problem = format!("is {element:?}, which only a matrix with a `quantization_config` may be");
            return Err(self.unusable(name, &problem));
        }
        if tensor.shape() != shape {
            let problem =
                format!("the tensor `{name}` has the shape {:?}, and the config implies {shape:?}", tensor.shape());
            return Err(Error::bad_file(tensor.path(), problem));
        }
        Ok(tensor.clone())
    }

    fn unusable(&self, name: &str, problem: &str) -> Error {
        Error::bad_file(&self.model, format!("the tensor `{name}` {problem}"))
    }
}

/// transformers also takes a name without its base model's prefix, inside a model that reads images, or as TensorFlow
/// had it.
pub(crate) fn spellings(name: &str) -> [String; 8] {
    // Without its prefix, an MTP head's tensor would have the name of one of the model's.
    let bare = name.split_once('.').filter(|&(prefix, _)| prefix != "mtp").map_or(name, |(_, bare)| bare);
    let flat_tower = |name: &str| name.replace("vision_tower.vision_model.", "vision_tower.");
    [
        name.to_owned(),
        bare.to_owned(),
        format!("language_model.{name}"),
        format!("model.language_model.{bare}"),
        format!("model.text_model.{bare}"),
        flat_tower(name),
        flat_tower(bare),
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"),
    ]
}

/// The name of what [`Tensors::ready_part`] gives.
pub(crate) fn part_name(matrix: &MatrixSpec, index: usize) -> String {
    format!("{} (part {index})", matrix.original_name())
}

/// Takes each tensor from the file that an index names for it.
fn read_listed(source: &Files, folder: &str, files: HashMap<String, String>, read: Reader) -> Result<Named, Error> {
    let (mut names_by_file, mut named) = (BTreeMap::<_, Vec<_>>::new(), Named::new());
    for (name, file) in files {
        names_by_file.entry(format!("{folder}{file}")).or_default().push(name);
    }
    for (path, (file, names)) in
        source.require_all(&Vec::from_iter(names_by_file.keys().map(String::as_str)))?.into_iter().zip(&names_by_file)
    {
        let mut held = read(path)?;
        for name in names {
            let tensor = held.remove(name).or_else(|| held.remove(torch::BARE_TENSOR));
            named.insert(
                name.clone(),
                tensor.unwrap_or_else(|| Err(format!("is not in {file}, though the index says so"))),
            );
        }
    }
    Ok(named)
}
