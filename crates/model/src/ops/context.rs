//! What an op is given to work with.

use tailrace_arch::ModelSpec;
use tailrace_backend::{Batch, Device, Error, Mixture};

use crate::rank::Rank;
use crate::weights::ShardWeights;

pub(crate) struct Context<'a, D: Device> {
    pub spec: &'a ModelSpec,
    pub batch: &'a Batch,
    /// The last op that writes to a cache reads all rows, and gives a result only for these. `sum` has no others.
    pub kept_rows: Option<&'a [usize]>,
    pub rank: Rank,
    pub device: &'a mut D,
    pub weights: &'a ShardWeights<D::Matrix, D::Vector>,
    /// The shard has one entry for each cache group.
    pub caches: &'a mut [Cache<D>],
    pub routings: &'a mut [(Mixture, D::Routing)],
    pub buffers: &'a mut Buffers<D>,
    /// The branch's input is `[row, hidden_size]`, as is `sum`.
    pub input: &'a D::Rows,
    pub sum: &'a mut D::Rows,
}

/// A shard's memory for one cache group.
pub(crate) enum Cache<D: Device> {
    Paged(D::KvCache),
    Conv(D::ConvStates),
    /// Other shards run all of the group's layers.
    Elsewhere,
}

/// Names activations that last only while one op runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Buffer {
    pub name: &'static str,
    pub width: usize,
    /// A matrix product reads this buffer.
    pub is_input: bool,
}

impl Buffer {
    pub fn input(name: &'static str, width: usize) -> Self {
        Self { name, width, is_input: true }
    }

    pub fn output(name: &'static str, width: usize) -> Self {
        Self { name, width, is_input: false }
    }
}

/// The ops' buffers are allocated once, with room for the largest step.
pub(crate) struct Buffers<D: Device> {
    keys: Vec<Buffer>,
    rows: Vec<D::Rows>,
}

impl<D: Device> Buffers<D> {
    pub fn new(device: &mut D, keys: Vec<Buffer>, max_rows: usize) -> Result<Self, Error> {
        let rows = keys.iter().map(|key| device.new_rows(max_rows, key.width, key.is_input));
        Ok(Self { rows: rows.collect::<Result<_, _>>()?, keys })
    }

    pub fn get<const N: usize>(&mut self, wanted: [Buffer; N]) -> [&mut D::Rows; N] {
        let index = |buffer| self.keys.iter().position(|&key| key == buffer).expect("the op has listed its buffers");
        self.rows.get_disjoint_mut(wanted.map(index)).expect("an op's buffers have different names")
    }
}
