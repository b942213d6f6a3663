//! Reads a model's weights and those of its built-in drafter onto devices, and then gives them their caches.

use tailrace_backend::{Backend, Capacity};
use tailrace_kernels::Cpu;

use super::capacity::{BlockCounts, StepLimits, capacity};
use super::drafter::LocatedDrafter;
use super::stored::{Dealt, Located, Vocabularies};
use crate::Error;
use crate::cpu::Processor;
use crate::draft::{WithCopy, WithMtp};
use crate::hardware::{Hardware, Load};
use crate::runner::Runner;

pub(super) struct Assembler<'a, H> {
    pub hardware: &'a H,
    pub cpu: Cpu,
    pub limits: StepLimits,
}

/// A model whose weights are on its devices, and which has no caches yet.
pub(super) struct OnDevices<'a, D: Load> {
    model: &'a Located<'a>,
    limits: StepLimits,
    weights: Dealt<D>,
    drafter: Option<(&'a LocatedDrafter<'a>, Dealt<D>)>,
    devices: Vec<D>,
}

impl<H: Hardware> Assembler<'_, H> {
    pub fn load<'a>(
        &self,
        model: &'a Located<'a>,
        drafter: Option<&'a LocatedDrafter<'a>>,
        shards: usize,
    ) -> Result<OnDevices<'a, H::Device>, Error> {
        let mut devices = self.hardware.open(shards, model.precision(), &self.cpu)?;
        model.verify(&self.cpu)?;
        let vocabularies = &mut Vocabularies::<H::Device>::new();
        let weights = model.deal::<H>(&mut devices, &self.cpu, vocabularies)?;
        let deal_drafter = |drafter: &'a LocatedDrafter<'a>| {
            // A copy is split as the model is, and an MTP head is whole.
            let devices = &mut devices[..if drafter.mtp.is_some() { 1 } else { shards }];
            drafter.located.deal::<H>(devices, &self.cpu, vocabularies).map(|weights| (drafter, weights))
        };
        let drafter = drafter.map(deal_drafter).transpose()?;
        Ok(OnDevices { model, limits: self.limits, weights, drafter, devices })
    }
}

impl<D: Load> OnDevices<'_, D> {
    pub fn with_caches(self, blocks: BlockCounts) -> Result<Box<dyn Backend>, Error> {
        let Self { model, limits, weights, drafter, devices } = self;
        let capacity_of = |located: &Located<'_>| {
            located.outline().map(|outline| capacity(located.spec, limits, blocks, outline.bytes::<Processor>()))
        };
        let capacity = Capacity { drafter: drafter.as_ref().map(|(it, _)| it.describe()), ..capacity_of(model)? };
        let mut runner = Runner::on(devices, model.spec, weights, capacity)?;
        Ok(match drafter {
            None => Box::new(runner),
            Some((LocatedDrafter { located: copy, mtp: None, .. }, weights)) => {
                Box::new(WithCopy { runner, spec: copy.spec.clone(), weights })
            }
            Some((LocatedDrafter { located: head, mtp: Some(spec), .. }, weights)) => {
                let own_device = vec![runner.first_shard().device.sibling()];
                let head = Runner::on(own_device, head.spec, weights, capacity_of(head)?)?;
                Box::new(WithMtp::new(runner, head, spec, blocks.states)?)
            }
        })
    }
}
