//! Opens a stream on each of a model's GPUs, and connects them if there are several.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use tailrace_model::Error;

use crate::command_buffer::CommandBuffer;
use crate::cubins::Cubins;
use crate::driver::{Communicator, CudaContext, Driver, Failure, GpuOp, Stream, with_advice};
use crate::kernels::NAMES;

/// NCCL connects each of its algorithms at its first use, and chooses one by the size of the sum. These sizes, in
/// values, are those of a token and of a long prompt.
const FIRST_SUMS: [usize; 2] = [1 << 10, 1 << 20];

pub(crate) fn open(
    driver: &Driver,
    cards: &[usize],
    cubins: &Cubins,
    deadline: Duration,
) -> Result<Vec<Arc<Stream>>, Error> {
    cards.iter().try_for_each(|&card| driver.cards[card].check_capability())?;
    let compiler = driver.compiler()?;
    let cublas = driver.cublas()?;
    let cubins: Vec<_> =
        cards.iter().map(|&card| cubins.get(&compiler, driver.cards[card].capability)).collect::<Result<_, _>>()?;
    let failure = Failure::default();
    let contexts: Vec<_> =
        cards.iter().map(|&card| CudaContext::open(driver, card, &failure)).collect::<Result<_, _>>()?;
    if let [context] = &contexts[..] {
        return Ok(vec![Stream::open(cublas, context, (&cubins[0], NAMES), None)?]);
    }

    let nccl = driver.nccl()?;
    let ranks = cards.len();
    let connect = move || {
        let communicator = Communicator::new(nccl, &contexts)?;
        let open = |rank: usize| {
            Stream::open(cublas, &contexts[rank], (&cubins[rank], NAMES), Some((Arc::clone(&communicator), rank)))
        };
        let streams: Vec<_> = (0..ranks).map(open).collect::<Result<_, _>>()?;
        sum_once(&streams).map(|()| streams)
    };
    // Nothing can stop NCCL once it hangs, so its thread is left behind.
    let (sender, receiver) = mpsc::channel();
    let spawned = thread::Builder::new()
        .name("nccl".to_owned())
        .spawn(move || _ = sender.send(connect().map_err(|error| with_advice(error, ranks))));
    spawned.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
    receiver.recv_timeout(deadline).unwrap_or_else(|_| {
        failure.note(Err(Error::Device(format!(
            "NCCL has not connected {ranks} GPUs within {deadline:?}; NCCL_DEBUG=INFO shows where it waits, and NCCL_P2P_DISABLE=1 often helps"
        ))))
    })
}

fn sum_once(streams: &[Arc<Stream>]) -> Result<(), Error> {
    let mut ranks = Vec::new();
    for stream in streams {
        let values = stream.context.allocate::<f32>(FIRST_SUMS[1])?;
        let mut commands = CommandBuffer::new(Arc::clone(stream), Arc::default());
        commands.push(GpuOp::Zero { words: values.address, count: FIRST_SUMS[1] });
        FIRST_SUMS.into_iter().for_each(|count| _ = commands.push(GpuOp::AllReduce { values: values.address, count }));
        ranks.push((commands, values));
    }
    CommandBuffer::run_together(ranks.iter_mut().map(|(commands, _)| commands).collect());
    streams[0].context.failure.check()
}
