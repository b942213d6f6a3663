//! LFM's gated short convolution, `C * conv(B * x)`: causal, and over each channel by itself.
//!
//! It steps token by token in one order, so prefill and decode give the same bits.

use tailrace_backend::{ConvLayer, ConvSpec, StateSegment};

use crate::Cpu;
use crate::pool::Disjoint;
use crate::rows::{Rows, WIDTH};

/// The recurrent states of a group of convolutions. They become resident as their slots are used.
pub struct ConvStates {
    spec: ConvSpec,
    /// `[slot, layer, position, channel]`: the last `kernel_size - 1` values of `B * x`, oldest first.
    values: Vec<f32>,
}

impl ConvStates {
    pub fn new(spec: ConvSpec, slots: usize) -> Self {
        assert!((2..=ConvSpec::MAX_KERNEL_SIZE).contains(&spec.kernel_size));
        Self { spec, values: vec![0.0; slots * spec.state_len()] }
    }
}

impl Cpu {
    /// `bcx` has `B`, `C` and `x` side by side. Each task takes one strip of channels through all segments.
    pub fn short_conv<'a>(
        &mut self,
        states: &mut ConvStates,
        layer: ConvLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        bcx: &Rows,
        out: &mut Rows,
    ) {
        let ConvSpec { channels, kernel_size, layers } = states.spec;
        assert!(bcx.width() == 3 * channels && out.width() == channels && layer.index < layers);
        out.reset(bcx.count());
        let out = out.share();
        let states = Disjoint::new(&mut states.values);
        let remembered = kernel_size - 1;

        self.pool.run(channels.div_ceil(WIDTH), |strip| {
            let first_channel = strip * WIDTH;
            let len = WIDTH.min(channels - first_channel);
            let read = |rows: &Rows, row: usize, part: usize| {
                let mut values = [0.0; WIDTH];
                rows.read(row, part * channels + first_channel, &mut values[..len]);
                values
            };
            let stored = |slot: u32, position: usize| {
                let start = ((slot as usize * layers + layer.index) * remembered + position) * channels + first_channel;
                // SAFETY: each task has channels of its own, and holds one slice at a time.
                unsafe { states.slice(start..start + len) }
            };
            let mut taps = [[0.0; WIDTH]; ConvSpec::MAX_KERNEL_SIZE];
            for (index, tap) in taps[..kernel_size].iter_mut().enumerate() {
                *tap = read(layer.kernel, 0, index);
            }
            let bias = layer.bias.map_or([0.0; WIDTH], |bias| read(bias, 0, 0));

            for segment in segments.clone() {
                let mut window = [[0.0; WIDTH]; ConvSpec::MAX_KERNEL_SIZE];
                if let Some(source) = segment.source {
                    for (position, inputs) in window[..remembered].iter_mut().enumerate() {
                        inputs[..len].copy_from_slice(stored(source, position));
                    }
                }
                for (num_rows, row) in (1..).zip(segment.rows) {
                    let [b, c, x] = [0, 1, 2].map(|part| read(bcx, row, part));
                    window[remembered] = product(&b, &x);
                    let convolved = convolve(bias, &taps[..kernel_size], &window);
                    // SAFETY: each task has channels of its own.
                    unsafe { out.write(row, first_channel, &product(&c, &convolved)[..len]) };

                    window.copy_within(1..kernel_size, 0);
                    for save in segment.saves.iter().filter(|save| save.num_rows == num_rows) {
                        for (position, inputs) in window[..remembered].iter().enumerate() {
                            stored(save.slot, position).copy_from_slice(&inputs[..len]);
                        }
                    }
                }
            }
        });
    }
}

fn product(a: &[f32; WIDTH], b: &[f32; WIDTH]) -> [f32; WIDTH] {
    std::array::from_fn(|channel| a[channel] * b[channel])
}

fn convolve(mut sums: [f32; WIDTH], taps: &[[f32; WIDTH]], window: &[[f32; WIDTH]]) -> [f32; WIDTH] {
    for (tap, inputs) in taps.iter().zip(window) {
        for (sum, term) in sums.iter_mut().zip(product(tap, inputs)) {
            *sum += term;
        }
    }
    sums
}
