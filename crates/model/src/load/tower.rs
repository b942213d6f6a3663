//! Finds a model's vision tower. A model whose tower cannot be used still reads text.

use tailrace_arch::Vision;
use tailrace_backend::ImageEncoder;
use tailrace_kernels::Cpu;

use super::Model;
use super::stored::{Located, Vocabularies};
use crate::hardware::Hardware;
use crate::vision::Tower;
use crate::{Error, Options, Precision};

/// Why a model cannot read pictures, for whoever sends one.
pub type NoVision = String;

pub struct LoadedVision {
    pub vision: Vision,
    pub encoder: Box<dyn ImageEncoder>,
}

pub(super) struct LocatedTower<'a> {
    pub vision: &'a Vision,
    pub located: Located<'a>,
}

impl Model {
    /// `precision` is the language model's.
    pub(super) fn locate_tower(&self, precision: Precision, options: &Options) -> Result<LocatedTower<'_>, NoVision> {
        let vision = self.vision.as_ref().map_err(NoVision::clone)?;
        if let Some(cause) = &options.no_vision {
            return Err(cause.clone());
        }
        // A tower is a small part of a model, and its errors would reach every token of a picture.
        let precision = if precision.keeps_codes() { precision } else { Precision::Bf16 };
        let located = self.locate_part(&vision.tower, precision).and_then(|located| located.outline().map(|_| located));
        Ok(LocatedTower {
            vision,
            located: located.map_err(|error| format!("its vision tower cannot be loaded: {error}"))?,
        })
    }
}

impl LocatedTower<'_> {
    pub fn load<H: Hardware>(&self, hardware: &H, cpu: &Cpu) -> Result<LoadedVision, Error> {
        // Whatever its weights are, the device is not to round its activations to 8 bits.
        let mut devices = hardware.open(1, Precision::Exact, cpu)?;
        let weights = self.located.deal::<H>(&mut devices, cpu, &mut Vocabularies::<H::Device>::new())?.remove(0);
        let tower = Tower::new(self.vision.clone(), weights, devices.remove(0));
        Ok(LoadedVision { vision: self.vision.clone(), encoder: Box::new(tower) })
    }
}
