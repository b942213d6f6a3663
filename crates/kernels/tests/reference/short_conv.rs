use tailrace_backend::{ConvLayer, ConvSpec, StateSave, StateSegment};

use super::*;

#[test]
fn a_short_convolution_goes_on_from_any_saved_state() {
    let mut rng = Rng::with_seed(8);
    let mut cpu = Cpu::new(Isa::best(), 3).unwrap();
    for (channels, kernel_size) in [(150, 3), (64, 2), (7, 8)] {
        let bcx = random(&mut rng, 20, 3 * channels);
        let kernel = random(&mut rng, 1, kernel_size * channels);
        let bias = random(&mut rng, 1, channels);
        let expected = |row: usize, channel: usize| {
            let term = |back: usize| {
                let inputs = &bcx[row - back];
                let tap = kernel[0][(kernel_size - 1 - back) * channels + channel];
                f64::from(tap) * f64::from(inputs[channel]) * f64::from(inputs[2 * channels + channel])
            };
            let convolved = f64::from(bias[0][channel]) + (0..kernel_size.min(row + 1)).map(term).sum::<f64>();
            f64::from(bcx[row][channels + channel]) * convolved
        };

        let mut states = ConvStates::new(ConvSpec { channels, kernel_size, layers: 2 }, 20);
        let mut run = |first: usize, source, saves: &[StateSave]| {
            let layer = ConvLayer { index: 1, kernel: &to_rows(&kernel), bias: Some(&to_rows(&bias)) };
            let segment = StateSegment { rows: 0..bcx.len() - first, source, saves };
            let mut out = Rows::new(bcx.len(), channels);
            cpu.short_conv(&mut states, layer, [segment].into_iter(), &to_rows(&bcx[first..]), &mut out);
            to_table(&out)
        };
        let saves = Vec::from_iter((1..20).map(|num_rows| StateSave { num_rows, slot: num_rows as u32 }));
        let whole = run(0, None, &saves);
        assert_close(&whole, 1e-5, "short convolution", expected);
        for first in 1..20 {
            assert!(run(first, Some(first as u32), &[]) == whole[first..], "from row {first}");
        }
    }
}
