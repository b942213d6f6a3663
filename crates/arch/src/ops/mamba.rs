//! The settings of Mamba-2.

use serde_json::{Value, json};
use tailrace_backend::ScanSpec;

use super::conv::ConvConfig;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::limits::MAX_COUNT;
use crate::op::{Mamba2, Op};
use crate::weights::{MatrixSpec, Part, RowOrder, VectorSpec};

pub(crate) struct MambaConfig {
    /// What its tensors' names begin with, within a layer.
    prefix: &'static str,
    sizes: ScanSpec,
    conv: ConvConfig,
    has_bias: bool,
    dt_limits: [f32; 2],
}

impl MambaConfig {
    /// Reads Granite's spelling of the keys. Mamba's heads are the scan's value heads, and its groups the key heads.
    pub fn read(config: &Config, prefix: &'static str) -> Result<Self, Error> {
        config.expect("mamba_hidden_act", json!("silu"))?;
        let sizes = ScanSpec {
            key_heads: config.size("mamba_n_groups", None, MAX_COUNT)?,
            key_dim: config.size("mamba_d_state", None, ScanSpec::MAX_KEY_DIM)?,
            value_heads: config.size("mamba_n_heads", None, MAX_COUNT)?,
            value_dim: config.size("mamba_d_head", None, MAX_COUNT)?,
        };
        if !sizes.value_heads.is_multiple_of(sizes.key_heads) {
            return Err(
                config.error(format!("{} Mamba heads cannot form {} equal groups", sizes.value_heads, sizes.key_heads))
            );
        }
        let mut conv = ConvConfig::read(config, "mamba_d_conv", sizes.qkv_size(), 1, Some(sizes))?;
        conv.has_bias = config.flag("mamba_conv_bias")?;
        Ok(Self { prefix, sizes, conv, has_bias: config.flag("mamba_proj_bias")?, dt_limits: read_dt_limits(config)? })
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let Self { sizes, has_bias, dt_limits, .. } = *self;
        let name = |name: &str| layer.name(&format!("{}.{name}", self.prefix));
        // The checkpoint has `z` first, then what is convolved, then `dt`.
        let z_end = sizes.values_size();
        let conv_end = z_end + sizes.qkv_size();
        let end = conv_end + sizes.value_heads;
        let part = |rows| Part::whole(name("in_proj"), end).ordered(RowOrder::Range(rows));
        let in_proj =
            MatrixSpec::new(vec![part(z_end..conv_end), part(0..z_end), part(conv_end..end)], model.hidden_size);
        let out_proj = MatrixSpec::linear(name("out_proj"), sizes.values_size(), model.hidden_size);
        Op::Mamba2(Mamba2 {
            sizes,
            in_proj: model.matrix(MatrixSpec { has_bias, ..in_proj }),
            conv: self.conv.build(model, &name("conv1d")),
            a_log: model.plain_vector(name("A_log"), sizes.value_heads),
            dt_bias: model.plain_vector(name("dt_bias"), sizes.value_heads),
            dt_limits,
            skip: model.plain_vector(name("D"), sizes.value_heads),
            norm: model.rms_norm(VectorSpec::new(name("norm.weight"), sizes.values_size())),
            out_proj: model.matrix(MatrixSpec { has_bias, ..out_proj }),
        })
    }
}

/// transformers 5 writes an infinite upper limit as an object, and a bare `Infinity` has been read as `"inf"`.
fn read_dt_limits(config: &Config) -> Result<[f32; 2], Error> {
    let (least, most) = config.optional::<(f32, Value)>("time_step_limit")?.unwrap_or_default();
    let is_infinite =
        most.is_null() || most == "inf" || most.to_string().eq_ignore_ascii_case(r#"{"__float__":"Infinity"}"#);
    match if is_infinite { Some(f64::INFINITY) } else { most.as_f64() } {
        Some(most) if least <= most as f32 => Ok([least, most as f32]),
        _ => Err(config.error("`time_step_limit` must be two numbers, the smaller first")),
    }
}
