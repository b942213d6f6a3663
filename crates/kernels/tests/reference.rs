//! Every kernel, on every instruction set that this machine has, against a plain f64 loop at ragged sizes.

use fastrand::Rng;
use half::{bf16, f16};
use tailrace_kernels::{
    Attention, BLOCK_TOKENS, Cpu, Epilogue, Format, Fusion, Heads, Isa, Mapped, Matrix, Part, Room, Rows, Segment,
};

type Table = Vec<Vec<f32>>;

const EXACT: [Format; 4] = [Format::F32, Format::F16, Format::Bf16, Format::Bf16In12];

fn cpus() -> impl Iterator<Item = Cpu> {
    Isa::available().map(|isa| Cpu::new(isa, 3).unwrap())
}

fn random(rng: &mut Rng, rows: usize, width: usize) -> Table {
    (0..rows).map(|_| (0..width).map(|_| rng.f32() + rng.f32() - 1.0).collect()).collect()
}

fn to_rows(table: &[Vec<f32>]) -> Rows {
    let mut rows = Rows::new(table.len(), table[0].len());
    table.iter().enumerate().for_each(|(row, values)| rows.write(row, 0, values));
    rows
}

fn to_table(rows: &Rows) -> Table {
    let mut table = vec![vec![0.0; rows.width()]; rows.count()];
    table.iter_mut().enumerate().for_each(|(row, values)| rows.read(row, 0, values));
    table
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[track_caller]
fn assert_close(actual: &Table, tolerance: f64, context: &str, expected: impl Fn(usize, usize) -> f64) {
    for (row, values) in actual.iter().enumerate() {
        for (column, &value) in values.iter().enumerate() {
            let expected = expected(row, column);
            let error = (f64::from(value) - expected).abs();
            assert!(error <= tolerance * (1.0 + expected.abs()), "{context} [{row}, {column}]: {value} != {expected}");
        }
    }
}

/// Weights that `format` holds exactly, a few of them far from the rest in size.
fn weights(rng: &mut Rng, columns: usize, depth: usize, format: Format) -> Table {
    let mut table = random(rng, columns, depth);
    for weight in table.iter_mut().flatten() {
        if rng.usize(..1500) == 0 {
            *weight *= 4f32.powi(rng.i32(-20..4));
        }
        *weight = match format {
            Format::F32 | Format::Int8 | Format::Int4 => *weight,
            Format::F16 => f16::from_f32(*weight).to_f32(),
            Format::Bf16 | Format::Bf16In12 => bf16::from_f32(*weight).to_f32(),
        };
    }
    table
}

fn reader(table: &Table) -> impl Fn(usize, &mut [f32]) -> std::io::Result<()> {
    |first, out| {
        out.iter_mut().zip(table[first..].iter().flatten()).for_each(|(out, &weight)| *out = weight);
        Ok(())
    }
}

fn pack(cpu: &mut Cpu, table: &Table, format: Format) -> Matrix {
    let part = Part { columns: table.len(), read: &reader(table), bias: None };
    cpu.pack(Fusion::Stacked(&[part]), table[0].len(), format, None).unwrap()
}

#[test]
fn stacked_products_with_bias_and_residual() {
    let mut rng = Rng::with_seed(1);
    for mut cpu in cpus() {
        for format in EXACT {
            for (count, depth) in [(1, 1), (2, 64), (3, 200), (4, 65), (5, 128), (7, 63), (17, 130), (101, 70)] {
                let (a, b) = (weights(&mut rng, 70, depth, format), weights(&mut rng, 91, depth, format));
                let (bias, x, residual) =
                    (random(&mut rng, 1, 91), random(&mut rng, count, depth), random(&mut rng, count, 161));
                let parts = [
                    Part { columns: 70, read: &reader(&a), bias: None },
                    Part { columns: 91, read: &reader(&b), bias: Some(&bias[0]) },
                ];
                let matrix = cpu.pack(Fusion::Stacked(&parts), depth, format, None).unwrap();
                assert_eq!(matrix.shape().format, format);
                let product = |row: usize, column: usize| match column.checked_sub(70) {
                    None => dot(&x[row], &a[column]),
                    Some(column) => dot(&x[row], &b[column]) + f64::from(bias[0][column]),
                };
                let context = format!("{} {format:?} {count}x{depth}", cpu.isa());
                let mut out = to_rows(&residual);
                cpu.matmul(&to_rows(&x), &matrix, Epilogue::Add, &mut out);
                assert_close(&to_table(&out), 1e-5, &context, |r, c| product(r, c) + f64::from(residual[r][c]));
                cpu.matmul(&to_rows(&x), &matrix, Epilogue::Store, &mut out);
                assert_close(&to_table(&out), 1e-5, &context, product);
            }
        }
    }
}

#[test]
fn gated_products() {
    let mut rng = Rng::with_seed(2);
    for mut cpu in cpus() {
        for (count, columns, scale) in [(1, 1, 1.0), (3, 32, 1.0), (9, 97, 1.0), (2, 128, 1000.0)] {
            let (gate, up) = (random(&mut rng, columns, 50), random(&mut rng, columns, 50));
            let mut x = random(&mut rng, count, 50);
            x.iter_mut().flatten().for_each(|value| *value *= scale);
            let fusion = Fusion::Gated {
                gate: Part { columns, read: &reader(&gate), bias: None },
                up: Part { columns, read: &reader(&up), bias: None },
            };
            let matrix = cpu.pack(fusion, 50, Format::F32, None).unwrap();
            let mut out = Rows::new(count, columns);
            cpu.matmul(&to_rows(&x), &matrix, Epilogue::GatedSilu, &mut out);
            assert_close(&to_table(&out), 1e-4, cpu.isa().name(), |row, column| {
                let gate = dot(&x[row], &gate[column]);
                gate / (1.0 + (-gate).exp()) * dot(&x[row], &up[column])
            });
        }
    }
}

#[test]
fn a_rows_product_ignores_its_neighbours() {
    let mut rng = Rng::with_seed(3);
    for mut cpu in cpus() {
        for format in Format::ALL {
            let matrix = pack(&mut cpu, &weights(&mut rng, 130, 200, format), format);
            let x = random(&mut rng, 200, 200);
            let together = multiply(&mut cpu, &x, &matrix);
            for count in 1..20 {
                assert_eq!(
                    multiply(&mut cpu, &x[count..2 * count], &matrix),
                    together[count..2 * count],
                    "{format:?}, {count} rows"
                );
            }
        }
    }
}

#[test]
fn packing_loses_no_weight() {
    let (mut rng, mut cpu) = (Rng::with_seed(4), Cpu::new(Isa::best(), 2).unwrap());
    let mut check = |table: &Table, format: Format| {
        let matrix = pack(&mut cpu, table, format);
        assert_eq!(&columns(&matrix), table, "{format:?}");
        matrix.shape().format
    };
    for format in EXACT {
        assert_eq!(check(&weights(&mut rng, 150, 300, format), format), format);
    }
    let mut unrounded = random(&mut Rng::with_seed(5), 70, 70);
    unrounded[0][..2].copy_from_slice(&[1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0]);
    let rounded =
        Table::from_iter(unrounded.iter().map(|row| row.iter().map(|&w| bf16::from_f32(w).to_f32()).collect()));
    for format in [Format::Bf16, Format::Bf16In12] {
        assert_eq!(columns(&pack(&mut Cpu::new(Isa::best(), 1).unwrap(), &unrounded, format)), rounded);
    }
    let scattered = (0..64).map(|_| (0..64).map(|_| 2f32.powi(rng.i32(-100..100))).collect()).collect();
    assert_eq!(check(&scattered, Format::Bf16In12), Format::Bf16);
}

fn columns(matrix: &Matrix) -> Table {
    let shape = matrix.shape();
    let mut out = Rows::new(shape.columns, shape.depth);
    (0..shape.columns).for_each(|column| matrix.read_column(column, &mut out, column));
    to_table(&out)
}

fn multiply(cpu: &mut Cpu, x: &[Vec<f32>], matrix: &Matrix) -> Table {
    let mut out = Rows::new(x.len(), matrix.shape().columns);
    cpu.matmul(&to_rows(x), matrix, Epilogue::Store, &mut out);
    to_table(&out)
}

/// The root of the squared error over the squared signal.
fn relative_error(actual: &Table, expected: impl Fn(usize, usize) -> f64) -> f64 {
    let cells = || (0..actual.len()).flat_map(|row| (0..actual[0].len()).map(move |column| (row, column)));
    let error: f64 = cells().map(|(r, c)| (f64::from(actual[r][c]) - expected(r, c)).powi(2)).sum();
    (error / cells().map(|(r, c)| expected(r, c).powi(2)).sum::<f64>()).sqrt()
}

#[test]
fn quantised_products_are_off_by_their_rounding_alone() {
    // The longest of four quarters is about 1.2 * 4 deviations, and gets 180 steps. So rounding costs
    // 4.8 / 180 / sqrt(12) = 0.77%, and a little more where a peak sets the scale. The best 16 fixed
    // levels for a normal distribution cost 9.7%, and a scale for each group must beat that.
    const INT8_ERROR: f64 = 0.01;
    let mut rng = Rng::with_seed(9);
    for (format, weight_error) in [(Format::Int8, INT8_ERROR), (Format::Int4, 0.09)] {
        for (count, depth) in [(1, 640), (2, 64), (5, 200), (11, 130), (13, 128), (101, 70)] {
            let (table, mut x) = (random(&mut rng, 161, depth), random(&mut rng, count, depth));
            x[0][3] = 40.0;
            let mut decoded = Vec::new();
            for mut cpu in cpus() {
                let matrix = pack(&mut cpu, &table, format);
                let weights = columns(&matrix);
                assert!(relative_error(&weights, |r, c| table[r][c].into()) < weight_error, "{format:?} {depth}");
                let error = relative_error(&multiply(&mut cpu, &x, &matrix), |r, c| dot(&x[r], &weights[c]));
                assert!(error < INT8_ERROR, "{} {format:?} {count}x{depth}: {error}", cpu.isa());
                decoded.push(weights);
            }
            assert!(decoded.iter().all(|weights| *weights == decoded[0]), "every processor quantises alike");
        }
    }
}

#[test]
fn knowing_which_inputs_are_large_makes_rounding_cheaper() {
    let (mut rng, mut cpu) = (Rng::with_seed(12), Cpu::new(Isa::best(), 2).unwrap());
    // One input in each group is 30 times the others, and its weights a thirtieth. That multiplies
    // the error by sqrt((63 + 900) / 64) = 3.9 unless it is undone.
    let size = |depth: usize| if depth % 64 == 5 { 30.0f32 } else { 1.0 };
    let (mut table, mut x) = (random(&mut rng, 100, 200), random(&mut rng, 20, 200));
    table.iter_mut().flat_map(|row| row.iter_mut().enumerate()).for_each(|(at, weight)| *weight /= size(at));
    x.iter_mut().flat_map(|row| row.iter_mut().enumerate()).for_each(|(at, value)| *value *= size(at));
    let part = Part { columns: 100, read: &reader(&table), bias: None };
    let (squares, useless) = (Vec::from_iter((0..200).map(|at| size(at).powi(2))), [0.0; 200]);
    let [told, misled] = [&squares[..], &useless].map(|squares| {
        let matrix = cpu.pack(Fusion::Stacked(&[part]), 200, Format::Int4, Some(squares)).unwrap();
        assert!(relative_error(&columns(&matrix), |r, c| table[r][c].into()) < 0.09);
        relative_error(&multiply(&mut cpu, &x, &matrix), |r, c| dot(&x[r], &table[c]))
    });
    assert!(told < 0.12 && (0.25..0.4).contains(&misled), "{told} {misled}");
}

#[test]
fn quantised_products_survive_zeros_extremes_and_nan() {
    for (mut cpu, format) in
        [Format::Int8, Format::Int4].into_iter().flat_map(|format| cpus().map(move |cpu| (cpu, format)))
    {
        // A lone value turns into 64 equal ones, of which 16 share a length of 179. Each is half a step off at most.
        let rounding = 6.0 * 0.5 / (179.0 / 4.0);
        let lone = |value: f32| Vec::from_iter((0..64).map(|at| if at == 0 { value } else { 0.0 }));
        let matrix = pack(&mut cpu, &vec![lone(2.0), lone(0.0), lone(f32::NAN)], format);
        let out = multiply(&mut cpu, &[lone(3.0), lone(-3.0), lone(0.0), lone(f32::NAN)], &matrix);
        assert!((out[0][0] - 6.0).abs() < rounding && (out[1][0] + 6.0).abs() < rounding, "{out:?}");
        assert!(out[0][1] == 0.0 && out[2][0] == 0.0 && out[3][0].is_nan() && out[0][2].is_nan(), "{out:?}");
    }
}

#[test]
fn sums_do_not_overflow_when_a_row_lines_up_with_a_column() {
    let mut rng = Rng::with_seed(11);
    // Few values make the turned ones flat, which gives the longest quarters for their peak.
    let sparse = |count| Vec::from_iter((0..64).map(|_| if rng.usize(..64) < count { rng.f32() - 0.5 } else { 0.0 }));
    let table: Table = [1, 2, 3, 8, 64].repeat(60).into_iter().map(sparse).collect();
    for format in [Format::Int8, Format::Int4] {
        // The portable kernel adds in 32 bits.
        let mut portable = Cpu::new(Isa::PORTABLE, 1).unwrap();
        let matrix = pack(&mut portable, &table, format);
        let expected = multiply(&mut portable, &table, &matrix);
        for mut cpu in cpus() {
            assert_close(&multiply(&mut cpu, &table, &matrix), 1e-6, cpu.isa().name(), |r, c| expected[r][c].into());
        }
    }
}

#[test]
fn a_stored_matrix_maps_back_whole_or_not_at_all() {
    let (mut rng, mut cpu) = (Rng::with_seed(10), Cpu::new(Isa::best(), 2).unwrap());
    for format in Format::ALL {
        let (table, x) = (weights(&mut rng, 100, 150, format), random(&mut rng, 3, 150));
        let part = Part { columns: 100, read: &reader(&table), bias: Some(&table[0][..100]) };
        let matrix = cpu
            .pack(Fusion::Stacked(&[part]), 150, format, Some(&Vec::from_iter((1..=150).map(|i| i as f32))))
            .unwrap();
        let mut file = tempfile::tempfile().unwrap();
        let (slabs, rest) = matrix.to_bytes();
        std::io::Write::write_all(&mut file, &[slabs, &rest].concat()).unwrap();
        let bytes = Mapped::open(&file).unwrap();
        assert_eq!(
            multiply(&mut cpu, &x, &Matrix::map(matrix.shape(), &bytes).unwrap()),
            multiply(&mut cpu, &x, &matrix)
        );
        assert!(Matrix::map(matrix.shape(), &bytes.slice(0..bytes.len() - 1).unwrap()).is_none());
    }
}

#[test]
fn norms() {
    let mut rng = Rng::with_seed(5);
    for mut cpu in cpus() {
        let (x, weight) = (random(&mut rng, 40, 150), random(&mut rng, 1, 150));
        let mut out = Rows::new(40, 150);
        cpu.rms_norm(&to_rows(&x), 3..40, &to_rows(&weight), 0.01, &mut out);
        assert_eq!(out.count(), 37);
        assert_close(&to_table(&out), 1e-6, cpu.isa().name(), |row, column| {
            let x = &x[row + 3];
            f64::from(x[column]) * f64::from(weight[0][column]) / (dot(x, x) / 150.0 + 0.01).sqrt()
        });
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
            assert_eq!(cpu.peak(&values).map(|peak| (peak.column, peak.value)), Some((first, -19.0)));
            let expected = values.iter().map(|&value| f64::from(value).exp()).sum::<f64>().ln();
            assert!((f64::from(cpu.log_sum_exp(&values, -19.0)) - expected).abs() < 1e-5);
            for broken in [f32::NAN, f32::INFINITY] {
                let mut values = values.clone();
                values[rng.usize(..len)] = broken;
                assert_eq!(cpu.peak(&values), None);
            }
        }
    }
}

