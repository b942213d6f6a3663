//! Brings a matrix to a GPU as the CPU has packed it, or as a compiled model holds it, and unpacks it there.
//!
//! All that the host does with a weight is copy it into pinned memory, while the GPU works on the ones before.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tailrace_kernels::{Cpu, Format, Matrix};
use tailrace_model::Error;

use super::coding::Layout;
use super::{Arena, GpuMatrix, Stored};
use crate::command_buffer::CommandBuffer;
use crate::driver::Address;
use crate::kernels::{self, GROUP, Outlier, Unpack, block_threads};

/// About this much is copied at a time.
const BATCH_BYTES: usize = 16 << 20;
/// One of the CPU's threads copies this much at a time.
const TASK_BYTES: usize = 1 << 20;

pub(crate) fn load(
    matrix: &Matrix,
    arena: &mut Arena,
    cpu: &mut Cpu,
    commands: &mut CommandBuffer,
) -> Result<GpuMatrix, Error> {
    // The GGUF codes of the first release's compiled models have no kernel here.
    if let Format::Coded(_) = matrix.shape().format {
        return load(&cpu.with_same_threads().decode(matrix)?, arena, cpu, commands);
    }
    let layouts = Vec::from_iter(matrix.sections().iter().map(|section| Layout::of(section.shape())));
    let columns: usize = layouts.iter().map(Layout::columns).sum();
    let section_bytes: usize = layouts.iter().map(Layout::bytes).sum();
    let memory = arena.take(&commands.stream.context, 2 * columns * size_of::<f32>() + section_bytes)?;
    let column_scales = memory.address;
    let bias = column_scales.plus::<f32>(columns);
    commands.write(bias, matrix.bias().into_iter());

    let mut sections = Vec::new();
    let mut start = bias.plus::<f32>(columns);
    let mut first_column = 0;
    for (section, layout) in matrix.sections().iter().zip(layouts) {
        let mut unpack = layout.at(start);
        let weights = &mut unpack.weights;
        weights.first_column = first_column;
        weights.column_scales = column_scales.plus::<f32>(first_column);
        weights.bias = if matrix.shape().has_bias { bias.plus::<f32>(first_column) } else { Address::NULL };
        commands.write(weights.factors, section.factors().into_iter());
        commands.write(weights.order, section.input_order().iter().copied());
        sections.push((layout.coding, *weights));
        unpack_section(section, &layout, unpack, cpu, commands)?;
        start = start.plus::<u8>(layout.bytes());
        first_column += layout.columns();
    }
    Ok(GpuMatrix(Arc::new(Stored { sections, group_tables: OnceLock::new(), _memory: memory })))
}

fn unpack_section(
    section: &Matrix,
    layout: &Layout,
    whole: Unpack,
    cpu: &mut Cpu,
    commands: &mut CommandBuffer,
) -> Result<(), Error> {
    let shape = section.shape();
    let kernel = layout.coding.pick([
        kernels::unpack_floats,
        kernels::unpack_bytes,
        kernels::unpack_e4m3,
        kernels::unpack_nibbles,
    ]);
    let num_panels = layout.columns() / GROUP;
    let batch_panels = BATCH_BYTES.div_ceil(shape.format.matrix_bytes(GROUP, shape.in_features));
    for first in (0..num_panels).step_by(batch_panels) {
        let panels = first..num_panels.min(first + batch_panels);
        let grid = [panels.len() * GROUP, 1, 1];
        let unpack = attach_panels(section, panels, whole, cpu, commands)?;
        commands.launch(kernel, (grid, block_threads(shape.in_features, 32, 128)), unpack);
        if commands.attached_bytes() >= BATCH_BYTES {
            commands.start()?;
        }
    }
    Ok(())
}

fn attach_panels(
    section: &Matrix,
    panels: Range<usize>,
    whole: Unpack,
    cpu: &mut Cpu,
    commands: &mut CommandBuffer,
) -> Result<Unpack, Error> {
    let pieces = section.panel_bytes(panels.clone());
    let [plane_bytes, .., all_scales_bytes] = pieces.map(<[u8]>::len);
    let (planes, pinned) = commands.attach_bytes(4 * plane_bytes + all_scales_bytes)?;
    copy_on_all_threads(cpu, pieces, pinned);

    let high_bytes = panels.clone().filter_map(|panel| section.high_bytes(panel)).map(u128::from_le_bytes);
    let high_bytes = Vec::from_iter(high_bytes.flat_map(|bytes| [bytes as u64, (bytes >> 64) as u64]));
    let column_factors = Vec::from_iter(panels.clone().filter_map(|panel| section.column_factors(panel)).flatten());
    let (outliers, outlier_ends) = outliers_by_column(section, panels.clone());
    let slabs = panels.len() * whole.weights.groups;
    Ok(Unpack {
        planes,
        scales: planes.plus::<u8>(4 * plane_bytes),
        high_bytes: commands.attach(high_bytes.into_iter()),
        outliers: commands.attach(outliers.into_iter()),
        outlier_ends: commands.attach(outlier_ends.into_iter()),
        column_factors: commands.attach(column_factors.into_iter()),
        first_column: panels.start * GROUP,
        plane_bytes,
        piece_bytes: plane_bytes / slabs,
        scales_bytes: all_scales_bytes / slabs,
        ..whole
    })
}

/// Copies the pieces end to end. One thread could not keep up with the bus.
fn copy_on_all_threads(cpu: &mut Cpu, pieces: [&[u8]; 5], mut out: &mut [u8]) {
    let parts = pieces.into_iter().flat_map(|piece| piece.chunks(TASK_BYTES));
    let tasks = Vec::from_iter(parts.filter_map(|from| Some((from, Mutex::new(out.split_off_mut(..from.len())?)))));
    let Ok(()) = cpu.try_each(&tasks, |(from, to)| {
        to.lock().unwrap_or_else(PoisonError::into_inner).copy_from_slice(from);
        Ok::<_, Infallible>(())
    });
}

/// Both lists are empty if there are no outliers.
fn outliers_by_column(section: &Matrix, panels: Range<usize>) -> (Vec<Outlier>, Vec<usize>) {
    let of_panel = |(index, panel): (usize, usize)| {
        section.outliers(panel).map(move |(column, depth, weight)| (index * GROUP + column, Outlier { depth, weight }))
    };
    let mut outliers = Vec::from_iter(panels.clone().enumerate().flat_map(of_panel));
    outliers.sort_by_key(|&(column, _)| column);
    let num_ends = if outliers.is_empty() { 0 } else { panels.len() * GROUP + 1 };
    let ends = (0..num_ends).map(|end| outliers.partition_point(|&(column, _)| column < end)).collect();
    (outliers.into_iter().map(|(_, outlier)| outlier).collect(), ends)
}
