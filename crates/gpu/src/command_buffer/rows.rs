//! Activations, and which of their forms get written.
//!
//! A product reads rows as f16 *halves*, and every other kernel reads their f32 *values*. The kernel that makes rows is
//! recorded with no outputs at all, and whatever reads them later turns on the one that it needs. So a norm before a
//! product writes no f32, and an epilogue that attention has applied by itself is never launched.

use std::ops::Range;

use tailrace_model::Error;

use super::CommandBuffer;
use crate::driver::{Address, GpuBuffer, GpuOp};
use crate::kernels::{self, AddAndNorm, CopyRows, Field, GROUP, Kernel, Outputs, Sums, by_row};

/// Activations, as `[row, stride]`. Their addresses come from the command buffer, which must know of each use.
pub struct GpuRows {
    values: GpuBuffer,
    /// Only rows that are multiplied have these two.
    halves: GpuBuffer,
    scales: GpuBuffer,
    count: usize,
    width: usize,
}

/// Rows as a product reads them.
#[derive(Clone, Copy)]
pub(crate) struct Halves {
    pub address: Address,
    /// Rows that have no scales may be of any length.
    pub scales: Address,
}

/// What the kernel that makes some rows can write beside their values.
#[derive(Clone, Copy)]
pub(crate) enum Maker {
    /// Halves for any matrix whose inputs are in order.
    WholeRows,
    /// The same. The rows are no more than these sums, scaled and biased.
    PlainProduct(Sums),
    /// Halves with no scales, and with no factors.
    Heads,
    ValuesOnly,
}

/// A recorded kernel whose outputs can still be turned on.
pub(super) struct Producer {
    /// The values of its rows.
    values: Address,
    /// Attention takes two launches, each of which writes some of the rows.
    ops: Range<usize>,
    maker: Maker,
    outputs: Outputs,
}

impl GpuRows {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(GROUP)
    }

    fn reset(&mut self, count: usize) {
        assert!(count * self.stride() * size_of::<f32>() <= self.values.bytes, "more rows than there is room for");
        self.count = count;
    }

    fn halves_only(&self, factors: Address) -> Outputs {
        assert!(self.halves.bytes > 0, "rows that are multiplied were allocated as an input");
        let scales = self.scales.address;
        Outputs { values: Address::NULL, halves: self.halves.address, scales, factors, width: self.width }
    }
}

impl Producer {
    fn set_outputs(&mut self, ops: &mut [GpuOp], outputs: Outputs) {
        self.outputs = outputs;
        for op in &mut ops[self.ops.clone()] {
            if let GpuOp::Launch { arguments, .. } = op {
                outputs.write(arguments.as_mut());
            }
        }
    }

    fn write_values(&mut self, ops: &mut [GpuOp]) {
        self.set_outputs(ops, Outputs { values: self.values, ..self.outputs });
    }
}

impl CommandBuffer {
    pub fn new_rows(&self, capacity: usize, width: usize, is_input: bool) -> Result<GpuRows, Error> {
        let context = &self.stream.context;
        let stride = width.next_multiple_of(GROUP);
        let inputs = if is_input { capacity } else { 0 };
        Ok(GpuRows {
            values: context.allocate::<f32>(capacity * stride)?,
            halves: context.allocate::<u16>(inputs * stride)?,
            scales: context.allocate::<f32>(inputs)?,
            count: 0,
            width,
        })
    }

    /// Returns the values of rows, to be read.
    pub fn values(&mut self, x: &GpuRows) -> Address {
        if let Some(producer) = self.producers.iter_mut().find(|it| it.values == x.values.address) {
            producer.write_values(&mut self.ops);
        }
        x.values.address
    }

    /// Returns the values of rows, to be changed in place.
    pub fn values_mut(&mut self, x: &mut GpuRows) -> Address {
        self.values(x);
        self.forget(x);
        x.values.address
    }

    /// Returns the values of so many rows, none of whose old ones will be read.
    pub fn overwrite(&mut self, x: &mut GpuRows, count: usize) -> Address {
        self.forget(x);
        x.reset(count);
        x.values.address
    }

    /// Records the kernel that makes so many rows. Its arguments begin with [`Outputs`], which are set here.
    pub fn produce<A: Field>(
        &mut self,
        (x, count): (&mut GpuRows, usize),
        maker: Maker,
        kernel: Kernel<A>,
        shape: ([usize; 3], usize),
        arguments: A,
    ) {
        let values = self.overwrite(x, count);
        let op = self.launch(kernel, shape, arguments);
        let mut producer = Producer { values, ops: op..op + 1, maker, outputs: Outputs::default() };
        producer.set_outputs(&mut self.ops, Outputs { width: x.width, ..Outputs::default() });
        self.producers.push(producer);
    }