fn frequencies(heads: Heads) -> Vec<f32> {
    (0..heads.dim / 2).map(|i| 0.7f32.powi(i as i32)).collect()
}

/// Feeds `qkv` to the second of two layers in chunks, through scattered blocks that an earlier owner left full of NaN.
fn attend(cpu: &mut Cpu, heads: Heads, qkv: &Table, chunk: usize) -> Table {
    let mut blocks: Vec<u32> = (0..qkv.len().div_ceil(BLOCK_TOKENS) as u32).collect();
    Rng::with_seed(7).shuffle(&mut blocks);
    let slots = blocks.len() * BLOCK_TOKENS;
    let room = Room { num_blocks: blocks.len(), max_rows: slots, max_table_entries: blocks.len() };
    let mut attention = Attention::new(cpu, heads, 2, &frequencies(heads), room).unwrap();
    let mut out = Rows::new(slots, heads.query * heads.dim);
    let mut feed = |position: usize, rows: &[Vec<f32>]| {
        attention.begin([Segment { num_tokens: rows.len(), position, blocks: &blocks }].into_iter());
        cpu.attend(&mut attention, 1, &to_rows(rows), &mut out);
        to_table(&out)
    };
    assert!(feed(0, &vec![vec![f32::NAN; qkv[0].len()]; slots]).iter().flatten().all(|value| value.is_nan()));
    let mut broken_value = qkv[0].clone();
    *broken_value.last_mut().unwrap() = f32::NAN;
    assert!(feed(0, &[broken_value])[0].last().unwrap().is_nan());
    qkv.chunks(chunk).enumerate().flat_map(|(index, rows)| feed(index * chunk, rows)).collect()
}

