//! Rows times a matrix: our own kernels for a few rows, where reading the weights is all the time, and cuBLAS for more.

use half::f16;
use tailrace_backend::Epilogue;
use tailrace_model::Error;
use tailrace_model::hardware::StepSize;

use crate::command_buffer::CommandBuffer;
use crate::driver::{Address, Gemm, GpuBuffer, GpuOp};
use crate::kernels::{self, Convert, Expand, GROUP, PRODUCT_WARPS, Product};
use crate::matrix::{GpuCoding, GpuMatrix};
use crate::rows::{RowSpan, row_threads};

/// Our own kernels take up to this many rows, for f16, int8 and int4. Integers would have to be expanded for cuBLAS,
/// which pays only later.
const FEW_ROWS: [usize; 3] = [16, 64, 64];
/// One call of cuBLAS computes this many output features of a full step. That bounds the working memory.
const CHUNK_COLUMNS: usize = 8192;

/// The working memory of products. It grows while a model loads.
pub(crate) struct MatmulWorkspace {
    /// The input as f16, and what each row was divided by.
    pub halves: GpuBuffer,
    pub row_scales: GpuBuffer,
    /// The rows that `halves` holds with no Hadamard rotation, and the count of recorded operations at that time. Any
    /// later operation makes them stale.
    pub converted: Option<(Address, usize)>,
    sums: GpuBuffer,
    expanded: GpuBuffer,
    step_tokens: usize,
}

pub(crate) fn working_bytes(&StepSize { tokens, max_in_features, has_integers, .. }: &StepSize) -> usize {
    let halves = (tokens + if has_integers { CHUNK_COLUMNS } else { 0 }) * max_in_features;
    halves * size_of::<f16>() + tokens * CHUNK_COLUMNS * size_of::<f32>()
}

/// Replaces a buffer that is too small. Recorded commands may use the old one, so they run first.
pub(crate) fn grow<T>(buffer: &mut GpuBuffer, items: usize, commands: &mut CommandBuffer) -> Result<(), Error> {
    if buffer.bytes < items * size_of::<T>() {
        commands.run()?;
        *buffer = commands.stream.context.allocate::<T>(items)?;
    }
    Ok(())
}

impl MatmulWorkspace {
    pub fn new(commands: &CommandBuffer, step_tokens: usize) -> Result<Self, Error> {
        let floats = |count| commands.stream.context.allocate::<f32>(count);
        let halves = floats(0)?;
        let sums = floats(0)?;
        let expanded = floats(0)?;
        Ok(Self { halves, row_scales: floats(step_tokens)?, converted: None, sums, expanded, step_tokens })
    }

    pub fn reserve_input(&mut self, width: usize, commands: &mut CommandBuffer) -> Result<(), Error> {
        grow::<f16>(&mut self.halves, self.step_tokens * width.next_multiple_of(GROUP), commands)
    }

    pub fn reserve_for(&mut self, matrix: &GpuMatrix, commands: &mut CommandBuffer) -> Result<(), Error> {
        let columns = matrix.out_features.min(CHUNK_COLUMNS);
        grow::<f32>(&mut self.sums, self.step_tokens * columns, commands)?;
        grow::<f16>(&mut self.expanded, matrix.coding.pick([0, 1, 1]) * columns * matrix.groups * GROUP, commands)
    }

    pub fn multiply(
        &mut self,
        x: RowSpan,
        matrix: &GpuMatrix,
        epilogue: Epilogue,
        out: RowSpan,
        commands: &mut CommandBuffer,
    ) {
        let rows = x.count;
        let halves = self.halves.address;
        let row_scales = self.row_scales.address;
        if self.converted.take() != Some((x.address, commands.recorded)) || matrix.coding != GpuCoding::F16 {
            let convert =
                Convert { x: x.address, factors: matrix.factors.address, halves, scales: row_scales, width: x.width };
            commands.launch(kernels::convert, [rows, 1, 1], row_threads(x.width), convert);
        }
        let (activation, cap) = match epilogue {
            Epilogue::Store | Epilogue::Add => (0, 0.0),
            Epilogue::Activate(activation) | Epilogue::Gate(activation) => kernels::activation(activation),
        };
        let product = Product {
            x: halves,
            row_scales,
            codes: matrix.codes.address,
            group_scales: matrix.group_scales.address,
            column_scales: matrix.column_scales.address,
            bias: matrix.bias.address,
            out: out.address,
            rows,
            groups: matrix.groups,
            width: out.width,
            is_gated: matches!(epilogue, Epilogue::Gate(_)).into(),
            adds: (epilogue == Epilogue::Add).into(),
            activation,
            cap,
            ..Product::default()
        };
        if rows > matrix.coding.pick(FEW_ROWS) {
            return self.multiply_many(matrix, product, commands);
        }
        let kernel = matrix.coding.pick([kernels::multiply_f16, kernels::multiply_int8, kernels::multiply_int4]);
        commands.launch(kernel, [rows.div_ceil(16), matrix.out_features / 16, 1], 32 * PRODUCT_WARPS, product);
    }

    fn multiply_many(&self, matrix: &GpuMatrix, product: Product, commands: &mut CommandBuffer) {
        let Product { x, rows, codes, group_scales, groups, .. } = product;
        let sums = self.sums.address;
        let in_features = groups * GROUP;
        let expand = matrix.coding.pick([None, Some(kernels::expand_int8), Some(kernels::expand_int4)]);
        let most = CHUNK_COLUMNS * if expand.is_some() { 1 } else { self.step_tokens / rows };
        // The chunks are even, and made of whole tiles of cuBLAS's.
        let chunk = matrix.out_features.div_ceil(matrix.out_features.div_ceil(most)).next_multiple_of(256);
        for first_column in (0..matrix.out_features).step_by(chunk) {
            let columns = chunk.min(matrix.out_features - first_column);
            let mut weights = codes.plus::<f16>(first_column * in_features);
            if let Some(kernel) = expand {
                weights = self.expanded.address;
                commands.launch(
                    kernel,
                    [columns, 1, 1],
                    128,
                    Expand { codes, group_scales, out: weights, first_column, groups },
                );
            }
            commands.push(GpuOp::Gemm(Gemm { x, weights, sums, rows, out_features: columns, in_features }));
            let threads = (columns / 2).min(256);
            let grid = [rows, (columns / 2).div_ceil(threads), 1];
            commands.launch(kernels::store_sums, grid, threads, Product { sums, first_column, columns, ..product });
        }
    }
}
