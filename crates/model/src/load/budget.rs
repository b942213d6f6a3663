//! Whether a model fits in one memory, and how much of what is left its KV cache gets.

use tailrace_backend::BLOCK_TOKENS;

use crate::Error;

/// The prefix cache fills whatever it is given, so the default stops at the larger of these.
const AMPLE_BYTES: usize = 2 << 30;
const AMPLE_CONTEXTS: usize = 4;
/// The scheduler keeps about 200 bytes for each block, however little the block holds.
const AMPLE_BLOCKS: usize = 1 << 19;
/// Beside a state for each running sequence, recurrent groups have this much for the prefix cache's snapshots and for
/// the states after draft tokens.
const SNAPSHOT_BYTES: usize = 256 << 20;
/// The fewest and the most snapshots, whatever their size. The fewest let two sequences speculate in full.
const SNAPSHOTS: [usize; 2] = [32, 4096];
/// However short memory is, there are states for one chat and its snapshots.
const FEWEST_STATES: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// The free bytes, or `None` where the system does not say.
    pub available: Option<usize>,
    /// The memory is a GPU's, which nothing else is waiting for.
    pub is_dedicated: bool,
    pub weight_bytes: usize,
    pub working_bytes: usize,
    /// The bytes of one slot of every recurrent group.
    pub state_bytes: usize,
    /// The bytes of one block of every full-attention group, and of one of every group with a sliding window. Either
    /// may be zero.
    pub block_bytes: [usize; 2],
    /// The most of the window's blocks that one sequence needs.
    pub window_span: usize,
}

impl Budget {
    /// Adds the weights and caches of another budget that is in the same memory.
    pub fn take_in(&mut self, other: &Self) {
        self.weight_bytes += other.weight_bytes;
        self.state_bytes += other.state_bytes;
        self.window_span = self.window_span.max(other.window_span);
        self.block_bytes = [0, 1].map(|cache| self.block_bytes[cache] + other.block_bytes[cache]);
    }

    pub fn needed(&self) -> usize {
        self.weight_bytes
            + self.working_bytes
            + FEWEST_STATES * self.state_bytes
            + self.block_bytes.iter().sum::<usize>()
    }

    /// All that it takes to run one sequence of so many tokens.
    pub fn needed_for(&self, tokens: usize) -> usize {
        let ([main, window], blocks) = (self.block_bytes, tokens.div_ceil(BLOCK_TOKENS));
        self.needed() - main - window + blocks * main + blocks.min(self.window_span) * window
    }

    pub fn fits(&self) -> bool {
        self.available.is_none_or(|available| available >= self.needed())
    }

    /// Returns the error for a model that does not fit. `remedy` is what would make it fit, and what it would then
    /// need.
    pub fn shortage(&self, shards: usize, remedy: Option<(&str, usize)>) -> Error {
        let remedy = match remedy {
            Some((remedy, needed)) => format!("{remedy}, which needs {}", gibibytes(needed)),
            None => "no --weights would fit; use a smaller model or a larger machine".to_owned(),
        };
        let needed = gibibytes(self.needed());
        let available = gibibytes(self.available.unwrap_or_default());
        let tell =
            |memory: &str| format!("the model needs {needed} of {memory}, and {available} is available; {remedy}");
        match (self.is_dedicated, shards) {
            (false, _) => Error::Settings(tell("memory")),
            (true, 1) => Error::UnfitDevice(tell("GPU memory")),
            (true, _) => Error::UnfitDevice(tell(&format!("memory on one of its {shards} GPUs"))),
        }
    }

    /// Returns the slots of each recurrent group: ample, within a third of the spare memory. With fewer than
    /// `max_batch`, fewer sequences run at once.
    pub fn state_slots(&self, max_batch: usize) -> usize {
        let [fewest, most] = SNAPSHOTS;
        let fitting = |bytes: usize| bytes.checked_div(self.state_bytes).unwrap_or(usize::MAX);
        let spare = self.available.unwrap_or(usize::MAX).saturating_sub(self.needed());
        (max_batch + fitting(SNAPSHOT_BYTES).clamp(fewest, most)).min(fitting(spare / 3).saturating_add(FEWEST_STATES))
    }

    /// The budget once so many slots have been taken from it.
    pub fn with_states(&self, slots: usize) -> Self {
        Self { working_bytes: self.working_bytes + (slots - FEWEST_STATES) * self.state_bytes, ..*self }
    }

