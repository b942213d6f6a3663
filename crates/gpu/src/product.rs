//! Rows times a matrix: our own kernels for a few rows, where reading the weights is all the time, and cuBLAS for more.
//! Groups of rows with a matrix each always take our own, since only the GPU knows how many rows an expert has.

use tailrace_backend::{self as backend, Activation};
use tailrace_model::Error;
use tailrace_model::hardware::StepSize;

use crate::command_buffer::{CommandBuffer, GpuRows, Halves, Maker, Scratch};
use crate::driver::{Address, Gemm, GpuOp};
use crate::experts::Groups;
use crate::kernels::{
    self, AddAndNorm, Coding, CopyRows, Epilogue, Expand, Field, FinishProduct, GROUP, LOW_TILE, NARROWING,
    PRODUCT_WARPS, Product, Sums, TALL_WARPS, Weights, block_threads, by_row,
};
use crate::matrix::{GpuMatrix, GroupTable};

/// Our own kernels take up to this many rows, in each coding. Codes would have to be expanded for cuBLAS, which pays
/// only later.
const FEW_ROWS: [usize; 4] = [16, 64, 64, 64];
/// This many columns are expanded at a time, which bounds the working memory.
const CHUNK_COLUMNS: usize = 8192;

/// The working memory of products. It grows while a model loads.
#[derive(Default)]
pub(crate) struct Products {
    sums: Scratch,
    expanded: Scratch,
}

/// One product, apart from its rows and its matrix.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub epilogue: backend::Epilogue,
    /// What adapters add to it, as `[row, column]`.
    pub updates: Address,
    /// Its sums are never rounded to f16.
    pub is_precise: bool,
}

pub(crate) fn working_bytes(step: &StepSize) -> usize {
    let expanded = if step.is_quantized { CHUNK_COLUMNS * step.max_in_features } else { 0 };
    2 * step.max_product * size_of::<f32>() + expanded * size_of::<u16>()
}

impl Products {
    /// Makes room for a product into so many values. Rows that are multiplied in turn may be gated, from twice as many
    /// sums.
    pub fn reserve_output(&mut self, values: usize, is_input: bool, commands: &mut CommandBuffer) -> Result<(), Error> {
        commands.grow::<f32>(&mut self.sums, if is_input { 2 * values } else { values }).map(drop)
    }

    /// The size of the largest plain product, in f32.
    pub fn largest_bytes(&self) -> usize {
        self.sums.bytes()
    }

    pub fn reserve_for(&mut self, matrix: &GpuMatrix, commands: &mut CommandBuffer) -> Result<(), Error> {
        for (_, weights) in matrix.sections.iter().filter(|(coding, _)| *coding != Coding::F16) {
            commands.grow::<u16>(&mut self.expanded, weights.columns.min(CHUNK_COLUMNS) * weights.groups * GROUP)?;
        }
        Ok(())
    }

    pub fn multiply(
        &mut self,
        x: &GpuRows,
        matrix: &GpuMatrix,
        job: Job,
        out: &mut GpuRows,
        commands: &mut CommandBuffer,
    ) {
        if matrix.sections.iter().any(|(coding, _)| x.count() > coding.pick(FEW_ROWS)) {
            return self.multiply_many(x, matrix, job, out, commands);
        }
        let product = job.own_product(x, matrix, out, commands);
        for &(coding, weights) in &matrix.sections {
            let halves = halves_for(x, matrix, weights, commands);
            let kernel = coding.pick([
                kernels::multiply_f16,
                kernels::multiply_bytes,
                kernels::multiply_e4m3,
                kernels::multiply_nibbles,
            ]);
            let shape = ([x.count().div_ceil(LOW_TILE), weights.columns / 16, 1], 32 * PRODUCT_WARPS);
            commands.launch(
                kernel,
                shape,
                Product { weights, x: halves.address, row_scales: halves.scales, ..product },
            );
        }
    }

