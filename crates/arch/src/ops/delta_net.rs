//! The settings of Qwen's Gated DeltaNet.

use serde_json::json;
use tailrace_backend::{GateFunction, ScanSpec};

use super::conv::ConvConfig;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::MAX_COUNT;
use crate::op::{GatedDeltaNet, Op};
use crate::weights::{MatrixSpec, Part, Role, RowOrder, VectorSpec};

pub(crate) struct DeltaNetConfig {
    sizes: ScanSpec,
    conv: ConvConfig,
    pub gate: GateFunction,
    /// The checkpoint has two input projections, each with all that belongs to a key head together, as in Qwen3-Next.
    pub is_fused_by_head: bool,
}

impl DeltaNetConfig {
    pub fn read(config: &Config) -> Result<Self, Error> {
        let config = config.clone().with_defaults(json!({"linear_conv_kernel_dim": 4}));
        config.expect("hidden_act", json!("silu"))?;
        let sizes = ScanSpec {
            key_heads: config.size("linear_num_key_heads", Some(16), MAX_COUNT)?,
            key_dim: config.size("linear_key_head_dim", Some(128), ScanSpec::MAX_KEY_DIM)?,
            value_heads: config.size("linear_num_value_heads", Some(32), MAX_COUNT)?,
            value_dim: config.size("linear_value_head_dim", Some(128), MAX_COUNT)?,
        };
        if !sizes.value_heads.is_multiple_of(sizes.key_heads) {
            return Err(config.error("`linear_num_value_heads` must be a multiple of `linear_num_key_heads`"));
        }
        let conv = ConvConfig::read(&config, "linear_conv_kernel_dim", sizes.qkv_size(), 1, Some(sizes))?;
        Ok(Self { sizes, conv, gate: GateFunction::Silu, is_fused_by_head: false })
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let Self { sizes, gate, .. } = *self;
        let name = |name: &str| layer.name(&format!("linear_attn.{name}"));
        let [qkvz, ba] = match self.is_fused_by_head {
            false => [
                vec![
                    Part::whole(name("in_proj_qkv"), sizes.qkv_size()),
                    Part::whole(name("in_proj_z"), sizes.values_size()),
                ],
                vec![
                    Part::whole(name("in_proj_b"), sizes.value_heads),
                    Part::whole(name("in_proj_a"), sizes.value_heads),
                ],
            ],
            true => {
                let group = sizes.value_heads / sizes.key_heads;
                let values = group * sizes.value_dim;
                [
                    self.split(&name("in_proj_qkvz"), &[sizes.key_dim, sizes.key_dim, values, values]),
                    self.split(&name("in_proj_ba"), &[group, group]),
                ]
            }
        };
        Op::GatedDeltaNet(GatedDeltaNet {
            sizes,
            qkvz_proj: model.matrix(MatrixSpec::new(qkvz, model.hidden_size)),
            ba_proj: model.matrix(MatrixSpec { role: Role::Small, ..MatrixSpec::new(ba, model.hidden_size) }),
            conv: self.conv.build(model, &name("conv1d")),
            a_log: model.plain_vector(name("A_log"), sizes.value_heads),
            dt_bias: model.plain_vector(name("dt_bias"), sizes.value_heads),
            norm: model.rms_norm(VectorSpec::new(name("norm.weight"), sizes.value_dim)),
            gate,
            out_proj: model.linear(name("out_proj"), sizes.values_size(), model.hidden_size),
        })
    }

    /// Takes apart a tensor that has rows of these `lens` for each key head.
    fn split(&self, name: &str, lens: &[usize]) -> Vec<Part> {
        let head_len: usize = lens.iter().sum();
        let mut end = 0;
        let part = |&len: &usize| {
            end += len;
            Part::whole(name.to_owned(), self.sizes.key_heads * head_len)
                .ordered(RowOrder::in_groups(head_len, end - len..end))
        };
        lens.iter().map(part).collect()
    }
}
