//! The settings of LFM's gated short convolution.

use super::conv::ConvConfig;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::op::{Op, ShortConv};
use crate::weights::MatrixSpec;

pub(crate) struct ShortConvConfig {
    conv: ConvConfig,
}

impl ShortConvConfig {
    pub fn read(config: &Config, model: &Builder) -> Result<Self, Error> {
        let conv = ConvConfig::read(config, "conv_L_cache", model.hidden_size, 1, None)?;
        Ok(Self { conv: ConvConfig { has_bias: config.flag("conv_bias")?, ..conv } })
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let channels = model.hidden_size;
        let linear = |name, out_features| MatrixSpec {
            has_bias: self.conv.has_bias,
            ..MatrixSpec::linear(layer.name(name), channels, out_features)
        };
        Op::ShortConv(ShortConv {
            in_proj: model.matrix(linear("conv.in_proj", 3 * channels)),
            conv: self.conv.build(model, &layer.name("conv.conv")),
            out_proj: model.matrix(linear("conv.out_proj", channels)),
        })
    }
}
