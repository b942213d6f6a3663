//! The ops that keep a recurrent state. They step token by token in one order, so prefill and decode give the same
//! bits.

mod conv;
mod scan;

use std::ops::Range;

use tailrace_backend::{RecurrentSpec, ScanSpec};

use crate::Error;
use crate::memory::Region;
use crate::rows::{Line, WIDTH};

/// The size of one sequence's state, over all layers.
pub fn state_bytes(spec: RecurrentSpec) -> usize {
    spec.layers * Layout::new(spec).layer_len * size_of::<Line>()
}

/// The slots of a recurrent cache group. They become resident as they are used.
pub struct RecurrentStates {
    spec: RecurrentSpec,
    lines: Region,
}

impl RecurrentStates {
    pub fn new(spec: RecurrentSpec, slots: usize) -> Result<Self, Error> {
        Ok(Self { spec, lines: Region::zeroed(slots.saturating_mul(state_bytes(spec)))? })
    }
}

/// Where things are in the states, counted in lines.
///
/// The states are `[slot, layer]`. A layer has its convolution's inputs, `[strip of channels, position]` with the
/// oldest first, and then its scan's matrices, `[key head, strip of values, key dimension]`.
#[derive(Clone, Copy)]
struct Layout {
    layers: usize,
    layer_len: usize,
    reach: usize,
    conv_len: usize,
    key_dim: usize,
}

impl Layout {
    fn new(RecurrentSpec { conv, scan, layers }: RecurrentSpec) -> Self {
        let conv_len = conv.channels.div_ceil(WIDTH) * conv.reach();
        let key_dim = scan.map_or(0, |scan| scan.key_dim);
        let scan_len = scan.map_or(0, |scan| scan.key_heads * strips_per_key_head(scan)) * key_dim;
        Self { layers, layer_len: conv_len + scan_len, reach: conv.reach(), conv_len, key_dim }
    }

    fn layer_start(self, slot: u32, layer: usize) -> usize {
        (slot as usize * self.layers + layer) * self.layer_len
    }

    fn conv_strip(self, slot: u32, layer: usize, strip: usize) -> Range<usize> {
        let start = self.layer_start(slot, layer) + strip * self.reach;
        start..start + self.reach
    }

    fn scan_strip(self, slot: u32, layer: usize, strip: usize) -> Range<usize> {
        let start = self.layer_start(slot, layer) + self.conv_len + strip * self.key_dim;
        start..start + self.key_dim
    }
}

/// The value heads that share a key head lie side by side, so a strip may span several.
fn strips_per_key_head(scan: ScanSpec) -> usize {
    (scan.values_size() / scan.key_heads).div_ceil(WIDTH)
}
