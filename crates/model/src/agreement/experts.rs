//! Routing, and products whose groups of rows each have a matrix.

use tailrace_backend::{Epilogue, ExpertScoring, Grouping, Mixture, RouterLayer};
use tailrace_kernels::Format;

use super::probe::{INTEGER_TOLERANCE, Probe, TOLERANCE};
use crate::Error;
use crate::hardware::Load;

const WIDTH: usize = 72;

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    let scoring = ExpertScoring::Sigmoid { groups: 4, active_groups: 2, epsilon: 0.1 };
    // More experts than a warp has lanes, with few picks each; and few, each of which has more than a tile of picks.
    mixture(probe, Mixture { scoring, scale: 2.0, ..Mixture::softmax(40, 3) }, 3, Format::F16)?;
    mixture(probe, Mixture { renormalises: false, ..Mixture::softmax(3, 2) }, 5, Format::Int4)?;
    mixture(probe, Mixture::softmax(2, 2), 70, Format::F16)?;

    let matrices = [probe.matrix(Format::Int8, WIDTH, WIDTH)?, probe.matrix(Format::Int8, WIDTH, WIDTH)?];
    let [x, mut out] = [probe.rows(2 * 17, WIDTH)?, probe.room(WIDTH)?];
    probe.device.project_groups(&x, Grouping::Even(2), |group| &matrices[group], Epilogue::Store, &mut out);
    probe.note("product of even groups", INTEGER_TOLERANCE, &out)
}

fn mixture<D: Load>(probe: &mut Probe<'_, D>, mixture: Mixture, count: usize, format: Format) -> Result<(), Error> {
    let Mixture { experts, active, .. } = mixture;
    let mut routing = probe.device.new_routing(count, mixture)?;
    let matrices = [probe.matrix(format, WIDTH, WIDTH)?, probe.matrix(format, WIDTH, WIDTH)?];
    let matrix_of = |expert: usize| &matrices[usize::from(!expert.is_multiple_of(3))];
    let [choice_bias, expert_scales] = [probe.vector(experts)?, probe.vector(experts)?];
    let [logits, x, mut out] = [probe.rows(count, experts)?, probe.rows(count, WIDTH)?, probe.rows(count, WIDTH)?];
    let [mut picked, mut results] = [probe.rows(count * active, WIDTH)?, probe.rows(count * active, WIDTH)?];

    let layer = RouterLayer { choice_bias: Some(&choice_bias), expert_scales: Some(&expert_scales) };
    probe.device.route(&mut routing, layer, &logits);
    probe.device.gather(&routing, &x, &mut picked);
    probe.device.project_groups(&picked, Grouping::Experts(&routing), matrix_of, Epilogue::Store, &mut results);
    probe.device.scatter(&routing, &results, &mut out);
    let tolerance = if format.is_integer() { INTEGER_TOLERANCE } else { TOLERANCE };
    probe.note(&format!("{count} rows through {active} of {experts} experts"), tolerance, &out)
}
