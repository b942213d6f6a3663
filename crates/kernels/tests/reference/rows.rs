use super::*;

#[test]
fn norms() {
    let mut rng = Rng::with_seed(5);
    for (mut cpu, width) in cpus().flat_map(|cpu| [(cpu.with_same_threads(), 150), (cpu, 128)]) {
        let mut x = random(&mut rng, 40, width);
        let weight = random(&mut rng, 1, width);
        let bias = random(&mut rng, 1, width);
        x.iter_mut().flatten().for_each(|value| *value += 1.0);
        for has_bias in [false, true] {
            let mut out = Rows::new(40, width);
            let bias_row = to_rows(&bias);
            let norm = Norm { weight: &to_rows(&weight), bias: has_bias.then_some(&bias_row), epsilon: 0.01 };
            cpu.norm(&to_rows(&x), 3..40, norm, &mut out);
            assert_eq!(out.count(), 37);
            assert_close(&to_table(&out), 1e-6, cpu.isa().name(), |row, column| {
                let x = &x[row + 3];
                let centred = f64::from(u8::from(has_bias));
                let mean = centred * dot(x, &vec![1.0; width]) / width as f64;
                let deviation = (dot(x, x) / width as f64 - mean * mean + 0.01).sqrt();
                (f64::from(x[column]) - mean) / deviation * f64::from(weight[0][column])
                    + centred * f64::from(bias[0][column])
            });
        }
    }
}

#[test]
fn each_row_gets_its_likeliest_experts() {
    let logits = to_rows(&[[4.0, 1.0, 3.0], [1.0, 2.0, 5.0]].map(|odds| odds.map(f32::ln).to_vec()));
    for (renormalises, expected) in
        [(false, [304.0 / 8.0, 2.0 * 520.0 / 8.0]), (true, [304.0 / 7.0, 2.0 * 520.0 / 7.0])]
    {
        let mut routing = Routing::new(2, 3, 2, renormalises);
        let x = to_rows(&[vec![1.0], vec![2.0]]);
        let mut picked = Rows::new(2, 1);
        let mut out = Rows::new(2, 1);
        routing.route(&logits);
        for (expert, factor) in [1.0, 10.0, 100.0].into_iter().enumerate() {
            assert!(routing.gather(expert, &x, &mut picked));
            let results = Table::from_iter(to_table(&picked).iter().map(|row| vec![row[0] * factor]));
            routing.scatter(expert, &to_rows(&results), &mut out);
        }
        assert_close(&to_table(&out), 1e-6, "experts", |row, _| expected[row]);
    }
}

#[test]
fn peaks_and_normalisers() {
    let mut rng = Rng::with_seed(6);
    for cpu in cpus() {
        for len in [1, 63, 64, 1000] {
            let mut values: Vec<f32> = (0..len).map(|_| rng.f32() * 80.0 - 100.0).collect();
            let first = rng.usize(..len);
            (values[first], values[len - 1]) = (-19.0, -19.0);
            assert_eq!(cpu.isa().peak(&values).map(|peak| (peak.column, peak.value)), Some((first, -19.0)));
            let expected = values.iter().map(|&value| f64::from(value).exp()).sum::<f64>().ln();
            assert!((f64::from(cpu.isa().log_sum_exp(&values, -19.0)) - expected).abs() < 1e-5);
            for broken in [f32::NAN, f32::INFINITY] {
                let mut values = values.clone();
                values[rng.usize(..len)] = broken;
                assert_eq!(cpu.isa().peak(&values), None);
            }
        }
    }
}

#[test]
fn a_norm_of_some_columns_leaves_the_others() {
    let mut rng = Rng::with_seed(9);
    for (first, len) in [(0, 64), (10, 150), (190, 10)] {
        let x = random(&mut rng, 5, 200);
        let weight = random(&mut rng, 1, len);
        let mut rows = to_rows(&x);
        norm_columns(&mut rows, first, Norm { weight: &to_rows(&weight), bias: None, epsilon: 0.1 });
        assert_close(&to_table(&rows), 1e-5, "norm of columns", |row, column| {
            let part = &x[row][first..first + len];
            let factor = match column.checked_sub(first).and_then(|index| weight[0].get(index)) {
                Some(&weight) => f64::from(weight) / (dot(part, part) / len as f64 + 0.1).sqrt(),
                None => 1.0,
            };
            f64::from(x[row][column]) * factor
        });
    }
}