fn reference_attention(heads: Heads, qkv: &Table) -> Vec<Vec<f64>> {
    let Heads { query, kv, dim } = heads;
    let head = |position: usize, head: usize| &qkv[position][head * dim..][..dim];
    let rotated = |position: usize, index: usize| {
        let (x, mut out) = (head(position, index), vec![0.0; dim]);
        for (i, frequency) in frequencies(heads).into_iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (out[i], out[i + dim / 2]) = (x[i] * cos - x[i + dim / 2] * sin, x[i + dim / 2] * cos + x[i] * sin);
        }
        out
    };
    let cached = |values: &[f32]| values.iter().map(|&value| f16::from_f32(value).to_f32()).collect::<Vec<_>>();
    let mut out = vec![Vec::new(); qkv.len()];
    for index in 0..query {
        let kv_head = index / (query / kv);
        let keys: Table = (0..qkv.len()).map(|at| cached(&rotated(at, query + kv_head))).collect();
        let values: Table = (0..qkv.len()).map(|at| cached(head(at, query + kv + kv_head))).collect();
        for (position, out) in out.iter_mut().enumerate() {
            let q = rotated(position, index);
            let weights: Vec<f64> =
                keys[..=position].iter().map(|key| (dot(&q, key) / (dim as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            out.extend(
                (0..dim).map(|i| weights.iter().zip(&values).map(|(w, v)| w * f64::from(v[i])).sum::<f64>() / total),
            );
        }
    }
    out
}

#[test]
fn attention_is_right_and_the_same_in_any_chunks() {
    let mut rng = Rng::with_seed(8);
    for (query, kv, dim, tokens) in [(3, 1, 8, 600), (2, 2, 64, 70), (4, 2, 100, 37), (1, 1, 128, 270), (50, 1, 2, 20)]
    {
        let heads = Heads { query, kv, dim };
        let mut qkv = random(&mut rng, tokens, (query + 2 * kv) * dim);
        qkv.iter_mut().flatten().for_each(|value| *value *= 4.0);
        let expected = reference_attention(heads, &qkv);
        for mut cpu in cpus() {
            let context = format!("{} {heads:?}", cpu.isa());
            let whole = attend(&mut cpu, heads, &qkv, tokens);
            assert_close(&whole, 1e-5, &context, |row, column| expected[row][column]);
            for chunk in [1, 5, 37] {
                assert!(attend(&mut cpu, heads, &qkv, chunk) == whole, "{context} in chunks of {chunk}");
            }
        }
    }
}
