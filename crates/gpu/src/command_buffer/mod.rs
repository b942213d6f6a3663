//! Records operations, and runs them when a result is wanted.
//!
//! All of a step's own data is uploaded before its operations, so a step like an earlier one is the same operations, and
//! can replay as a graph. An error while recording is left with the GPUs' common failure, which the next run reports.

mod graphs;
mod rows;
mod uploads;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::{mem, thread};

use tailrace_model::Error;

use self::graphs::Graphs;
pub use self::rows::GpuRows;
use self::rows::Producer;
pub(crate) use self::rows::{Halves, Maker};
use self::uploads::Uploads;
use crate::driver::{Address, Arguments, GpuBuffer, GpuOp, Stream};
use crate::kernels::{self, AddAndNorm, CopyPieces, Field, Kernel, Piece};

/// Steps with more rows seldom recur, and are long beside their launches.
const GRAPH_ROWS: usize = 256;

pub(crate) struct CommandBuffer {
    ops: Vec<GpuOp>,
    staged: Staged,
    /// What the operations that [`CommandBuffer::start`] has set going may still be reading.
    in_flight: Staged,
    /// Writes that follow each other share a launch, which has not been recorded yet.
    writes: Vec<Piece>,
    producers: Vec<Producer>,
    /// The index and the arguments of the last addition of rows.
    last_addition: Option<(usize, AddAndNorm)>,
    /// Buffers that larger ones have replaced, and that recorded operations may still use.
    retired: Vec<GpuBuffer>,
    /// The step that is being recorded has this many tokens. Work that is no step has none.
    pub step_tokens: usize,
    /// The runs so far. A list lasts only until the next.
    pub num_runs: u64,
    graphs: Graphs,
    pub stream: Arc<Stream>,
}

#[derive(Default)]
struct Staged {
    /// What operations point to. Its sizes follow from the step's shape, and so do its addresses.
    lists: Uploads,
    /// What only lists point to, and so may be of any size.
    attachments: Uploads,
}

/// Working memory that grows when it must, and keeps nothing from one use to the next.
#[derive(Default)]
pub(crate) struct Scratch(Option<GpuBuffer>);

impl CommandBuffer {
    pub fn new(stream: Arc<Stream>, failed_captures: Arc<AtomicUsize>) -> Self {
        Self {
            ops: Vec::new(),
            staged: Staged::default(),
            in_flight: Staged::default(),
            writes: Vec::new(),
            producers: Vec::new(),
            last_addition: None,
            retired: Vec::new(),
            step_tokens: 0,
            num_runs: 0,
            graphs: Graphs::new(failed_captures),
            stream,
        }
    }

