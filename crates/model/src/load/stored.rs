//! A model's weights, located and of the right shapes, and their way onto devices.

use std::collections::HashMap;

use tailrace_arch::{MatrixSpec, ModelSpec, Role};
use tailrace_backend::Device;
use tailrace_kernels::{Cpu, Matrix, Rows};

use super::find::Found;
use super::pack::Packer;
use super::plan::Outline;
use crate::compiled::Compiled;
use crate::hardware::{Hardware, Load};
use crate::rank::Rank;
use crate::table::Table;
use crate::weights::{ShardWeights, Weight};
use crate::{Error, Precision};

pub(super) struct Located<'a> {
    pub spec: &'a ModelSpec,
    pub weights: Stored<'a>,
}

pub(super) enum Stored<'a> {
    Checkpoint(Found, Precision),
    Compiled(&'a Compiled, Precision),
}

/// Each shard's part of the matrices with a row for each token, by name. A model's drafter takes its from here.
pub(super) type Vocabularies<D> = HashMap<String, Vec<Option<<D as Device>::Matrix>>>;

/// Each shard's part of a model's weights.
pub(super) type Dealt<D> = Vec<ShardWeights<<D as Device>::Matrix, <D as Device>::Vector>>;

impl<'a> Located<'a> {
    pub fn precision(&self) -> Precision {
        match &self.weights {
            Stored::Checkpoint(_, precision) | Stored::Compiled(_, precision) => *precision,
        }
    }

    pub fn outline(&self) -> Result<Outline<'a>, Error> {
        let shapes = match &self.weights {
            Stored::Checkpoint(found, precision) => found.matrices().map(|matrix| matrix.shape(*precision)).collect(),
            Stored::Compiled(compiled, _) => {
                self.spec.matrices().map(|matrix| compiled.shape(matrix)).collect::<Result<_, _>>()?
            }
        };
        Ok(Outline { spec: self.spec, shapes })
    }

    /// What is to be packed and at which precision, unless it is compiled already.
    pub fn in_checkpoint(&self) -> Option<(&'a ModelSpec, &Found, Precision)> {
        let Stored::Checkpoint(found, precision) = &self.weights else { return None };
        Some((self.spec, found, *precision))
    }

    /// Checks every tensor of a compiled model, those of its drafters too.
    pub fn verify(&self, cpu: &Cpu) -> Result<(), Error> {
        match &self.weights {
            Stored::Checkpoint(..) => Ok(()),
            Stored::Compiled(compiled, _) => compiled.verify(&mut cpu.with_same_threads()),
        }
    }

    /// Puts a part of the weights on each of the devices.
    pub fn deal<H: Hardware>(
        &self,
        devices: &mut [H::Device],
        cpu: &Cpu,
        vocabularies: &mut Vocabularies<H::Device>,
    ) -> Result<Dealt<H::Device>, Error> {
        let spec = self.spec;
        match &self.weights {
            Stored::Checkpoint(found, precision) => {
                let mut cpu = cpu.with_same_threads();
                let mut packer = Packer::new(spec, found, *precision, &mut cpu)?;
                packer.in_passing = (H::Device::IS_GPU || devices.len() > 1).then_some(H::packed_as);
                deal(spec, |index| packer.pack(&found.weights[index]), found.tables(), devices, vocabularies)
            }
            Stored::Compiled(compiled, _) => {
                let tables = spec.weights.iter().map(|weight| compiled.table(weight)).collect::<Result<_, _>>()?;
                deal(spec, |index| compiled.weight(&spec.weights[index]), tables, devices, vocabularies)
            }
        }
    }
}

/// Takes one whole weight of the table at a time, and leaves each device its piece of it.
fn deal<D: Load>(
    spec: &ModelSpec,
    mut packed: impl FnMut(usize) -> Result<Weight<Matrix, Rows>, Error>,
    tables: Vec<Option<Table>>,
    devices: &mut [D],
    vocabularies: &mut Vocabularies<D>,
) -> Result<Dealt<D>, Error> {
    let ranks = Vec::from_iter(Rank::all(devices.len()));
    let mut dealt = Vec::from_iter(ranks.iter().map(|_| Vec::new()));
    for (index, weight_spec) in spec.weights.iter().enumerate() {
        if tables[index].is_some() {
            dealt.iter_mut().for_each(|weights| weights.push(None));
            continue;
        }
        let vocabulary = weight_spec.as_matrix().filter(|it| it.role == Role::Vocabulary).map(MatrixSpec::name);
        if let Some(parts) = vocabulary.as_ref().and_then(|name| vocabularies.get(name)) {
            dealt.iter_mut().zip(parts).for_each(|(weights, part)| weights.push(part.clone().map(Weight::Matrix)));
            continue;
        }
        let whole = packed(index)?;
        for ((rank, device), weights) in ranks.iter().zip(&mut *devices).zip(&mut dealt) {
            weights.push(match &whole {
                Weight::Vector(vector) => Some(Weight::Vector(device.load_vector(vector)?)),
                Weight::Matrix(matrix) => {
                    let piece = weight_spec.as_matrix().and_then(|matrix| rank.piece(matrix));
                    piece.map(|piece| device.load_matrix(matrix, &piece)).transpose()?.map(Weight::Matrix)
                }
            });
        }
        if let Some(name) = vocabulary {
            let part = |weights: &Vec<Option<Weight<D::Matrix, _>>>| weights[index].as_ref()?.as_matrix().cloned();
            vocabularies.insert(name, dealt.iter().map(part).collect());
        }
    }
    devices.iter_mut().try_for_each(D::finish)?;
    Ok(dealt.into_iter().map(|held| ShardWeights { held, tables: tables.clone() }).collect())
}
