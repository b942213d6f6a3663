//! The operations on some columns of each row.

use tailrace_backend::{Area, GateFunction, Gating, GroupNorm, Reduction, Repeat};
use tailrace_kernels::Rows;

use super::probe::{Probe, TOLERANCE};
use crate::Error;
use crate::hardware::Load;

const COUNT: usize = 4;
const WIDTH: usize = 300;

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    use GateFunction::{GeluTanh, Identity, Sigmoid, SigmoidOfRoot, Silu};
    let other = probe.rows(COUNT, WIDTH)?;
    for function in [Identity, Sigmoid, Silu, GeluTanh, SigmoidOfRoot] {
        let mut x = probe.rows(COUNT, WIDTH)?;
        probe.device.gate(&mut x, &other, Gating { function, first: 7, group: 3 });
        probe.note(&format!("{function:?} gate"), TOLERANCE, &x)?;
    }

    let mut x = probe.rows(COUNT, WIDTH)?;
    let [weight, bias, scale] = [probe.vector(140)?, probe.vector(WIDTH)?, probe.vector(WIDTH)?];
    probe.device.norm_groups(&mut x, 10..290, GroupNorm { size: 140, weight: Some(&weight), scale: 0.7, epsilon: 0.1 });
    probe.note("norm of groups", TOLERANCE, &x)?;

    let [low, high] = [-0.5, 0.6].map(|bound| probe.device.load_vector(&Rows::single(&[bound])));
    let (low, high) = (low?, high?);
    probe.device.standardise(&mut x, &bias, &scale);
    probe.device.clamp(&mut x, [&low, &high]);
    probe.device.scale(&mut x, &high);
    probe.note("standardise, clamp and scale", TOLERANCE, &x)?;

    let repeat = Repeat { count: 2, from_step: [0, 9], to_step: [2, 1] };
    probe.device.add_areas(&other, Area::new(2, 3, 70), 0.5, &mut x, Area::new(2, 5, 280), repeat);
    probe.device.add_area(&other, Area::new(COUNT, 3, 90), 0.3, &mut x, Area::new(COUNT, 1, 30));
    probe.note("sums of areas", TOLERANCE, &x)?;

    let mut sums = probe.room(2)?;
    probe.device.sum_groups(&x, 0.5, &mut sums);
    probe.note("sums of groups", TOLERANCE, &sums)?;
    for reduction in [Reduction::Mean, Reduction::Max] {
        probe.device.pool(&other, &[0..1, 1..COUNT], reduction, &mut x);
        probe.note(&format!("{reduction:?} pooling"), TOLERANCE, &x)?;
    }
    Ok(())
}
