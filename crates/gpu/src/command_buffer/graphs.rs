//! A step whose operations have come before replays as a CUDA graph, which saves launching each.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tailrace_model::Error;

use crate::driver::{GpuOp, Graph, Stream};

/// This many kinds of steps are remembered. Past that, those that are no graph are forgotten, or all if they are few.
const MOST_REMEMBERED: usize = 512;
/// Each operation of a graph takes this much memory on drivers before 550.
const OP_BYTES: usize = 64 << 10;

enum GraphState {
    SeenOnce,
    Captured(Graph),
    /// The capture failed. A graph only saves time, so the step still runs.
    Uncaptured,
}

pub(super) struct Graphs {
    /// The steps that have been seen, by a hash of their operations.
    seen: HashMap<u64, GraphState>,
    pub failures: Arc<AtomicUsize>,
}

impl Graphs {
    pub fn new(failures: Arc<AtomicUsize>) -> Self {
        Self { seen: HashMap::new(), failures }
    }

    pub fn queue(&mut self, stream: &Arc<Stream>, ops: &[GpuOp]) -> Result<(), Error> {
        let Self { seen, failures } = self;
        let key = seen.hasher().hash_one(ops);
        if seen.len() == MOST_REMEMBERED && !seen.contains_key(&key) {
            seen.retain(|_, state| matches!(state, GraphState::Captured(_)));
            if seen.len() > MOST_REMEMBERED * 3 / 4 {
                seen.clear();
            }
        }
        let state = seen.entry(key).and_modify(|state| {
            if let GraphState::SeenOnce = state {
                let graph = capture(stream, ops).inspect_err(|cause| report(failures, cause));
                *state = graph.map_or(GraphState::Uncaptured, GraphState::Captured);
            }
        });
        match state.or_insert(GraphState::SeenOnce) {
            GraphState::Captured(graph) => graph.queue(),
            _ => stream.queue(ops),
        }
    }
}

fn capture(stream: &Arc<Stream>, ops: &[GpuOp]) -> Result<Graph, Error> {
    if stream.context.spare_bytes()? < ops.len() * OP_BYTES {
        return Err(Error::Device("too little GPU memory is free; lower --kv-cache".to_owned()));
    }
    stream.capture(ops)
}

/// Counts every failure, and logs ever fewer of them.
fn report(failures: &AtomicUsize, cause: &Error) {
    let count = failures.fetch_add(1, Ordering::Relaxed) + 1;
    if count.is_power_of_two() {
        tracing::warn!("A kind of step could not become a CUDA graph, and so runs slower ({count} so far): {cause}");
    }
}
