//! Finds the built-in drafter that `--speculate` asks for, or says why the model cannot have it.

use tailrace_arch::{ModelSpec, MtpHead};
use tailrace_backend::{BuiltinDrafter, Device, DrafterKind};

use super::Model;
use super::plan::Outline;
use super::stored::Located;
use crate::cpu::Processor;
use crate::hardware::Hardware;
use crate::{Drafting, Error, Precision};

/// A copy that has more than this share of the model's bytes takes about as long as its drafts save.
const MAX_COPY_SHARE: f64 = 2.0 / 3.0;

pub(super) struct LocatedDrafter<'a> {
    pub located: Located<'a>,
    /// Its outline lacks what it shares with the model.
    pub outline: Outline<'a>,
    /// This is `None` for a draft copy.
    pub mtp: Option<&'a MtpHead>,
}

impl LocatedDrafter<'_> {
    pub fn kind(&self) -> DrafterKind {
        if self.mtp.is_some() { DrafterKind::Mtp } else { DrafterKind::Copy }
    }

    pub fn describe(&self) -> BuiltinDrafter {
        BuiltinDrafter { kind: self.kind(), weight_bytes: self.outline.bytes::<Processor>() }
    }
}

impl Model {
    /// `own` is the model itself, as it will be loaded.
    pub(super) fn locate_drafter<H: Hardware>(
        &self,
        own: &Located<'_>,
        drafting: Drafting,
    ) -> Result<Option<LocatedDrafter<'_>>, Error> {
        match drafting {
            Drafting::Off => Ok(None),
            Drafting::Copy => self.locate_copy(own).map(Some),
            Drafting::Mtp => self.locate_mtp(own)?.map(Some).ok_or_else(|| self.lack_of_mtp()),
            // On a GPU the head doubles the waits of every step, and whether its drafts repay that has not been measured.
            Drafting::Auto if H::Device::IS_GPU => Ok(None),
            Drafting::Auto => self.locate_mtp(own),
        }
    }

    /// The drafters that a compiled model keeps. It has any MTP head, unless it is told to have no drafter at all.
    pub(super) fn drafters_to_compile(
        &self,
        own: &Located<'_>,
        drafting: Drafting,
    ) -> Result<Vec<LocatedDrafter<'_>>, Error> {
        let mut drafters = Vec::from_iter(self.locate_drafter::<Processor>(own, drafting)?);
        if drafting == Drafting::Copy {
            drafters.extend(self.locate_mtp(own)?);
        }
        Ok(drafters)
    }

    /// Many copies of a model leave out the head that their config announces, and some configs announce none though it
    /// is there. So a head counts as present if its input projection is.
    fn locate_mtp(&self, own: &Located<'_>) -> Result<Option<LocatedDrafter<'_>>, Error> {
        let Some(head) = self.spec.mtp.as_deref() else { return Ok(None) };
        let proj = head.spec.matrix(head.proj);
        let is_present = match &self.compiled {
            Some(compiled) => compiled.has(proj),
            None => self.source.tensors()?.contains(&format!("{}.weight", proj.name())),
        };
        let located = is_present.then(|| self.locate_as(&head.spec, own.precision(), Some(head))).transpose();
        located.map_err(|error| Error::Settings(format!("{error}; --speculate lookup leaves out the MTP head")))
    }

    fn lack_of_mtp(&self) -> Error {
        let lack = match &self.spec.mtp {
            Some(head) => format!("it has no MTP head, since `{}` is missing", head.spec.matrix(head.proj).name()),
            None => "it has no MTP head of a kind that Tailrace can run".to_owned(),
        };
        refusal("mtp", &format!("{lack}; use --speculate lookup or self"))
    }

    fn locate_copy(&self, own: &Located<'_>) -> Result<LocatedDrafter<'_>, Error> {
        if self.pooler().is_some() {
            return Err(refusal("self", "it generates no tokens; leave the flag out"));
        }
        let spec = self.copy_spec.get_or_init(|| self.spec.draft_copy());
        // The formats of the copy follow from the config, and so does whether it is worth looking for.
        let copy_bytes = Outline::assumed(spec, Precision::Int4).without_vocabularies().bytes::<Processor>();
        if copy_bytes as f64 > MAX_COPY_SHARE * own.outline()?.bytes_of_step() as f64 {
            return Err(refusal("self", "it is too near the size of its 4-bit copy to gain; use --speculate lookup"));
        }
        if self.compiled.as_ref().is_some_and(|compiled| !compiled.has(spec.matrix(spec.lm_head()))) {
            let cause = "it was compiled without a draft copy; compile it again with --speculate self";
            return Err(refusal("self", cause));
        }
        self.locate_as(spec, Precision::Int4, None)
    }

    fn locate_as<'a>(
        &'a self,
        spec: &'a ModelSpec,
        precision: Precision,
        mtp: Option<&'a MtpHead>,
    ) -> Result<LocatedDrafter<'a>, Error> {
        let located = self.locate_part(spec, precision)?;
        Ok(LocatedDrafter { outline: located.outline()?.without_vocabularies(), located, mtp })
    }
}

fn refusal(mode: &str, cause: &str) -> Error {
    Error::Settings(format!("--speculate {mode} does not suit this model: {cause}"))
}
