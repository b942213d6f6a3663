//! The operations on some columns of each row. See `cuda/columns.cu`, and [`tailrace_backend::Device`] for each.

use std::ops::Range;

use tailrace_backend::{Area, GateFunction, Gating, GroupNorm, Reduction, Repeat};

use crate::command_buffer::{CommandBuffer, GpuRows};
use crate::kernels::{self, AddAreas, Gate, MapValues, NormGroups, Pool, SumGroups, block_threads, by_column};
use crate::matrix::GpuVector;

const THREADS: usize = 256;

/// A block for each group of each row.
fn by_group(rows: usize, columns: usize, size: usize) -> ([usize; 3], usize) {
    ([rows, columns / size, 1], block_threads(size, 4, 1024))
}

pub(crate) fn norm_groups(
    x: &mut GpuRows,
    columns: Range<usize>,
    norm: GroupNorm<'_, GpuVector>,
    commands: &mut CommandBuffer,
) {
    let GroupNorm { size, weight, scale, epsilon } = norm;
    let arguments = NormGroups {
        x: commands.values_mut(x).plus::<f32>(columns.start),
        weight: GpuVector::address_of(weight),
        weight_len: weight.map_or(size, |weight| weight.len),
        stride: x.stride(),
        size,
        scale,
        epsilon,
    };
    commands.launch(kernels::norm_groups, by_group(x.count(), columns.len(), size), arguments);
}

pub(crate) fn sum_groups(x: &GpuRows, factor: f32, out: &mut GpuRows, commands: &mut CommandBuffer) {
    let size = x.width() / out.width();
    let arguments = SumGroups {
        x: commands.values(x),
        out: commands.overwrite(out, x.count()),
        stride: x.stride(),
        out_stride: out.stride(),
        size,
        factor,
    };
    commands.launch(kernels::sum_groups, by_group(x.count(), x.width(), size), arguments);
}

pub(crate) fn gate(
    x: &mut GpuRows,
    gates: &GpuRows,
    Gating { function, first, group }: Gating,
    commands: &mut CommandBuffer,
) {
    let function = match function {
        GateFunction::Identity => kernels::GateFunction::Identity,
        GateFunction::Sigmoid => kernels::GateFunction::Sigmoid,
        GateFunction::Silu => kernels::GateFunction::Silu,
        GateFunction::GeluTanh => kernels::GateFunction::GeluTanh,
        GateFunction::SigmoidOfRoot => kernels::GateFunction::SigmoidOfRoot,
    };
    let arguments = Gate {
        x: commands.values_mut(x),
        gates: commands.values(gates).plus::<f32>(first),
        width: x.width(),
        gates_stride: gates.stride(),
        group,
        function: function as usize,
    };
    commands.launch(kernels::gate, by_column(x.count(), x.width(), THREADS), arguments);
}

/// `steps` has the vectors of the steps that are to be taken.
pub(crate) fn map(x: &mut GpuRows, steps: MapValues, commands: &mut CommandBuffer) {
    let arguments = MapValues { x: commands.values_mut(x), width: x.width(), ..steps };
    commands.launch(kernels::map_values, by_column(x.count(), x.width(), THREADS), arguments);
}

pub(crate) fn add_areas(
    (x, from): (&GpuRows, Area),
    factor: f32,
    (out, to): (&mut GpuRows, Area),
    repeat: Repeat,
    commands: &mut CommandBuffer,
) {
    let offset = |rows: &GpuRows, [row, column]: [usize; 2]| row * rows.stride() + column;
    let arguments = AddAreas {
        x: commands.values(x).plus::<f32>(offset(x, [from.rows.start, from.columns.start])),
        out: commands.values_mut(out).plus::<f32>(offset(out, [to.rows.start, to.columns.start])),
        rows: from.rows.len(),
        x_columns: from.columns.len(),
        x_stride: x.stride(),
        x_step: offset(x, repeat.from_step),
        out_columns: to.columns.len(),
        out_stride: out.stride(),
        out_step: offset(out, repeat.to_step),
        factor,
    };
    commands.launch(
        kernels::add_areas,
        by_column(repeat.count * from.rows.len(), to.columns.len(), THREADS),
        arguments,
    );
}

pub(crate) fn pool(
    x: &GpuRows,
    groups: &[Range<usize>],
    reduction: Reduction,
    out: &mut GpuRows,
    commands: &mut CommandBuffer,
) {
    let edges = Vec::from_iter(groups.iter().flat_map(|rows| [rows.start, rows.end]));
    let arguments = Pool {
        x: commands.values(x),
        ranges: commands.list(edges.into_iter()),
        out: commands.overwrite(out, groups.len()),
        width: x.width(),
        is_mean: reduction == Reduction::Mean,
    };
    commands.launch(kernels::pool, by_column(groups.len(), x.width(), THREADS), arguments);
}
