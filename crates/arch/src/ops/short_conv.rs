//! The settings of LFM's gated short convolution.

use tailrace_backend::ConvSpec;

use crate::builder::{Builder, Layer};
use crate::config::{Config, Error};
use crate::spec::{CacheSpec, Op, ShortConv};
use crate::weights::{MatrixSpec, Part, VectorSpec};

pub(crate) struct ShortConvConfig {
    kernel_size: usize,
    has_bias: bool,
}

impl ShortConvConfig {
    pub fn read(config: &Config) -> Result<Self, Error> {
        let kernel_size = config.size("conv_l_cache", Some(3), ConvSpec::MAX_KERNEL_SIZE)?;
        if kernel_size == 1 {
            return Err(config.error("`conv_L_cache` must be at least 2"));
        }
        Ok(Self { kernel_size, has_bias: config.flag("conv_bias")? })
    }

    pub fn build(&self, model: &mut Builder, layer: &Layer) -> Op {
        let Self { kernel_size, has_bias } = *self;
        let channels = model.hidden_size;
        let linear = |name, out_features| MatrixSpec {
            has_bias,
            ..MatrixSpec::new(vec![Part::whole(layer.name(name), out_features)], channels)
        };
        let vector = |name, len, taps| VectorSpec { name: layer.name(name), len, addend: 0.0, taps };
        Op::ShortConv(ShortConv {
            in_proj: model.matrix(linear("conv.in_proj", 3 * channels)),
            kernel: model.vector(vector("conv.conv.weight", kernel_size * channels, Some(kernel_size))),
            bias: has_bias.then(|| model.vector(vector("conv.conv.bias", channels, None))),
            cache: model.cache_layer(CacheSpec::Conv(ConvSpec { channels, kernel_size, layers: 0 })),
            out_proj: model.matrix(linear("conv.out_proj", channels)),
        })
    }
}
