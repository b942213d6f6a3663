//! Prints the least seconds that decoding a file takes, fed in parts of a size. `bench/run streams` uses it.
//!
//!     cargo bench -p tailrace-wire --bench decode -- FILE PART_BYTES

use std::time::Instant;

use tailrace_wire::Decoder;

fn main() {
    let [file, part_bytes, ..] = &Vec::from_iter(std::env::args().skip(1))[..] else { return };
    let (bytes, mut pieces) = (std::fs::read(file).unwrap(), Vec::new());
    let run = |_| {
        let (began, mut decoder, mut text) = (Instant::now(), Decoder::new(None), String::new());
        for part in bytes.chunks(part_bytes.parse().unwrap()) {
            decoder.push(part, &mut pieces).unwrap();
            text.extend(pieces.drain(..).map(|piece| piece.text));
        }
        decoder.finish(&mut pieces).unwrap();
        (began.elapsed(), text.len())
    };
    let (time, text_bytes) = (0..10).map(run).min().unwrap();
    println!("{} {text_bytes}", time.as_secs_f64());
}
