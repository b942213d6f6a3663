//! A model's weights, located and of the right shapes, and their way onto devices.

use tailrace_arch::ModelSpec;
use tailrace_backend::{Backend, Capacity, Device};
use tailrace_kernels::{Cpu, Matrix, Rows};

use super::find::Found;
use super::pack::Packer;
use super::plan::Outline;
use crate::compiled::Compiled;
use crate::hardware::{Hardware, Load};
use crate::rank::Rank;
use crate::runner::Runner;
use crate::shard::Shard;
use crate::table::Table;
use crate::weights::{ShardWeights, Weight};
use crate::{Error, Precision};

pub(super) struct Located<'a> {
    pub spec: &'a ModelSpec,
    pub weights: Stored<'a>,
}

pub(super) enum Stored<'a> {
    Checkpoint(Found, Precision),
    Compiled(&'a Compiled),
}

impl<'a> Located<'a> {
    pub fn precision(&self) -> Precision {
        match &self.weights {
            Stored::Checkpoint(_, precision) => *precision,
            Stored::Compiled(compiled) => compiled.precision,
        }
    }

    pub fn outline(&self) -> Result<Outline<'a>, Error> {
        let shapes = match &self.weights {
            Stored::Checkpoint(found, precision) => found.matrices().map(|matrix| matrix.shape(*precision)).collect(),
            Stored::Compiled(compiled) => {
                self.spec.matrices().map(|matrix| compiled.shape(matrix)).collect::<Result<_, _>>()?
            }
        };
        Ok(Outline { spec: self.spec, shapes })
    }

    /// Puts a shard on each of the devices.
    pub fn load<H: Hardware<Device: 'static>>(
        self,
        devices: Vec<H::Device>,
        mut cpu: Cpu,
        capacity: Capacity,
    ) -> Result<Box<dyn Backend>, Error> {
        match self.weights {
            Stored::Checkpoint(found, precision) => {
                let mut packer = Packer::new(self.spec, &found, precision, &mut cpu)?;
                packer.in_passing = (H::Device::IS_GPU || devices.len() > 1).then_some(H::packed_as);
                deal(self.spec, |index| packer.pack(&found.weights[index]), found.tables(), devices, capacity)
            }
            Stored::Compiled(compiled) => {
                compiled.verify(&mut cpu)?;
                let tables = self.spec.weights.iter().map(|weight| compiled.table(weight)).collect::<Result<_, _>>()?;
                deal(self.spec, |index| compiled.weight(&self.spec.weights[index]), tables, devices, capacity)
            }
        }
    }
}

/// Takes one whole weight of the table at a time, and leaves each device its piece of it.
fn deal<D: Load + 'static>(
    spec: &ModelSpec,
    mut packed: impl FnMut(usize) -> Result<Weight<Matrix, Rows>, Error>,
    tables: Vec<Option<Table>>,
    mut devices: Vec<D>,
    capacity: Capacity,
) -> Result<Box<dyn Backend>, Error> {
    let ranks = Vec::from_iter(Rank::all(devices.len()));
    let mut dealt = Vec::from_iter(ranks.iter().map(|_| Vec::new()));
    for (index, weight_spec) in spec.weights.iter().enumerate() {
        if tables[index].is_some() {
            dealt.iter_mut().for_each(|weights| weights.push(None));
            continue;
        }
        let whole = packed(index)?;
        for ((rank, device), weights) in ranks.iter().zip(&mut devices).zip(&mut dealt) {
            weights.push(match &whole {
                Weight::Vector(vector) => Some(Weight::Vector(device.load_vector(vector)?)),
                Weight::Matrix(matrix) => {
                    let piece = weight_spec.as_matrix().and_then(|matrix| rank.piece(matrix));
                    piece.map(|piece| device.load_matrix(matrix, &piece)).transpose()?.map(Weight::Matrix)
                }
            });
        }
    }
    let parts = devices.into_iter().zip(ranks).zip(dealt);
    let shards = parts.map(|((device, rank), held)| {
        Shard::new(device, spec, rank, ShardWeights { held, tables: tables.clone() }, &capacity)
    });
    let shards = shards.collect::<Result<_, _>>()?;
    Ok(Box::new(Runner::new(spec, capacity, shards)?))
}