    fn multiply_many(
        &mut self,
        x: &GpuRows,
        matrix: &GpuMatrix,
        job: Job,
        out: &mut GpuRows,
        commands: &mut CommandBuffer,
    ) {
        let rows = x.count();
        let Weights { column_scales, bias, .. } = matrix.sections[0].1;
        let mut sums = Sums { column_scales, bias, updates: job.updates, columns: matrix.columns(), ..Sums::default() };
        for &(coding, weights) in &matrix.sections {
            let halves = halves_for(x, matrix, weights, commands);
            // Only the scales bound a sum.
            let is_narrow = halves.scales != Address::NULL && !job.is_precise;
            let sum_bytes = if is_narrow { size_of::<u16>() } else { size_of::<f32>() };
            let address = commands.reserve::<u8>(&mut self.sums, rows * sums.columns * sum_bytes);
            *(if is_narrow { &mut sums.narrow } else { &mut sums.wide }) = address;
            sums.row_scales = halves.scales;
            let gemm = Gemm {
                x: halves.address,
                weights: weights.codes,
                sums: address.plus::<u8>(weights.first_column * sum_bytes),
                rows,
                out_features: weights.columns,
                in_features: weights.groups * GROUP,
                sums_stride: sums.columns,
                narrowing: is_narrow.then_some(NARROWING),
            };
            match coding {
                Coding::F16 => _ = commands.push(GpuOp::Gemm(gemm)),
                _ => self.expand_and_multiply(coding, weights, gemm, sum_bytes, commands),
            }
        }

        if job.epilogue == backend::Epilogue::Add {
            return commands.add(out, rows, AddAndNorm { sums, factor: 1.0, ..AddAndNorm::default() });
        }
        let maker = if job.epilogue == backend::Epilogue::Store { Maker::PlainProduct(sums) } else { Maker::WholeRows };
        let finish = FinishProduct { sums, epilogue: job.kernel_epilogue(), ..FinishProduct::default() };
        let shape = by_row(rows, out.width());
        commands.produce((out, rows), maker, kernels::finish_product, shape, finish);
    }

    fn expand_and_multiply(
        &mut self,
        coding: Coding,
        weights: Weights,
        whole: Gemm,
        sum_bytes: usize,
        commands: &mut CommandBuffer,
    ) {
        let kernel = match coding {
            Coding::Nibbles => kernels::expand_nibbles,
            Coding::E4m3 => kernels::expand_e4m3,
            _ => kernels::expand_bytes,
        };
        // The chunks are even, and made of whole tiles of cuBLAS's.
        let chunk = weights.columns.div_ceil(weights.columns.div_ceil(CHUNK_COLUMNS)).next_multiple_of(256);
        for first_column in (0..weights.columns).step_by(chunk) {
            let out_features = chunk.min(weights.columns - first_column);
            let out = commands.reserve::<u16>(&mut self.expanded, out_features * whole.in_features);
            let shape = ([out_features, 1, 1], block_threads(whole.in_features, 16, 128));
            commands.launch(kernel, shape, Expand { weights, out, first_column });
            let sums = whole.sums.plus::<u8>(first_column * sum_bytes);
            commands.push(GpuOp::Gemm(Gemm { weights: out, sums, out_features, ..whole }));
        }
    }
}

/// The sections of a matrix share one scale for each row, so their halves must all come from the same kernel.
fn halves_for(
    x: &GpuRows,
    matrix: &GpuMatrix,
    Weights { factors, order, .. }: Weights,
    commands: &mut CommandBuffer,
) -> Halves {
    match matrix.sections.iter().any(|(_, weights)| weights.order != Address::NULL) {
        true => commands.convert(x, factors, CopyRows { order, ..CopyRows::default() }),
        false => commands.halves(x, factors),
    }
}

