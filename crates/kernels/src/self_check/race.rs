//! Chooses the default instruction set. A matrix unit gets only the products on which it is right, and beats the vector
//! kernels on this very machine. Where there is no unit, nothing is timed.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use tailrace_backend::Epilogue;
use tailrace_backend::scheme::{Levels, Offsets, ScaleType};

use super::samples::{self, fine};
use super::{check, scaled};
use crate::simd::UnitProducts;
use crate::{Cpu, Error, Format, Isa, Matrix, Pinning, Rows};

/// The output and input features of a timed matrix.
const SHAPE: [usize; 2] = [256, 512];
/// An integer product is timed with these numbers of rows, until the unit loses.
const ROW_COUNTS: [u8; 4] = [48, 16, 8, UnitProducts::MIN_ROWS];
/// Each side's quickest run counts, which leaves out the unit's waking up and any interruption.
const RUNS: usize = 5;
/// A unit wins if it takes less than this share of the vectors' time.
const WINNING_SHARE: f64 = 0.9;
/// One row waits on memory when it decodes, which hides this much of a unit's time on a matrix in the cache.
const ONE_ROW_SHARE: f64 = 2.0;

impl Isa {
    /// Returns the fastest instruction set that keeps activations in f32.
    pub fn best() -> Self {
        // A `LazyLock` would name every kernel from a static, and so have them all compiled again for the unit tests.
        static BEST: OnceLock<Isa> = OnceLock::new();
        *BEST.get_or_init(|| Isa::exact().next().map_or(Isa::PORTABLE, Isa::where_faster))
    }

    /// Returns the fastest instruction set of all, which may round activations to bf16.
    pub fn best_for_bf16() -> Self {
        static BEST: OnceLock<Isa> = OnceLock::new();
        *BEST.get_or_init(|| Isa::available().next().map_or(Isa::PORTABLE, Isa::where_faster))
    }

    /// Checks and times this instruction set's matrix unit, and leaves it only the products that it wins.
    pub fn where_faster(self) -> Self {
        let Some((unit, products)) = self.unit else { return self };
        let rival =
            if products.takes_bf16 { Self::vector_sets().next().unwrap_or(Self::PORTABLE) } else { Self::vectors() };
        let won = check(self).and_then(|()| {
            let mut race = Race::new([self, rival])?;
            products_won(products, |format, rows| race.share(format, rows))
        });
        won.ok().flatten().map_or(rival, |products| Self { unit: Some((unit, products)), ..self })
    }
}

/// Returns what the unit should take, if that is what it was wanted for. `share(format, rows)` is its time over its
/// rival's.
fn products_won(
    mut products: UnitProducts,
    mut share: impl FnMut(Format, u8) -> Result<f64, Error>,
) -> Result<Option<UnitProducts>, Error> {
    if products.takes_bf16 {
        let format = Format::Bf16In12;
        if share(format, ROW_COUNTS[0])? >= WINNING_SHARE || share(format, 1)? >= ONE_ROW_SHARE {
            return Ok(None);
        }
    }
    for (depth, min_rows) in UnitProducts::DEPTHS.into_iter().zip(&mut products.min_rows) {
        *min_rows = None;
        for rows in ROW_COUNTS {
            if share(format_of_depth(depth), rows)? >= WINNING_SHARE {
                break;
            }
            *min_rows = Some(rows);
        }
    }
    Ok((products.takes_bf16 || products.min_rows.iter().any(Option::is_some)).then_some(products))
}

/// Returns a format whose tiles are this deep.
fn format_of_depth(depth: usize) -> Format {
    match depth {
        64 => Format::Int8,
        _ => scaled(Levels::Integer(4), ScaleType::F16, depth as u8, Offsets::None),
    }
}

struct Race {
    /// The unit's instruction set, and its rival.
    isas: [Isa; 2],
    cpu: Cpu,
    last_matrix: Option<(Format, Matrix)>,
}

impl Race {
    fn new(isas: [Isa; 2]) -> Result<Self, Error> {
        let cpu = Cpu::unchecked(isas[1], Pinning::none(1))?.with_integer_products(true);
        Ok(Self { isas, cpu, last_matrix: None })
    }

    /// Returns the unit's time for one product over its rival's.
    fn share(&mut self, format: Format, rows: u8) -> Result<f64, Error> {
        let matrix = match self.last_matrix.take() {
            Some((last_format, matrix)) if last_format == format => matrix,
            _ => samples::matrix(&mut self.cpu, format, SHAPE, fine)?,
        };
        let (x, mut out) = (samples::rows(rows.into(), SHAPE[1], fine), Rows::new(rows.into(), SHAPE[0]));
        let mut quickest = [Duration::MAX; 2];
        for _ in 0..RUNS {
            for (isa, quickest) in self.isas.into_iter().zip(&mut quickest) {
                self.cpu.isa = isa;
                let start = Instant::now();
                self.cpu.matmul(&x, &matrix, Epilogue::Store, &mut out);
                *quickest = start.elapsed().min(*quickest);
            }
        }
        self.last_matrix = Some((format, matrix));
        Ok(quickest[0].div_duration_f64(quickest[1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BF16: UnitProducts = UnitProducts { takes_bf16: true, ..UnitProducts::INTEGERS };

    fn won(products: UnitProducts, share: impl Fn(Format, u8) -> f64) -> Option<UnitProducts> {
        products_won(products, |format, rows| Ok(share(format, rows))).unwrap()
    }

    #[test]
    fn a_unit_takes_each_depth_from_the_rows_at_which_it_keeps_winning() {
        let products = won(UnitProducts::INTEGERS, |format, rows| match format {
            Format::Int8 => 0.3,
            // A win below a loss is noise.
            Format::Scaled(scheme) if scheme.group == 32 => {
                if rows == 8 {
                    1.0
                } else {
                    0.6
                }
            }
            _ => 0.95,
        });
        let takes = |depth, rows| products.unwrap().takes_integers(depth, rows);
        assert_eq!(
            [takes(64, 3), takes(64, 4), takes(32, 15), takes(32, 16), takes(16, 96)],
            [false, true, false, true, false]
        );
    }

    #[test]
    fn a_unit_that_wins_nothing_is_not_used() {
        assert_eq!(won(UnitProducts::INTEGERS, |_, _| 1.0), None);
        assert_eq!(won(BF16, |format, _| if format == Format::Bf16In12 { 1.0 } else { 0.1 }), None);
    }

    #[test]
    fn bf16_must_not_slow_decoding() {
        let with_one_row_at = |share| won(BF16, |_, rows| if rows == 1 { share } else { 0.1 });
        assert_eq!(with_one_row_at(1.2), Some(BF16));
        assert_eq!(with_one_row_at(3.0), None);
    }
}
