//! A sequence as the scheduler holds it: running, or waiting.

use std::collections::VecDeque;

use tailrace_backend::BLOCK_TOKENS;

use super::fairness::Standing;
use crate::cache::{PrefixId, SequenceId};
use crate::sequence::Sequence;

pub(crate) struct Running {
    pub sequence: Sequence,
    pub id: SequenceId,
    pub(super) standing: Standing,
}

pub(super) struct Waiting {
    pub sequence: Sequence,
    pub standing: Standing,
    /// The rest of its line. Each joins the queue when the one before has left it.
    pub followers: VecDeque<Sequence>,
    /// The tokens that the prefix cache lacked when the sequence began to wait.
    pub num_uncached: usize,
}

impl Running {
    pub(super) fn has_rows(&self) -> bool {
        self.sequence.num_scheduled() > 0
    }

    /// The next block of its prompt, while that is not yet all in the prefix cache.
    pub(super) fn block_being_read(&self) -> Option<BlockBeingRead<'_>> {
        let index = self.sequence.num_computed() / BLOCK_TOKENS;
        let prefix = *self.sequence.prefixes.reusable().get(index)?;
        Some(BlockBeingRead { index, prefix, reader: &self.standing })
    }
}

pub(super) struct BlockBeingRead<'a> {
    index: usize,
    prefix: PrefixId,
    reader: &'a Standing,
}

impl Waiting {
    /// Whether its own prompt has that block. It does not wait for a less urgent reader, which may get no rows.
    pub(super) fn waits_for(&self, block: &BlockBeingRead<'_>) -> bool {
        let reusable = self.sequence.prefixes.within(self.sequence.num_reusable());
        reusable.get(block.index) == Some(&block.prefix) && block.reader.is_as_urgent_as(&self.standing)
    }
}
