use tailrace_backend::{Area, GateFunction, Gating, GroupNorm};

use super::*;

/// These are enough for several tasks.
const ROWS: usize = 100;
const WIDTH: usize = 330;

#[test]
fn a_norm_of_groups_leaves_the_other_columns() {
    let mut rng = Rng::with_seed(9);
    for (first, size, groups, weight_len) in [(0, 64, 1, 64), (10, 150, 2, 300), (190, 10, 9, 10), (64, 128, 2, 128)] {
        let x = random(&mut rng, ROWS, WIDTH);
        let weight = random(&mut rng, 1, weight_len);
        let columns = first..first + size * groups;
        for mut cpu in cpus() {
            let mut rows = to_rows(&x);
            cpu.norm_groups(
                &mut rows,
                columns.clone(),
                GroupNorm { size, weight: Some(&to_rows(&weight)), scale: 0.5, epsilon: 0.1 },
            );
            assert_close(&to_table(&rows), 1e-5, "norm of groups", |row, column| {
                if !columns.contains(&column) {
                    return x[row][column].into();
                }
                let group = &x[row][column - (column - first) % size..][..size];
                let weight = f64::from(weight[0][(column - first) % weight_len]);
                0.5 * weight * f64::from(x[row][column]) / (dot(group, group) / size as f64 + 0.1).sqrt()
            });
        }
    }
}

#[test]
fn a_gate_serves_one_column_or_a_group() {
    let mut rng = Rng::with_seed(10);
    let x = random(&mut rng, ROWS, WIDTH);
    let gates = random(&mut rng, ROWS, 2 * WIDTH);
    type Function = fn(f64) -> f64;
    let cases: [(_, _, _, Function); 4] = [
        (GateFunction::Identity, 64, 1, |gate| gate),
        (GateFunction::Silu, 7, 1, |gate| gate * sigmoid(gate)),
        (GateFunction::Sigmoid, 3, 10, sigmoid),
        (GateFunction::SigmoidOfRoot, 0, 110, |gate| sigmoid(gate.abs().sqrt().copysign(gate))),
    ];
    for mut cpu in cpus() {
        for (function, first, group, expected) in cases {
            let mut rows = to_rows(&x);
            cpu.gate(&mut rows, &to_rows(&gates), Gating { function, first, group });
            assert_close(&to_table(&rows), 1e-6, "gate", |row, column| {
                f64::from(x[row][column]) * expected(gates[row][first + column / group].into())
            });
        }
    }
}

#[test]
fn areas_are_added_spread_and_folded() {
    let mut rng = Rng::with_seed(11);
    let [x, before] = [(); 2].map(|()| random(&mut rng, ROWS, WIDTH));
    for mut cpu in cpus() {
        for (from, to) in [(0..WIDTH, 0..WIDTH), (5..105, 20..320), (0..210, 64..134)] {
            let mut out = to_rows(&before);
            let areas = [Area { rows: 0..90, columns: from.clone() }, Area { rows: 10..ROWS, columns: to.clone() }];
            cpu.add_area(&to_rows(&x), areas[0].clone(), 0.5, &mut out, areas[1].clone());
            assert_close(&to_table(&out), 1e-6, "areas", |row, column| {
                let is_added = |index: &usize| row >= 10 && to.start + index % to.len() == column;
                let terms = (0..from.len().max(to.len()))
                    .filter(is_added)
                    .map(|index| x[row - 10][from.start + index % from.len()]);
                f64::from(before[row][column]) + 0.5 * terms.map(f64::from).sum::<f64>()
            });
        }
        let mut sums = Rows::new(ROWS, 3);
        cpu.sum_groups(&to_rows(&x), 0.5, &mut sums);
        assert_close(&to_table(&sums), 1e-5, "sums", |row, group| dot(&x[row][group * 110..], &[0.5; 110]));
    }
}
