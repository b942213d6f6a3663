//! The products of a CPU device. Calibration puts its own matrices in the place of the packed ones.

use std::ops::Range;

use tailrace_backend::{Area, Epilogue};
use tailrace_kernels::{Cpu, Matrix, Rows};

/// What a CPU can use as a matrix.
pub(crate) trait CpuMatrix: Send + Sync {
    fn embed(&self, cpu: &mut Cpu, ids: &[u32], out: &mut Rows);
    fn multiply_in_f32(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows);

    /// Multiplies, and may round `x` to bf16, if the instruction set does.
    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        self.multiply_in_f32(cpu, x, epilogue, out);
    }

    /// See [`Device::project_groups`]. By default, the groups are multiplied one after the other.
    fn multiply_groups<'a>(
        cpu: &mut Cpu,
        x: &Rows,
        num_groups: usize,
        group: impl Fn(usize) -> (Range<usize>, &'a Self) + Sync,
        epilogue: Epilogue,
        out: &mut Rows,
    ) where
        Self: 'a,
    {
        cpu.clear(out, x.count());
        for (rows, matrix) in (0..num_groups).map(group).filter(|(rows, _)| !rows.is_empty()) {
            let own = |all: &Rows| (Rows::new(rows.len(), all.width()), Area::new(rows.len(), 0, all.width()));
            let among_all = |own: &Area| Area { rows: rows.clone(), ..own.clone() };
            let (mut input, input_area) = own(x);
            let (mut result, result_area) = own(out);
            cpu.add_area(x, among_all(&input_area), 1.0, &mut input, input_area);
            matrix.multiply_in_f32(cpu, &input, epilogue, &mut result);
            cpu.add_area(&result, result_area.clone(), 1.0, out, among_all(&result_area));
        }
    }
}

impl CpuMatrix for Matrix {
    fn embed(&self, cpu: &mut Cpu, ids: &[u32], out: &mut Rows) {
        cpu.embed(self, ids, out);
    }

    fn multiply_in_f32(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        cpu.matmul_in_f32(x, self, epilogue, out);
    }

    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        cpu.matmul(x, self, epilogue, out);
    }

    fn multiply_groups<'a>(
        cpu: &mut Cpu,
        x: &Rows,
        num_groups: usize,
        group: impl Fn(usize) -> (Range<usize>, &'a Self) + Sync,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        cpu.matmul_groups(x, num_groups, group, epilogue, out);
    }
}
