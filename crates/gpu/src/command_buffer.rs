//! Records operations, and runs them when a result is wanted.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use tailrace_model::Error;

use crate::driver::{Address, GpuBuffer, GpuOp, Stream};
use crate::graphs::Graphs;
use crate::kernels::{Kernel, Struct};

/// Steps with more rows seldom recur, and are long beside their launches.
const GRAPH_ROWS: usize = 256;
/// A step uploads these lists: token ids, token types, positions, and the rows to keep of two buffers.
const LISTS_PER_STEP: usize = 5;

pub(crate) struct CommandBuffer {
    /// Uploads run before all operations, so that a graph holds none of the step's own data.
    uploads: Vec<(Address, Range<usize>)>,
    words: Vec<u32>,
    ops: Vec<GpuOp>,
    /// This holds short lists that change with each step. Its first `listed` words are taken.
    lists: GpuBuffer,
    listed: usize,
    /// The step that is being recorded has this many rows.
    pub rows: usize,
    /// This counts the operations recorded so far, over all runs.
    pub recorded: usize,
    graphs: Graphs,
    pub stream: Arc<Stream>,
}

impl CommandBuffer {
    pub fn new(stream: Arc<Stream>, step_tokens: usize) -> Result<Self, Error> {
        Ok(Self {
            uploads: Vec::new(),
            words: Vec::new(),
            ops: Vec::new(),
            lists: stream.context.allocate::<u32>(LISTS_PER_STEP * step_tokens)?,
            listed: 0,
            rows: 0,
            recorded: 0,
            graphs: Graphs::default(),
            stream,
        })
    }

    pub fn push(&mut self, op: GpuOp) {
        let is_empty = match op {
            GpuOp::Launch { grid, .. } => grid.contains(&0),
            GpuOp::Zero { count, .. } | GpuOp::AllReduce { count, .. } => count == 0,
            GpuOp::Gemm(_) => false,
        };
        if !is_empty {
            self.ops.push(op);
        }
        self.recorded += 1;
    }

    pub fn launch<A: Struct>(&mut self, kernel: Kernel<A>, grid: [usize; 3], threads: usize, arguments: A) {
        let grid = grid.map(|blocks| blocks as u32);
        let threads = threads as u32;
        self.push(GpuOp::Launch { kernel: kernel.0, grid, threads, arguments: arguments.bytes() });
    }

    /// Records an upload. A buffer may have only one until the commands have run.
    pub fn upload(&mut self, to: &GpuBuffer, words: impl IntoIterator<Item = u32>) {
        self.add_upload(to.address, to.bytes, words);
    }

    pub fn list(&mut self, words: impl IntoIterator<Item = u32>) -> Address {
        let address = self.lists.address.plus::<u32>(self.listed);
        self.listed += self.add_upload(address, self.lists.bytes - 4 * self.listed, words);
        address
    }

    fn add_upload(&mut self, to: Address, room: usize, words: impl IntoIterator<Item = u32>) -> usize {
        let first = self.words.len();
        self.words.extend(words);
        let range = first..self.words.len();
        assert!(size_of_val(&self.words[first..]) <= room, "more words than there is room for");
        if !range.is_empty() {
            self.uploads.push((to, range.clone()));
        }
        range.len()
    }

    /// Runs the commands, which must include no all-reduce, and waits for them.
    pub fn run(&mut self) -> Result<(), Error> {
        self.run_as(false)
    }

    /// Runs the command buffers of all of a model's GPUs. An error is left with their common failure.
    pub fn run_together(mut all: Vec<&mut Self>, may_recur: bool) {
        // NCCL warns that graphs on several GPUs of one process may deadlock.
        let may_replay = may_recur && all.len() == 1 && all[0].rows <= GRAPH_ROWS;
        let first = all.remove(0);
        let failure = first.stream.context.failure.clone();
        thread::scope(|scope| {
            for commands in all {
                let spawned = thread::Builder::new().name("gpu".to_owned()).spawn_scoped(scope, move || commands.run());
                _ = failure.note(spawned.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}"))));
            }
            _ = first.run_as(may_replay);
        });
    }

    fn run_as(&mut self, may_replay: bool) -> Result<(), Error> {
        let Self { uploads, words, ops, graphs, stream, .. } = self;
        let queue = || if may_replay { graphs.queue(stream, ops) } else { stream.queue(ops) };
        let failure = &stream.context.failure;
        let copies = uploads.iter().map(|(to, range)| (*to, &words[range.clone()]));
        let result = failure.note(failure.check().and_then(|()| stream.after_uploads(copies, queue)));
        self.uploads.clear();
        self.words.clear();
        self.ops.clear();
        self.listed = 0;
        self.rows = 0;
        result
    }
}
