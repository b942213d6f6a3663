//! Recurrent states on a GPU, and the convolution and the scan that step them.

use tailrace_backend::{ConvKind, ConvLayer, ConvSpec, RecurrentSpec, ScanLayer, ScanRule, ScanSpec, StateSegment};
use tailrace_model::Error;

use crate::command_buffer::{CommandBuffer, GpuRows};
use crate::driver::{Address, GpuBuffer};
use crate::kernels::{self, CONV_ROWS, Convolve, Save, Scan, StateTask, by_column};
use crate::matrix::GpuVector;

/// This many lanes hold a column of a scan's state.
const COLUMN_LANES: usize = 8;

/// Each buffer is `[layer, slot, value]`. A slot is written before it is read.
pub struct GpuStates {
    spec: RecurrentSpec,
    conv: GpuBuffer,
    scan: GpuBuffer,
}

impl GpuStates {
    pub(crate) fn new(spec: RecurrentSpec, slots: usize, commands: &CommandBuffer) -> Result<Self, Error> {
        let allocate = |len: usize| commands.stream.context.allocate::<f32>(spec.layers * slots * len);
        let conv = allocate(spec.conv.reach() * spec.conv.channels)?;
        let scan = allocate(spec.scan.map_or(0, |scan| scan.values_size() * scan.key_dim))?;
        Ok(Self { spec, conv, scan })
    }

    fn layer(&self, buffer: &GpuBuffer, index: usize) -> Address {
        buffer.address.plus::<u8>(buffer.bytes / self.spec.layers * index)
    }

    pub(crate) fn convolve<'a>(
        &self,
        layer: ConvLayer<'_, GpuVector>,
        segments: impl Iterator<Item = StateSegment<'a>>,
        x: &GpuRows,
        out: &mut GpuRows,
        commands: &mut CommandBuffer,
    ) {
        let ConvSpec { channels, kernel_size, dilation } = self.spec.conv;
        let cut = |whole: StateTask| {
            (0..whole.num_rows).step_by(CONV_ROWS).map(move |first_token| StateTask { first_token, ..whole })
        };
        let tasks = Vec::from_iter(segments.map(|segment| task_of(segment, commands)).flat_map(cut));
        let shape = by_column(tasks.len(), channels, 128);
        let convolve = Convolve {
            tasks: commands.list(tasks.into_iter()),
            x: commands.values(x),
            kernel: layer.kernel.address(),
            bias: GpuVector::address_of(layer.bias),
            states: self.layer(&self.conv, layer.index),
            out: commands.overwrite(out, x.count()),
            x_stride: x.stride(),
            channels,
            kernel_size,
            dilation,
            is_gated: layer.kind == ConvKind::Gated,
        };
        commands.launch(kernels::convolve, shape, convolve);
    }

    pub(crate) fn scan<'a>(
        &self,
        layer: ScanLayer<'_, GpuVector>,
        segments: impl Iterator<Item = StateSegment<'a>>,
        [qkv, gates]: [&GpuRows; 2],
        out: &mut GpuRows,
        commands: &mut CommandBuffer,
    ) {
        let spec = self.spec.scan.expect("the group has a scan");
        let ScanSpec { key_heads, key_dim, value_heads, value_dim } = spec;
        let (keys_size, values_size) = (spec.keys_size(), spec.values_size());
        let ([first_query, first_key, first_value], skip, [least_dt, most_dt]) = match layer.rule {
            ScanRule::GatedDelta => ([0, keys_size, 2 * keys_size], None, [0.0; 2]),
            ScanRule::Mamba2 { skip, dt_limits } => ([values_size + keys_size, values_size, 0], Some(skip), dt_limits),
        };
        let tasks = Vec::from_iter(segments.map(|segment| task_of(segment, commands)));
        let shape = by_column(tasks.len(), COLUMN_LANES * values_size, 128);
        let scan = Scan {
            tasks: commands.list(tasks.into_iter()),
            qkv: commands.values(qkv),
            gates: commands.values(gates),
            a_log: layer.a_log.address(),
            dt_bias: layer.dt_bias.address(),
            skip: GpuVector::address_of(skip),
            states: self.layer(&self.scan, layer.index),
            out: commands.overwrite(out, qkv.count()),
            qkv_stride: qkv.stride(),
            gates_stride: gates.stride(),
            first_query,
            first_key,
            first_value,
            first_dt: gates.width() - value_heads,
            key_heads,
            key_dim,
            value_heads,
            value_dim,
            least_dt,
            most_dt,
        };
        commands.launch(if key_dim <= 128 { kernels::scan_128 } else { kernels::scan_512 }, shape, scan);
    }
}

fn task_of(StateSegment { rows, source, saves }: StateSegment<'_>, commands: &mut CommandBuffer) -> StateTask {
    let mut saves = Vec::from_iter(saves.iter().map(|save| Save { num_rows: save.num_rows, slot: save.slot as usize }));
    saves.sort_by_key(|save| save.num_rows);
    StateTask {
        num_saves: saves.len(),
        saves: commands.attach(saves.into_iter()),
        first_row: rows.start,
        num_rows: rows.len(),
        first_token: 0,
        has_source: source.is_some(),
        source: source.unwrap_or(0) as usize,
    }
}