    /// Returns the numbers of full-attention and sliding-window blocks. Unless told a size, they take nine tenths of
    /// what the weights leave on a GPU. Elsewhere they are ample, within half of it; they take up to three quarters
    /// only to hold one full context.
    pub fn kv_blocks(&self, kv_cache_bytes: Option<usize>, context: usize) -> Result<[usize; 2], Error> {
        let [main, window] = self.block_bytes;
        let spare = self.available.unwrap_or(usize::MAX).saturating_sub(self.needed()) + main + window;
        let context = context.div_ceil(BLOCK_TOKENS);
        let span = self.window_span.min(context);
        let one_context = context * main + span * window;
        let ample = match self.is_dedicated {
            true => (spare - spare / 10).min(AMPLE_BLOCKS.max(context) * (main + window)),
            false => {
                AMPLE_BYTES.max(AMPLE_CONTEXTS * one_context).min(spare / 2).max(one_context.min(spare - spare / 4))
            }
        };
        let bytes = kv_cache_bytes.unwrap_or(ample.max(main + window));
        if bytes < main + window {
            let smallest = main + window;
            return Err(Error::Settings(format!(
                "--kv-cache must be at least {smallest} bytes for this model; got {bytes}"
            )));
        }
        if bytes > spare {
            let spare = gibibytes(spare);
            return Err(Error::Settings(format!(
                "--kv-cache is more than the {spare} of memory that the weights leave"
            )));
        }
        let even = (bytes / (main + window)).min(u32::MAX as usize);
        if window == 0 || even <= span {
            return Ok([even; 2]);
        }
        // Short sequences need as many blocks of one cache as of the other, and long ones more of the main one.
        let fitting = |bytes: usize| bytes.checked_div(main).unwrap_or(usize::MAX);
        let for_long = bytes.div_ceil(one_context).saturating_mul(context).min(fitting(bytes / 2)).min(AMPLE_BLOCKS);
        let blocks = for_long.max(context).min(fitting(bytes - span * window)).clamp(even, u32::MAX as usize);
        Ok([blocks, blocks.min((bytes - blocks * main) / window)])
    }
}

fn gibibytes(bytes: usize) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const BUDGET: Budget = Budget {
        available: Some(1300 * MIB),
        is_dedicated: false,
        weight_bytes: 1000 * MIB,
        working_bytes: 200 * MIB,
        state_bytes: 0,
        block_bytes: [MIB, 0],
        window_span: 0,
    };

    #[test]
    fn the_cache_fits_in_what_the_weights_leave() {
        let blocks =
            |bytes, context| BUDGET.kv_blocks(bytes, context).map(|[main, _]| main).map_err(|error| error.to_string());
        assert_eq!(blocks(None, 160), Ok(50));
        assert_eq!(Budget { available: None, ..BUDGET }.kv_blocks(None, 160).unwrap()[0], 2048);
        assert_eq!(Budget { is_dedicated: true, ..BUDGET }.kv_blocks(None, 160).unwrap()[0], 90);
        assert_eq!(blocks(None, 16 * 70), Ok(70));
        assert_eq!(blocks(None, 16 * 500), Ok(75));
        assert_eq!(blocks(Some(7 * MIB), 160), Ok(7));
        assert!(blocks(Some(101 * MIB), 160).unwrap_err().contains("--kv-cache is more than"));
        assert!(blocks(Some(5), 160).unwrap_err().contains("at least 1048576"));
    }

    #[test]
    fn a_window_lets_the_same_memory_hold_longer_sequences() {
        let blocks = |block_bytes, bytes| {
            Budget { available: None, block_bytes, window_span: 10, ..BUDGET }.kv_blocks(Some(bytes), 1600).unwrap()
        };
        // One context is 100 blocks, of which the window needs 10.
        assert_eq!(blocks([0, 6], 60 + 6), [200, 11]);
        assert_eq!(blocks([1, 5], 100 + 50), [100, 10]);
        assert_eq!(blocks([1, 5], 1500), [750, 150]);
        assert_eq!(blocks([1, 5], 90), [40, 10]);
        assert_eq!(blocks([1, 5], 48), [8, 8]);
        assert_eq!(blocks([0, 8192], 2 << 30), [1 << 19, 1 << 18]);
    }

    #[test]
    fn recurrent_states_are_ample_unless_memory_is_short() {
        let with = |available: Option<usize>, state_bytes| Budget { available, state_bytes, ..BUDGET };
        assert_eq!(with(None, 48 * MIB).state_slots(64), 64 + 32);
        assert_eq!(with(None, MIB).state_slots(64), 64 + 256);
        // Six states of 10 MiB leave 39 MiB, a third of which holds one more.
        let short = with(Some(1300 * MIB), 10 * MIB);
        assert_eq!(short.state_slots(64), 7);
        assert_eq!(short.with_states(7).kv_blocks(None, 160).unwrap()[0], 15);
    }

    #[test]
    fn a_model_that_cannot_fit_is_told_what_would() {
        let with = |available: usize| Budget { available: Some(available * MIB), weight_bytes: 4096 * MIB, ..BUDGET };
        assert!(with(4297).fits() && !with(4296).fits());
        assert!(!Budget { state_bytes: MIB, ..with(4297) }.fits());
        assert_eq!(
            with(1300).shortage(1, Some(("quarter it", 1225 * MIB))).to_string(),
            "the model needs 4.2 GiB of memory, and 1.3 GiB is available; quarter it, which needs 1.2 GiB"
        );
        assert!(with(1200).shortage(1, None).to_string().contains("no --weights would fit"));
    }
}
