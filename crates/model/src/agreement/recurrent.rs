//! The convolution and the scan: from no state, and then from a snapshot and from a sequence's own state.

use tailrace_backend::{
    ConvKind, ConvLayer, ConvSpec, RecurrentSpec, ScanLayer, ScanRule, ScanSpec, StateSave, StateSegment,
};

use super::probe::{Probe, TOLERANCE};
use crate::Error;
use crate::hardware::Load;

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    recurrence(probe, 20, ConvKind::Silu, false)?;
    recurrence(probe, 130, ConvKind::Gated, true)
}

fn recurrence<D: Load>(probe: &mut Probe<'_, D>, key_dim: usize, kind: ConvKind, is_mamba: bool) -> Result<(), Error> {
    let scan = ScanSpec { key_heads: 2, key_dim, value_heads: 4, value_dim: 5 };
    let conv = ConvSpec { channels: scan.qkv_size(), kernel_size: 3, dilation: 2 };
    let mut states = probe.device.new_states(RecurrentSpec { conv, scan: Some(scan), layers: 2 }, 3)?;
    let [kernel, bias] = [probe.vector(conv.kernel_size * conv.channels)?, probe.vector(conv.channels)?];
    let [a_log, dt_bias, skip] =
        [probe.vector(scan.value_heads)?, probe.vector(scan.value_heads)?, probe.vector(scan.value_heads)?];

    let save = |num_rows, slot| StateSave { num_rows, slot };
    let prompt = [StateSegment { rows: 0..19, source: None, saves: &[save(2, 0), save(19, 1)] }];
    let resumed = [
        StateSegment { rows: 0..2, source: Some(0), saves: &[save(2, 0), save(1, 2)] },
        StateSegment { rows: 2..3, source: Some(1), saves: &[save(1, 1)] },
    ];
    let last = [StateSegment { rows: 0..1, source: Some(2), saves: &[save(1, 2)] }];
    for segments in [&prompt[..], &resumed, &last] {
        let count = segments[segments.len() - 1].rows.end;
        let [x, gates] = [probe.rows(count, 3 * conv.channels)?, probe.rows(count, 2 * scan.value_heads)?];
        let [mut convolved, mut scanned] = [probe.room(conv.channels)?, probe.room(scan.values_size())?];
        let layer = ConvLayer { index: 1, kernel: &kernel, bias: Some(&bias), kind };
        probe.device.convolve(&mut states, layer, segments.iter().cloned(), &x, &mut convolved);
        let rule =
            if is_mamba { ScanRule::Mamba2 { skip: &skip, dt_limits: [0.4, 1.0] } } else { ScanRule::GatedDelta };
        let layer = ScanLayer { index: 1, a_log: &a_log, dt_bias: &dt_bias, rule };
        probe.device.scan(&mut states, layer, segments.iter().cloned(), &convolved, &gates, &mut scanned);
        probe.note(&format!("{kind:?} convolution of {count} rows"), TOLERANCE, &convolved)?;
        probe.note(&format!("scan of {count} rows, with keys of {key_dim}"), TOLERANCE, &scanned)?;
    }
    Ok(())
}
