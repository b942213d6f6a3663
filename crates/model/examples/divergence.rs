//! Prints the mean KL divergence of int8 and int4 from exact weights, as JSON. `bench/run quality` calls it.
//!
//! It takes a checkpoint's folder, and on standard input a JSON list of token lists. As in
//! llama.cpp, the predictions of each list's second half count.

use std::error::Error;

use tailrace_backend::{BLOCK_TOKENS, Backend, Batch, Output, Want};
use tailrace_checkpoint::Source;
use tailrace_model::{Model, Options, Precision};

fn log_probabilities(backend: &mut dyn Backend, tokens: &[u32]) -> Vec<Vec<f32>> {
    let capacity = backend.capacity();
    let blocks = Vec::from_iter(0..tokens.len().div_ceil(BLOCK_TOKENS) as u32);
    let mut batch = Batch::new(capacity);
    let mut rows = Vec::new();
    let want = |position| if position < tokens.len() / 2 { Want::Nothing } else { Want::Logits };
    for (start, chunk) in
        (0..).step_by(capacity.step_tokens).zip(tokens[..tokens.len() - 1].chunks(capacity.step_tokens))
    {
        batch.clear();
        batch.push_with_blocks(start, &blocks, chunk.iter().copied().zip((start..).map(want)));
        backend
            .step_serially(&batch, &mut |_, output| match output {
                Output::Logits(logits) => {
                    rows.push(logits.values.iter().map(|logit| logit - logits.log_sum_exp).collect())
                }
                other => panic!("{other:?}"),
            })
            .unwrap();
    }
    rows
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).ok_or("name a checkpoint's folder")?;
    let texts: Vec<Vec<u32>> = serde_json::from_reader(std::io::stdin())?;
    let model = Model::open(Source::local(folder.as_ref())?)?;
    let load = |precision| model.load(&Options { precision: Some(precision), ..Options::default() });
    let mut exact = load(Precision::Exact)?;
    let mut rounded = [load(Precision::Int8)?, load(Precision::Int4)?];
    let mut totals = [0.0; 2];
    let mut count = 0;
    for tokens in &texts {
        let truth = log_probabilities(&mut *exact, tokens);
        count += truth.len();
        for (total, backend) in totals.iter_mut().zip(&mut rounded) {
            let rows = log_probabilities(&mut **backend, tokens);
            let pairs = truth.iter().flatten().zip(rows.iter().flatten());
            *total += pairs.map(|(p, q)| f64::from(p.exp() * (p - q))).sum::<f64>();
        }
    }
    let result = |index: usize| serde_json::json!({"divergence": totals[index] / count as f64, "bytes": rounded[index].capacity().weight_bytes});
    println!("{}", serde_json::json!({"tokens": count, "int8": result(0), "int4": result(1)}));
    Ok(())
}
