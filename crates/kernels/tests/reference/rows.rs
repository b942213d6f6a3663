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