    pub fn failed_captures(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.graphs.failures)
    }

    /// Returns the operation's index.
    pub fn push(&mut self, op: GpuOp) -> usize {
        self.launch_writes();
        let is_empty = match op {
            GpuOp::Launch { grid, .. } => grid.contains(&0),
            GpuOp::Zero { count, .. } | GpuOp::AllReduce { count, .. } => count == 0,
            GpuOp::Gemm(_) | GpuOp::Nothing => false,
        };
        self.ops.push(if is_empty { GpuOp::Nothing } else { op });
        self.ops.len() - 1
    }

    pub fn launch<A: Field>(&mut self, kernel: Kernel<A>, (grid, threads): ([usize; 3], usize), arguments: A) -> usize {
        let mut bytes = Arguments::new(A::SIZE);
        arguments.write(bytes.as_mut());
        let grid = grid.map(|blocks| blocks as u32);
        self.push(GpuOp::Launch { kernel: kernel.0, grid, threads: threads as u32, arguments: bytes })
    }

    fn is_last(&self, op: usize) -> bool {
        op + 1 == self.ops.len() && self.writes.is_empty()
    }

    /// Passes on a value, or notes the error for the next run.
    pub fn noted<T>(&self, result: Result<T, Error>) -> Option<T> {
        self.stream.context.failure.note(result).ok()
    }

    /// Uploads records for an operation to point to.
    pub fn list<T: Field>(&mut self, records: impl ExactSizeIterator<Item = T>) -> Address {
        stage(&mut self.staged.lists, &self.stream, records)
    }

    /// Uploads records for a list to point to.
    pub fn attach<T: Field>(&mut self, records: impl ExactSizeIterator<Item = T>) -> Address {
        stage(&mut self.staged.attachments, &self.stream, records)
    }

    /// Returns bytes to fill, and where they will be on the GPU.
    pub fn attach_bytes(&mut self, len: usize) -> Result<(Address, &mut [u8]), Error> {
        self.staged.attachments.reserve(&self.stream.context, len)
    }

    pub fn attached_bytes(&self) -> usize {
        self.staged.attachments.bytes()
    }

    /// Writes records to memory that outlasts the run.
    pub fn write<T: Field>(&mut self, to: Address, records: impl ExactSizeIterator<Item = T>) {
        let words = records.len() * T::SIZE / size_of::<u32>();
        let from = self.attach(records);
        self.copy(from, to, words);
    }

    pub fn copy(&mut self, from: Address, to: Address, words: usize) {
        self.writes.extend((words > 0).then_some(Piece { from, to, words }));
    }

    fn launch_writes(&mut self) {
        let writes = mem::take(&mut self.writes);
        if let Some(longest) = writes.iter().map(|piece| piece.words).max() {
            let shape = ([writes.len(), 1, 1], kernels::block_threads(longest, 4, 256));
            let pieces = self.list(writes.into_iter());
            self.launch(kernels::copy_pieces, shape, CopyPieces { pieces });
        }
    }

    /// Makes room ahead of its use, where a lack of it is an error that the GPU survives.
    pub fn grow<T>(&mut self, scratch: &mut Scratch, items: usize) -> Result<Address, Error> {
        if scratch.bytes() < items * size_of::<T>() {
            let larger = self.stream.context.allocate::<T>(items)?;
            self.retired.extend(scratch.0.replace(larger));
        }
        Ok(scratch.0.as_ref().map_or(Address::NULL, |buffer| buffer.address))
    }

    /// Returns the address of room for so many items.
    pub fn reserve<T>(&mut self, scratch: &mut Scratch, items: usize) -> Address {
        let grown = self.grow::<T>(scratch, items);
        self.noted(grown).unwrap_or_default()
    }

    /// Runs the commands, which must include no all-reduce, and waits for them.
    pub fn run(&mut self) -> Result<(), Error> {
        let result = self.queue().and_then(|()| self.stream.wait());
        let result = self.stream.context.failure.note(result);
        self.staged.clear();
        self.retired.clear();
        result
    }

    /// Sets the commands going once the earlier ones are done, so that the next can be recorded meanwhile.
    pub fn start(&mut self) -> Result<(), Error> {
        let result = self.stream.wait().and_then(|()| self.queue());
        mem::swap(&mut self.staged, &mut self.in_flight);
        self.staged.clear();
        self.stream.context.failure.note(result)
    }

    /// Runs the command buffers of all of a model's GPUs. An error is left with their common failure.
    pub fn run_together(mut all: Vec<&mut Self>) {
        let first = all.remove(0);
        let failure = first.stream.context.failure.clone();
        thread::scope(|scope| {
            for commands in all {
                let spawned = thread::Builder::new().name("gpu".to_owned()).spawn_scoped(scope, move || commands.run());
                _ = failure.note(spawned.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}"))));
            }
            _ = first.run();
        });
    }

    fn queue(&mut self) -> Result<(), Error> {
        self.launch_writes();
        self.settle_rows();
        self.num_runs += 1;
        let Self { ops, staged, graphs, stream, .. } = self;
        // NCCL warns that graphs on several GPUs of one process may deadlock.
        let may_replay = (1..=GRAPH_ROWS).contains(&mem::take(&mut self.step_tokens)) && stream.is_alone();
        let queued = stream.context.failure.check().and_then(|()| {
            stream.upload(staged.lists.copies().chain(staged.attachments.copies()))?;
            if may_replay { graphs.queue(stream, ops) } else { stream.queue(ops) }
        });
        ops.clear();
        queued
    }
}

impl Scratch {
    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.bytes)
    }
}

impl Staged {
    fn clear(&mut self) {
        self.lists.clear();
        self.attachments.clear();
    }
}

/// No records have no address.
fn stage<T: Field>(uploads: &mut Uploads, stream: &Stream, records: impl ExactSizeIterator<Item = T>) -> Address {
    if records.len() == 0 {
        return Address::NULL;
    }
    let room = stream.context.failure.note(uploads.reserve(&stream.context, records.len() * T::SIZE));
    let Ok((address, bytes)) = room else { return Address::NULL };
    records.zip(bytes.chunks_exact_mut(T::SIZE)).for_each(|(record, out)| record.write(out));
    address
}