pub(crate) fn multiply_groups<'a>(
    x: &GpuRows,
    groups: Groups<'_>,
    matrix_of: impl Fn(usize) -> &'a GpuMatrix,
    job: Job,
    out: &mut GpuRows,
    commands: &mut CommandBuffer,
) {
    let product = job.own_product(x, matrix_of(0), out, commands);
    let (tiles, num_tiles) = groups.tiles(commands);
    let make_tables = || {
        let tables = group_tables(&Vec::from_iter((0..groups.count()).map(&matrix_of)), commands);
        commands.noted(tables).unwrap_or_default()
    };
    for GroupTable { coding, weights, most_columns, arranges_inputs } in
        matrix_of(0).group_tables.get_or_init(make_tables)
    {
        let table = weights.address;
        let halves = match arranges_inputs {
            true => {
                commands.convert(x, Address::NULL, CopyRows { table, row_groups: groups.rows(), ..CopyRows::default() })
            }
            false => commands.halves(x, Address::NULL),
        };
        let (kernels, block_columns, warps) = if groups.tile_rows() == LOW_TILE {
            use kernels::{low_groups_bytes, low_groups_e4m3, low_groups_f16, low_groups_nibbles};
            ([low_groups_f16, low_groups_bytes, low_groups_e4m3, low_groups_nibbles], 16, PRODUCT_WARPS)
        } else {
            use kernels::{tall_groups_bytes, tall_groups_e4m3, tall_groups_f16, tall_groups_nibbles};
            ([tall_groups_f16, tall_groups_bytes, tall_groups_e4m3, tall_groups_nibbles], 32 * TALL_WARPS, TALL_WARPS)
        };
        let shape = ([num_tiles, most_columns.div_ceil(block_columns), 1], 32 * warps);
        commands.launch(
            coding.pick(kernels),
            shape,
            Product { table, tiles, x: halves.address, row_scales: halves.scales, ..product },
        );
    }
}

/// Nearly always there is one table, since all groups have one section, in the same coding.
fn group_tables(matrices: &[&GpuMatrix], commands: &mut CommandBuffer) -> Result<Vec<GroupTable>, Error> {
    let mut kinds =
        Vec::from_iter(matrices.iter().flat_map(|it| it.sections.iter().map(|(coding, _)| *coding).enumerate()));
    kinds.sort_by_key(|&(section, coding)| (section, coding as usize));
    kinds.dedup();
    let table = |(section, coding): (usize, Coding)| {
        let entry = |matrix: &&GpuMatrix| match matrix.sections.get(section) {
            Some(&(own, weights)) if own == coding => weights,
            _ => Weights::default(),
        };
        let entries = Vec::from_iter(matrices.iter().map(entry));
        let weights = commands.stream.context.allocate::<u8>(entries.len() * Weights::SIZE)?;
        commands.write(weights.address, entries.iter().copied());
        Ok(GroupTable {
            coding,
            weights,
            most_columns: entries.iter().map(|it| it.columns).max().unwrap_or(0),
            arranges_inputs: entries.iter().any(|it| it.factors != Address::NULL || it.order != Address::NULL),
        })
    };
    kinds.into_iter().map(table).collect()
}

impl Job {
    /// The arguments that all launches of one of our own kernels share.
    fn own_product(self, x: &GpuRows, matrix: &GpuMatrix, out: &mut GpuRows, commands: &mut CommandBuffer) -> Product {
        let adds = self.epilogue == backend::Epilogue::Add;
        if adds {
            commands.values(out);
        }
        Product {
            updates: self.updates,
            out: commands.overwrite(out, x.count()),
            rows: x.count(),
            columns: matrix.columns(),
            width: out.width(),
            adds,
            epilogue: self.kernel_epilogue(),
            ..Product::default()
        }
    }

    fn kernel_epilogue(self) -> Epilogue {
        use kernels::Activation as Kind;
        let (kind, cap, alpha) = match self.epilogue {
            backend::Epilogue::Store | backend::Epilogue::Add => (Kind::None, 0.0, 0.0),
            backend::Epilogue::Activate(activation) | backend::Epilogue::Gate(activation) => match activation {
                Activation::Silu => (Kind::Silu, 0.0, 0.0),
                Activation::Gelu => (Kind::Gelu, 0.0, 0.0),
                Activation::GeluTanh => (Kind::GeluTanh, 0.0, 0.0),
                Activation::Relu => (Kind::Relu, 0.0, 0.0),
                Activation::ReluSquared => (Kind::ReluSquared, 0.0, 0.0),
                Activation::Tanh { cap } => (Kind::Tanh, cap, 0.0),
                Activation::ClampedSwiglu { alpha, limit } => (Kind::ClampedSwiglu, limit, alpha),
            },
        };
        Epilogue {
            activation: kind as usize,
            is_gated: matches!(self.epilogue, backend::Epilogue::Gate(_)),
            cap,
            alpha,
        }
    }
}
