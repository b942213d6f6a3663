//! A loaded model, as the engine drives it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, PoisonError};

use crate::batch::Batch;
use crate::capacity::Capacity;
use crate::draw::Drawn;
use crate::error::Error;

/// Takes the index of the worker thread that calls it, a row of the batch, and that row's output.
///
/// The rows of one sequence arrive in order. Different sequences arrive at the same time, on different workers.
pub type Sink<'a> = &'a (dyn Fn(usize, usize, Output<'_>) + Sync);

pub trait Backend: Send {
    fn capacity(&self) -> &Capacity;

    fn placement(&self) -> Placement;

    /// Runs the forward pass, which writes the batch's tokens to their caches. Each row that wants an output goes to `sink`.
    ///
    /// A row's output depends on its sequence's tokens alone: not on the rest of the batch, on how the sequence was cut
    /// into steps, or on which blocks it has. On a GPU that holds only up to rounding.
    ///
    /// After an error the back end cannot be used again.
    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error>;

    /// Predicts what [`Backend::step`] would give, at a part of its cost, if [`Capacity::drafter`] is set.
    ///
    /// Each segment is one row: a sequence's newest token, or the draft token that follows the last call's. The row is
    /// written to the caches only roughly, so a step must run its position again before anything else reads it.
    fn draft(&mut self, _batch: &Batch, _sink: Sink<'_>) -> Result<(), Error> {
        Err(Error("this model was loaded without a drafter".to_owned()))
    }

    /// Like [`Backend::step`], for a sink that takes one row at a time. Sequences still arrive in any order.
    fn step_serially(&mut self, batch: &Batch, sink: &mut (dyn FnMut(usize, Output<'_>) + Send)) -> Result<(), Error> {
        let sink = Mutex::new(sink);
        self.step(batch, &|_, row, output| sink.lock().unwrap_or_else(PoisonError::into_inner)(row, output))
    }
}

/// What a back end runs on.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The devices, for people to read.
    pub description: String,
    pub shards: usize,
    pub is_on_gpu: bool,
    /// The kinds of steps that a GPU could not record as a graph, and so launches kernel by kernel.
    pub failed_graph_captures: Arc<AtomicUsize>,
}

impl Placement {
    pub fn on_cpu(description: String, shards: usize) -> Self {
        Self { description, shards, is_on_gpu: false, failed_graph_captures: Arc::default() }
    }

    /// Adds a built-in drafter to the description.
    pub fn with(self, drafter: &str) -> Self {
        Self { description: format!("{}, with {drafter}", self.description), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    ArgMax(u32),
    Logits(Logits<'a>),
    Drawn(Drawn<'a>),
    /// A logit was NaN or infinite.
    NotFinite,
}

#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    /// There is one value for each token, for each of a classifier's labels, or for each dimension of an embedding.
    pub values: &'a [f32],
    pub arg_max: u32,
    /// A token's log-probability is its logit less this.
    pub log_sum_exp: f32,
}
