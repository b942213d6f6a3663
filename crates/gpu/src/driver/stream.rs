//! A GPU's queue of work: copies, kernels, cuBLAS products, all-reduces, and graphs of those.

use std::ffi::{CString, c_int, c_void};
use std::hash::{Hash, Hasher};
use std::ptr::null_mut;
use std::sync::Arc;

use tailrace_model::Error;

use super::api::{
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_NON_BLOCKING, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT,
    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, CUBLAS_OP_N, CUBLAS_OP_T, CUDA_ERROR_NOT_READY, CUDA_R_16F,
    CUDA_R_32F, Cublas, Cuda, Explain, Handle, call,
};
use super::{Address, Communicator, CudaContext, GpuBuffer, PinnedBuffer};

/// This is the cuBLAS workspace that NVIDIA advises for Hopper. Without one, cuBLAS would allocate inside graphs.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Marks a type that has no padding, and of which any bytes are a valid value.
pub(crate) trait Plain: Copy {}
impl Plain for u32 {}
impl Plain for f32 {}

/// A kernel's one parameter, which is a struct.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Arguments {
    bytes: [u8; 224],
    len: usize,
}

impl Arguments {
    pub fn new(len: usize) -> Self {
        Self { bytes: [0; _], len }
    }
}

impl AsMut<[u8]> for Arguments {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl Hash for Arguments {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(&self.bytes[..self.len]);
    }
}

#[derive(Hash)]
#[allow(clippy::large_enum_variant, reason = "nearly all are launches")]
pub(crate) enum GpuOp {
    /// It holds the place of an operation that turned out to have no work.
    Nothing,
    Launch {
        kernel: usize,
        grid: [u32; 3],
        threads: u32,
        arguments: Arguments,
    },
    Zero {
        words: Address,
        count: usize,
    },
    Gemm(Gemm),
    /// Sums f32 values in place, over all of the model's GPUs.
    AllReduce {
        values: Address,
        count: usize,
    },
}

/// `sums[rows, out_features] = x[rows, in_features] · weights[out_features, in_features]ᵀ`, of f16 values, summed in f32.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Gemm {
    pub x: Address,
    pub weights: Address,
    pub sums: Address,
    pub rows: usize,
    pub out_features: usize,
    pub in_features: usize,
    pub sums_stride: usize,
    /// The sums are divided by this and stored as f16. With `None` they stay f32.
    pub narrowing: Option<usize>,
}

pub(crate) struct Stream {
    handle: Handle,
    module: Handle,
    functions: Vec<Handle>,
    cublas: Cublas,
    blas: Handle,
    workspace: GpuBuffer,
    /// The communicator of a model on several GPUs, and this stream's rank in it.
    communicator: Option<(Arc<Communicator>, usize)>,
    pub context: Arc<CudaContext>,
}

