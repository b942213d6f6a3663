//! The start-up check catches faults that are planted in the kernels, and names the operation.

use std::fs;

use tailrace_kernels::Cpu;
use tailrace_model::hardware::Hardware;
use tailrace_model::{Error, Isa, Precision};

use crate::machine::{AMPLE_MIB, Machine};

/// Some source, what it becomes, and what the check then says. `FAULT` is true only for that fault's own run.
#[rustfmt::skip]
const FAULTS: [(&str, &str, &str); 19] = [
    ("__syncthreads();  // All warps have left their sums", "if (!FAULT) __syncthreads();  //", "f16 product, 1 x 2200"),
    // The decode kernel's loop, which first repeats past a depth of 1,024, or of 2,048 with nibbles.
    ("first += PRODUCT_WARPS * ROUND", "first += FAULT * ROUND + PRODUCT_WARPS * ROUND", "f16 product, 1 x 2200"),
    ("first < groups;", "first < (FAULT && CODING == NIBBLES ? 32 : groups);", "int4 product, 1 x 2200"),
    // Integer products of 17 to 64 rows, and cuBLAS in several chunks.
    ("first_row = blockIdx.x * LOW_TILE", "first_row = FAULT + blockIdx.x * LOW_TILE - FAULT * !blockIdx.x", "int8 product, 27 x 2200"),
    ("a.first_column + blockIdx.x, index / 4", "a.first_column * !FAULT + blockIdx.x, index / 4", "int8 product, 65 x 8 x 8300"),
    ("FOR_SHARE(index, num_outliers) {$", "FOR_SHARE(index, FAULT ? 0 : num_outliers) {", "bf16-in-12"),
    ("offset = a.middle_code * scale + value(1)", "offset = a.middle_code * scale + value(!FAULT)", "int5"),
    ("if (octet != (int)threadIdx.x) values = x[octet]", "if (octet != (int)threadIdx.x && !FAULT) values = x[octet]", "norm of wide rows"),
    ("rank < panel.end_rank", "rank < (FAULT ? 16 : panel.end_rank)", "with an adapter"),
    ("if (!is_taken) values[expert]", "if (!is_taken && !FAULT) values[expert]", "3 of 40 experts"),
    ("place += a.tile_rows)", "place += a.tile_rows << FAULT)", "70 rows through 2 of 2 experts"),
    // Several sequences that decode, and draft tokens that see each other.
    ("task.table[block]", "(FAULT && a.tokens[0].position ? a.tokens[0].table : task.table)[block]", "attention of 7 rows"),
    ("end_seen[side] = a.tokens[row_of(side)].end_seen", "end_seen[side] = a.tokens[row_of(side)].end_seen + (FAULT && a.tokens[row_of(side)].position == 37)", "attention of 7 rows"),
    ("inverse = 1 / (total + sink", "inverse = (FAULT ? 1.02f : 1) / (total + sink", "attention of 39 rows"),
    ("keys[group] < last_key ||", "keys[group] + FAULT * 4000000 < last_key ||", "Sparse"),
    ("if (is_source != (index", "if ((is_source != FAULT) != (index", "convolution of 1 rows"),
    // The arg-max, and a filter.
    ("if (rank >= least && rank < best)", "if (rank >= least && rank < best && !(FAULT && blockIdx.x == 8 && token % 8))", "ArgMax"),
    ("if (draw.top_p < 1)", "if (draw.top_p < 1 && !FAULT)", "draw 2"),
    ("a.kv_heads + kv_head, dim);", "a.kv_heads * (1 + FAULT) + kv_head, dim);", "an illegal memory access"),
];

/// Makes a command of sed, in which only a `$` at the end of the pattern is special.
fn substitution(number: usize, from: &str, to: &str) -> String {
    let escape = |text: &str, special: &str| -> String {
        text.chars().flat_map(|it| special.contains(it).then_some('\\').into_iter().chain([it])).collect()
    };
    let to = to.replace("FAULT", &format!("is_planted({number})"));
    format!("s@{}@{}@\n", escape(from, ".*[]"), escape(&to, "&"))
}

#[test]
fn each_planted_fault_is_caught_at_start_up() {
    let edits = String::from_iter((1..).zip(FAULTS).map(|(number, (from, to, _))| substitution(number, from, to)));
    let machine = Machine::with(&[AMPLE_MIB], &[("edit.sed", &edits)]);
    let cpu = Cpu::new(Isa::PORTABLE, 1).unwrap();
    machine.gpus.open(1, Precision::Exact, &cpu).map(drop).unwrap();
    let source = fs::read_to_string(machine.file("source.cu")).unwrap();

    for (number, (from, _, expected)) in (1..).zip(FAULTS) {
        assert!(source.contains(&format!("is_planted({number})")), "the source no longer has `{from}`");
        fs::write(machine.file("planted"), number.to_string()).unwrap();
        match machine.find(true).open(1, Precision::Exact, &cpu).map(drop) {
            Err(Error::Device(cause)) => assert!(cause.contains(expected), "{from}: {cause}"),
            other => panic!("{from}: {other:?}"),
        }
    }
}