    /// Records a second kernel for the rows that have just been produced, with the same outputs.
    pub fn produce_more<A: Field>(&mut self, kernel: Kernel<A>, shape: ([usize; 3], usize), arguments: A) {
        let op = self.launch(kernel, shape, arguments);
        let producer = self.producers.last_mut().expect("rows have just been produced");
        producer.ops.end = op + 1;
        producer.set_outputs(&mut self.ops, producer.outputs);
    }

    /// Returns the halves of rows, for a matrix that has these smoothing factors or none.
    pub fn halves(&mut self, x: &GpuRows, factors: Address) -> Halves {
        let can_give = |producer: &&mut Producer| {
            let is_free = producer.outputs.halves == Address::NULL || producer.outputs.factors == factors;
            let is_able = match producer.maker {
                Maker::WholeRows | Maker::PlainProduct(_) => true,
                Maker::Heads => factors == Address::NULL,
                Maker::ValuesOnly => false,
            };
            producer.values == x.values.address && is_free && is_able
        };
        let Some(producer) = self.producers.iter_mut().find(can_give) else {
            return self.convert(x, factors, CopyRows::default());
        };
        producer.set_outputs(&mut self.ops, Outputs { values: producer.outputs.values, ..x.halves_only(factors) });
        let scales = if let Maker::Heads = producer.maker { Address::NULL } else { x.scales.address };
        Halves { address: x.halves.address, scales }
    }

    /// Makes halves from the values, in a kernel of their own. `how` may give it an order, or a table.
    pub fn convert(&mut self, x: &GpuRows, factors: Address, how: CopyRows) -> Halves {
        let values = self.values(x);
        self.forget(x);
        self.launch(
            kernels::copy_rows,
            by_row(x.count, x.width),
            CopyRows { out: x.halves_only(factors), x: values, ..how },
        );
        Halves { address: x.halves.address, scales: x.scales.address }
    }

    /// Returns the sums that rows are about to be made from, if the next operation can read those instead.
    pub fn sums(&self, x: &GpuRows) -> Option<Sums> {
        let producer =
            self.producers.last().filter(|it| it.values == x.values.address && self.is_last(it.ops.start))?;
        if let Maker::PlainProduct(sums) = producer.maker { Some(sums) } else { None }
    }

    /// Adds to so many rows what `addition` names.
    pub fn add(&mut self, out: &mut GpuRows, count: usize, addition: AddAndNorm) {
        let x = self.values_mut(out);
        out.reset(count);
        let addition = AddAndNorm { out: Outputs { width: out.width, ..Outputs::default() }, x, ..addition };
        let op = self.launch(kernels::add_and_norm, by_row(count, out.width), addition);
        self.last_addition = Some((op, addition));
    }

    /// Norms some rows with the weight, bias and epsilon of `norm`. It joins an addition to them that comes just before.
    pub fn norm(&mut self, x: &GpuRows, rows: Range<usize>, norm: AddAndNorm, out: &mut GpuRows) {
        let values = self.values(x).plus::<f32>(rows.start * x.stride());
        let mut arguments = AddAndNorm { x: values, ..norm };
        if let Some((op, AddAndNorm { x: target, addend, sums, factor, .. })) = self.last_addition.take()
            && self.is_last(op)
            && target == values
            && rows.len() == x.count
        {
            self.ops.pop();
            arguments = AddAndNorm { addend, sums, factor, ..arguments };
        }
        let shape = by_row(rows.len(), x.width);
        self.produce((out, rows.len()), Maker::WholeRows, kernels::add_and_norm, shape, arguments);
    }

    /// No more outputs will be asked of the kernel that made these rows.
    fn forget(&mut self, x: &GpuRows) {
        for Producer { ops, maker, outputs, .. } in self.producers.extract_if(.., |it| it.values == x.values.address) {
            let is_unread = outputs.values == Address::NULL && outputs.halves == Address::NULL;
            if is_unread && matches!(maker, Maker::PlainProduct(_)) {
                self.ops[ops.start] = GpuOp::Nothing;
            }
        }
    }

    /// Has all rows' values written, since what follows a run may read any.
    pub(super) fn settle_rows(&mut self) {
        self.last_addition = None;
        self.producers.drain(..).for_each(|mut producer| producer.write_values(&mut self.ops));
    }
}
