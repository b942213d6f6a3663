//! LoRA on a GPU. The engine keeps adapters in the host's memory, and each update is copied here at its first use.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tailrace_backend::AdapterWeights;
use tailrace_kernels::LowRankParts;
use tailrace_model::Error;

use crate::command_buffer::{CommandBuffer, GpuRows, Scratch};
use crate::driver::{Address, GpuBuffer, PinnedBuffer};
use crate::experts::Groups;
use crate::kernels::{self, Adapt, Field, GROUP, HalfPanel, LowRank, SHRINK_WARPS, block_threads, by_column};

/// A block shrinks a row to this many ranks.
const RANK_GROUP: usize = 16;

#[derive(Default)]
pub(crate) struct Adapters {
    /// By the address of the host's copy, which is not reused while `source` is held.
    held: HashMap<usize, Held>,
    shrunk: Scratch,
    updates: Scratch,
}

struct Held {
    source: Weak<dyn Any + Send + Sync>,
    record: LowRank,
    /// The padded output features of its matrix.
    columns: usize,
    _memory: (Option<GpuBuffer>, Option<PinnedBuffer>),
}

impl Adapters {
    /// Makes room for the updates of the largest product, before adapters themselves take what is free.
    pub fn reserve(&mut self, bytes: usize, commands: &mut CommandBuffer) {
        commands.reserve::<u8>(&mut self.updates, bytes);
    }

    /// Computes what the rows' adapters add to a product of `x`, and returns where that is. It is null if none has any.
    pub fn compute_updates<'a>(
        &mut self,
        x: &GpuRows,
        groups: Groups<'_>,
        adapter_of: impl Fn(usize, usize) -> Option<&'a AdapterWeights>,
        update_of: impl Fn(&'a AdapterWeights, usize) -> Option<&'a tailrace_kernels::LowRank>,
        commands: &mut CommandBuffer,
    ) -> Address {
        // The first slot is that of no adapter.
        let mut adapters = vec![None];
        let slot_of = |token| {
            let adapter = adapter_of(token, groups.num_tokens());
            let is_it = |other: &Option<&AdapterWeights>| other.map(address_of) == adapter.map(address_of);
            adapters.iter().position(is_it).unwrap_or_else(|| {
                adapters.push(adapter);
                adapters.len() - 1
            })
        };
        let slots = Vec::from_iter((0..groups.num_tokens()).map(slot_of));

        let mut table = Vec::new();
        let mut columns = 0;
        for (adapter, group) in adapters.into_iter().flat_map(|it| (0..groups.count()).map(move |group| (it, group))) {
            let held = adapter.and_then(|it| update_of(it, group)).and_then(|update| self.hold(update, commands));
            columns = held.map_or(columns, |held| held.columns);
            table.push(held.map_or(LowRank::default(), |held| held.record));
        }
        let most_ranks = table.iter().map(|update| update.ranks).max().unwrap_or(0);
        if most_ranks == 0 {
            return Address::NULL;
        }

        let adapt = Adapt {
            table: commands.list(table.into_iter()),
            slots: commands.list(slots.into_iter()),
            row_groups: groups.rows(),
            x: commands.values(x),
            shrunk: commands.reserve::<f32>(&mut self.shrunk, x.count().next_power_of_two() * most_ranks),
            out: commands.reserve::<f32>(&mut self.updates, x.count() * columns),
            num_groups: groups.count(),
            width: x.width(),
            most_ranks,
            columns,
        };
        let threads = block_threads(x.width(), 4, 32 * SHRINK_WARPS);
        commands.launch(kernels::shrink_rows, ([x.count(), most_ranks / RANK_GROUP, 1], threads), adapt);
        commands.launch(kernels::expand_rows, by_column(x.count(), columns / 8, 256), adapt);
        adapt.out
    }

    fn hold(&mut self, update: &tailrace_kernels::LowRank, commands: &mut CommandBuffer) -> Option<&Held> {
        let source = update.downgrade();
        let key = source.as_ptr().addr();
        if !self.held.contains_key(&key) {
            // An adapter that the engine has evicted is in no batch.
            self.held.retain(|_, held| held.source.strong_count() > 0);
            let held = upload(update.parts(), source, commands);
            self.held.insert(key, commands.noted(held)?);
        }
        self.held.get(&key)
    }
}

fn address_of(adapter: &AdapterWeights) -> usize {
    Arc::as_ptr(adapter).addr()
}

fn upload(
    parts: LowRankParts<'_>,
    source: Weak<dyn Any + Send + Sync>,
    commands: &mut CommandBuffer,
) -> Result<Held, Error> {
    let LowRankParts { down, scales, up, halves } = parts;
    let mut bytes = [down, up].concat();
    bytes.extend(scales.iter().flat_map(|scale| scale.to_ne_bytes()));
    for (ranks, first_line) in &halves {
        let mut record = [0; HalfPanel::SIZE];
        HalfPanel { first_rank: ranks.start, end_rank: ranks.end, first_line: *first_line }.write(&mut record);
        bytes.extend(record);
    }

    // An update that the GPU has no room for stays in the host's memory, where kernels read it slowly.
    let context = Arc::clone(&commands.stream.context);
    let (start, memory) = if context.spare_bytes()? >= bytes.len() {
        let buffer = context.allocate::<u8>(bytes.len())?;
        commands.write(buffer.address, bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)));
        (buffer.address, (Some(buffer), None))
    } else {
        let mut pinned = context.allocate_pinned(bytes.len())?;
        pinned.bytes_mut().copy_from_slice(&bytes);
        (pinned.gpu_address()?, (None, Some(pinned)))
    };
    let scales_start = start.plus::<u8>(down.len() + up.len());
    let record = LowRank {
        down: start,
        up: start.plus::<u8>(down.len()),
        scales: scales_start,
        halves: scales_start.plus::<f32>(scales.len()),
        ranks: scales.len(),
    };
    Ok(Held { source, record, columns: halves.len() * GROUP / 2, _memory: memory })
}