impl Stream {
    pub fn open(
        cublas: Cublas,
        context: &Arc<CudaContext>,
        (cubin, names): (&[u8], &[&str]),
        communicator: Option<(Arc<Communicator>, usize)>,
    ) -> Result<Arc<Self>, Error> {
        let mut stream = Self {
            handle: Handle::NULL,
            module: Handle::NULL,
            functions: vec![Handle::NULL; names.len()],
            cublas,
            blas: Handle::NULL,
            workspace: context.allocate::<u8>(WORKSPACE_BYTES)?,
            communicator,
            context: Arc::clone(context),
        };
        let Self { handle, module, functions, cublas, blas, workspace, .. } = &mut stream;
        // SAFETY: each call writes one handle at most, and the cubin is whole: NVRTC made it, or its checksum held.
        context.enter(|cuda| unsafe {
            call!(cuda, cuStreamCreate(handle, CU_STREAM_NON_BLOCKING))?;
            call!(cuda, cuModuleLoadData(module, cubin.as_ptr().cast()))?;
            for (function, &name) in functions.iter_mut().zip(names) {
                let name = CString::new(name).expect("an identifier has no NUL");
                call!(cuda, cuModuleGetFunction(function, *module, name.as_ptr()))?;
            }
            call!(*cublas, cublasCreate_v2(blas))?;
            // Partial sums in f16 could overflow.
            call!(*cublas, cublasSetMathMode(*blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            // The order matters: setting the stream resets the workspace.
            call!(*cublas, cublasSetStream_v2(*blas, *handle))?;
            call!(*cublas, cublasSetWorkspace_v2(*blas, workspace.address.0, workspace.bytes))
        })?;
        Ok(Arc::new(stream))
    }

    /// Whether its GPU has a model to itself.
    pub fn is_alone(&self) -> bool {
        self.communicator.is_none()
    }

    /// Queues copies of so many bytes from the start of each buffer, which must stay as they are until it is waited for.
    pub fn upload<'a>(
        &self,
        mut copies: impl Iterator<Item = (Address, &'a PinnedBuffer, usize)>,
    ) -> Result<(), Error> {
        self.context.enter(|cuda| {
            // SAFETY: it reads the buffer's own bytes, which are not freed before the copy is done.
            copies.try_for_each(|(to, from, len)| unsafe {
                call!(cuda, cuMemcpyHtoDAsync_v2(to.0, from.start, len.min(from.len), self.handle))
            })
        })
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.context.enter(|cuda| if self.is_alone() { self.synchronise(cuda) } else { self.poll(cuda) })
    }

    fn synchronise(&self, cuda: Cuda) -> Result<(), Error> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuda, cuStreamSynchronize(self.handle)) }
    }

    /// Waits for the stream, but not for an all-reduce that a GPU which has failed will never join.
    fn poll(&self, cuda: Cuda) -> Result<(), Error> {
        loop {
            // SAFETY: the stream is alive.
            match unsafe { (cuda.cuStreamQuery)(self.handle) } {
                CUDA_ERROR_NOT_READY => self.context.failure.check().map(|()| std::thread::yield_now())?,
                status => return cuda.check("cuStreamQuery", status),
            }
        }
    }

    pub fn download<'a, T: Plain + 'a>(
        &self,
        copies: impl IntoIterator<Item = (Address, &'a mut [T])>,
    ) -> Result<(), Error> {
        let mut copies = copies.into_iter().filter(|(_, items)| !items.is_empty());
        self.context.failure.note(self.context.enter(|cuda| {
            // SAFETY: it writes the slice's own bytes, which may be any, and the slice outlives the wait.
            let queued = copies.try_for_each(|(from, items)| unsafe {
                call!(cuda, cuMemcpyDtoHAsync_v2(items.as_mut_ptr().cast(), from.0, size_of_val(items), self.handle))
            });
            queued.and(self.synchronise(cuda))
        }))
    }

    pub fn queue(&self, ops: &[GpuOp]) -> Result<(), Error> {
        self.context.enter(|cuda| ops.iter().try_for_each(|op| self.queue_one(cuda, op)))
    }

    fn queue_one(&self, cuda: Cuda, op: &GpuOp) -> Result<(), Error> {
        let stream = self.handle;
        match *op {
            GpuOp::Nothing => Ok(()),
            GpuOp::Launch { kernel, grid: [x, y, z], threads, mut arguments } => {
                let function = self.functions[kernel];
                let mut parameters = [(&raw mut arguments).cast::<c_void>()];
                // SAFETY: a kernel has one parameter, which `arguments` begins with, and the call copies it.
                unsafe {
                    call!(
                        cuda,
                        cuLaunchKernel(
                            function,
                            x,
                            y,
                            z,
                            threads,
                            1,
                            1,
                            0,
                            stream,
                            parameters.as_mut_ptr(),
                            null_mut()
                        )
                    )
                }
            }
            // SAFETY: it touches no host memory.
            GpuOp::Zero { words, count } => unsafe { call!(cuda, cuMemsetD32Async(words.0, 0, count, stream)) },
            GpuOp::Gemm(ref gemm) => self.gemm(gemm),
            GpuOp::AllReduce { values, count } => match &self.communicator {
                Some((communicator, rank)) => communicator.all_reduce(*rank, values, count, stream),
                None => Ok(()),
            },
        }
    }

    /// cuBLAS reads matrices by columns, so to it this is the weights' transpose times `x`.
    #[rustfmt::skip]
    fn gemm(&self, &Gemm { x, weights, sums, rows, out_features, in_features, sums_stride, narrowing }: &Gemm) -> Result<(), Error> {
        let [rows, out_features, in_features, sums_stride] = [rows, out_features, in_features, sums_stride].map(|size| size as c_int);
        let (factor, sums_type) = narrowing.map_or((1.0, CUDA_R_32F), |divisor| (1.0 / divisor as f32, CUDA_R_16F));
        // SAFETY: of host memory it reads only the two factors, during the call.
        unsafe {
            call!(self.cublas, cublasGemmEx(
                self.blas, CUBLAS_OP_T, CUBLAS_OP_N, out_features, rows, in_features,
                &factor, weights.0, CUDA_R_16F, in_features, x.0, CUDA_R_16F, in_features,
                &0.0, sums.0, sums_type, sums_stride,
                CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT,
            ))
        }
    }

    /// Records the operations, and runs none.
    pub fn capture(self: &Arc<Self>, ops: &[GpuOp]) -> Result<Graph, Error> {
        let [mut graph, mut executable] = [Handle::NULL; 2];
        // SAFETY: each call writes one handle at most, and the capture is ended whatever happens in it.
        self.context.enter(|cuda| unsafe {
            call!(cuda, cuStreamBeginCapture_v2(self.handle, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let captured = self.queue(ops).and(call!(cuda, cuStreamEndCapture(self.handle, &mut graph)));
            let made = captured.and_then(|()| call!(cuda, cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            made.and(graph.if_made(|graph| call!(cuda, cuGraphDestroy(graph))))
        })?;
        Ok(Graph { executable, stream: Arc::clone(self) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: each is destroyed once, if opening got as far as making it.
        self.context.clean_up(|cuda| unsafe {
            self.blas.if_made(|blas| call!(self.cublas, cublasDestroy_v2(blas)))?;
            self.module.if_made(|module| call!(cuda, cuModuleUnload(module)))?;
            self.handle.if_made(|stream| call!(cuda, cuStreamDestroy_v2(stream)))
        });
    }
}

pub(crate) struct Graph {
    executable: Handle,
    stream: Arc<Stream>,
}

impl Graph {
    pub fn queue(&self) -> Result<(), Error> {
        // SAFETY: the graph and its stream are alive.
        self.stream.context.enter(|cuda| unsafe { call!(cuda, cuGraphLaunch(self.executable, self.stream.handle)) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.stream.context.clean_up(|cuda| unsafe { call!(cuda, cuGraphExecDestroy(self.executable)) });
    }
}
