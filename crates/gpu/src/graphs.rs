//! A step whose operations have come before replays as a CUDA graph, which saves launching each.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use tailrace_model::Error;

use crate::driver::{GpuOp, Graph, Stream};

/// This many kinds of steps are remembered. Past that, all are forgotten.
const MOST_REMEMBERED: usize = 512;
/// Each operation of a graph takes this much memory on drivers before 550.
const OP_BYTES: usize = 64 << 10;
/// This much memory is left free for the kernels that cuBLAS has yet to load.
const MARGIN_BYTES: usize = 384 << 20;

enum GraphState {
    SeenOnce,
    Captured(Graph),
    /// There was no room. A graph only saves time, so that is no error.
    Uncaptured,
}

/// The steps that have been seen, by a hash of their operations.
#[derive(Default)]
pub(crate) struct Graphs(HashMap<u64, GraphState>);

impl Graphs {
    pub fn queue(&mut self, stream: &Arc<Stream>, ops: &[GpuOp]) -> Result<(), Error> {
        let key = self.0.hasher().hash_one(ops);
        if self.0.len() == MOST_REMEMBERED && !self.0.contains_key(&key) {
            self.0.clear();
        }
        let state = self.0.entry(key).and_modify(|state| {
            if let GraphState::SeenOnce = state {
                let has_room = stream.context.free_bytes().is_ok_and(|free| free > MARGIN_BYTES + ops.len() * OP_BYTES);
                *state = has_room
                    .then(|| stream.capture(ops).ok())
                    .flatten()
                    .map_or(GraphState::Uncaptured, GraphState::Captured);
            }
        });
        match state.or_insert(GraphState::SeenOnce) {
            GraphState::Captured(graph) => graph.queue(),
            _ => stream.queue(ops),
        }
    }
}
