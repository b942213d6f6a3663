//! An NCCL communicator, with a handle for each of a model's GPUs.

use std::env;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tailrace_model::Error;

use super::api::{CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, Cuda, Handle, NCCL_FLOAT32, NCCL_SUM, Nccl, call};
use super::{Address, CudaContext, shared_memory};

pub(crate) struct Communicator {
    nccl: Nccl,
    handles: Vec<Handle>,
    contexts: Vec<Arc<CudaContext>>,
    /// This counts every arrival of a rank at a barrier, and is never reset.
    arrivals: AtomicUsize,
}

impl Communicator {
    pub fn new(nccl: Nccl, contexts: &[Arc<CudaContext>]) -> Result<Arc<Self>, Error> {
        let devices = Vec::from_iter(contexts.iter().map(|context| context.device));
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(nccl, ncclGetVersion(&mut version)) }?;
        if let Some(free) = shared_memory::free_bytes().filter(|_| !have_nvlink(contexts[0].cuda, &devices)) {
            let settings = shared_memory::nccl_settings(devices.len(), free, version);
            for (name, value) in settings.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
                // SAFETY: NCCL takes these from the environment alone, and itself sets variables so as it starts. Rust's
                // readers hold a lock. A C library that read on another thread at this moment would race with both.
                unsafe { env::set_var(name, value) };
            }
        }
        let mut handles = vec![Handle::NULL; devices.len()];
        // SAFETY: both lists are as long as it is told. It switches the thread's context, which leaving puts right.
        contexts[0].enter(|_| unsafe {
            call!(nccl, ncclCommInitAll(handles.as_mut_ptr(), devices.len() as c_int, devices.as_ptr()))
        })?;
        Ok(Arc::new(Self { nccl, handles, contexts: contexts.to_vec(), arrivals: AtomicUsize::new(0) }))
    }

    /// Sums `values` over all ranks, in place. Each rank needs a thread of its own.
    ///
    /// A call that loads a kernel, as cuBLAS may at any time, waits for its GPU with a lock held that the other ranks
    /// need. So none may go on while an all-reduce has been launched by only some.
    pub(super) fn all_reduce(&self, rank: usize, values: Address, count: usize, stream: Handle) -> Result<(), Error> {
        let nccl = self.nccl;
        let handle = self.handles[rank];
        self.barrier()?;
        // SAFETY: only the rank's own stream calls this, and it touches no host memory.
        unsafe { call!(nccl, ncclAllReduce(values.0, values.0, count, NCCL_FLOAT32, NCCL_SUM, handle, stream)) }?;
        self.barrier()
    }

    /// Waits for all ranks, unless one has failed.
    fn barrier(&self) -> Result<(), Error> {
        let target = (self.arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(self.contexts.len());
        while self.arrivals.load(Ordering::Acquire) < target {
            self.contexts[0].failure.check()?;
            std::thread::yield_now();
        }
        Ok(())
    }
}

/// Whether all of these GPUs reach each other by NVLink, which alone has native atomics.
fn have_nvlink(cuda: Cuda, devices: &[c_int]) -> bool {
    let are_linked = |from: c_int, to: c_int| {
        let mut has_atomics = 0;
        // SAFETY: it writes one integer, or fails and leaves it.
        unsafe {
            (cuda.cuDeviceGetP2PAttribute)(&mut has_atomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, from, to)
        };
        has_atomics != 0
    };
    devices.iter().all(|&from| devices.iter().all(|&to| from == to || are_linked(from, to)))
}

impl Drop for Communicator {
    fn drop(&mut self) {
        for (&handle, context) in self.handles.iter().zip(&self.contexts) {
            // SAFETY: streams hold the communicator, so nothing uses it any more.
            context.clean_up(|_| unsafe { call!(self.nccl, ncclCommDestroy(handle)) });
        }
    }
}
