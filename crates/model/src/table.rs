//! Embedding tables that are only looked up. They stay on disk, and the system caches the rows that are in use.

use tailrace_arch::{ModelSpec, Role};
use tailrace_backend::Error;
use tailrace_checkpoint::Tensor;
use tailrace_kernels::{Matrix, Rows};

#[derive(Clone)]
pub(crate) enum Table {
    /// It is read from the checkpoint.
    Stored(Tensor),
    /// It is mapped from a compiled model.
    Packed(Matrix),
}

/// Room for one row of a model's tables, which are all equally wide.
pub(crate) struct TableRow {
    packed: Rows,
    values: Vec<f32>,
}

impl TableRow {
    pub fn new(spec: &ModelSpec) -> Self {
        let width = spec.matrices().find(|matrix| matrix.role == Role::Table).map_or(0, |table| table.in_features);
        Self { packed: Rows::new(1, width), values: vec![0.0; width] }
    }

    pub fn look_up(&mut self, table: &Table, row: usize) -> Result<&[f32], Error> {
        match table {
            Table::Stored(tensor) => tensor.read(row, &mut self.values).map_err(|error| Error(error.to_string()))?,
            Table::Packed(matrix) => {
                matrix.read_column(row, &mut self.packed, 0);
                self.packed.read(0, 0, &mut self.values);
            }
        }
        Ok(&self.values)
    }
}
