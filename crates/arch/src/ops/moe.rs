//! The settings of a sparse mixture of experts.

use tailrace_backend::{ExpertScoring, Mixture};

use super::mlp::{MlpConfig, MlpNames};
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::{MAX_COUNT, MAX_MATRICES_OF_A_KIND, MAX_SIZE};
use crate::op::{Moe, Op};
use crate::weights::{FusedExperts, MatrixSpec, RowOrder, Sharding};

/// The tensors that hold all of a layer's experts, in a checkpoint that fuses them.
#[derive(Clone, Copy)]
pub(crate) struct FusedNames {
    pub gate_up: &'static str,
    pub down: &'static str,
    pub is_transposed: bool,
    /// The rows of the gate and of what it gates alternate. Otherwise the gate's come first.
    pub is_interleaved: bool,
}

/// All names follow `prefix`, within a layer.
pub(crate) struct MoeConfig {
    pub prefix: &'static str,
    pub router: &'static str,
    pub has_router_bias: bool,
    pub choice_bias: Option<&'static str>,
    pub mixture: Mixture,
    /// An expert's own tensors begin with `experts.{index}.`.
    pub expert: MlpConfig,
    pub fused: FusedNames,
    /// The projections into and out of the experts' `hidden_size`, if that is not the model's.
    pub latent: Option<[&'static str; 2]>,
    /// An MLP that every token passes through. Its prefix is its own.
    pub shared: Option<MlpConfig>,
}

impl MoeConfig {
    /// Mixtral's routing. Each expert is like `expert`, and of `moe_intermediate_size` if the config has that.
    pub fn read(config: &Config, model: &Builder, expert: &MlpConfig) -> Result<Self, Error> {
        let experts =
            config.size("num_local_experts", None, MAX_COUNT.min(MAX_MATRICES_OF_A_KIND / model.num_layers))?;
        let active = config.size("num_experts_per_tok", None, experts)?;
        let size = config.size("moe_intermediate_size", Some(expert.intermediate_size), MAX_SIZE)?;
        Ok(Self {
            prefix: "mlp.",
            router: "gate",
            has_router_bias: false,
            choice_bias: None,
            mixture: Mixture::softmax(experts, active),
            expert: expert.resized("", size),
            fused: FusedNames {
                gate_up: "experts.gate_up_proj",
                down: "experts.down_proj",
                is_transposed: false,
                is_interleaved: false,
            },
            latent: None,
            shared: None,
        })
    }

    /// DeepSeek-V3's routing: by biased sigmoids, among the best groups of experts.
    pub fn read_sigmoid(config: &Config, model: &Builder, expert: &MlpConfig) -> Result<Self, Error> {
        config.expect("scoring_func", "sigmoid".into())?;
        let mut moe = Self::read(config, model, expert)?;
        let Mixture { experts, active, .. } = moe.mixture;
        let groups = config.size("n_group", Some(1), (experts / 2).max(1))?;
        let active_groups = config.size("topk_group", Some(1), groups)?;
        if !experts.is_multiple_of(groups) || experts / groups * active_groups < active {
            return Err(config.error(format!(
                "{active} of {experts} experts cannot be chosen from {active_groups} of {groups} equal groups; see `n_group`"
            )));
        }
        moe.choice_bias = Some("gate.e_score_correction_bias");
        moe.mixture.scoring = ExpertScoring::Sigmoid { groups, active_groups, epsilon: 1e-20 };
        moe.mixture.renormalises = config.flag("norm_topk_prob")?;
        moe.mixture.scale = config.positive("routed_scaling_factor")?.unwrap_or(1.0);
        Ok(moe)
    }

    /// The routed experts, and then any shared one. Each is a branch of the same block.
    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Vec<Op> {
        let routed = Op::Moe(self.build_routed(model, layer));
        [routed].into_iter().chain(self.shared.as_ref().map(|shared| shared.build(model, layer))).collect()
    }

    pub fn build_routed(&self, model: &mut Builder, layer: &Layer) -> Moe {
        let Self { prefix, mixture, .. } = *self;
        let name = |name: &str| layer.name(&format!("{prefix}{name}"));
        let replicated = |matrix| MatrixSpec { sharding: Sharding::Replicated, ..matrix };
        let router =
            MatrixSpec { has_bias: self.has_router_bias, ..model.small_matrix(name(self.router), mixture.experts) };
        let (outer, inner) = (model.hidden_size, self.expert.hidden_size);
        Moe {
            norms: None,
            router: model.matrix(replicated(router)),
            mixture,
            choice_bias: self.choice_bias.map(|bias| model.plain_vector(name(bias), mixture.experts)),
            expert_scales: None,
            latent: self.latent.map(|[down, up]| {
                [(down, outer, inner), (up, inner, outer)]
                    .map(|(proj, from, to)| model.matrix(replicated(MatrixSpec::linear(name(proj), from, to))))
            }),
            experts: Vec::from_iter((0..mixture.experts).map(|index| {
                let expert = MlpConfig { prefix: format!("{prefix}experts.{index}."), ..self.expert.clone() };
                expert.build_mlp(model, layer, self.fused_slices(layer, index).map(Some))
            })),
        }
    }

    /// Where an expert's gate, up and down projections are, if the checkpoint fuses the layer's experts.
    fn fused_slices(&self, layer: &Layer, expert: usize) -> [FusedExperts; 3] {
        let FusedNames { gate_up, down, is_transposed, is_interleaved } = self.fused;
        let size = self.expert.intermediate_size;
        let slice = |name, stored_rows, order| FusedExperts {
            name: layer.name(&format!("{}{name}", self.prefix)),
            expert,
            num_experts: self.mixture.experts,
            stored_rows,
            order,
            is_transposed,
        };
        let [gate, up] = [0, 1].map(|half| match self.expert.names {
            MlpNames::Plain { .. } => slice(gate_up, size, RowOrder::AsStored),
            _ if is_interleaved => slice(gate_up, 2 * size, RowOrder::in_groups(2, half..half + 1)),
            _ => slice(gate_up, 2 * size, RowOrder::Range(half * size..(half + 1) * size)),
        });
        [gate, up, slice(down, self.expert.hidden_size, RowOrder::AsStored)]
    }
}
