//! From a vision tower's patches to a language model's tokens.

use tailrace_arch::{Stage, Vision};
use tailrace_backend::{Area, Device, Epilogue, Error, GroupNorm, Reduction, Repeat};

use crate::linear::Linears;

/// Returns the tokens' values.
pub(super) fn project<D: Device>(
    vision: &Vision,
    stages: &[Stage],
    device: &mut D,
    linears: &Linears<'_, D>,
    patches: &D::Rows,
) -> Result<Vec<f32>, Error> {
    let per_token = vision.patches.merge.pow(2);
    let weights = linears.weights;
    let mut count = linears.batch.tokens().len();
    let mut width = vision.tower.hidden_size;
    let mut x = zeros(device, count, width)?;
    device.add(patches, 1.0, &mut x);
    for &stage in stages {
        match stage {
            Stage::Unit(epsilon) => device.norm_groups(&mut x, 0..width, GroupNorm::weightless(width, epsilon)),
            Stage::Standardise { bias, scale } => {
                device.standardise(&mut x, weights.vector(bias), weights.vector(scale))
            }
            Stage::Norm(norm) => {
                let mut normed = zeros(device, count, width)?;
                device.norm(&x, 0..count, weights.norm(norm), &mut normed);
                replace(device, &mut x, normed)?;
            }
            Stage::Linear(proj, activation) => {
                width = vision.tower.matrix(proj).out_features();
                let mut product = zeros(device, count, width)?;
                linears.project(device, &x, proj, activation.map_or(Epilogue::Store, Epilogue::Activate), &mut product);
                replace(device, &mut x, product)?;
            }
            Stage::Concatenate => {
                count /= per_token;
                let mut tokens = zeros(device, count, width * per_token)?;
                let each_token = Repeat { count, from_step: [per_token, 0], to_step: [1, 0] };
                for patch in 0..per_token {
                    let from = Area { rows: patch..patch + 1, columns: 0..width };
                    device.add_areas(&x, from, 1.0, &mut tokens, Area::new(1, patch * width, width), each_token);
                }
                width *= per_token;
                replace(device, &mut x, tokens)?;
            }
            Stage::Average(factor) => {
                count /= per_token;
                let groups = Vec::from_iter((0..count).map(|token| token * per_token..(token + 1) * per_token));
                let mut means = zeros(device, count, width)?;
                let mut tokens = zeros(device, count, width)?;
                device.pool(&x, &groups, Reduction::Mean, &mut means);
                device.add(&means, factor, &mut tokens);
                replace(device, &mut x, tokens)?;
            }
        }
    }
    device.read(&x)
}

fn zeros<D: Device>(device: &mut D, count: usize, width: usize) -> Result<D::Rows, Error> {
    // If there is no room, the rows so far are dropped, so nothing may be left that uses them.
    device.finish()?;
    let mut rows = device.new_rows(count, width, true)?;
    device.clear(&mut rows, count);
    Ok(rows)
}

/// Drops the rows of `x`, once all that reads them has run.
fn replace<D: Device>(device: &mut D, x: &mut D::Rows, result: D::Rows) -> Result<(), Error> {
    device.finish().map(|()| *x = result)
}
