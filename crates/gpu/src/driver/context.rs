//! A GPU in use, and its memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use tailrace_model::Error;

use super::Driver;
use super::api::{CU_MEMHOSTALLOC_DEVICEMAP, Cuda, Handle, call};

/// This much memory is left free for what a step cannot do without: its uploads, and kernels that cuBLAS has yet to load.
const MARGIN_BYTES: usize = 384 << 20;

/// An address in a GPU's memory. Zero is the null pointer.
#[derive(Clone, Copy, Default, Hash, PartialEq)]
pub(crate) struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn plus<T>(self, items: usize) -> Self {
        Self(self.0 + (items * size_of::<T>()) as u64)
    }
}

/// The first thing that went wrong in a step, on any of a model's GPUs. The others may then be stuck in an all-reduce,
/// and freeing anything would wait for them, so all is left to the end of the process.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<OnceLock<String>>);

impl Failure {
    pub fn check(&self) -> Result<(), Error> {
        self.0.get().map_or(Ok(()), |cause| Err(Error::Device(cause.clone())))
    }

    pub fn note<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.map_err(|error| Error::Device(self.0.get_or_init(|| error.to_string()).clone()))
    }
}

/// The primary context, which cuBLAS, NCCL and any PyTorch in the process use too.
pub(crate) struct CudaContext {
    pub(super) cuda: Cuda,
    pub(super) device: c_int,
    handle: Handle,
    pub failure: Failure,
}

impl CudaContext {
    pub fn open(driver: &Driver, card: usize, failure: &Failure) -> Result<Arc<Self>, Error> {
        let cuda = driver.cuda;
        let device = driver.cards[card].device;
        let mut handle = Handle::NULL;
        // SAFETY: it writes one handle.
        unsafe { call!(cuda, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Arc::new(Self { cuda, device, handle, failure: failure.clone() }))
    }

    /// Makes this context the thread's current one for as long as the work takes.
    pub(super) fn enter<T>(&self, work: impl FnOnce(Cuda) -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: the context is retained.
        unsafe { call!(self.cuda, cuCtxPushCurrent_v2(self.handle)) }?;
        let result = work(self.cuda);
        let mut popped = Handle::NULL;
        // SAFETY: it writes one handle.
        let left = unsafe { call!(self.cuda, cuCtxPopCurrent_v2(&mut popped)) };
        result.and_then(|value| left.map(|()| value))
    }

    /// Runs the work of a `Drop`, which has nobody to tell of an error. After a failure it does nothing.
    pub(super) fn clean_up(&self, work: impl FnOnce(Cuda) -> Result<(), Error>) {
        _ = self.failure.check().and_then(|()| self.enter(work));
    }

    pub fn free_bytes(&self) -> Result<usize, Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        self.enter(|cuda| unsafe { call!(cuda, cuMemGetInfo_v2(&mut free, &mut total)) }).map(|()| free)
    }

    /// The free bytes that pictures, adapters and graphs may take.
    pub fn spare_bytes(&self) -> Result<usize, Error> {
        Ok(self.free_bytes()?.saturating_sub(MARGIN_BYTES))
    }

    /// Allocates a buffer, whose content is unspecified.
    pub fn allocate<T>(self: &Arc<Self>, items: usize) -> Result<GpuBuffer, Error> {
        let bytes = items * size_of::<T>();
        let mut address = 0;
        if bytes > 0 {
            // SAFETY: it writes one address.
            self.enter(|cuda| unsafe { call!(cuda, cuMemAlloc_v2(&mut address, bytes)) })?;
        }
        Ok(GpuBuffer { address: Address(address), bytes, context: Arc::clone(self) })
    }

    /// Allocates at least one byte, and fills it with zeros.
    pub fn allocate_pinned(self: &Arc<Self>, len: usize) -> Result<PinnedBuffer, Error> {
        let mut start = null_mut();
        // SAFETY: it writes one pointer, to as many bytes as are then filled.
        self.enter(|cuda| unsafe {
            call!(cuda, cuMemHostAlloc(&mut start, len, CU_MEMHOSTALLOC_DEVICEMAP))
                .map(|()| start.cast::<u8>().write_bytes(0, len))
        })?;
        Ok(PinnedBuffer { start, len, context: Arc::clone(self) })
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: all that was made in it holds it, and so is gone.
        _ = self.failure.check().and_then(|()| unsafe { call!(self.cuda, cuDevicePrimaryCtxRelease_v2(self.device)) });
    }
}

/// An allocation in a GPU's memory. An empty one has no address.
pub(crate) struct GpuBuffer {
    pub address: Address,
    pub bytes: usize,
    context: Arc<CudaContext>,
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: it is freed once.
            self.context.clean_up(|cuda| unsafe { call!(cuda, cuMemFree_v2(self.address.0)) });
        }
    }
}

/// Memory of the host's that cannot be paged out. A GPU copies from it by itself, and its kernels can read it.
pub(crate) struct PinnedBuffer {
    pub(super) start: *mut c_void,
    pub(super) len: usize,
    context: Arc<CudaContext>,
}

// SAFETY: it owns its bytes, as a `Box` does, and the driver frees them from any thread.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are its own and initialised, and a GPU only ever reads them.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }

    pub fn gpu_address(&self) -> Result<Address, Error> {
        let mut address = 0;
        // SAFETY: it writes one address.
        self.context.enter(|cuda| unsafe { call!(cuda, cuMemHostGetDevicePointer_v2(&mut address, self.start, 0)) })?;
        Ok(Address(address))
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for any copy from it.
        self.context.clean_up(|cuda| unsafe { call!(cuda, cuMemFreeHost(self.start)) });
    }
}
