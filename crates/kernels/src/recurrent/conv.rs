//! The causal depthwise convolution: each channel is mixed with its own last few values.

use tailrace_backend::{ConvKind, ConvLayer, ConvSpec, StateSegment};

use super::{Layout, RecurrentStates};
use crate::Cpu;
use crate::pool::Disjoint;
use crate::rows::{Line, Rows, SharedRows, WIDTH};
use crate::simd::{Simd, dispatch, math};

/// The input of the token with the count `n` is at `n % RING` in a ring of the latest inputs.
const RING: usize = ConvSpec::MAX_REACH + 1;

impl Cpu {
    /// Each task takes one strip of channels through all segments.
    pub fn convolve<'a>(
        &mut self,
        states: &mut RecurrentStates,
        layer: ConvLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        x: &Rows,
        out: &mut Rows,
    ) {
        let spec = states.spec.conv;
        assert!(spec.reach() < RING && out.width() == spec.channels && layer.index < states.spec.layers);
        out.reset(x.count());
        let layout = Layout::new(states.spec);
        let job = ConvJob { spec, layout, layer, x, states: Disjoint::new(states.lines.lines_mut()), out: out.share() };
        let isa = self.isa;
        self.pool.run(spec.channels.div_ceil(WIDTH), |strip| {
            // SAFETY: each task has a strip of its own.
            dispatch!(isa, |s| unsafe { job.run(s, strip, segments.clone()) })
        });
    }
}

struct ConvJob<'a> {
    spec: ConvSpec,
    layout: Layout,
    layer: ConvLayer<'a, Rows>,
    x: &'a Rows,
    states: Disjoint<'a, Line>,
    out: SharedRows<'a>,
}

impl ConvJob<'_> {
    /// # Safety
    /// No other task has the same strip.
    #[inline(always)]
    unsafe fn run<'a, S: Simd>(&self, s: S, strip: usize, segments: impl Iterator<Item = StateSegment<'a>>) {
        let ConvSpec { kernel_size, dilation, .. } = self.spec;
        let reach = self.spec.reach();
        // SAFETY: passed on to the caller. Only one slice is held at a time.
        let stored = |slot| unsafe { self.states.slice(self.layout.conv_strip(slot, self.layer.index, strip)) };
        let mut taps = [Line::ZERO; RING];
        for (index, tap) in taps[..kernel_size].iter_mut().enumerate() {
            *tap = self.part(self.layer.kernel, 0, index, strip);
        }
        let bias = self.layer.bias.map_or(Line::ZERO, |bias| bias.strip(strip)[0]);
        let mut inputs = [Line::ZERO; RING];

        for segment in segments {
            match segment.source {
                Some(slot) => inputs[..reach].copy_from_slice(stored(slot)),
                None => inputs[..reach].fill(Line::ZERO),
            }
            for (oldest, row) in segment.rows.enumerate() {
                inputs[(oldest + reach) % RING] = self.input(s, row, strip);
                let mut sums = bias;
                for (index, tap) in taps[..kernel_size].iter().enumerate() {
                    sums = sums.plus(s, &tap.times(s, &inputs[(oldest + index * dilation) % RING]));
                }
                // SAFETY: passed on to the caller.
                unsafe { self.out.piece(row, strip * WIDTH, WIDTH) }
                    .copy_from_slice(&*self.output(s, sums, row, strip));

                for save in segment.saves.iter().filter(|save| save.num_rows == oldest + 1) {
                    for (position, line) in stored(save.slot).iter_mut().enumerate() {
                        *line = inputs[(oldest + 1 + position) % RING];
                    }
                }
            }
        }
    }

    /// A strip of the channels of one `part` of a row, which has several sets of channels side by side.
    #[inline(always)]
    fn part(&self, rows: &Rows, row: usize, part: usize, strip: usize) -> Line {
        let channels = self.spec.channels;
        rows.line(row, part * channels + strip * WIDTH, WIDTH.min(channels - strip * WIDTH))
    }

    #[inline(always)]
    fn input<S: Simd>(&self, s: S, row: usize, strip: usize) -> Line {
        match self.layer.kind {
            ConvKind::Gated => self.part(self.x, row, 0, strip).times(s, &self.part(self.x, row, 2, strip)),
            ConvKind::Silu => self.part(self.x, row, 0, strip),
        }
    }

    #[inline(always)]
    fn output<S: Simd>(&self, s: S, sums: Line, row: usize, strip: usize) -> Line {
        match self.layer.kind {
            ConvKind::Gated => self.part(self.x, row, 1, strip).times(s, &sums),
            ConvKind::Silu => Line::from_vectors(
                s,
                #[inline(always)]
                |at| math::silu(s, s.read(&*sums, at)),
            ),
        }
    }
}
