//! A model's weights, located and of the right shapes, and their way onto devices.

use tailrace_checkpoint::ModelSpec;
use tailrace_kernels::{Cpu, Matrix, Piece, Rows};

use crate::compiled::Compiled;
use crate::decoder::Decoder;
use crate::device::{Device, Hardware, Load};
use crate::pack::{Found, Packer};
use crate::plan::Outline;
use crate::shard::Shard;
use crate::share::Share;
use crate::weights::{Convert, Weights};
use crate::{Backend, Capacity, Error, Precision};

pub(crate) struct Located<'a> {
    pub spec: &'a ModelSpec,
    pub weights: Stored<'a>,
}

pub(crate) enum Stored<'a> {
    Checkpoint(Box<Found>, Precision),
    Compiled(&'a Compiled),
}

impl<'a> Located<'a> {
    /// As a CPU holds them.
    pub fn bytes(&self) -> usize {
        match &self.weights {
            Stored::Checkpoint(found, precision) => found.bytes(*precision),
            Stored::Compiled(compiled) => compiled.bytes(),
        }
    }

    pub fn precision(&self) -> Precision {
        match &self.weights {
            Stored::Checkpoint(_, precision) => *precision,
            Stored::Compiled(compiled) => compiled.precision,
        }
    }

    pub fn outline(&self) -> Result<Outline<'a>, Error> {
        let shapes = match &self.weights {
            Stored::Checkpoint(found, precision) => found.map(|matrix| Ok(matrix.shape(*precision))),
            Stored::Compiled(compiled) => Weights::of(self.spec).map(|matrix| compiled.shape(matrix)),
        };
        Ok(Outline { spec: self.spec, shapes: shapes? })
    }

    /// With a shard on each of the devices.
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
                deal(self.spec, &found, &mut packer, devices, capacity)
            }
            Stored::Compiled(mut compiled) => {
                compiled.verify(&mut cpu)?;
                deal(self.spec, &Weights::of(self.spec), &mut compiled, devices, capacity)
            }
        }
    }
}

/// Packs one layer at a time, whole, and leaves each device its piece of it.
fn deal<M, V, D: Load + 'static>(
    spec: &ModelSpec,
    weights: &Weights<M, V>,
    packer: &mut impl Convert<M, V, Matrix = Matrix, Vector = Rows>,
    mut devices: Vec<D>,
    capacity: Capacity,
) -> Result<Box<dyn Backend>, Error> {
    let shares = Share::all(spec, devices.len());
    let mut dealt = Vec::from_iter(shares.iter().map(|_| Vec::new()));
    for layer in &weights.layers {
        let whole = layer.convert(packer)?;
        for ((share, device), layers) in shares.iter().zip(&mut devices).zip(&mut dealt) {
            layers.push(share.of(spec, &whole).convert(&mut Onto(device))?);
        }
    }
    let ends = weights.ends.convert(packer)?.convert(&mut Onto(&mut devices[0]))?;
    let parts = devices.into_iter().zip(shares.iter().enumerate()).zip(dealt);
    let shards = parts.map(|((device, share), layers)| Shard::new(device, spec, share, layers, capacity));
    Ok(Box::new(Decoder::new(spec, capacity, ends, shards.collect::<Result<_, _>>()?)?))
}

struct Onto<'a, D>(&'a mut D);

impl<D: Load> Convert<(&Matrix, Piece), &Rows> for Onto<'_, D> {
    type Matrix = D::Matrix;
    type Vector = D::Vector;

    fn matrix(&mut self, (whole, piece): &(&Matrix, Piece)) -> Result<D::Matrix, Error> {
        self.0.load_matrix(whole, piece)
    }

    fn vector(&mut self, vector: &&Rows) -> Result<D::Vector, Error> {
        self.0.load_vector(vector)
    }
}

impl<D: Load> Convert<Matrix, Rows> for Onto<'_, D> {
    type Matrix = D::Matrix;
    type Vector = D::Vector;

    fn matrix(&mut self, whole: &Matrix) -> Result<D::Matrix, Error> {
        self.0.load_matrix(whole, &Piece::Whole)
    }

    fn vector(&mut self, vector: &Rows) -> Result<D::Vector, Error> {
        self.0.load_vector(vector)
    }
}
