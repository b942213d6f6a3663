//! The settings of a sparse mixture of experts.

use tailrace_backend::Mixture;

use super::mlp::MlpConfig;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_EXPERTS_IN_ALL_LAYERS};
use crate::spec::{Moe, Op};
use crate::weights::{FusedExperts, MatrixSpec, RowOrder, Sharding};

pub(crate) struct MoeConfig {
    /// Within a layer, the router is `{prefix}.gate`, and an expert's tensors begin with `{prefix}.experts.{index}.`.
    pub prefix: &'static str,
    pub mixture: Mixture,
    pub expert: MlpConfig,
}

impl MoeConfig {
    /// Each expert is like `expert`, and a token's weights are renormalised.
    pub fn read(config: &Config, model: &Builder, expert: MlpConfig) -> Result<Self, Error> {
        let experts =
            config.size("num_local_experts", None, MAX_COUNT.min(MAX_EXPERTS_IN_ALL_LAYERS / model.num_layers))?;
        let active = config.size("num_experts_per_tok", None, experts)?;
        Ok(Self { prefix: "mlp", mixture: Mixture { experts, active, renormalises: true }, expert })
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let Self { prefix, mixture, .. } = *self;
        let router = model.small_matrix(layer.name(&format!("{prefix}.gate")), mixture.experts);
        let router = model.matrix(MatrixSpec { sharding: Sharding::Replicated, ..router });
        let expert = |index| {
            let fused = self.fused(model, layer, index);
            let expert = MlpConfig { prefix: format!("{prefix}.experts.{index}."), ..self.expert.clone() };
            expert.build_mlp(model, layer, fused.map(Some))
        };
        Op::Moe(Moe { router, mixture, experts: (0..mixture.experts).map(expert).collect() })
    }

    /// Where an expert's gate, up and down projections are, if the checkpoint fuses the layer's experts.
    fn fused(&self, model: &Builder, layer: &Layer, expert: usize) -> [FusedExperts; 3] {
        let size = self.expert.intermediate_size;
        let slice = |name, stored_rows, order| FusedExperts {
            name: layer.name(&format!("{}.experts.{name}", self.prefix)),
            expert,
            num_experts: self.mixture.experts,
            stored_rows,
            order,
            is_transposed: false,
        };
        [
            slice("gate_up_proj", 2 * size, RowOrder::Range(0..size)),
            slice("gate_up_proj", 2 * size, RowOrder::Range(size..2 * size)),
            slice("down_proj", model.hidden_size, RowOrder::AsStored),
        ]
    }
}
