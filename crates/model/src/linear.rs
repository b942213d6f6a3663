//! A shard's linear layers, as one batch sees them: each row's product gains the update of that row's adapter.

use tailrace_arch::WeightId;
use tailrace_backend::{AdapterWeights, Batch, Device, Epilogue, Grouping};

use crate::weights::ShardWeights;

/// What [`AdapterWeights`] are.
pub(crate) struct Adapter<LowRank> {
    /// `[shard, weight]`.
    pub updates: Vec<Vec<Option<LowRank>>>,
    /// The same for the vision tower, if the adapter changes that.
    pub tower: Option<AdapterWeights>,
}

pub(crate) struct Linears<'a, D: Device> {
    pub weights: &'a ShardWeights<D::Matrix, D::Vector>,
    pub batch: &'a Batch,
    /// The shard's index in an adapter's updates. It is `None` if no row has an adapter, or the shard takes none.
    pub shard: Option<usize>,
    /// An input with fewer rows than the batch has these of them.
    pub kept_rows: &'a [usize],
}

impl<'a, D: Device> Linears<'a, D> {
    pub fn project(&self, device: &mut D, x: &D::Rows, id: WeightId, epilogue: Epilogue, out: &mut D::Rows) {
        self.adapt(device, x, Grouping::Even(1), |_| id);
        device.project(x, self.weights.matrix(id), epilogue, out);
    }

    /// See [`Device::project_in_f32`].
    pub fn project_in_f32(&self, device: &mut D, x: &D::Rows, id: WeightId, epilogue: Epilogue, out: &mut D::Rows) {
        self.adapt(device, x, Grouping::Even(1), |_| id);
        device.project_in_f32(x, self.weights.matrix(id), epilogue, out);
    }

    /// See [`Device::project_groups`].
    pub fn project_groups(
        &self,
        device: &mut D,
        x: &D::Rows,
        grouping: Grouping<'_, D::Routing>,
        id_of: impl Fn(usize) -> WeightId + Sync,
        epilogue: Epilogue,
        out: &mut D::Rows,
    ) {
        self.adapt(device, x, grouping, &id_of);
        let weights = self.weights;
        device.project_groups(x, grouping, |group| weights.matrix(id_of(group)), epilogue, out);
    }

    fn adapt(
        &self,
        device: &mut D,
        x: &D::Rows,
        grouping: Grouping<'_, D::Routing>,
        id_of: impl Fn(usize) -> WeightId,
    ) {
        let Self { batch, kept_rows, shard: Some(shard), .. } = *self else { return };
        let adapter_of = |token: usize, num_tokens: usize| {
            let row = if num_tokens == batch.tokens().len() { token } else { kept_rows[token] };
            batch.segments()[batch.segment_of(row)].adapter.as_ref()
        };
        let update_of = |adapter: &'a AdapterWeights, group: usize| {
            let adapter: &Adapter<D::LowRank> = adapter.downcast_ref().expect("the back end's own loader made it");
            adapter.updates[shard][id_of(group).0].as_ref()
        };
        device.adapt(x, grouping, adapter_of, update_of);
    }
}
